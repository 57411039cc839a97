"""Operators with no multiplicative interaction, to compare the bilinear ones against."""

from typing import ClassVar

from torch import Tensor, nn

from reelqa.accel import linear
from reelqa.fusion.factorised import MLB
from reelqa.fusion.layers import (
    PAPER_DROPOUT,
    Activation,
    Dropout,
    Preset,
    broadcast_batch_shape,
    create_activation,
    resolve_dropout_rates,
)
from reelqa.util.errors import require_positive


class LinearSum(MLB):
    """MLB with a sum in place of the product."""

    paper_preset: ClassVar[Preset] = {"activation": "leaky_relu", "dropout": PAPER_DROPOUT}

    def _create_input_dropout(self, rate: float) -> Dropout:
        return Dropout(rate)

    def _combine(self, u: Tensor, v: Tensor) -> Tensor:
        batch_shape = broadcast_batch_shape(u, v)
        return self.input_dropout(u, batch_shape) + self.input_dropout(v, batch_shape)


class ConcatMLP(nn.Module):
    """Three layers on [x; y]. The second is as wide as the first unless `second_dim` is given."""

    paper_preset: ClassVar[Preset] = {"activation": "leaky_relu", "dropout": PAPER_DROPOUT}

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        out_dim: int,
        *,
        hidden_dim: int = 500,
        second_dim: int | None = None,
        activation: Activation = "relu",
        dropout: float = 0,
        hidden_dropout: float | None = None,
    ) -> None:
        super().__init__()
        require_positive(hidden_dim=hidden_dim, second_dim=second_dim)
        self.dims = [x_dim, y_dim]
        self.first = nn.Linear(x_dim + y_dim, hidden_dim)
        self.second = nn.Linear(hidden_dim, second_dim or hidden_dim)
        self.out = nn.Linear(second_dim or hidden_dim, out_dim)
        self.activation = create_activation(activation)
        self.dropout = Dropout(*resolve_dropout_rates(dropout, hidden_dropout))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        # Each input is multiplied by its columns of the first layer before it is broadcast.
        x_weight, y_weight = self.first.weight.split(self.dims, 1)
        hidden = linear(x, x_weight) + linear(y, y_weight, self.first.bias)
        hidden = self.dropout(self.activation(hidden))
        hidden = self.dropout(self.activation(self.second(hidden)))
        return self.out(hidden)
