import csv
import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from reelqa import ReelqaError, fusion
from reelqa.cli import main
from reelqa.store import Layout
from reelqa.train import evaluate, train
from tests.support import build_arguments, store_rows
from tests.train.custom_tables import HEADER, format_row, store_colours, write_table


def test_reports_get_the_results_on_a_runs_own_data_wherever_it_is(tiny, tmp_path):
    def relabel(file):
        file.write_text(file.read_text().replace('"answer_idx": 0', '"answer_idx": 1'))

    run = train(tiny, tmp_path / "run")
    moved, other = (shutil.copytree(tiny.annotations, tmp_path / n) for n in ("moved", "other"))
    relabel(other / "tvqa_test_public.jsonl")
    evaluate(run.path, "test", annotations=other)
    assert not run.has_json("results-test")
    evaluate(run.path, "test")
    before = run.read_json("results-test")["data"]
    relabel(moved / "tvqa_test_public.jsonl")
    evaluate(run.path, "test", annotations=moved)
    assert run.read_json("results-test")["data"] == before

    before = run.read_json("results-val")
    relabel(tiny.annotations / "tvqa_val.jsonl")
    with pytest.raises(ReelqaError, match="val data has changed"):
        evaluate(run.path)
    evaluate(run.path, annotations=tiny.annotations)
    assert run.read_json("results-val") == before


def test_predictions_and_the_leaderboard_zip(tiny, tmp_path, capsys):
    run, file = train(tiny, tmp_path / "run"), tmp_path / "p.json"
    assert main(["evaluate", str(run.path), "--json", "--predictions", str(file)]) == 0
    store = shutil.move(tiny.store, tmp_path / "moved.zarr")
    annotations = shutil.move(tiny.annotations, tmp_path / "moved-annotations")
    location_flags = ["--annotations", str(annotations)]
    assert main(["score", str(file), "--dataset", "tvqa", *location_flags, "--json"]) == 0
    assert len({json.loads(line)["accuracy"] for line in capsys.readouterr().out.splitlines()}) == 1
    submit = ["submit", str(run.path), *location_flags, "--store", str(store)]
    submit += ["--out", str(tmp_path / "s.zip"), "--model-name", "m", "--author", "a"]
    assert main(submit) == 0
    with zipfile.ZipFile(tmp_path / "s.zip") as archive:
        assert sorted(archive.namelist()) == [
            "meta.json",
            "prediction_test_public.json",
            "prediction_val.json",
        ]
        assert json.loads(archive.read("prediction_val.json")) == json.loads(file.read_text())
        assert json.loads(archive.read("meta.json"))["with_ts"] is True


def test_a_score_on_other_data_never_replaces_the_runs_own(custom, tmp_path):
    run = train(custom, tmp_path / "run")
    other_store = store_colours(tmp_path / "other.zarr", flipped=True)
    evaluate(run.path, "test", store=other_store)
    assert not run.has_json("results-test")
    evaluate(run.path, "test")
    before = run.read_json("results-test")

    other_questions = shutil.copytree(custom.annotations, tmp_path / "other")
    write_table(other_questions / "test.csv", [format_row("c8", 9)])
    for _ in ("in place", "after the run's own data has moved"):
        evaluate(run.path, "test", store=other_store, annotations=other_questions)
        assert run.read_json("results-test") == before
        if custom.annotations.exists():
            evaluate(run.path, "test", store=other_store)
            evaluate(run.path, "test", annotations=other_questions)
            custom.annotations.rename(tmp_path / "moved")
    assert len(list(run.path.glob("results-test-*.json"))) == 3


def test_a_moved_store_is_told_from_another_before_any_test_result(custom, tmp_path):
    run = train(custom, tmp_path / "run")
    moved = custom.store.rename(tmp_path / "moved.zarr")
    evaluate(run.path, "test", store=store_colours(tmp_path / "other.zarr", flipped=True))
    assert not run.has_json("results-test")
    evaluate(run.path, "test", store=moved)
    assert run.has_json("results-test")


def test_a_result_on_test_questions_that_changed_in_place_is_renamed(custom, tmp_path):
    run = train(custom, tmp_path / "run")
    evaluate(run.path, "test")
    before = run.read_json("results-test")
    write_table(custom.annotations / "test.csv", [format_row("c8", 8)])
    evaluate(run.path, "test")
    assert run.read_json("results-test")["scores"]["questions"] == 1
    (renamed,) = run.path.glob("results-test-*.json")
    assert json.loads(renamed.read_text()) == before


@pytest.mark.parametrize(
    ("clips", "pattern"),
    [
        (["c0", "c1", "c8"], "2 of the 3 .* trained on"),
        (["videos/c0.mp4", "c1.avi"], "2 of the 2 .* trained on"),
        (["c6", "c7"], "2 of the 2 .* validated on"),
    ],
)
def test_leaks_are_judged_by_what_the_run_really_saw(clips, pattern, custom, tmp_path):
    run = train(custom, tmp_path / "run")
    write_table(custom.annotations / "train.csv", [format_row(f"c{n}", n) for n in range(2, 6)])
    write_table(custom.annotations / "val.csv", [format_row("c11", 11)])
    write_table(custom.annotations / "test.csv", [format_row(clip, 0) for clip in clips])
    with pytest.raises(ReelqaError, match=pattern):
        evaluate(run.path, "test")
    assert not run.has_json("results-test")


def test_a_leak_is_seen_when_both_tables_spell_the_clip_as_a_path(custom, tmp_path):
    write_table(
        custom.annotations / "train.csv", [format_row(f"videos/c{n}.mp4", n) for n in range(6)]
    )
    run = train(custom, tmp_path / "run")
    write_table(tmp_path / "other/test.csv", [format_row("clips/c0.mp4", 0)])
    with pytest.raises(ReelqaError, match=r"1 of the 1 .* trained on"):
        evaluate(run.path, "test", annotations=tmp_path / "other")


def test_a_small_leak_stands_beside_the_score_and_passes_through_init_from(custom, tmp_path):
    first = train(custom, tmp_path / "first")
    write_table(custom.annotations / "train.csv", [format_row(f"c{n}", n) for n in range(2, 6)])
    write_table(custom.annotations / "test.csv", [format_row(f"c{n}", n) for n in (0, 8, 9)])
    second = train(replace(custom, init_from=first.path), tmp_path / "second")
    assert evaluate(second.path, "test").scores["adjustments"] == {
        "that the run also trained on": 1
    }


def test_validation_questions_that_are_trained_on_are_refused(custom, tmp_path):
    write_table(custom.annotations / "val.csv", [format_row("clips/c0.mp4", 0)])
    with pytest.raises(ReelqaError, match="1 of the 1"):
        train(custom, tmp_path / "run")


def test_an_operator_that_this_process_lacks_is_never_left_out(custom, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setitem(fusion.OPERATORS, "mine", fusion.MLB)
        run = train(replace(custom, fusion="mine", fusion_dim=4), tmp_path / "run")
    with pytest.raises(ReelqaError, match="unknown fusion of the tvqa model 'mine'"):
        evaluate(run.path)


def test_weights_from_another_run_are_refused(custom, tmp_path):
    first, second = (train(replace(custom, seed=seed), tmp_path / str(seed)) for seed in (0, 1))
    shutil.copy(second.best_weights, first.best_weights)
    with pytest.raises(ReelqaError, match="is not the file that"):
        evaluate(first.path)


def test_answers_list_each_question_and_keep_text_as_text(custom, tmp_path):
    lines = ["c8,=1+1,red,blue,,red", "c9,Which?,red,green,blue,blue"]
    write_table(custom.annotations / "test.csv", lines, HEADER.replace("answer", "choice3,answer"))
    run = train(custom, tmp_path / "run")
    out = run.path / "answers.csv"
    for _ in range(2):  # the second replaces the first
        assert main(["evaluate", str(run.path), "--split", "test", "--answers", str(out)]) == 0
    with out.open(encoding="utf-8-sig") as file:
        first, second = csv.DictReader(file)
    assert (first["question"], first["right_answer"], first["choice3"]) == ("'=1+1", "red", "")
    assert second["prediction"] == second["vote_of_frames"] in ("red", "green", "blue")
    assert second["correct"] == str(int(second["prediction"] == "blue"))
    assert float(first["confidence"]) >= 1 / 2
    assert 1 / 3 <= float(second["confidence"]) < 1 / 2


@pytest.mark.parametrize("flag", ["--answers", "--predictions"])
def test_outputs_never_replace_the_runs_files_or_its_inputs(flag, custom, tmp_path):
    run = train(custom, tmp_path / "run")
    (notes := tmp_path / "notes.json").write_text('{"mine": 1}')
    inputs = [custom.annotations / "test.csv", custom.store / "zarr.json", notes]
    for path in [*run.path.glob("*.*"), *inputs]:
        before = path.read_bytes()
        assert main(["evaluate", str(run.path), flag, str(path)]) == 2 or not before
        assert path.read_bytes() == before or not before


def test_a_run_that_has_not_beaten_a_guess_says_so(custom, tmp_path, capsys):
    assert (
        main(build_arguments(replace(custom, learning_rate=1e-12, blind=False), tmp_path / "run"))
        == 0
    )
    output = capsys.readouterr().out
    assert "chance, which scores 50.0%" in output
    assert "--answers" in output


def test_weights_with_zeroed_bytes_are_neither_scored_nor_resumed(custom, tmp_path):
    run = train(custom, tmp_path / "run")
    for file in (run.best_weights, run.checkpoint):
        file.write_bytes(file.read_bytes()[:-2000] + bytes(2000))
    with pytest.raises(ReelqaError, match=r"best\.safetensors does not match its checksum"):
        evaluate(run.path)
    with pytest.raises(ReelqaError, match=r"last\.safetensors does not match its checksum"):
        train(replace(custom, epochs=2), run.path)


def test_training_again_never_points_a_run_at_other_test_questions(custom, tmp_path):
    run = train(custom, tmp_path / "run")
    other = shutil.copytree(custom.annotations, tmp_path / "other")
    write_table(other / "test.csv", [format_row("c8", 9)])
    with pytest.raises(ReelqaError, match=r"test data in .* is not the same"):
        train(replace(custom, annotations=other), run.path)
    with pytest.raises(ReelqaError, match="lies in the store"):
        train(custom, custom.store / "run")


def test_copies_of_training_files_are_counted(custom, tmp_path):
    rows = {"values": np.ones((9, 4))}
    for clips, content in ((["c0", "c8"], "a" * 32), (["c1"], "b" * 32), (["c9"], "d" * 32)):
        store_rows(
            custom.store, "frames", Layout.dense(4), dict.fromkeys(clips, rows), content=content
        )
    counts = evaluate(train(custom, tmp_path / "run").path, "test").scores["adjustments"]
    assert counts == {"that the run trained on with a copy of the same file": 1}
