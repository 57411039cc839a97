"""l2(sign(z) sqrt|z|) in few passes over memory, saving only the output for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from reelqa.accel.dispatch import make_check_tensor, require_same_gradients


def supports(z: Tensor, epsilon: float) -> bool:
    return True


def run(z: Tensor, epsilon: float) -> Tensor:
    return _NormalisedRoot.apply(z, epsilon)


def check() -> None:
    z = make_check_tensor(3, 8).requires_grad_()
    require_same_gradients(run(z, 1e-12), functional.normalize(z.sign() * z.abs().sqrt()), [z])


class _NormalisedRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, epsilon: float) -> Tensor:
        magnitude = z.abs()
        norm = magnitude.sum(-1, keepdim=True).sqrt_().clamp_min_(epsilon)
        inverse_root = magnitude.clamp_min_(torch.finfo(z.dtype).tiny).rsqrt_()
        out = inverse_root.mul_(z).div_(norm)
        ctx.save_for_backward(out, norm)
        ctx.epsilon = epsilon
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        out, norm = ctx.saved_tensors
        parallel = (grad * out).sum(-1, keepdim=True) * (norm > ctx.epsilon)
        orthogonal = torch.addcmul(grad, out, parallel, value=-1)
        # The root's slope is 1 / (2 sqrt|z|), capped near zero and 0 at zero; sqrt|z| = |out| norm.
        magnitude = out.abs()
        orthogonal = torch.ops.aten.threshold_backward(orthogonal, magnitude, 0)
        divisor = magnitude.clamp_min_(ctx.epsilon**0.5 / norm).mul_(2 * norm * norm)
        return orthogonal.div_(divisor), None
