"""Operators that multiply two projections element by element: MLB, MFB and MFH."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from reelqa.accel import linear
from reelqa.fusion.layers import (
    PAPER_DROPOUT,
    Activation,
    Dropout,
    OutputLayer,
    Preset,
    create_activation,
    create_normaliser,
    resolve_dropout_rates,
)
from reelqa.util.errors import require_positive


class MLB(nn.Module):
    """Low-rank bilinear pooling (Kim et al., 2017): out(u(x) * v(y))."""

    paper_preset: ClassVar[Preset] = {
        "activation": "leaky_relu",
        "dropout": PAPER_DROPOUT,
        "normalize": True,
    }

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        out_dim: int,
        *,
        hidden_dim: int = 1200,
        normalize: bool = False,
        activation: Activation = "relu",
        dropout: float = 0,
        input_dropout: float | None = None,
        hidden_dropout: float | None = None,
        output_dropout: float | None = None,
    ) -> None:
        super().__init__()
        require_positive(hidden_dim=hidden_dim)
        rates = resolve_dropout_rates(dropout, input_dropout, hidden_dropout, output_dropout)
        input_rate, hidden_rate, output_rate = rates
        self.u = nn.Linear(x_dim, hidden_dim)
        self.v = nn.Linear(y_dim, hidden_dim)
        self.activation = create_activation(activation)
        self.normalise = create_normaliser(normalize)
        self.input_dropout = self._create_input_dropout(input_rate)
        self.hidden_dropout = Dropout(hidden_rate)
        self.out = OutputLayer(hidden_dim, out_dim, activation, output_rate)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        u = self.activation(self.u(x))
        v = self.activation(self.v(y))
        z = self.normalise(self._combine(u, v))
        return self.out(self.hidden_dropout(z))

    def _create_input_dropout(self, rate: float) -> Dropout:
        return Dropout(rate, rate)  # a product is dropped if either factor is

    def _combine(self, u: Tensor, v: Tensor) -> Tensor:
        return self.input_dropout(u * v)


class MFH(nn.Module):
    """Factorised high-order pooling (Yu et al., 2018): MFB stages, each scaled by the last."""

    paper_preset: ClassVar[Preset] = {"activation": "leaky_relu", "dropout": PAPER_DROPOUT}

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        out_dim: int,
        *,
        hidden_dim: int = 1200,
        factor: int = 2,
        stages: int = 2,
        normalize: bool = False,
        activation: Activation = "relu",
        dropout: float = 0,
        input_dropout: float | None = None,
        hidden_dropout: float | None = None,
        output_dropout: float | None = None,
    ) -> None:
        super().__init__()
        require_positive(hidden_dim=hidden_dim, factor=factor, stages=stages)
        rates = resolve_dropout_rates(dropout, input_dropout, hidden_dropout, output_dropout)
        input_rate, hidden_rate, output_rate = rates
        self.factor = factor
        self.u = nn.ModuleList(nn.Linear(x_dim, hidden_dim * factor) for _ in range(stages))
        self.v = nn.ModuleList(nn.Linear(y_dim, hidden_dim * factor) for _ in range(stages))
        self.activation = create_activation(activation)
        self.normalise = create_normaliser(normalize)
        self.dropout = Dropout(input_rate, input_rate, hidden_rate)
        self.out = OutputLayer(stages * hidden_dim, out_dim, activation, output_rate)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        pooled = []
        previous = None
        for u, v in zip(self.u, self.v, strict=True):
            product = self._project(u, x) * self._project(v, y)
            if previous is not None:
                product = product * previous
            previous = self.dropout(product)
            summed = previous.unflatten(-1, (self.factor, -1)).sum(-2)
            pooled.append(self.normalise(summed))
        return self.out(pooled[0] if len(pooled) == 1 else torch.cat(pooled, -1))

    def _project(self, layer: nn.Module, x: Tensor) -> Tensor:
        weight = self._group_by_factor(layer.get_parameter("weight"))
        bias = self._group_by_factor(layer.get_parameter("bias"))
        return self.activation(linear(x, weight, bias))

    def _group_by_factor(self, parameter: Tensor) -> Tensor:
        """Reorder the outputs so that pooling sums `factor` contiguous blocks."""
        return parameter.unflatten(0, (-1, self.factor)).transpose(0, 1).flatten(0, 1)


class MFB(MFH):
    """Factorised bilinear pooling (Yu et al., 2017): MFH with one stage."""

    paper_preset: ClassVar[Preset] = {**MFH.paper_preset, "normalize": True}

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        out_dim: int,
        *,
        hidden_dim: int = 1200,
        factor: int = 2,
        normalize: bool = False,
        activation: Activation = "relu",
        dropout: float = 0,
        input_dropout: float | None = None,
        hidden_dropout: float | None = None,
        output_dropout: float | None = None,
    ) -> None:
        super().__init__(
            x_dim,
            y_dim,
            out_dim,
            hidden_dim=hidden_dim,
            factor=factor,
            stages=1,
            normalize=normalize,
            activation=activation,
            dropout=dropout,
            input_dropout=input_dropout,
            hidden_dropout=hidden_dropout,
            output_dropout=output_dropout,
        )
