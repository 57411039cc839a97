"""A fine-tuned run, through the commands that every run has."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file

from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.cluster import ClusterOptions
from reelqa.experiments.report import build_report, to_terminal
from reelqa.experiments.sweep.grid import Grid
from reelqa.experiments.sweep.runner import run_sweep
from reelqa.experiments.zero_shot import ZeroShotOptions, zero_shot
from reelqa.features.prompt_prefix import PromptPrefix
from reelqa.features.segments import VideoSegment
from reelqa.inference.generative import GenerativePredictor
from reelqa.inference.trained import fine_tuned
from reelqa.runs.run import Run
from reelqa.train import evaluate, train
from reelqa.workflows.ask import ask
from tests.inference.conftest import write_subtitles, write_table
from tests.inference.test_frame_selection import get_expected_times, workspace  # noqa: F401
from tests.inference.tiny_chat import PlainModel
from tests.support import assert_same_weights, build_arguments
from tests.train.fine_tuning_data import (
    QUESTIONS,
    WORDS,
    create_options,
    create_row,
    save_learnable_model,
)
from tests.train.test_processes import run_in_two_processes

INSTRUCTION = "\nAnswer with a single word or phrase."


@pytest.fixture
def options(run):
    """The data of `run`, whose visual tokens are stored already."""
    return replace(run.options, epochs=2, batch_size=4, warmup_epochs=0.5, max_new_tokens=2)


@pytest.fixture
def editable(learnable_model, tmp_path):
    return create_options(tmp_path, learnable_model, epochs=1, max_new_tokens=2)


@pytest.fixture(scope="module")
def learnable_model(tmp_path_factory):
    return save_learnable_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def run(learnable_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fine_tuned")
    settings = {"epochs": 12, "batch_size": 3, "learning_rate": 0.005}
    options = create_options(directory, learnable_model, **settings)
    assert main(build_arguments(options, directory / "run")) == 0
    return Run.open(directory / "run")


def forbid_decoding(monkeypatch):
    def fail(*arguments, **keywords):
        raise AssertionError("a clip was decoded")

    monkeypatch.setattr(VideoSegment, "read_frames", fail)


def test_the_model_learns_answers_from_the_frames(run):
    assert run.record.history[0]["accuracy"] < 0.5
    assert run.record.val["accuracy"] == 1


def test_a_checkpoint_holds_only_the_adapter_and_its_optimizer(run):
    names = [name for name in load_file(run.checkpoint) if not name.startswith("optimizer/")]
    assert len(names) == 2 * 2 * 7  # two layers, with two matrices for each of seven projections
    assert all("language_model" in name and "lora_" in name for name in names)


@pytest.mark.parametrize("layout", ["peft", "merged"])
def test_exported_weights_give_the_same_replies_in_plain_transformers(run, layout, tmp_path):
    assert main(["export", str(run.path), "--layout", layout, "--out", str(tmp_path / "out")]) == 0
    plain = PlainModel(tmp_path / "out" if layout == "merged" else run.options.model)
    if layout == "peft":
        plain.model = peft.PeftModel.from_pretrained(plain.model, tmp_path / "out")
    columns = evaluate(run.path, "test").columns
    replies = [
        plain.generate(run.options.clips[0] / f"{clip}.mp4", 2, question + INSTRUCTION, 16)[0]
        for clip, question in zip(columns["clip"], columns["question"], strict=True)
    ]
    assert replies == columns["prediction"]
    assert len(set(replies)) > 1


def test_export_refuses_a_layout_of_stores_for_a_run(run, tmp_path, capsys):
    assert main(["export", str(run.path), "--layout", "npy", "--out", str(tmp_path / "out")]) == 2
    assert "peft" in capsys.readouterr().err


def test_ask_uses_the_adapter_and_its_prompt(run):
    prediction = ask(run.path, run.options.clips[0] / "two.mp4", QUESTIONS["val"][0])
    assert prediction.answer == WORDS["two"]


def test_zero_shot_shares_the_tokens_and_the_report(run, tmp_path):
    options = run.options
    features = sorted(options.store.iterdir())
    shared = {name: getattr(options, name) for name in ("dataset", "annotations", "clips", "store")}
    zero_shot(options.model, ZeroShotOptions(**shared, frame_count=2), tmp_path / "untrained")
    assert sorted(options.store.iterdir()) == features
    report = to_terminal(build_report([run.path, tmp_path / "untrained"], split="val"))
    assert "fine-tuned" in report
    assert "zero-shot" in report


def test_a_stopped_run_resumes_to_the_same_adapter(options, tmp_path):
    options = replace(options, average_epochs=1, model_options=("lora_dropout=0.1",))
    unbroken = train(options, tmp_path / "unbroken")
    calls = iter(range(100))
    with pytest.raises(KeyboardInterrupt):
        train(options, tmp_path / "stopped", cancelled=lambda: next(calls) == 3)
    resumed = train(options, tmp_path / "stopped")
    assert_same_weights(unbroken.checkpoint, resumed.checkpoint)
    assert resumed.record.history == unbroken.record.history


@pytest.mark.slow
def test_accumulation_and_two_processes_take_the_same_steps(options, tmp_path, without_gpu):
    options = replace(options, batch_size=8, accumulate=2, epochs=1)
    run_in_two_processes(build_arguments(options, tmp_path / "shared"))
    single = train(replace(options, accumulate=1), tmp_path / "single")
    # Adam divides by a gradient's size, which magnifies the rounding of small ones.
    assert_same_weights(single.best_weights, Run.open(tmp_path / "shared").best_weights, 1e-4)


def test_a_stopped_evaluation_asks_only_the_remaining_questions(options, tmp_path, monkeypatch):
    run = train(replace(options, epochs=1), tmp_path / "run")
    expected = evaluate(shutil.copytree(run.path, tmp_path / "unbroken"), "test")
    predict = GenerativePredictor.predict
    asked_ids = []
    interruptions = iter([False, True])

    def predict_or_interrupt(predictor, questions, source):
        if next(interruptions, False):
            raise KeyboardInterrupt
        asked_ids.extend(question.id for question in questions)
        return predict(predictor, questions, source)

    monkeypatch.setattr(fine_tuned, "_SEGMENTS_PER_CALL", 1)
    monkeypatch.setattr(GenerativePredictor, "predict", predict_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        evaluate(run.path, "test")
    assert asked_ids
    assert evaluate(run.path, "test").predictions == expected.predictions
    assert sorted(asked_ids) == sorted(expected.columns["id"])


def test_replies_of_earlier_weights_are_not_reused(run, options, tmp_path):
    other = train(replace(options, epochs=1, learning_rate=1e-9), tmp_path / "other")
    assert other.record.val["accuracy"] < evaluate(run.path).scores["accuracy"]
    for cache_path in run.path.glob("replies*"):
        shutil.copy(cache_path, other.path)
    assert evaluate(other.path).scores["accuracy"] == other.record.val["accuracy"]


@pytest.mark.slow
def test_two_processes_print_one_evaluation(run, tmp_path, without_gpu):
    ignore_replies = shutil.ignore_patterns("replies*")
    run_path = shutil.copytree(run.path, tmp_path / "run", ignore=ignore_replies)
    output = run_in_two_processes(["evaluate", str(run_path), "--json"])
    (line,) = (line for line in output.splitlines() if line.startswith("{"))
    assert json.loads(line)["accuracy"] == run.record.val["accuracy"]


def test_stored_tokens_replace_deleted_clips(editable, tmp_path, monkeypatch):
    expected = train(editable, tmp_path / "first")
    shutil.rmtree(editable.clips[0])
    forbid_decoding(monkeypatch)
    actual = train(replace(editable, clips=()), tmp_path / "second")
    assert_same_weights(expected.best_weights, actual.best_weights)


def test_tokens_of_another_clip_with_the_same_name_are_not_read(options, tmp_path):
    clips = shutil.copytree(options.clips[0], tmp_path / "clips")
    shutil.copy(clips / "two.mp4", clips / "one.mp4")
    with pytest.raises(ReelqaError, match="'one'"):
        train(replace(options, clips=(clips,)), tmp_path / "run")


def test_changed_weights_are_refused(run, tmp_path):
    model = shutil.copytree(run.options.model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"note": 1}))
    run = Run.open(shutil.copytree(run.path, tmp_path / "run"))
    run.update_record(options=run.record.option_values | {"model": str(model)})
    run.save()
    with pytest.raises(ReelqaError, match="has changed"):
        evaluate(run.path, "test")


@pytest.mark.parametrize("task", ["choice", "count"])
def test_other_tasks_are_learned(options, task, tmp_path):
    annotations = create_options(tmp_path, options.model, task).annotations
    dataset = "tests.train.fine_tuning_data:Counts" if task == "count" else "custom"
    options = replace(options, dataset=dataset, annotations=annotations, epochs=4)
    run = train(options, tmp_path / "run")
    assert run.record.task == task
    assert run.record.history[-1]["loss"] < run.record.history[0]["loss"] / 2


def test_spans_and_speech_reach_the_prompt(editable, tmp_path, monkeypatch):
    rows = [create_row("word", clip, "What?") | {"start": 0, "end": 1} for clip in WORDS]
    write_table(editable.annotations / "train.csv", [*rows, rows[0] | {"start": 900, "end": 901}])
    write_subtitles(editable.annotations / "subtitles/one.srt", "Open the window")
    prompts = []
    original = PromptPrefix.encode_prompt

    def record_prompt(prefix, chat_format, text):
        if torch.is_grad_enabled():
            prompts.append((text, max(prefix.frame_times, default=0)))
        return original(prefix, chat_format, text)

    monkeypatch.setattr(PromptPrefix, "encode_prompt", record_prompt)
    run = train(editable, tmp_path / "run")
    assert any("Open the window" in text and "What?" in text and end < 1 for text, end in prompts)
    assert run.record.route["is_packed"]
    assert 1 in run.record.adjustments.values()


def test_query_selection_gives_each_question_its_frames(options, workspace, tmp_path):  # noqa: F811
    for split, question in {"train": "who opens", "val": "a man"}.items():
        write_table(
            tmp_path / f"{split}.csv", [{"clip": "long", "question": question, "answer": "x"}]
        )
    changes = {"annotations": tmp_path, "clips": (), "store": workspace / "store", "epochs": 1}
    run = train(replace(options, frame_selection="query", **changes), tmp_path / "run")
    expected = get_expected_times(workspace, "a man")
    assert run.record.route["is_packed"]
    assert run.read_json("results-val")["frame_times"] == [expected]
    assert list(ask(run.path, workspace / "long.mp4", "a man").frame_times) == expected


def test_a_blind_run_needs_no_store(options, tmp_path):
    blind = replace(options, blind=True, store=None, clips=(), frame_count=None, epochs=1)
    assert train(blind, tmp_path / "run").record.route["is_packed"]


def test_a_corrupt_clip_is_refused_or_skipped(editable, tmp_path):
    (editable.clips[0] / "two.mp4").write_bytes(b"not a video")
    with pytest.raises(ReelqaError, match=r"two.*--skip-missing"):
        train(editable, tmp_path / "run")
    run = train(replace(editable, skip_missing=True), tmp_path / "run")
    assert run.record.data["train"]["skipped"] == len(QUESTIONS["train"])
    assert evaluate(run.path).scores["accuracy"] == run.record.val["accuracy"]


@pytest.mark.parametrize("column", ["question", "answer"])
def test_a_long_example_is_refused_before_any_weights_load(editable, column, tmp_path, monkeypatch):
    rows = [create_row("word", clip, "What?") for clip in WORDS]
    rows[1][column] = "zq " * 400
    write_table(editable.annotations / "train.csv", rows)
    monkeypatch.delattr(GenerativePredictor, "_extractor")
    with pytest.raises(ReelqaError, match="--frame-count"):
        train(editable, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_scoring_the_training_questions_as_a_test_is_refused(run, tmp_path):
    annotations = shutil.copytree(run.options.annotations, tmp_path / "qa")
    shutil.copy(annotations / "train.csv", annotations / "test.csv")
    with pytest.raises(ReelqaError, match="train"):
        evaluate(run.path, "test", annotations=annotations)


def test_init_from_starts_at_another_adapter(run, tmp_path):
    options = replace(run.options, init_from=run.path, epochs=1, learning_rate=1e-6)
    assert train(options, tmp_path / "run").record.val["accuracy"] == 1
    with pytest.raises(ReelqaError, match="lora_rank"):
        train(replace(options, model_options=("lora_rank=2",)), tmp_path / "other")


def test_a_sweep_over_ranks_finishes_and_resumes(options, tmp_path):
    options = replace(options, epochs=1, model_options=("lora_rank=2,4",))
    arguments = (
        options,
        Grid(seeds=(0,), probe=False),
        tmp_path / "sweep",
        ClusterOptions(workers=0),
    )
    assert run_sweep(*arguments) == {}
    results = {path: path.stat().st_mtime_ns for path in tmp_path.glob("sweep/*/results-test.json")}
    assert len(results) == 2
    assert run_sweep(*arguments) == {}
    assert results == {path: path.stat().st_mtime_ns for path in results}
