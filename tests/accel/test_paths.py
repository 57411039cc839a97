"""Each fast path against its reference implementation."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from reelqa import accel
from reelqa.accel import nuclear_norm
from reelqa.fusion.layers import apply_signed_root_norm
from reelqa.models.packed_lstm import LSTM
from reelqa.models.packing import Packing
from tests.accel.switch import either_path, force_fast_paths  # noqa: F401

CPU = torch.device("cpu")


def compute_outputs_and_gradients(function, inputs):
    outputs = function()
    total = sum(out.sin().sum() for out in outputs)
    return [*outputs, *torch.autograd.grad(total, inputs)]


def assert_paths_agree(function, inputs):
    fast = compute_outputs_and_gradients(function, inputs)
    with accel.no_fast_paths():
        assert_close(fast, compute_outputs_and_gradients(function, inputs), atol=1e-10, rtol=1e-9)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_products_equal_torchs_to_the_second_derivative():
    x, wide, bias = (torch.randn(s, requires_grad=True) for s in ((9, 3, 10), (13, 17), (13,)))
    results = []
    for linear in (accel.linear, functional.linear):
        with force_fast_paths():
            out = linear(x, wide[:, 2:12], bias)
            first = torch.autograd.grad(out.sin().sum(), [x, wide, bias], create_graph=True)
            second = torch.autograd.grad(first[0].square().sum(), [x, wide])
        results.append([out, *first, *second])
    assert results[0][0].grad_fn.name() == "_OneDNNLinearBackward"
    assert_close(*results, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_the_cpu_lstm_equals_torchs(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    lengths = rng.integers(1, 6, size=rng.integers(1, 5))
    packing = Packing(lengths, CPU)
    candidates = rng.choice([1, 3], size=rng.integers(1, 4))
    terms = [torch.randn(lengths.sum(), count, 2).double().requires_grad_() for count in candidates]
    has_initial_state = seed % 2 == 1
    layer = LSTM(2 * len(terms), 4, bidirectional=not has_initial_state).double()
    state = [
        torch.randn(len(lengths), 3, 4).double().requires_grad_()
        for _ in range(2 * has_initial_state)
    ]
    inputs = [*terms, *state, *layer.parameters()]
    assert_paths_agree(lambda: layer.run(terms, packing, tuple(state) or None), inputs)


def test_the_signed_root_has_one_slope_at_and_near_zero():
    rows = [[0, 1e-20, -1e-13, 1e-9, -2], [0, 0, 0, 0, 0], [1e-30, 0, 0, 0, -1e-31]]
    z = torch.tensor(rows, dtype=torch.float64, requires_grad=True)
    assert_paths_agree(lambda: [apply_signed_root_norm(z)], [z])


@pytest.mark.parametrize("values", [[1, 0.5, 1e-3, 1e-7], [0.9, 0.9, 0.9, 0], [0, 0, 0, 0]])
def test_the_sum_of_singular_values_without_an_svd(values):
    left, right = (torch.linalg.qr(torch.randn(rows, 4).double()).Q for rows in (9, 6))
    values = torch.tensor(values, dtype=torch.float64)
    matrix = (left * values @ right.T).requires_grad_()
    total = nuclear_norm.run(matrix, None)
    total.backward()
    assert_close(total, values.sum(), atol=1e-9, rtol=0)
    assert_close(matrix.grad, left * (values > 0) @ right.T, atol=1e-5, rtol=0)


@pytest.mark.usefixtures("either_path")
def test_the_maximum_over_each_sequence():
    lengths = np.array([2, 5, 1, 3])
    joined = torch.randn(11, 2, 3, requires_grad=True)
    packing = Packing(lengths, CPU)
    actual = compute_outputs_and_gradients(lambda: [packing.max(packing.pack(joined))], [joined])
    sequences = joined.split(lengths.tolist())
    assert_close(
        actual,
        compute_outputs_and_gradients(
            lambda: [torch.stack([x.amax(0) for x in sequences])], [joined]
        ),
    )


@pytest.mark.parametrize(
    "disabled_path", ["winograd", "fused_convolutions", "folding", "allocator"]
)
@pytest.mark.parametrize(
    "shape", [(70, 128, 7, 7), (8, 128, 14, 14), (3, 130, 23, 17), (2, 48, 5, 9, 14), (1, 8, 5, 5)]
)
def test_tuned_convolutions_equal_plain_ones(shape, disabled_path):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            conv = nn.Conv2d if len(shape) == 4 else nn.Conv3d
            self.first, self.second = (conv(shape[1], shape[1], 3, padding=1) for _ in range(2))

        def forward(self, x):
            skip = self.first(x)
            return torch.relu(self.second(torch.relu(self.second(x) + skip)) + x) - skip

    torch.manual_seed(0)
    network, x = Residual(), torch.randn(shape)
    original_x, expected = x.clone(), copy.deepcopy(network)(x)
    with accel.no_fast_paths(disabled_path):
        tuned = accel.tune(network, CPU)
    assert (tuned is network) == (disabled_path == "folding")
    assert (tuned(x) - expected).norm() < 2e-4 * expected.norm()
    assert torch.equal(x, original_x)


class RoundsUnderTF32(nn.Module):
    """Simulates cuDNN, whose rounding under TF32 differs between calls."""

    def forward(self, x):
        return x * get_rounding_error(x)


@torch.fx.wrap
def get_rounding_error(x):
    return 1 if torch.backends.cudnn.conv.fp32_precision == "ieee" else 1 + 0.01 * len(x)


def test_a_rewrite_is_compared_in_full_precision(capsys):
    network = nn.Sequential(nn.Conv2d(3, 4, 1), RoundsUnderTF32())
    assert accel.tune(network, CPU, probe=torch.randn(2, 3, 5, 5)) is not network
    assert torch.backends.cudnn.allow_tf32
    assert capsys.readouterr().err == ""


def test_an_untraceable_network_is_returned_with_a_warning(capsys):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    network = Branching()
    assert accel.tune(network, CPU, probe=torch.randn(2, 3)) is network
    assert "TraceError" in capsys.readouterr().err


def test_a_bug_in_the_rewrite_is_not_hidden_by_the_fallback(monkeypatch):
    assert accel.is_on("folding")
    monkeypatch.setattr("reelqa.accel.tuning.get_only_user", lambda _: {}["missing_key"])
    network = nn.Sequential(nn.Conv2d(3, 4, 1))
    with pytest.raises(KeyError, match="missing_key"):
        accel.tune(network, CPU, probe=torch.randn(2, 3, 5, 5))
