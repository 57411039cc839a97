"""Rewrite a convolutional network for inference, preserving its output.

Batch norm is folded into the convolutions, which then run channels-last. On an x86 CPU,
`fused_convolutions` also fuses additions and activations.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from reelqa.accel import fused_convolutions
from reelqa.accel.dispatch import make_check_tensor, require_close
from reelqa.accel.fused_convolutions import (
    get_called_module,
    get_channels_last_format,
    get_only_user,
    replace_node,
)
from reelqa.accel.switch import is_on

logger = logging.getLogger(__name__)

_PROBE_TOLERANCE = 3e-3
# What a network's forward raises when it uses an fx proxy as a bool, number, key or tensor.
_TRACING_ERRORS = (ValueError, TypeError, RuntimeError, LookupError, NameError, AssertionError)


def tune(network: nn.Module, device: torch.device, probe: Tensor | None = None) -> nn.Module:
    """Freeze `network` on `device`, and return a faster equivalent if `folding` is on.

    Without `probe`, torch.fx must be able to trace the network. With a `probe` batch, a network
    that cannot be traced, or whose rewrite gives another output, is returned with a warning.
    """
    network = network.eval().requires_grad_(False).to(device)
    if not is_on("folding"):
        return network
    if probe is None:
        return _rewrite_graph(fx.symbolic_trace(network), device)
    try:
        traced = fx.symbolic_trace(network)
    except _TRACING_ERRORS as error:
        cause: str | None = f"torch.fx cannot trace it ({type(error).__name__})"
    else:
        tuned = _rewrite_graph(traced, device)
        cause = _find_mismatch(tuned, network, probe.to(device))
    if cause is None:
        return tuned
    logger.warning(f"The network runs as plain torch, without the fast convolutions: {cause}")
    return network


def tune_stages(backbone: nn.Module, device: torch.device) -> None:
    """Tune, in place, the stages of a frozen-norm ResNet inside a transformers model."""
    if not is_on("folding"):
        return
    for parent in list(backbone.modules()):
        for name, frozen in parent.named_children():
            if "FrozenBatchNorm" in type(frozen).__name__:
                norm = nn.BatchNorm2d(len(frozen.get_buffer("weight")), device=device)
                norm.load_state_dict(frozen.state_dict(), strict=False)
                setattr(parent, name, norm.eval())
    for parent in list(backbone.modules()):
        for name, stage in parent.named_children():
            if re.fullmatch(r"layer\d", name):
                setattr(parent, name, tune(stage, device))


@torch.no_grad()
def check() -> None:
    conv = nn.Conv2d(2, 3, 1, bias=False, device="meta")
    conv.weight = nn.Parameter(make_check_tensor(3, 2, 1, 1))
    norm = nn.BatchNorm2d(3, device="cpu", dtype=torch.float32)
    norm.running_mean = make_check_tensor(3)
    network = nn.Sequential(conv, norm).eval()
    x = make_check_tensor(1, 2, 4, 4)
    traced = fx.symbolic_trace(network)
    _fold_batch_norms(traced)
    require_close(traced(x), network(x))


def _find_mismatch(tuned: nn.Module, network: nn.Module, probe: Tensor) -> str | None:
    with _disable_tf32():
        expected = network(probe[:1])[0]
        try:
            error = (tuned(probe)[0] - expected).norm()
        except RuntimeError as failure:  # such as a broadcast residual, which oneDNN rejects
            return f"the rewritten network raised {failure!r}"
    if error <= _PROBE_TOLERANCE * expected.norm():
        return None
    return f"the rewrite changed its output by {error / expected.norm():.1%}"


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """TF32, cuDNN's default, has a 10-bit mantissa, whose rounding would fail the comparison."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous_precision


def _rewrite_graph(traced: fx.GraphModule, device: torch.device) -> nn.Module:
    _fold_batch_norms(traced)
    if device.type == "cpu" and is_on("fused_convolutions"):
        fused_convolutions.fuse_convolutions(traced)
    tuned = fx.GraphModule(traced, traced.graph)  # drops the modules that are no longer called
    for module in tuned.modules():
        if type(module) is nn.Conv2d or type(module) is nn.Conv3d:
            layout = get_channels_last_format(module.weight.ndim)
            module.weight.data = module.weight.contiguous(memory_format=layout)
    return tuned


def _fold_batch_norms(traced: fx.GraphModule) -> None:
    for node in list(traced.graph.nodes):
        if type(get_called_module(traced, node)) in (nn.Identity, nn.Dropout):
            replace_node(node, node.all_input_nodes[0])
    for node in list(traced.graph.nodes):
        conv = get_called_module(traced, node)
        if type(conv) is not nn.Conv2d and type(conv) is not nn.Conv3d:
            continue
        user = get_only_user(node)
        norm = get_called_module(traced, user)
        if user and _is_foldable_norm(norm):
            assert isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d)
            conv = fuse_conv_bn_eval(conv, norm)
            replace_node(user, node)
        node.target = f"tuned_{node.name}"  # one module can have several call sites
        traced.add_module(node.target, conv)
    traced.recompile()


def _is_foldable_norm(module: nn.Module | None) -> bool:
    """Subclasses are excluded, because timm's also apply an activation."""
    is_batch_norm = type(module) in (nn.BatchNorm2d, nn.BatchNorm3d)
    return is_batch_norm and getattr(module, "track_running_stats", False)
