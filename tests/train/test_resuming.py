import json
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.models import Model
from reelqa.runs.run import Run
from reelqa.store import Layout
from reelqa.train import train
from tests.support import assert_same_weights, build_arguments, start_python, store_rows, wait_until


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_weights(signal_number, tiny, tmp_path):
    options = replace(tiny, fusion="mlb", fusion_dim=16, epochs=6, patience=6, batch_size=4)
    broken = tmp_path / "broken"
    arguments = build_arguments(replace(options, checkpoint_seconds=0), broken)
    process = start_python("-m", "reelqa", *arguments)
    wait_until(lambda: (broken / "best.safetensors").exists())
    process.send_signal(signal_number)
    assert process.wait() == (130 if signal_number == signal.SIGTERM else -signal_number)
    assert Run.open(broken).record.status == "training"
    runs = [train(options, directory) for directory in (broken, tmp_path / "whole")]
    assert_same_weights(*(run.checkpoint for run in runs))
    assert_same_weights(*(run.best_weights for run in runs))
    assert runs[0].record.history == runs[1].record.history


@pytest.mark.parametrize(
    ("original", "changes", "pattern"),
    [
        ({}, {"seed": 1}, "seed was 0 and is now 1"),
        ({}, {"model": "hme"}, "model was 'tvqa' and is now 'hme'"),
        ({"fusion": "dcca"}, {"accumulate": 2}, "accumulate was 1 and is now 2"),
        ({"epochs": 2}, {"epochs": 1}, "past epoch 1"),
    ],
)
def test_resuming_with_other_options_is_refused(original, changes, pattern, tiny, tmp_path):
    options = replace(tiny, **original)
    run = train(options, tmp_path / "run")
    with pytest.raises(ReelqaError, match=pattern):
        train(replace(options, **changes), run.path)


def test_resuming_on_other_features_is_refused(tiny, tmp_path):
    run = train(tiny, tmp_path / "run")
    store_rows(tiny.store, "frames", Layout.dense(8), {"val0": {"values": np.ones((45, 8))}})
    with pytest.raises(ReelqaError, match=r"frames data\.val was"):
        train(tiny, run.path)


def test_a_directory_with_other_files_is_refused(tiny):
    with pytest.raises(ReelqaError, match="is not a run"):
        train(tiny, tiny.annotations)


def test_repeating_a_finished_run_keeps_its_checkpoint(custom, tmp_path):
    options = replace(custom, tag_all_cues=True)  # unused without cues, so it is not recorded
    expected = train(options, tmp_path / "run").checkpoint.read_bytes()
    assert train(options, tmp_path / "run").checkpoint.read_bytes() == expected


def test_more_epochs_extend_a_finished_run(custom, tmp_path):
    run = train(custom, tmp_path / "run")
    assert len(train(replace(custom, epochs=2), run.path).record.history) == 2


@pytest.mark.parametrize(("key", "value"), [("status", "lost"), ("data", []), ("options", None)])
def test_a_corrupt_record_is_refused_by_key(key, value, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 3, "options": {}, key: value}))
    with pytest.raises(ReelqaError, match=rf"run\.json: {key}"):
        Run.open(tmp_path)


def test_early_stopping_and_test_cancellations_play_no_part(tiny, tmp_path):
    (tiny.annotations / "tvqa_test_public.jsonl").write_text("not even JSON")
    run = train(replace(tiny, epochs=50, patience=2, learning_rate=1e-12), tmp_path / "run")
    assert [point["epoch"] for point in run.record.history] == [1, 2, 3]
    with pytest.raises(ReelqaError, match="has trained past epoch 2"):
        train(replace(run.options, patience=1), run.path)


@pytest.mark.parametrize(("model", "patience"), [("tvqa", 75), ("hme", 10)])
def test_default_patience_outlasts_radams_start(model, patience, tiny, tmp_path):
    assert train(replace(tiny, model=model), tmp_path / "run").options.patience == patience


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(tiny, tmp_path, monkeypatch):
    before = train(tiny, out := tmp_path / "run").checkpoint.read_bytes()
    monkeypatch.setattr(Model, "losses", lambda _, result, batch: result.scores[:, 0] * torch.nan)
    assert main(build_arguments(replace(tiny, epochs=2), out)) == 1
    assert Run.open(out).record.status == "diverged"
    assert Run.open(out).checkpoint.read_bytes() == before


def test_gradients_that_are_never_finite_stop_a_scaled_run(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "losses", lambda _, result, batch: (0 * result.scores[:, 0]).sqrt())
    monkeypatch.setattr(
        DistributedContext, "create_loss_scaler", lambda d: torch.amp.GradScaler(d.device.type)
    )
    with pytest.raises(ReelqaError, match="stopped being finite"):
        train(replace(tiny, batch_size=1), tmp_path / "run")


def test_a_run_without_its_checkpoint_never_restarts_over_its_weights(custom, tmp_path):
    run = train(replace(custom, epochs=2), tmp_path / "run")
    run.checkpoint.unlink()
    before = {path: path.read_bytes() for path in run.path.glob("*.*")}
    assert train(replace(custom, epochs=2), run.path).record.val == run.record.val
    with pytest.raises(ReelqaError, match=r"has lost last\.safetensors.*--init-from"):
        train(replace(custom, epochs=3), run.path)
    assert {path: path.read_bytes() for path in before} == before


def test_an_option_that_the_run_predates_orphans_it_only_if_it_is_set(custom, tmp_path):
    run = train(custom, tmp_path / "run")
    stored_options = run.record.to_json()["options"]
    del stored_options["clip_norm"]
    stored_options["model_options"].remove("hidden_scorer=false")
    run.update_record(options=stored_options)
    run.save()
    with pytest.raises(ReelqaError, match="clip_norm was None and is now 1"):
        train(replace(custom, epochs=2, clip_norm=1), run.path)
    assert len(train(replace(custom, epochs=2), run.path).record.history) == 2


def test_every_control_resumes_to_the_same_weights(tiny, tmp_path, without_gpu):
    controls = {"optimizer": "adamw", "schedule": "cosine", "warmup_epochs": 0.5, "clip_norm": 0.1}
    options = replace(
        tiny, epochs=3, label_smoothing=0.1, average_epochs=1, keep="last", **controls
    )
    cancellations = iter([False] * 5 + [True])
    with pytest.raises(KeyboardInterrupt):
        train(options, tmp_path / "broken", cancelled=lambda: next(cancellations))
    with pytest.raises(ReelqaError, match="epochs was 3 and is now 4"):
        train(replace(options, epochs=4), tmp_path / "broken")
    broken, whole = (train(options, tmp_path / name) for name in ("broken", "whole"))
    assert_same_weights(broken.checkpoint, whole.checkpoint)
    assert_same_weights(broken.best_weights, whole.best_weights)
    assert whole.record.best["epoch"] == 3
