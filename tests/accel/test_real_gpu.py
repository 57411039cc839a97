"""On a real card: what the stand-ins of `test_fake_gpu` and `test_pretend_gpu` can only suggest."""

import warnings
from contextlib import contextmanager
from dataclasses import fields

import numpy as np
import pytest
import torch

from reelqa.extract.contract import create_probe_inputs
from reelqa.extract.extractor_spec import ExtractorSpec
from reelqa.extract.rows import to_rows
from reelqa.features import EXTRACTORS
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.train.checkpoints import TrainingState
from reelqa.train.config import TrainingPlan
from tests.accel.test_fake_gpu import STEPS, make_model_and_batch
from tests.features import tiny
from tests.features.test_pretend_gpu import MAX_WAITS

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:CCA on no more rows")]


@contextmanager
def record_synchronizations():
    """Yield a list that ends up with the line of each call that made the host wait."""
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for warning in caught:
        if "called a synchronizing" in str(warning.message):
            waits.append(f"{warning.filename}:{warning.lineno}")


def test_a_wait_is_noticed():
    with record_synchronizations() as waits:
        torch.ones(3, device="cuda").sum().item()
    assert len(waits) == 1


@pytest.mark.parametrize("optimizer", ["radam", "adamw"])
@pytest.mark.parametrize(("name", "operator", "task"), STEPS)
def test_a_training_step_never_waits(name, operator, task, optimizer):
    model, batch = make_model_and_batch(name, operator, task, "cpu")
    numbers = dict.fromkeys((field.name for field in fields(TrainingPlan)), 1)
    plan = TrainingPlan(**numbers | {"optimizer": optimizer, "learning_rate": 1e-3})
    devices = DistributedContext("auto")
    state = TrainingState(model, plan, devices, steps_per_epoch=1)

    def step():
        on_card = batch.to(devices.device)
        with devices.autocast():
            loss = model.losses(model(on_card), on_card).mean()
        state.scaler.scale(loss).backward()
        state.update(measure_gradient=True)
        return loss

    step()  # the first makes the optimizer's state, and checks the fast paths
    with record_synchronizations() as waits:
        loss = step()
    assert not waits
    assert loss.isfinite()


def resolve_stage(name, directory, checkpoints):
    options = tiny.build_extractor_options(name, directory, checkpoints)
    return ExtractorSpec.resolve(
        name, options, {output: output for output in EXTRACTORS[name].outputs}
    )


@pytest.mark.parametrize(("name", "max_waits"), MAX_WAITS)
def test_a_batch_of_rows_seldom_waits(name, max_waits, checkpoints, tmp_path):
    network = resolve_stage(name, tmp_path, checkpoints).build()
    inputs = create_probe_inputs(network)
    network.compute(inputs)
    with record_synchronizations() as waits:
        network.compute(inputs)
    assert 0 < len(waits) <= max_waits, waits


def compute_first_output(network):
    """The values of every row of made-up input, as (rows, width)."""
    inputs = create_probe_inputs(network)
    output = network.outputs[0]
    computed = network.compute(inputs)
    if network.source == "text":
        return np.concatenate(computed[output])
    return to_rows(computed, output, network.layouts[output], [0] * len(inputs))["values"]


@pytest.mark.parametrize(
    "name", ["timm", "image-encoder", "c3d", "video-encoder", "frcnn", "bert", "joint"]
)
def test_half_precision_rows_are_those_of_the_cpu(name, checkpoints, tmp_path, monkeypatch):
    stage = resolve_stage(name, tmp_path, checkpoints)
    on_card = stage.build()
    monkeypatch.setattr("reelqa.accel.default_device", lambda: torch.device("cpu"))
    on_cpu = stage.build()
    assert (on_card.device.type, on_cpu.device.type) == ("cuda", "cpu")
    actual, expected = (
        torch.tensor(compute_first_output(network)) for network in (on_card, on_cpu)
    )
    assert torch.cosine_similarity(actual, expected).min() >= 0.999
