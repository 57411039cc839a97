"""A fusion operator of your own, in which x decides how much of y passes.

reelqa train ... --fusion examples/gated_operator.py:Gated --fusion-options hidden_dim=128
"""

from torch import Tensor, nn


class Gated(nn.Module):
    def __init__(
        self, x_dim: int, y_dim: int, out_dim: int, *, hidden_dim: int = 256, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.gate = nn.Linear(x_dim, hidden_dim)
        self.value = nn.Linear(y_dim, hidden_dim)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(hidden_dim, out_dim)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """(..., x_dim) and (..., y_dim) -> (..., out_dim). The leading axes broadcast."""
        passed = self.gate(x).sigmoid() * self.value(y)
        return self.out(self.dropout(passed))
