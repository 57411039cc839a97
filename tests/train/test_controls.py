"""The schedule, clipping, smoothing, averaging and logs, each against torch's own or a formula."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional
from torch.testing import assert_close

from reelqa import ReelqaError
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.streams.batch import Batch
from reelqa.tasks import TASKS
from reelqa.train import evaluate, train
from reelqa.train.checkpoints import TrainingState
from reelqa.train.config import TrainingPlan
from tests.support import create_resolved_inputs


def test_the_logged_rates_follow_the_schedule(custom, tmp_path):
    controls = {"schedule": "cosine", "warmup_epochs": 2, "learning_rate": 0.1}
    run = train(replace(custom, epochs=6, **controls), tmp_path / "run")  # one step an epoch
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    falling = [0.05 * (1 + math.cos(math.pi * step / 4)) for step in range(4)]
    rates = [event.value for event in events.Scalars("train/learning_rate")]
    assert rates == pytest.approx([0.05, 0.1, *falling])
    for name in ("train/gradient_norm", "train/questions_per_second", "train/loss"):
        assert all(event.value > 0 for event in events.Scalars(name))


def test_trackers_can_be_disabled(custom, tmp_path):
    run = train(replace(custom, trackers=("none",)), tmp_path / "run")
    assert not (run.path / "tensorboard").exists()


@pytest.mark.parametrize(
    ("name", "pattern"), [("tensorbored", "tensorbored.*wandb"), ("comet_ml", "install comet_ml")]
)
def test_an_unavailable_tracker_is_refused_before_any_work(name, pattern, custom, tmp_path):
    with pytest.raises(ReelqaError, match=pattern):
        train(replace(custom, trackers=(name,)), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_averaged_updates_match_clipped_adamw(custom):
    controls = {"optimizer": "adamw", "weight_decay": 0.5, "clip_norm": 0.3, "average_epochs": 1}
    plan = TrainingPlan.from_options(
        create_resolved_inputs(replace(custom, learning_rate=0.1, **controls)).options
    )
    model, reference = torch.nn.Linear(3, 2, bias=False), torch.nn.Linear(3, 2, bias=False)
    reference.load_state_dict(model.state_dict())
    state = TrainingState(model, plan, DistributedContext(), steps_per_epoch=2)
    optimizer = torch.optim.AdamW(reference.parameters(), 0.1, weight_decay=0.5)
    weights = []
    for scale in (0.01, 5, 0.5):
        x = scale * torch.randn(4, 3)
        model(x.to(model.weight.device)).sum().backward()
        state.update(measure_gradient=False)
        state.progress.step += 1
        optimizer.zero_grad()
        reference(x).sum().backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        optimizer.step()
        weights.append(reference.weight.detach().clone())
    assert_close(model.weight.cpu(), reference.weight)
    assert_close(state.average.weight.cpu(), (weights[0] + weights[1]) / 4 + weights[2] / 2)


def test_the_average_flattens_its_rnn_weights(custom, monkeypatch):
    plan = TrainingPlan.from_options(
        create_resolved_inputs(replace(custom, average_epochs=1)).options
    )
    model = torch.nn.Sequential(torch.nn.LSTM(2, 2))
    flattened = []
    monkeypatch.setattr(torch.nn.LSTM, "flatten_parameters", lambda lstm: flattened.append(lstm))
    state = TrainingState(model, plan, DistributedContext(), steps_per_epoch=1)
    assert state.average[0] in flattened


def test_the_average_is_what_is_kept(custom, tmp_path):
    run = train(replace(custom, epochs=3, average_epochs=3, keep="last"), tmp_path / "run")
    best, last = load_file(run.best_weights), load_file(run.checkpoint)
    assert_close(best, {name: last[f"average/{name}"] for name in best}, atol=0, rtol=0)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_the_loss_is_torchs_over_the_choices_that_are_offered(smoothing):
    scores = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))
    counts, target = [5, 2, 3, 4], torch.tensor([4, 1, -1, 0])
    choice_mask = torch.arange(5) < torch.tensor(counts)[:, None]
    actual = TASKS["choice"].losses(scores, Batch(None, None, {}, target, choice_mask), smoothing)
    options = {"label_smoothing": smoothing, "ignore_index": -1, "reduction": "sum"}
    expected = [
        functional.cross_entropy(row[:count], label, **options)
        for row, count, label in zip(scores, counts, target, strict=True)
    ]
    assert_close(actual, torch.stack(expected))


def test_training_leaves_its_process_as_it_was(custom, tmp_path):
    def capture_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return generators, random.getstate(), torch.get_num_threads(), torch.is_grad_enabled()

    before = capture_state()
    evaluate(train(replace(custom, fusion="mlb", fusion_dim=4), tmp_path / "run").path)
    assert capture_state() == before
