"""Operators from outside the package, their options, and the conformance test."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from reelqa import ReelqaError, fusion
from reelqa.fusion.layers import Dropout
from reelqa.util.component_options import parse_pairs
from tests.support import ROOT

GATED = f"{ROOT / 'examples/gated_operator.py'}:Gated"


class Product(nn.Module):
    """A minimal operator, with no options."""

    def __init__(self, x_dim, y_dim, out_dim):
        super().__init__()
        self.u = nn.Linear(x_dim, out_dim)
        self.v = nn.Linear(y_dim, out_dim)

    def forward(self, x, y):
        return self.u(x) * self.v(y)


class WithHiddenLayers(Product):
    def __init__(self, x_dim, y_dim, out_dim):
        super().__init__(x_dim, y_dim, out_dim)
        self.layers = [nn.Linear(out_dim, out_dim)]

    def forward(self, x, y):
        return self.layers[0](super().forward(x, y))


class Unusual(Product):
    """Valid, although it needs equal widths and real data to be built, and ignores x."""

    def __init__(self, x_dim, y_dim, out_dim, *, axis=-1):
        super().__init__(x_dim, y_dim, out_dim)
        assert x_dim == y_dim
        self.gain = torch.ones(()).item()
        self.noise = random.random() + np.random.rand()

    def forward(self, x, y):
        return self.gain * self.v(y).expand(*torch.broadcast_shapes(x.shape, y.shape)[:-1], -1)


def make_operator_class(forward):
    return type("Faulty", (Product,), {"forward": forward})


@pytest.mark.parametrize("name", [*fusion.OPERATORS, GATED])
def test_every_operator_conforms(name):
    fusion.check_operator(name, (7, 5, 6), **fusion.paper_options(name, 40))


@pytest.mark.parametrize(
    ("forward", "pattern"),
    [
        (lambda s, x, y: torch.cat([s.u(x), s.v(y)], -1), r"gave \(5, 720\), not \(5, 360\)"),
        (lambda s, x, y: (s.u(x) * s.v(y)).squeeze(), r"gave \(360,\), not \(1, 360\)"),
        (lambda s, x, y: (s.u(x), s.v(y)), "returned a tuple"),
        (lambda s, x, y: s.u(x.relu_()) * s.v(y), "leave its inputs unchanged"),
        (lambda s, x, y: functional.dropout(s.u(x) * s.v(y)), "same result each time"),
        (lambda s, x, y: s.u(x) * s.v(y).softmax(0), "rows independent"),
        (lambda s, x, y: s.u(x) * s.v(y).softmax(1), "broadcast the leading axes"),
        (
            lambda s, x, y: torch.stack([s.u(x), s.v(y)]).sum(0),
            r"broadcast.*RuntimeError.*test_custom_operators.py, line",
        ),
        (lambda s, x, y: s.u(x) * s.v(y.detach()), "none reached y"),
        (lambda s, x, y: (s.u(x) * (s.v(y) > 0) + 0 * s.v(y)).abs().sqrt(), "gradients.*NaN"),
    ],
)
def test_the_violated_requirement_is_named(forward, pattern):
    with pytest.raises(ReelqaError, match=f"the Faulty operator must .*{pattern}"):
        fusion.check_operator(make_operator_class(forward))


def test_layers_that_a_checkpoint_would_lose_are_detected():
    with pytest.raises(ReelqaError, match="ModuleList"):
        fusion.check_operator(WithHiddenLayers)


def test_checking_an_unusual_operator_preserves_the_random_state():
    def draw_random_numbers(action):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        action()
        return random.random(), np.random.rand(), torch.rand(()).item()

    with torch.inference_mode():
        assert draw_random_numbers(
            lambda: fusion.check_operator(Unusual, axis=-1)
        ) == draw_random_numbers(lambda: None)


def test_an_outside_operator_keeps_its_defaults():
    assert fusion.default_options(GATED) == {"hidden_dim": 256, "dropout": 0.0}
    assert fusion.paper_options(GATED) == {}
    assert fusion.usual_hidden_dim(GATED, 1500) is None
    assert fusion.create(GATED, 4, 5, 6, hidden_dim=3).gate.out_features == 3
    assert fusion.paper_options(f"{__name__}:Product", 1600) == {}
    assert fusion.parameter_count(f"{__name__}:Product", 4, 5, 6) == 5 * 6 + 6 * 6


def test_an_operator_can_still_be_registered_by_name(monkeypatch):
    monkeypatch.setitem(fusion.OPERATORS._entries, "product", None)
    fusion.OPERATORS["product"] = Product
    assert fusion.create("product", 4, 5, 6)(torch.ones(2, 4), torch.ones(5)).shape == (2, 6)


@pytest.mark.parametrize(
    ("name", "options", "pattern"),
    [
        (GATED, {"rank": 3}, "no option rank; it has hidden_dim, dropout"),
        (GATED, {"hidden_dim": 1.5}, "hidden_dim .* cannot be 1.5; it takes int"),
        (GATED, {"dropout": 2}, "cannot be built .*ValueError.*gated_operator.py, line"),
        ("block", {"normalize": "chunks"}, "normalize of the block operator cannot be"),
        ("block", {"rank": 0}, "the block operator: rank must be above 0"),
        ("fractions:Fraction", {}, "must be a subclass of torch.nn.Module"),
    ],
)
def test_invalid_options_are_rejected(name, options, pattern):
    with pytest.raises(ReelqaError, match=pattern):
        fusion.create(name, 4, 5, 6, **options)


def test_the_presets_are_the_papers():
    presets = {name: fusion.paper_options(name) for name in fusion.OPERATORS}
    normalised = {name for name, preset in presets.items() if preset.get("normalize")}
    assert normalised == {"mlb", "mfb", "tucker", "mutan"}
    sizes = {name: fusion.usual_hidden_dim(name, 1500) for name in presets}
    assert sizes == dict.fromkeys(presets, 1500) | {"tucker": 160, "mutan": 160}
    assert presets["block"] == {"hidden_dim": 1600, "dropout": 0.2}


def test_flags_override_the_preset():
    def create_block(*pairs):
        options = fusion.paper_options("block", 40) | parse_pairs(pairs, "--fusion-options")
        return fusion.create("block", 4, 5, 6, **options)

    def get_keep_probabilities(operator):
        return [
            layer.keep_probability for layer in operator.modules() if isinstance(layer, Dropout)
        ]

    assert create_block("rank=5").rank_u["weight"].shape == (20, 5 * 2, 2)
    assert get_keep_probabilities(create_block()) == [0.8, 0.8, 0.8]
    assert get_keep_probabilities(create_block("dropout=0.5")) == [0.5, 0.5, 0.5]
    assert get_keep_probabilities(create_block("dropout=0.5", "output_dropout=0")) == [0.5, 0.5, 1]
    linear_mlb = fusion.create("mlb", 4, 5, 6, **parse_pairs(["activation=none"], ""))
    assert isinstance(linear_mlb.activation, nn.Identity)


@pytest.mark.parametrize("name", fusion.OPERATORS)
def test_equal_dropout_overrides_normalize_to_one_rate(name):
    overrides = {key: 0.2 for key in fusion.default_options(name) if key.endswith("_dropout")}
    assert fusion.full_options(name, **overrides) == fusion.full_options(name, dropout=0.2)
    assert fusion.full_options(name, **overrides) != fusion.full_options(name, dropout=0.1)
