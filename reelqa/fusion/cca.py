"""Deep canonical correlation analysis (Andrew et al., 2013)."""

import warnings

import torch
from torch import Tensor, nn

from reelqa.accel import fast_path, speed_up


def cca_loss(x: Tensor, y: Tensor, components: int | None = None, ridge: float = 1e-3) -> Tensor:
    """Return minus the sum of the top canonical correlations of (n, d1) and (n, d2) samples."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    count = len(x)
    if count < 2:
        return 0 * (x.sum() + y.sum()).to(dtype)
    if count <= max(x.shape[1], y.shape[1]):
        warnings.warn("CCA on no more rows than columns finds spurious correlations", stacklevel=2)
    x, y = x.double(), y.double()  # autocast leaves float64 alone
    x, y = x - x.mean(0), y - y.mean(0)
    # Whitening by Cholesky factors gives the singular values that inverse square roots would,
    # without eigenvectors, whose gradients are NaN when eigenvalues repeat.
    whitened = x.T @ y / (count - 1)
    for view in (x, y):
        identity = torch.eye(view.shape[1], dtype=view.dtype, device=view.device)
        factor, _ = torch.linalg.cholesky_ex(view.T @ view / (count - 1) + ridge * identity)
        whitened = torch.linalg.solve_triangular(factor, whitened, upper=False).T
    return -_sum_singular_values(whitened, components).to(dtype)


@fast_path("nuclear_norm")
def _sum_singular_values(matrix: Tensor, count: int | None) -> Tensor:
    if not matrix.isfinite().all():
        return matrix.sum()  # propagate the NaN, on which the SVD would raise
    return torch.linalg.svdvals(matrix)[:count].sum()


class DeepCCA(nn.Module):
    """One network for each view. Add `cca_loss` of the two outputs to the training loss."""

    def __init__(self, x_dim: int, y_dim: int, out_dim: int, *, layers: int = 2) -> None:
        super().__init__()
        self.for_x = _build_mlp(x_dim, out_dim, layers)
        self.for_y = _build_mlp(y_dim, out_dim, layers)

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.for_x(x), self.for_y(y)


def _build_mlp(in_dim: int, out_dim: int, layers: int) -> nn.Sequential:
    network = nn.Sequential(nn.Linear(in_dim, out_dim))
    for _ in range(layers - 1):
        network.extend([nn.Sigmoid(), nn.Linear(out_dim, out_dim)])
    return speed_up(network)
