"""What each format of a report shows, and where it may be written."""

import base64
import csv
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from reelqa.cli import main
from reelqa.experiments import report
from reelqa.experiments.report import frames
from reelqa.experiments.report.figures import render_figures
from reelqa.experiments.report.html import build_disagreement_table, find_confident_errors
from reelqa.experiments.sweep.manifest import ManifestEntry, write_manifest
from reelqa.extract.clips import identify_source
from reelqa.store import Layout, PartWriter, write_feature
from tests.support import ROOT

SPECIAL_TEXT = "=1+1 <script>x</script> $\\frac{ & 100%_|"
RENDERERS = report.to_terminal, report.to_markdown, report.to_latex, report.to_csv, report.to_html


def test_user_input_is_escaped(variant, tmp_path):
    def replace_texts(content):
        for column in ("question", "shown", "answer", "clip", "id"):
            content[column] = [SPECIAL_TEXT] * len(content["id"])
        content["groups"] = [[SPECIAL_TEXT[index % 2 :]] for index in range(len(content["id"]))]
        content["scores"]["adjustments"] = {SPECIAL_TEXT: 1}

    variant("first", result=replace_texts)
    variant("second", range(3), result=replace_texts, text=SPECIAL_TEXT)
    entries = {
        "first": ManifestEntry(options={}),
        "second": ManifestEntry(options={}),
        "@run": ManifestEntry(options={}, failure=SPECIAL_TEXT),
    }
    write_manifest(tmp_path / "runs", entries)
    sections = report.build_report([tmp_path / "runs"])

    html = report.to_html(sections)
    assert "<script>" not in html
    assert 'Said <span class="wrong">=1+1 &lt;script&gt;' in html
    latex = report.to_latex(sections)
    assert r"\$\textbackslash{}frac\{ \& 100\%\_\textbar{}" in latex
    assert r"\frac" not in latex
    assert "<script>" not in report.to_markdown(sections)
    assert SPECIAL_TEXT in report.to_terminal(sections)
    last = list(csv.DictReader(io.StringIO(report.to_csv(sections))))[-1]
    assert (last["data"], last["failure"]) == ("'@run", f"'{SPECIAL_TEXT}")


def test_every_format_shows_the_counts_as_footnotes(variant, tmp_path):
    def add_adjustments(content):
        warning = "No better than chance. Try more."
        content["scores"] |= {"adjustments": {"were cut": 7}, "skipped": 3, "warnings": [warning]}
        content["scores"]["token_usage"] = {"prompt_tokens": 912}
        content["scores"]["protocol"] = {"name": "Video-MME", "departures": ["another prompt"]}

    variant("clean")
    variant(
        "adjusted", fusion="mcb", result=add_adjustments, record={"adjustments": {"ran over": 11}}
    )
    sections = report.build_report([tmp_path / "runs"])
    notes = ["7 were cut", "3 more questions skipped", "in training, 11 ran over", "than chance"]
    notes += ["912 prompt tokens", "another prompt"]
    for render in RENDERERS:
        text = " ".join(render(sections).split())
        assert [note for note in notes if note not in text] == []
    tables = {table.title: table for table in sections[0].tables}
    scores = tables["Mean accuracy"]
    assert [row[0].partition("gold spans")[2] for row in scores.rows] == ["", " [1,2,3,4,5,6]", ""]
    assert tables["What each stream knows"].footnotes == scores.footnotes[:6]


def test_a_single_stream_gets_no_stream_analysis(variant, tmp_path):
    variant("frames", streams=["frames"])
    variant("blind", streams=["frames"], blind=True)
    tables = report.build_report([tmp_path / "runs"])[0].tables
    assert [table.title for table in tables if "stream" in table.title] == []


def test_streams_are_judged_by_their_own_runs_if_there_are_any(variant, tmp_path):
    variant("both")
    variant("blind", range(3), blind=True)
    variant("concepts", range(6), streams=["concepts"])
    variant("frames", range(3, 15), streams=["frames"])
    tables = {table.title: table for table in report.build_report([tmp_path / "runs"])[0].tables}
    assert [row[1:] for row in tables["What each stream knows"].rows[:3]] == [
        ["none (blind)", "its own run", "20.0", ""],
        ["concepts", "its own run", "40.0", "20.0 (3)"],
        ["frames", "its own run", "80.0", "60.0 (9)"],
    ]


@pytest.mark.parametrize("flag", ["--html", "--markdown", "--csv", "--latex"])
def test_an_output_replaces_only_an_earlier_report(flag, variant, trained, tmp_path):
    run = variant("run", record={"history": []})
    notes = tmp_path / "README.md"
    notes.write_text("## My results\n")
    first = tmp_path / "first"
    other = "--csv" if flag == "--html" else "--html"
    for protected in (notes, run.path / "run.json", trained.options.annotations / "tvqa_val.jsonl"):
        content = protected.read_bytes()
        assert main(["report", str(run.path), other, str(first), flag, str(protected)]) == 2
        assert protected.read_bytes() == content
    assert main(["report", str(run.path), other, str(first), flag, str(first)]) == 2
    assert not first.exists()
    for _ in range(2):
        assert main(["report", str(run.path), flag, str(run.path / "report")]) == 0


def test_a_report_without_a_mark_is_replaced(variant, tmp_path):
    run = variant("run")
    sections = report.build_report([run.path])
    for flag, render in (("--markdown", report.to_markdown), ("--latex", report.to_latex)):
        file = tmp_path / flag
        file.write_text(render(sections).partition("\n")[2].lstrip())
        assert main(["report", str(run.path), flag, str(file)]) == 0


def test_a_plot_with_nothing_to_show_is_left_out(variant, trained, tmp_path):
    def list_titles():
        return [title for title, _ in render_figures(report.build_report([tmp_path / "runs"])[0])]

    variant("one epoch", record={"history": trained.record.history[:1]})
    assert list_titles() == []
    variant("two epochs", fusion="mcb")
    assert list_titles() == ["Scores", "Learning curves"]


def test_the_rows_disagree_on_the_questions_that_only_one_gets_right(variant, tmp_path):
    def number_questions(content):
        content["question"] = [f"q{index}" for index in range(len(content["id"]))]

    variant("concat", [0, 1, 14], result=number_questions)
    variant("mcb", [0, 1, 2, 3, 7], result=number_questions, fusion="mcb")
    table = build_disagreement_table(report.build_report([tmp_path / "runs"])[0])
    assert [row[:3] for row in table.rows] == [
        ["A", "val0", "q2"],
        ["A", "val1", "q7"],
        ["B", "val2", "q14"],
    ]
    assert re.search(r"A is tvqa mcb.* on 3 questions and B on 1\.", table.note)


def test_a_result_of_format_1_has_no_error_examples(tmp_path):
    first = shutil.copytree(ROOT / "tests/format1/run", tmp_path / "run")
    html = report.to_html(report.build_report([first]))
    assert "Mean accuracy" in html
    assert "confident errors" not in html


@pytest.fixture
def clip(tmp_path):
    """A clip whose grey level is 16 times the second, recorded as val1 in the store beside it."""
    clip = tmp_path / "clip.gif"
    greys = [Image.new("RGB", (600, 300), (16 * second,) * 3) for second in range(15)]
    greys[0].save(clip, save_all=True, append_images=greys[1:], duration=1000)
    with write_feature(tmp_path / "store", "frames", {"sampling": {}}) as writer:
        destination = writer.destination(Layout.dense(1), {})
        with PartWriter(destination) as part:
            part.append({"times": np.zeros(1), "values": np.zeros((1, 1))})
            part.commit("val1", identify_source(str(clip)))
    return clip


def decode_images(html):
    jpegs = [base64.b64decode(text) for text in re.findall(r"image/jpeg;base64,([^\"]+)", html)]
    return [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs]


@pytest.mark.usefixtures("clip")
def test_an_error_shows_the_frames_that_the_model_saw(variant, tmp_path):
    def set_frame_times(content):
        content["frame_times"] = [[1.5, 2.5, 13.5]] * len(content["id"])

    run = variant(
        "run", set(range(15)) - {7}, result=set_frame_times, store=str(tmp_path / "store")
    )
    images = decode_images(report.to_html(report.build_report([run.path])))
    assert list(map(np.mean, images)) == pytest.approx([16, 32, 208], abs=2)


def test_confident_errors_show_the_frames_of_their_spans(clip, variant, tmp_path, monkeypatch):
    def set_confidences(content):
        content["confidence"] = [index / 20 for index in range(len(content["id"]))]
        content["span"] = [[4, 12]] * len(content["id"])

    right = set(range(15)) - {2, 7}
    run = variant("run", right, result=set_confidences, store=str(tmp_path / "store"))
    sections = report.build_report([run.path])
    errors = find_confident_errors(sections[0].rows[0].group)
    assert [(error.clip, error.confidence) for error in errors] == [("val1", 0.35), ("val0", 0.1)]

    html = report.to_html(sections)
    images = decode_images(html)
    assert {image.size for image in images} == {(256, 128)}
    shades = [np.mean(image) for image in images]
    assert shades == pytest.approx([16 * second for second in (5, 7, 9, 11)], abs=2)
    assert "No frames: these runs do not record its file" in html

    with monkeypatch.context() as patched:
        patched.setattr(frames, "_PAGE_TIMEOUT_SECONDS", 0)
        assert "image/jpeg" not in report.to_html(sections)
    Image.new("RGB", (600, 300)).save(clip)
    assert "not the file that the run was shown" in report.to_html(sections)
    clip.unlink()
    assert f"No frames: the clip is no longer at {clip}" in report.to_html(sections)


def test_for_counts_the_lower_error_is_the_better(variant, trained, tmp_path):
    def make_error_setter(error):
        def set_errors(content):
            content["scores"] = {
                "questions": len(content["id"]),
                "mse": error**2,
                "gold_spans": False,
            }
            content["marks"] = {"": [error**2] * len(content["id"])}

        return set_errors

    history = [{**point, "mse": 1.0} for point in trained.record.history]
    entries = {}
    for fusion, rate, error in (("concat", 0.1, 2), ("mcb", 0.1, 3), ("mcb", 0.01, 1)):
        options = {"fusion": fusion, "learning_rate": rate}
        run = variant(
            f"{fusion}{rate}",
            result=make_error_setter(error),
            record={"history": history},
            **options,
        )
        entries[run.path.name] = ManifestEntry(options={}, picks_rate=True)
    write_manifest(tmp_path / "runs", entries)
    (section,) = report.build_report([tmp_path / "runs"])
    assert [row.score.value for row in section.rows] == [4, 1]
    assert {row[0] for row in build_disagreement_table(section).rows} == {"A"}
    assert "Mean squared error" in report.to_html([section])
