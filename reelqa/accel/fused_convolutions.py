"""Fuse each convolution of an fx graph with the following addition and ReLU, using oneDNN."""

import itertools
import operator
import platform

import torch
from torch import Tensor, fx, nn

from reelqa.accel import winograd
from reelqa.accel.dispatch import make_check_tensor, require_close
from reelqa.accel.switch import UnsupportedPlatformError, is_on


class FusedConv(nn.Module):
    """relu(conv(x) + residual) in one oneDNN call; the ReLU and the residual are optional."""

    def __init__(self, conv: nn.Conv2d | nn.Conv3d, allow_winograd: bool = False) -> None:
        super().__init__()
        self.weight = conv.weight.detach()
        self.bias = torch.zeros(len(self.weight)) if conv.bias is None else conv.bias.detach()
        self.geometry = (list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups)
        self.relu = False
        self.overwrite_residual = False
        self._winograd = None
        if allow_winograd and winograd.supports(conv):
            self._winograd = winograd.Convolution(self.weight, self.bias)
        self._weights_by_shape: dict[torch.Size, Tensor] = {}
        self._weights_by_layout: dict[bytes, Tensor] = {}

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.contiguous(memory_format=get_channels_last_format(x.ndim))
        if self._winograd is None or not winograd.has_enough_tiles(x):
            return self._run_onednn(x, residual)
        y = self._winograd(x)
        if residual is not None:
            y.add_(residual)
        return y.relu_() if self.relu else y

    def _run_onednn(self, x: Tensor, residual: Tensor | None) -> Tensor:
        onednn = torch.ops.mkldnn
        operands = (self._pack_weight(x.shape), self.bias, *self.geometry)
        if residual is None:
            activation = "relu" if self.relu else "none"
            return onednn._convolution_pointwise(x, *operands, activation, [], None)
        post_ops: tuple[object, ...] = ("add", None, "relu" if self.relu else None, [], None)
        residual = residual.contiguous(memory_format=get_channels_last_format(x.ndim))
        if self.overwrite_residual:
            return onednn._convolution_pointwise_.binary(residual, x, *operands, *post_ops)
        return onednn._convolution_pointwise.binary(x, residual, *operands, *post_ops)

    def _pack_weight(self, shape: torch.Size) -> Tensor:
        """oneDNN picks a weight layout by input shape, and converting between two is very slow."""
        if shape not in self._weights_by_shape:
            onednn = torch.ops.mkldnn
            packed = onednn._reorder_convolution_weight(self.weight, *self.geometry, list(shape))
            layout = onednn._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._weights_by_shape[shape] = self._weights_by_layout.setdefault(layout, packed)
        return self._weights_by_shape[shape]


def fuse_convolutions(traced: fx.GraphModule) -> None:
    """Replace the convolutions of `traced`, each of which must have a single call site."""
    for node in traced.graph.nodes:
        conv = get_called_module(traced, node)
        if type(conv) is not nn.Conv2d and type(conv) is not nn.Conv3d:
            continue
        if conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
            traced.add_submodule(str(node.target), FusedConv(conv, is_on("winograd")))
    for node in list(traced.graph.nodes):
        fused = get_called_module(traced, node)
        if isinstance(fused, FusedConv):
            _fuse_addition(traced, node, fused)
            _fuse_relu(traced, node, fused)


@torch.no_grad()
def check() -> None:
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        raise UnsupportedPlatformError("it needs oneDNN on an x86 processor")
    for kind, axes in ((nn.Conv2d, 2), (nn.Conv3d, 3)):
        conv = kind(4, 4, 3, padding=1, device="meta")
        conv.weight = nn.Parameter(make_check_tensor(*conv.weight.shape))
        conv.bias = nn.Parameter(make_check_tensor(4))
        x = make_check_tensor(2, 4, *[3] * axes)
        fused = FusedConv(conv)
        for relu, overwrite in itertools.product((False, True), repeat=2):
            fused.relu = relu
            fused.overwrite_residual = overwrite
            activation = nn.ReLU() if relu else nn.Identity()
            require_close(fused(x), activation(conv(x)))
            require_close(fused(x, 2 * x), activation(conv(x) + 2 * x))


def _fuse_addition(traced: fx.GraphModule, node: fx.Node, conv: FusedConv) -> None:
    addition = get_only_user(node)
    if addition is None or addition.target is not operator.add or addition.args[0] is not node:
        return
    source, residual = node.args[0], addition.args[1]
    # Anything but another convolution's output might be a number, or be broadcast.
    if not (isinstance(residual, fx.Node) and _is_feature_map(traced, residual)):
        return
    addition.prepend(node)
    node.args = (source, residual)
    replace_node(addition, node)
    other_users = [user for user in residual.users if user is not node]
    conv.overwrite_residual = (
        _is_fused(traced, residual)
        and residual is not source
        and all(_is_fused(traced, user) and user < node for user in other_users)
    )


def _fuse_relu(traced: fx.GraphModule, node: fx.Node, conv: FusedConv) -> None:
    user = get_only_user(node)
    if user and (type(get_called_module(traced, user)) is nn.ReLU or user.target is torch.relu):
        conv.relu = True
        replace_node(user, node)


def _is_feature_map(traced: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "placeholder":
        return True
    source = node.all_input_nodes[0] if type(get_called_module(traced, node)) is nn.ReLU else node
    return any(_is_fused(traced, neighbour) for neighbour in (source, *node.users))


def _is_fused(traced: fx.GraphModule, node: fx.Node) -> bool:
    return isinstance(get_called_module(traced, node), FusedConv)


def get_called_module(traced: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    if node is None or node.op != "call_module":
        return None
    return traced.get_submodule(str(node.target))


def get_only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def replace_node(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def get_channels_last_format(dimensions: int) -> torch.memory_format:
    return torch.channels_last if dimensions == 4 else torch.channels_last_3d
