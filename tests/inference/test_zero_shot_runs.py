"""A zero-shot run's directory: resuming, other commands, and bad input."""

import csv
import json
import shutil
import zipfile
from dataclasses import replace

import pytest

from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.cluster import ClusterOptions
from reelqa.evaluation.scoring import UNPARSED
from reelqa.experiments.zero_shot import ZeroShotOptions, evaluate_zero_shot, zero_shot
from reelqa.features import model_memory
from reelqa.inference import Prediction
from reelqa.inference.generative import GenerativePredictor
from reelqa.runs.run import Run
from reelqa.store import open_store
from reelqa.streams.examples import SPAN_OUTSIDE
from reelqa.util.errors import AbortedError
from reelqa.workflows.synthetic import write_dataset
from tests.features.tiny import update_json
from tests.inference.conftest import CHOICES, CLIPS, GOOD, create_choice_rows, write_table
from tests.inference.tiny_chat import PlainModel


@pytest.fixture
def predicted_clips(monkeypatch):
    """The clip of each question that reaches the model."""
    clips = []
    predict = GenerativePredictor.predict

    def record_clips(self, questions, source):
        clips.extend(question.clip for question in questions)
        return predict(self, questions, source)

    monkeypatch.setattr(GenerativePredictor, "predict", record_clips)
    return clips


def test_a_run_asks_only_what_it_lacks(model, data, predicted_clips, tmp_path):
    whole = zero_shot(model, data, tmp_path / "run")
    replies = tmp_path / "run/replies.jsonl"
    replies.write_bytes(replies.read_bytes()[:-20])  # as a kill would leave it
    predicted_clips.clear()
    confidences = pytest.approx(whole.columns["confidence"], abs=1e-5)  # the pack is smaller
    expected = whole.columns | {"confidence": confidences}
    assert zero_shot(model, data, tmp_path / "run").columns == expected
    assert predicted_clips == ["three"]

    shutil.copy(GOOD / "hevc.mp4", tmp_path / "clips/one.mp4")
    zero_shot(model, data, tmp_path / "run")
    assert predicted_clips == ["three", "one", "one"]


@pytest.mark.parametrize(
    "change", [{"frame_count": 3}, {"rotate": True}, {"prompt": "{choices} {question}"}]
)
def test_other_settings_are_another_run(change, model, data, tmp_path):
    zero_shot(model, replace(data, sample=1), tmp_path / "run")
    with pytest.raises(ReelqaError, match=f"{next(iter(change))} was"):
        zero_shot(model, replace(data, **change), tmp_path / "run")


@pytest.mark.slow
def test_workers_give_the_same_answers_and_store_the_tokens(model, data, tmp_path):
    alone = zero_shot(model, data, tmp_path / "alone")
    options = replace(data, store=tmp_path / "store")
    shared = zero_shot(model, options, tmp_path / "run", cluster=ClusterOptions(workers=1))
    assert shared.columns["confidence"] == pytest.approx(alone.columns["confidence"], abs=1e-5)
    store = open_store(options.store)
    assert [store[name].clips() for name in store.features()] == [sorted(CLIPS)] * 2


def test_evaluate_and_report_take_a_run_and_its_blind_baseline(model, data, tmp_path, capsys):
    command = ["zero-shot", str(model), "--dataset", "custom"]
    command += ["--annotations", str(data.annotations)]
    seeing = ["--clips", str(tmp_path / "clips"), "--frame-count", "2", "--rotate"]
    assert main([*command, *seeing, "--out", str(tmp_path / "runs/seeing")]) == 0
    assert main([*command, "--blind", "--out", str(tmp_path / "runs/blind")]) == 0
    capsys.readouterr()

    shutil.rmtree(tmp_path / "clips")
    answers = tmp_path / "answers.csv"
    assert (
        main(["evaluate", str(tmp_path / "runs/seeing"), "--answers", str(answers), "--json"]) == 0
    )
    rows = list(csv.DictReader(answers.read_text("utf-8-sig").splitlines()))
    right = [row["prediction"] == "a dog" for row in rows]
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(sum(right) / 6)

    table = tmp_path / "table.csv"
    assert main(["report", str(tmp_path / "runs"), "--csv", str(table)]) == 0
    assert "zero-shot (2 frames, letters, rotated)" in table.read_text()
    assert "zero-shot (blind, letters)" in table.read_text()


def test_a_directory_of_numbered_images_can_be_the_clips(model, data, tmp_path):
    write_table(data.annotations / "val.csv", create_choice_rows(["frame_0002"], ["Who?"]))
    result = zero_shot(model, replace(data, clips=(GOOD / "frames_png",)), tmp_path / "run")
    expected = PlainModel(model).choose(GOOD / "frames_png/frame_0002.png", 1, "Who?", CHOICES)
    assert result.columns["confidence"] == pytest.approx([expected.max()], abs=1e-4)
    assert Run.open(tmp_path / "run").record.label.endswith("(images, letters)")


def test_evaluate_answers_a_new_split_and_keeps_other_data_apart(model, data, tmp_path):
    write_table(data.annotations / "test.csv", create_choice_rows(["two"], ["Where?"]))
    zero_shot(model, data, tmp_path / "run")
    expected = PlainModel(model).choose(tmp_path / "clips/two.mp4", 2, "Where?", CHOICES)
    tested = evaluate_zero_shot(tmp_path / "run", "test")
    assert tested.columns["confidence"] == pytest.approx([expected.max()], abs=1e-4)

    (other := tmp_path / "other").mkdir()
    write_table(other / "val.csv", create_choice_rows(["one"], ["When?"]))
    assert evaluate_zero_shot(tmp_path / "run", annotations=other).scores["questions"] == 1
    assert Run.open(tmp_path / "run").read_json("results-val")["scores"]["questions"] == 6


def test_submit_answers_the_splits_that_the_leaderboard_takes(model, tmp_path):
    write_dataset(tmp_path, {"train": 1, "val": 1, "test": 1})
    options = ZeroShotOptions(dataset="tvqa", annotations=tmp_path / "annotations", blind=True)
    answered = zero_shot(model, options, tmp_path / "run").predictions
    command = ["submit", str(tmp_path / "run"), "--out", str(tmp_path / "entry.zip")]
    assert main([*command, "--model-name", "m", "--author", "a"]) == 0
    with zipfile.ZipFile(tmp_path / "entry.zip") as archive:
        assert json.loads(archive.read("prediction_val.json")) == answered
        tested = json.loads(archive.read("prediction_test_public.json"))
    assert tested == evaluate_zero_shot(tmp_path / "run", "test").predictions


def test_each_question_gets_its_own_span_and_subtitles(model, data, tmp_path):
    rows = [
        *create_choice_rows(["one"], ["Who?"], start=0, end=0.5),
        *create_choice_rows(["one"], ["Who?"], start=1, end=1.5),
        *create_choice_rows(["two"], ["Who?"], start=100, end=200),
    ]
    write_table(data.annotations / "val.csv", rows)
    (data.annotations / "subtitles").mkdir()
    (data.annotations / "subtitles/one.srt").write_text("1\n00:00:00,100 --> 00:00:01,400\nHi\n")
    result = zero_shot(model, data, tmp_path / "run")
    plain = PlainModel(model)
    speech = "What is said in the video:\nHi\n\n"
    expected = [
        plain.choose(tmp_path / "clips/one.mp4", 2, "Who?", CHOICES, speech, (0, 0.5)).max(),
        plain.choose(tmp_path / "clips/one.mp4", 2, "Who?", CHOICES, speech, (1, 1.5)).max(),
        plain.choose(tmp_path / "clips/two.mp4", 2, "Who?", CHOICES).max(),
    ]
    assert result.columns["confidence"] == pytest.approx(expected, abs=1e-4)
    assert result.scores["adjustments"] == {"without any subtitles": 1, SPAN_OUTSIDE: 1}


def test_a_reply_that_names_no_choice_is_wrong_and_counted(model, data, script_replies, tmp_path):
    script_replies(model, lambda prompt: "Hmm")
    rows = [
        row | {"answer": CHOICES[-1]} for row in create_choice_rows()
    ]  # where index -1 would point
    write_table(data.annotations / "val.csv", rows)
    result = zero_shot(model, replace(data, scoring="reply", max_new_tokens=5), tmp_path / "run")
    assert result.scores["accuracy"] == 0
    assert result.scores["adjustments"][UNPARSED] == 6
    assert all(label.startswith("(not parsed)") for label in result.columns["shown"])


def test_open_answers_are_scored_by_the_datasets_metric(model, data, tmp_path, monkeypatch):
    replies = {"one": "The Dog.\nIt barks.", "two": "cat", "three": ""}

    def predict(self, questions, source):
        return [Prediction(text=replies[question.clip]) for question in questions]

    monkeypatch.setattr(GenerativePredictor, "predict", predict)
    rows = [{"clip": clip, "question": "Who?", "answer": "dog"} for clip in replies]
    write_table(data.annotations / "val.csv", rows)
    result = zero_shot(model, data, tmp_path / "run")
    assert result.columns["marks"][""] == [1, 0, 0]
    assert result.scores["adjustments"] == {UNPARSED: 1}


def test_a_corrupt_clip_stops_the_score_and_loses_no_reply(model, data, predicted_clips, tmp_path):
    (tmp_path / "clips/one.mp4").write_text("not a video")
    with pytest.raises(AbortedError, match=r"2 of 6 questions failed: one .*one\.mp4"):
        zero_shot(model, data, tmp_path / "run")
    assert not Run.open(tmp_path / "run").has_json("results-val")
    predicted_clips.clear()
    scores = zero_shot(model, replace(data, skip_missing=True), tmp_path / "run").scores
    assert (scores["questions"], scores["skipped"]) == (4, 2)
    assert set(predicted_clips) == {"one"}


def test_a_larger_sample_holds_the_smaller_one(model, data, predicted_clips, tmp_path):
    small = zero_shot(model, replace(data, sample=2), tmp_path / "run")
    large = zero_shot(model, replace(data, sample=4), tmp_path / "run")
    assert set(small.columns["id"]) < set(large.columns["id"])
    assert len(predicted_clips) == 4
    assert large.scores["adjustments"] == {"more were left out of the sample": 2}
    assert zero_shot(model, replace(data, sample=2), tmp_path / "run").columns == small.columns
    assert Run.open(tmp_path / "run").read_json("results-val")["scores"] == large.scores


def test_data_may_move_but_other_data_needs_another_run(model, data, predicted_clips, tmp_path):
    first = zero_shot(model, data, tmp_path / "run")
    moved = replace(data, clips=(shutil.copytree(tmp_path / "clips", tmp_path / "copy"),))
    assert zero_shot(model, moved, tmp_path / "run").columns == first.columns
    assert len(predicted_clips) == 6

    shutil.copy(GOOD / "hevc.mp4", tmp_path / "clips/one.mp4")
    (other := tmp_path / "other").mkdir()
    write_table(other / "val.csv", create_choice_rows(questions=["When?"]))
    for options in (data, replace(moved, annotations=other)):
        with pytest.raises(ReelqaError, match="run holds val results"):
            zero_shot(model, options, tmp_path / "run")
    assert Run.open(tmp_path / "run").read_json("results-val")["scores"] == first.scores


@pytest.mark.parametrize(
    ("rows", "change", "message"),
    [
        (create_choice_rows(questions=["Who?", "why " * 600]), {}, "why why.* 512"),
        (create_choice_rows(), {"frame_count": 60}, "512.*--frame-count"),
        (create_choice_rows(["one", "four"]), {}, ": four "),
        (create_choice_rows(start=300, end=400), {}, "3 of 3 .*--no-timestamps"),
        (create_choice_rows(), {"prompt": "{question}"}, "--prompt.*{choices}"),
        (create_choice_rows(), {"processor_options": ("sise=1",)}, "sise"),
        (create_choice_rows(), {"captions": ("a cat=fur",)}, "--captions"),
    ],
)
def test_bad_input_is_refused_before_the_run(
    rows, change, message, model, data, predicted_clips, tmp_path
):
    write_table(data.annotations / "val.csv", rows)
    with pytest.raises(ReelqaError, match=message):
        zero_shot(model, replace(data, **change), tmp_path / "run")
    assert not predicted_clips
    assert not (tmp_path / "run").exists()


def test_a_model_too_large_for_memory_is_refused_by_its_config(
    model, data, tmp_path, monkeypatch, without_gpu
):
    (directory := tmp_path / "model").mkdir()
    shutil.copy(model / "config.json", directory)
    needed = 1.2 * (model / "model.safetensors").stat().st_size
    monkeypatch.setattr(model_memory, "get_free_bytes", lambda device: 1.5 * needed)
    with pytest.raises(ReelqaError, match=r"bfloat16.*--workers than 2"):
        zero_shot(directory, data, tmp_path / "run", cluster=ClusterOptions(workers=2))


def test_a_models_own_code_never_runs(model, data, tmp_path):
    directory = shutil.copytree(model, tmp_path / "model")
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    update_json(directory / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(ReelqaError, match=r"model .* transformers"):
        zero_shot(directory, data, tmp_path / "run")
    assert not (tmp_path / "ran").exists()
