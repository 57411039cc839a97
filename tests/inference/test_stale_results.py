"""A zero-shot result is bound to all that the model was shown."""

import csv
import shutil
from dataclasses import replace

import pytest

from reelqa.cli import main
from reelqa.experiments.zero_shot import evaluate_zero_shot, zero_shot
from tests.inference.conftest import GOOD, create_choice_rows, write_subtitles, write_table


def assert_matches_a_new_run(model, options, tmp_path):
    evaluation = evaluate_zero_shot(tmp_path / "run")
    expected = zero_shot(model, options, tmp_path / "new")
    assert evaluation.scores == expected.scores
    assert evaluation.predictions == expected.predictions
    assert evaluation.columns["confidence"] == pytest.approx(
        expected.columns["confidence"], abs=1e-5
    )


def test_evaluate_follows_edited_subtitles(model, data, tmp_path):
    write_subtitles(data.annotations / "subtitles/one.srt", "Hello")
    zero_shot(model, data, tmp_path / "run")
    write_subtitles(data.annotations / "subtitles/one.srt", "The dog left")
    assert_matches_a_new_run(model, data, tmp_path)


def test_evaluate_follows_an_edited_clip(model, data, tmp_path):
    zero_shot(model, data, tmp_path / "run")
    shutil.copy(GOOD / "hevc.mp4", tmp_path / "clips/one.mp4")
    assert_matches_a_new_run(model, data, tmp_path)


@pytest.mark.parametrize("column", ["question_id", "type"])
def test_evaluate_follows_an_edited_column(column, model, data, tmp_path):
    def write_column(prefix):
        rows = [
            row | {column: f"{prefix}{index}"} for index, row in enumerate(create_choice_rows())
        ]
        write_table(data.annotations / "val.csv", rows)

    write_column("old")
    zero_shot(model, data, tmp_path / "run")
    write_column("new")
    assert_matches_a_new_run(model, data, tmp_path)


def test_evaluate_rescores_without_the_model_or_clips(model, data, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    zero_shot(model, data, tmp_path / "run")
    shutil.rmtree(model)
    shutil.rmtree(tmp_path / "clips")
    write_table(data.annotations / "val.csv", create_choice_rows(type="causal"))
    assert list(evaluate_zero_shot(tmp_path / "run").scores["groups"]) == ["causal"]


@pytest.mark.parametrize("fault", ["missing", "corrupt"])
def test_evaluate_answers_a_restored_clip(fault, model, data, tmp_path):
    clip = tmp_path / "clips/one.mp4"
    backup = clip.rename(tmp_path / "backup.mp4")
    if fault == "corrupt":
        clip.write_text("not a video")
    assert zero_shot(model, replace(data, skip_missing=True), tmp_path / "run").scores["skipped"]
    backup.replace(clip)
    assert_matches_a_new_run(model, data, tmp_path)


def test_evaluate_of_unchanged_data_writes_nothing(model, data, tmp_path):
    zero_shot(model, data, tmp_path / "run")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").iterdir()}
    evaluate_zero_shot(tmp_path / "run")
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "run").iterdir()} == before


def test_a_sample_does_not_apply_to_another_split(model, data, tmp_path):
    write_table(data.annotations / "test.csv", create_choice_rows(questions=["Where?"]))
    zero_shot(model, replace(data, sample=1), tmp_path / "run")
    assert evaluate_zero_shot(tmp_path / "run", "test").scores["questions"] == 3
    assert evaluate_zero_shot(tmp_path / "run", "val").scores["questions"] == 1


def test_a_sample_does_not_label_another_split(model, data, tmp_path):
    write_table(data.annotations / "test.csv", create_choice_rows(questions=["Where?"]))
    zero_shot(model, replace(data, frame_count=1), tmp_path / "runs/first")
    zero_shot(model, data, tmp_path / "runs/second")

    def read_report():
        assert main(["report", str(tmp_path / "runs"), "--csv", str(tmp_path / "table.csv")]) == 0
        return list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))

    expected = read_report()
    zero_shot(model, replace(data, sample=1), tmp_path / "runs/second", "test")
    assert read_report() == expected
