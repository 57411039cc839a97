"""Matrix products through oneDNN, where that is faster than torch's default.

torch sends float32 products to MKL, which reaches about half the throughput of an AMD core. oneDNN,
which torch also ships, has no such limit. On other processors these functions call torch.
"""

from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from reelqa.accel.dispatch import make_check_tensor, require_close
from reelqa.accel.switch import UnsupportedPlatformError, is_on

M = TypeVar("M", bound=nn.Module)

_CPU_INFO_PATH = Path("/proc/cpuinfo")
_PREFER_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and _CPU_INFO_PATH.exists()
    and "AuthenticAMD" in _CPU_INFO_PATH.read_text()
)
_MIN_MULTIPLICATIONS = 2**21  # below this, oneDNN's cost per call outweighs its speed
_ROWS_PER_CHUNK = 2048


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`, through oneDNN where that is faster."""
    if _should_use_onednn(x, weight):
        return _OneDNNLinear.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


fx.wrap("linear")  # torch.fx records the call as a leaf


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def speed_up(network: M) -> M:
    """Make the network's `nn.Linear` layers call `linear`, in place. Its state is unchanged."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    return network


def add_linear(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """total += x @ weight.T, for matrices, without a temporary where possible."""
    if _should_use_onednn(x, weight):
        return total.add_(linear(x, weight))
    return total.addmm_(x, weight.T)


def compute_weight_gradient(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right: the gradient of a weight, from output gradients and inputs."""
    if left.shape[1] > right.shape[1]:  # the first operand is copied, so make it the smaller
        return compute_weight_gradient(right, left).T
    chunks = zip(left.split(_ROWS_PER_CHUNK), right.split(_ROWS_PER_CHUNK), strict=True)
    return reduce(Tensor.add_, (linear(a.T, b.T) for a, b in chunks))


def prepare_linear(weight: Tensor, max_row_count: int) -> Callable[[Tensor], Tensor]:
    """Return x -> x @ weight.T, without gradients. `weight` is packed once for repeated calls."""
    if _should_use_onednn(weight[:1].expand(max_row_count, -1), weight):
        return _prepare_onednn_linear(weight, max_row_count)
    return partial(torch.matmul, other=weight.T.contiguous())


def check() -> None:
    if not _PREFER_ONEDNN:
        raise UnsupportedPlatformError("it is faster only on AMD cores with AVX-512")
    x, weight, bias = make_check_tensor(5, 8), make_check_tensor(6, 8), make_check_tensor(6)
    require_close(_run_onednn_linear(x, weight, bias), x @ weight.T + bias)
    require_close(_run_onednn_linear(x.T, x.T, None), x.T @ x)
    require_close(_prepare_onednn_linear(weight, len(x))(x), x @ weight.T)


def _should_use_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        _PREFER_ONEDNN
        and not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= _MIN_MULTIPLICATIONS
        and not torch.is_autocast_enabled("cpu")
        and is_on("products")
    )


def _run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN has only a reference kernel for other strides
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _prepare_onednn_linear(weight: Tensor, max_row_count: int) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), max_row_count)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, None, "none", [], "")


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _run_onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return (
            linear(grad, weight.T) if needs_x_grad else None,
            compute_weight_gradient(rows, x.reshape(len(rows), -1)) if needs_weight_grad else None,
            rows.sum(0) if needs_bias_grad else None,
        )
