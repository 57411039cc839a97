import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.cluster import ClusterOptions
from reelqa.experiments import report
from reelqa.extract import TextOptions, embed
from reelqa.runs.run import Run
from reelqa.store import Layout, cue_rows, string_rows
from reelqa.streams.examples import SPAN_OUTSIDE
from reelqa.train import evaluate, train
from tests.support import build_arguments, create_resolved_inputs, store_rows
from tests.train.custom_tables import HEADER, format_row, store_colours, write_table


def add_question(options, clip, split="val"):
    file = options.annotations / f"tvqa_{split}.jsonl"
    row = {**json.loads(file.read_text().split("\n")[0]), "qid": 999, "vid_name": clip}
    file.write_text(f"{file.read_text()}\n{json.dumps(row)}")


def store_frames(options, rows, **keywords):
    store_rows(
        options.store,
        "frames",
        Layout.dense(8),
        {"val0": {"values": np.ones((rows, 8))}},
        **keywords,
    )


@pytest.mark.parametrize(
    ("corrupt", "changes", "pattern"),
    [
        (
            lambda o: add_question(o, "ghost"),
            {},
            "1 of 16 val questions .* ghost; .*--skip-missing",
        ),
        (lambda o: store_frames(o, 0), {}, "'val0' has no rows"),
        (lambda o: store_frames(o, 45, content="new"), {}, "different versions"),
        (lambda o: next(o.store.glob("frames/*/values/c.*")).unlink(), {}, "missing or cut short"),
        (None, {"streams": ("frames",), "rename": ("frames=vit",)}, "no feature 'vit'"),
        (None, {"model": "hme", "streams": ("regions",)}, "does not fit"),
        (None, {"optimizer": "sgd"}, "optimizer cannot be 'sgd'.*radam"),
        (None, {"blind": "false"}, "blind cannot be 'false'; it takes bool"),
        (None, {"text": "bert"}, "run: reelqa embed --dataset tvqa .* --text bert"),
        (None, {"fusion": "tucker", "fusion_dim": 1600}, "GB to train"),
        (None, {"model": "hme", "fusion": "dcca"}, "unknown fusion of the hme model"),
        (None, {"store": None, "streams": ("frames",)}, "give --store"),
    ],
)
def test_problems_are_named_before_the_first_step(corrupt, changes, pattern, tiny, tmp_path):
    if corrupt:
        corrupt(tiny)
    with pytest.raises(ReelqaError, match=pattern):
        train(replace(tiny, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_skipped_questions_stand_beside_the_score(tiny, tmp_path, capsys):
    add_question(tiny, "ghost")
    add_question(tiny, "ghost", "train")
    run = train(replace(tiny, skip_missing=True), tmp_path / "run")
    assert main(["evaluate", str(run.path)]) == 0
    output = capsys.readouterr().out
    assert "15 questions, 1 more skipped" in output
    assert "1 training questions were skipped" in output
    assert "1 training questions skipped" in report.build_report([run.path])[0].rows[0].group.label


def test_glove_and_starting_from_another_run(tiny, tmp_path):
    vectors = "the 1 1 1\ncat 0.5 2 -1\ncat dog 9 9 9\nwhat 3 0 3\nred 4 4 4\n"
    (glove := tmp_path / "glove.txt").write_text(vectors)
    options = TextOptions(text=("glove",), glove_weights=str(glove))
    assert embed("tvqa", tiny.annotations, tiny.store, options)["glove"].rows == 3
    assert embed("tvqa", tiny.annotations, tiny.store, options)["glove"].stored == 0
    frozen = replace(tiny, learning_rate=1e-12)

    def get_vector(run, word):
        return load_file(run.best_weights)["embedding.weight"][
            run.read_json("lexicon")["words"].index(word)
        ]

    first = train(frozen, tmp_path / "first")
    assert get_vector(first, "cat").tolist() == [0.5, 2, -1]
    file = tiny.annotations / "tvqa_train.jsonl"
    file.write_text(file.read_text().replace("What is it", "pen pen pen"))
    second = train(replace(frozen, seed=1, init_from=first.path), tmp_path / "second")
    assert first.read_json("lexicon") != second.read_json("lexicon")
    torch.testing.assert_close(get_vector(second, "pen"), get_vector(first, "pen"))
    with pytest.raises(ReelqaError, match="do not fit this model at encoder"):
        train(replace(frozen, width=10, init_from=first.path), tmp_path / "third")


@pytest.mark.downloads
def test_bert_is_stored_once_for_each_text(tiny, tmp_path):
    options, cluster = (
        TextOptions(bert_weights="distilbert/distilbert-base-uncased"),
        ClusterOptions(workers=0),
    )
    # One question, five choices, four distinct subtitle spans and five sets of concepts.
    assert embed("tvqa", tiny.annotations, tiny.store, options, cluster)["bert"].stored == 15
    assert embed("tvqa", tiny.annotations, tiny.store, options, cluster)["bert"].stored == 0
    assert train(tiny, tmp_path / "run").record.model["text_width"] == 768
    with pytest.raises(
        ReelqaError, match=r"lacks \d+ texts.*-weights distilbert/.* --no-timestamps"
    ):
        train(replace(tiny, no_timestamps=True), tmp_path / "other")


def write_spans(custom, split, spans):
    rows = [f"{format_row(f'c{n}', n)},{start},{end}" for n, (start, end) in spans.items()]
    write_table(custom.annotations / f"{split}.csv", rows, f"{HEADER},start,end")


def test_spans_outside_their_clips_are_counted_and_mostly_refused(custom, tmp_path):
    write_spans(custom, "train", {0: (0, 1), 1: (1, 9), 2: (3, 4), 3: (1, 2)})
    counts = train(custom, tmp_path / "run").record.adjustments
    assert counts == {SPAN_OUTSIDE: 1, "with a span past the clip's end": 1}
    write_spans(custom, "train", {0: (0, 30), 1: (30, 60), 2: (60, 90)})
    with pytest.raises(ReelqaError, match=r"2 of 3 checked spans"):
        train(custom, tmp_path / "in-frames")
    train(replace(custom, no_timestamps=True), tmp_path / "whole")


def test_two_clips_never_read_one_stored_clip(custom, tmp_path):
    write_table(
        custom.annotations / "train.csv", [format_row("day1/c0.mp4", 0), format_row("c1", 1)]
    )
    write_table(custom.annotations / "test.csv", [format_row("day2/c0.mp4", 1)])
    with pytest.raises(ReelqaError, match="would all read 'c0'"):
        train(custom, tmp_path / "run")


def write_subtitles(custom, numbers, cues=1):
    (custom.annotations / "subtitles").mkdir(exist_ok=True)
    times = [f"{n // 3600:02}:{n // 60 % 60:02}:{n % 60:02}" for n in range(cues)]
    text = "".join(
        f"{n}\n{t},000 --> {t},900\nLine {n} is said\n\n" for n, t in enumerate(times, 1)
    )
    for number in numbers:
        (custom.annotations / f"subtitles/c{number}.srt").write_text(text)


def test_a_few_clips_may_lack_subtitles_but_not_most(custom, tmp_path):
    options = replace(custom, streams=("subtitles", "frames"))
    write_subtitles(custom, [0, 1, 6, 7])
    with pytest.raises(ReelqaError, match=r"4 of 6 train questions .* without subtitles"):
        train(options, tmp_path / "run")
    write_subtitles(custom, [2, 3, 4])
    assert train(options, tmp_path / "run").record.adjustments == {"without any subtitles": 1}


def test_questions_about_a_whole_clip_share_its_subtitles_in_memory(custom):
    write_subtitles(custom, [0], cues=3000)  # 80 kB
    write_table(custom.annotations / "train.csv", [f"c0,Line {n}?,a,b,a" for n in range(500)])
    inputs = create_resolved_inputs(replace(custom, streams=("subtitles",), no_timestamps=True))
    tracemalloc.start()
    loaded = inputs.load_split("train")
    examples = inputs.build_examples(loaded, inputs.build_lexicon(loaded.questions))
    assert examples.count_adjustments()["with text cut"] == 500
    examples[range(500), None]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_a_transcript_without_any_speech_is_not_a_default_stream(custom):
    silent_clips = {clip: cue_rows([]) for clip in open_store(custom.store)["frames"].clips()}
    store_rows(custom.store, "transcript", Layout.cues(), silent_clips, fps=None)
    assert create_resolved_inputs(replace(custom, model="transformer")).options.streams == (
        "frames",
    )


def test_a_feature_on_a_few_clips_is_not_a_default_stream(custom, tmp_path, capsys):
    store_rows(custom.store, "concepts", Layout.strings(), {"c0": string_rows(["man"])})
    assert train(custom, tmp_path / "run").options.streams == ("frames",)
    assert "Not using concepts, which covers only 1 of the 6" in capsys.readouterr().err
    with pytest.raises(ReelqaError, match=r"with --streams frames$"):
        train(replace(custom, streams=("concepts", "frames")), tmp_path / "both")


@pytest.mark.parametrize("model", ["tvqa", "hme"])
def test_streams_bind_to_any_stored_feature(model, custom, tmp_path):
    names = ("Dino", "siglip-2", "frames")[: 3 if model == "tvqa" else 2]
    for name in names[:2]:
        store_colours(custom.store, name)
    run = train(replace(custom, model=model, streams=names), tmp_path / "run")
    assert set(run.record.model["streams"]) == set(names)
    assert evaluate(run.path).scores["accuracy"] == run.record.val["accuracy"]


def test_a_store_with_only_ones_own_feature_needs_no_flags(custom, tmp_path):
    options = replace(custom, store=store_colours(tmp_path / "mine.zarr", "colours"))
    assert main([*build_arguments(options, tmp_path / "run"), "--unit-rows", "False"]) == 0
    settings = Run.open(tmp_path / "run").record.settings
    assert (settings["streams"], settings["unit_rows"]) == (["colours"], False)
