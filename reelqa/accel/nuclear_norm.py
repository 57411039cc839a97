"""The sum of a matrix's singular values on a GPU, without an SVD, which would synchronise.

For T = U S Vᵀ, the sum is the inner product of T with U Vᵀ, which is also its gradient. The
Newton-Schulz iteration finds U Vᵀ with matrix products alone.
"""

import torch
from torch import Tensor

from reelqa.accel.dispatch import make_check_tensor, require_same_gradients

# Each step multiplies a small singular value by 1.5, so all above 1e-9 of the norm reach 1.
_ITERATION_COUNT = 56


def supports(matrix: Tensor, count: int | None) -> bool:
    return count is None and not matrix.is_cpu


def run(matrix: Tensor, count: int | None) -> Tensor:
    with torch.no_grad():
        factor = matrix / matrix.norm().clamp_min(torch.finfo(matrix.dtype).tiny)
        for _ in range(_ITERATION_COUNT):
            factor = torch.addmm(factor, factor, factor.T @ factor, beta=1.5, alpha=-0.5)
    return (factor * matrix).sum()


def check() -> None:
    matrix = make_check_tensor(4, 3).double().requires_grad_()
    require_same_gradients(run(matrix, None), torch.linalg.svdvals(matrix).sum(), [matrix])
