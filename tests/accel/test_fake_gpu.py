"""A training step of every model on tensors that have a device and a shape, but no values.

Mixing devices raises, and so does anything that needs a value, which would make a host wait.
autograd will not run on CUDA without a driver, so the backward pass uses the meta device, on which
the models take the same routes.
"""

from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from reelqa import fusion
from reelqa.models import MODELS, DataSummary, ModelConfig, build
from reelqa.models.conformance import _SYNTHETIC_STREAMS, _WORDS, _create_synthetic_example
from reelqa.models.packed_lstm import LSTM
from reelqa.streams.batch import collate
from reelqa.train.checkpoints import TrainingState
from reelqa.train.config import TrainingPlan

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:CCA on no more rows", "ignore:Accessing the data")

STEPS = [
    *[(name, None, task) for name, kind in MODELS.items() for task in kind.tasks],
    *[("tvqa", name, "choice") for name in ("dcca", "mcb", "mfh", "blocktucker", "block")],
]


class ForbidSynchronization(TorchDispatchMode):
    """Fails on the calls that wait for a GPU although a fake tensor lets them pass."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert function.overloadpacket not in (aten._linalg_svd, aten._linalg_check_errors)
        if function is aten._to_copy.default and "device" in kwargs:
            to_host = kwargs["device"].type == "cpu"
            assert args[0].is_cpu or not to_host, "a copy to the host"
            assert to_host or not args[0].is_cpu or kwargs.get("non_blocking"), "a blocking copy"
        if function is aten.index.Tensor and not args[0].is_cpu:
            assert not any(i is not None and i.is_cpu for i in args[1]), "an index on the host"
        return function(*args, **kwargs)


def run_fake_cudnn_lstm(layer, packed, state=None):
    """Results of the right shapes from every operand. torch's own reads the sizes' values."""
    assert packed.batch_sizes.is_cpu
    outputs = []
    for input_weight, hidden_weight, input_bias, state_bias in layer.all_weights:
        gates = packed.data @ input_weight.T + input_bias + state_bias
        outputs.append(gates @ hidden_weight)
    cells = outputs[0][None, : layer.sequences] + sum(state or ())
    return packed._replace(data=torch.cat(outputs, 1)), (cells, cells)


def use_fake_tensors():
    return FakeTensorMode(allow_non_fake_inputs=True)


@pytest.fixture(autouse=True)
def _patch_lstm_and_autocast(monkeypatch):
    recur = LSTM._run_recurrence

    def record_sizes(layer, terms, candidates, sizes, start):
        layer.sequences = sizes[0]
        return recur(layer, terms, candidates, sizes, start)

    monkeypatch.setattr(LSTM, "_run_recurrence", record_sizes)
    monkeypatch.setattr(nn.LSTM, "forward", run_fake_cudnn_lstm)
    monkeypatch.setattr(nn.LSTM, "flatten_parameters", lambda _: None)
    autocast = torch.autocast  # which does not know the meta device
    monkeypatch.setattr(torch, "autocast", lambda _, enabled: autocast("cpu", enabled=enabled))


def make_model_and_batch(name, operator, task, device):
    kind = MODELS[name]
    streams = {key: _SYNTHETIC_STREAMS[key] for key in kind.default_streams(_SYNTHETIC_STREAMS, {})}
    data = DataSummary(family="", task=task, questions=100, clips=10, streams=streams)
    config = ModelConfig(
        model=name,
        options=kind.default_options(data),
        fusion=operator or kind.plain_fusions[0],
        fusion_options={"hidden_dim": 40, "dropout": 0.2} if operator in fusion.OPERATORS else {},
        streams=streams,
        task=task,
        classes=4 if task == "word" else 0,
        vocabulary_size=_WORDS,
    )
    rng = np.random.default_rng(0)
    examples = [_create_synthetic_example(config, kind, length, rng) for length in (2, 3)]
    with torch.device(device):
        model = build(config)
    return model, collate(examples)


@pytest.mark.parametrize("device", ["cuda", "meta"])
@pytest.mark.parametrize(("name", "operator", "task"), STEPS)
@pytest.mark.slow
def test_a_step_stays_on_its_device_and_never_waits(name, operator, task, device):
    with use_fake_tensors():
        model, batch = make_model_and_batch(name, operator, task, device)
        with ForbidSynchronization():
            batch = batch.to(device)
            loss = model.losses(model(batch), batch).sum()
            if device == "meta":
                loss.backward()
    assert loss.device.type == device


@pytest.mark.parametrize("optimizer", ["radam", "adam", "adamw"])
def test_an_update_under_the_loss_scaler_never_waits(optimizer, monkeypatch):
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    numbers = dict.fromkeys((field.name for field in fields(TrainingPlan)), 1)
    plan = TrainingPlan(**numbers | {"optimizer": optimizer, "average_epochs": 0})
    scaler = torch.amp.GradScaler("cuda")
    devices = SimpleNamespace(device=torch.device("cuda", 0), create_loss_scaler=lambda: scaler)
    with use_fake_tensors():
        model = nn.Linear(2, 3, device="cuda")
        model.to = lambda _: model
        state = TrainingState(model, plan, devices, steps_per_epoch=1)
        for weight in model.parameters():
            weight.grad = scaler.scale(torch.ones_like(weight))
        with ForbidSynchronization():
            state.update(measure_gradient=True)
    assert scaler.is_enabled()
    assert len(state.optimizer.state) == 2


@pytest.mark.parametrize("device", ["cuda", "meta"])
@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: x + torch.ones(3), RuntimeError),
        (lambda x: x.sum().item(), DataDependentOutputException),
        (lambda x: x[x > 0], RuntimeError),
        (lambda x: x.cpu(), AssertionError),
        (lambda x: torch.ones(3).to(x.device), AssertionError),
    ],
)
def test_fake_tensors_detect_synchronization(mistake, error, device):
    with use_fake_tensors(), ForbidSynchronization(), pytest.raises(error):
        mistake(torch.ones(3, device=device))
