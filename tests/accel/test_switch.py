"""The fast path switch, and the fallback when torch's private operators change."""

import ast
import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from reelqa import accel
from reelqa.accel import matmul, switch
from reelqa.fusion.layers import apply_signed_root_norm
from tests.accel.switch import force_fast_paths
from tests.support import ROOT


@pytest.fixture
def _clear_check_cache():
    switch._run_check.cache_clear()
    yield
    switch._run_check.cache_clear()


@pytest.mark.usefixtures("_clear_check_cache")
def test_checks_are_isolated_from_the_callers_modes_and_random_state():
    original = torch.get_rng_state()
    with force_fast_paths(), torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        states = accel.status()
    assert [state for state in states.values() if "failed" in state] == []
    assert states["lstm"] == "on"
    assert torch.equal(torch.get_rng_state(), original)


def test_no_fast_paths_disables_paths_only_within_its_context():
    z = torch.ones(3, requires_grad=True)
    original = dict(os.environ)
    with accel.no_fast_paths("dropout"):
        assert (accel.is_on("dropout"), accel.is_on("lstm")) == (False, True)
        assert "Root" in apply_signed_root_norm(z).grad_fn.name()
        with accel.no_fast_paths():
            assert set(accel.status().values()) == {"off: switched off"}
            assert "Root" not in apply_signed_root_norm(z).grad_fn.name()
    assert dict(os.environ) == original


def raise_missing_operator(*_):
    raise AttributeError("'mkldnn' object has no attribute '_linear_pointwise'")


def apply_linear_without_bias(x, weight, *_):
    return x @ weight.T


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.usefixtures("_clear_check_cache")
@pytest.mark.parametrize("replacement", [raise_missing_operator, apply_linear_without_bias])
def test_a_changed_private_operator_falls_back_to_plain_torch(replacement, monkeypatch, capsys):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", replacement)
    layer, x = accel.speed_up(nn.Linear(4, 3)), torch.randn(5, 4)
    with force_fast_paths():
        assert_close(layer(x), x @ layer.weight.T + layer.bias)
        assert accel.status()["products"].startswith("off: it failed its check")
    assert "The products fast path is off" in capsys.readouterr().err


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.usefixtures("_clear_check_cache")
def test_a_changed_convolution_falls_back_to_plain_torch(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", lambda x, *_: x)
    network, x = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()), torch.randn(1, 4, 5, 5)
    assert_close(accel.tune(network, torch.device("cpu"))(x), network(x))
    assert accel.status()["fused_convolutions"].startswith("off: ")


@pytest.mark.usefixtures("_clear_check_cache")
def test_a_bug_in_a_fast_path_is_not_hidden_by_the_fallback(monkeypatch):
    monkeypatch.setattr("reelqa.accel.signed_root.run", lambda *_: {}["missing_key"])
    with pytest.raises(KeyError, match="missing_key"):
        accel.is_on("signed_root")


def test_speed_up_preserves_the_state_dict():
    network = nn.Sequential(nn.Linear(2, 3), nn.ReLU())
    original = network.state_dict()
    assert type(accel.speed_up(network)[0]) is matmul.Linear
    assert_close(network.state_dict(), original)


def test_a_network_can_be_tuned_after_speed_up():
    network = accel.speed_up(nn.Sequential(nn.Conv2d(2, 3, 1), nn.Linear(4, 5)))
    x = torch.randn(1, 2, 4, 4)
    assert_close(accel.tune(network, torch.device("cpu"))(x), network(x))


def test_no_private_torch_operator_is_used_outside_accel():
    private = ("torch.ops.", "torch._", "torch.embedding_bag")
    for package in ("fusion", "models"):
        for path in (ROOT / "reelqa" / package).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            names = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
            assert not [name for name in names if name.startswith(private)], path
