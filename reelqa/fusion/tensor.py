"""Operators with a core tensor: Tucker and Mutan, and their block-diagonal forms.

Ben-younes et al., 2017 and 2019. Tucker and Mutan are the block forms with one chunk.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from reelqa.accel import linear, piece_size
from reelqa.fusion.layers import (
    PAPER_DROPOUT,
    Dropout,
    OutputLayer,
    Preset,
    apply_signed_root_norm,
    broadcast_batch_shape,
    resolve_dropout_rates,
)
from reelqa.util.errors import ReelqaError, get_by_name, require_positive

Normalize = bool | Literal["chunk", "whole"]
"""True means "chunk", which normalises each chunk separately."""

# The paper ran neither Tucker nor Mutan; at its size, Tucker would have 4 billion weights.
_ONE_CHUNK_PRESET: Preset = {"hidden_dim": 160, "dropout": PAPER_DROPOUT, "normalize": True}

# A core's intermediates are 15 to 160 times its output, so they are computed in slices.
_MAX_SLICE_ELEMENTS = 2**27
_CACHE_SLICE_ELEMENTS = 2**21
_MAX_SAVED_ELEMENTS = 2**22  # above this total, the backward pass recomputes them


def _create_uniform_parameter(fan_in: int, *shape: int) -> nn.Parameter:
    bound = fan_in**-0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class _ChunkedOperator(nn.Module):
    """Projects both inputs, joins them chunk by chunk through a core, and projects the result."""

    paper_preset: ClassVar[Preset] = {"dropout": PAPER_DROPOUT}

    def __init__(
        self,
        dims: tuple[int, int, int],
        hidden_dim: int,
        chunks: int,
        normalize: Normalize,
        shared: bool,
        rates: Sequence[float],
    ) -> None:
        super().__init__()
        x_dim, y_dim, out_dim = dims
        input_rate, hidden_rate, output_rate = rates
        require_positive(hidden_dim=hidden_dim, chunks=chunks)
        if hidden_dim % chunks:
            raise ReelqaError(f"hidden_dim must be a multiple of chunks={chunks}, got {hidden_dim}")
        if shared and x_dim != y_dim:
            raise ReelqaError(f"shared=True requires x_dim == y_dim, got {x_dim} and {y_dim}")
        self.chunks = chunks
        self.chunk_size = hidden_dim // chunks
        groups = {"False": 0, "True": chunks, "chunk": chunks, "whole": 1}
        self.normalised_groups = get_by_name(groups, str(normalize), "normalize")
        self.u = nn.Linear(x_dim, hidden_dim)
        self.v = None if shared else nn.Linear(y_dim, hidden_dim)
        self.input_dropout = Dropout(input_rate)
        self.hidden_dropout = Dropout(hidden_rate)
        self.out = OutputLayer(hidden_dim, out_dim, "none", output_rate)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        batch_shape = broadcast_batch_shape(x, y)
        project_y = self.u if self.v is None else self.v
        u = self.input_dropout(self.u(x), batch_shape)
        v = self.input_dropout(project_y(y), batch_shape)
        z = self._apply_core(self._split_chunks(u, batch_shape), self._split_chunks(v, batch_shape))
        z = z.reshape(*batch_shape, self.chunks * self.chunk_size)
        if self.normalised_groups:
            groups = z.unflatten(-1, (self.normalised_groups, -1))
            z = apply_signed_root_norm(groups).flatten(-2)
        return self.out(self.hidden_dropout(z))

    def _split_chunks(self, x: Tensor, batch_shape: Sequence[int]) -> Tensor:
        """(..., hidden_dim) -> (chunks, rows, ..., size). Only the rows are broadcast."""
        batch_shape = batch_shape or (1,)
        while x.ndim <= len(batch_shape):
            x = x.unsqueeze(0)
        x = x.expand(batch_shape[0], *x.shape[1:])
        return x.unflatten(-1, (self.chunks, -1)).movedim(-2, 0)

    def _apply_core(self, u: Tensor, v: Tensor) -> Tensor:
        """Two of (chunks, rows, ..., size) -> (rows, ..., chunks, size)."""
        raise NotImplementedError


class BlockTucker(_ChunkedOperator):
    """A full bilinear core for each chunk."""

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        out_dim: int,
        *,
        hidden_dim: int = 1600,
        chunks: int = 20,
        normalize: Normalize = "chunk",
        shared: bool = False,
        dropout: float = 0,
        input_dropout: float | None = None,
        hidden_dropout: float | None = None,
        output_dropout: float | None = None,
    ) -> None:
        rates = resolve_dropout_rates(dropout, input_dropout, hidden_dropout, output_dropout)
        super().__init__((x_dim, y_dim, out_dim), hidden_dim, chunks, normalize, shared, rates)
        self.core = _create_uniform_parameter(
            self.chunk_size, chunks, self.chunk_size, self.chunk_size, self.chunk_size
        )
        self.core_bias = _create_uniform_parameter(self.chunk_size, chunks, self.chunk_size)

    def _apply_core(self, u: Tensor, v: Tensor) -> Tensor:
        return _apply_core_in_slices(
            _apply_bilinear_core, u, v, [self.core, self.core_bias], self.chunk_size**2
        )


class Block(_ChunkedOperator):
    """A core for each chunk, which is a sum of `rank` products of two linear maps."""

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        out_dim: int,
        *,
        hidden_dim: int = 1600,
        chunks: int = 20,
        rank: int = 15,
        normalize: Normalize = "chunk",
        shared: bool = False,
        dropout: float = 0,
        input_dropout: float | None = None,
        hidden_dropout: float | None = None,
        output_dropout: float | None = None,
    ) -> None:
        rates = resolve_dropout_rates(dropout, input_dropout, hidden_dropout, output_dropout)
        super().__init__((x_dim, y_dim, out_dim), hidden_dim, chunks, normalize, shared, rates)
        require_positive(rank=rank)
        self.rank = rank
        self.rank_u = self._create_rank_projection()
        self.rank_v = None if shared else self._create_rank_projection()

    def _create_rank_projection(self) -> nn.ParameterDict:
        weight = _create_uniform_parameter(
            self.chunk_size, self.chunks, self.rank * self.chunk_size, self.chunk_size
        )
        bias = _create_uniform_parameter(self.chunk_size, self.chunks, self.rank * self.chunk_size)
        return nn.ParameterDict({"weight": weight, "bias": bias})

    def _apply_core(self, u: Tensor, v: Tensor) -> Tensor:
        u_projection = self.rank_u
        v_projection = u_projection if self.rank_v is None else self.rank_v
        weights = [
            u_projection["weight"],
            u_projection["bias"],
            v_projection["weight"],
            v_projection["bias"],
        ]
        return _apply_core_in_slices(
            _apply_low_rank_core, u, v, weights, self.rank * self.chunk_size
        )


class Tucker(BlockTucker):
    """One full bilinear core."""

    paper_preset: ClassVar[Preset] = _ONE_CHUNK_PRESET

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        out_dim: int,
        *,
        hidden_dim: int = 160,
        normalize: Normalize = False,
        shared: bool = False,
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
            chunks=1,
            normalize=normalize,
            shared=shared,
            dropout=dropout,
            input_dropout=input_dropout,
            hidden_dropout=hidden_dropout,
            output_dropout=output_dropout,
        )


class Mutan(Block):
    """One core of low rank."""

    paper_preset: ClassVar[Preset] = _ONE_CHUNK_PRESET

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        out_dim: int,
        *,
        hidden_dim: int = 1600,
        rank: int = 15,
        normalize: Normalize = False,
        shared: bool = False,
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
            chunks=1,
            rank=rank,
            normalize=normalize,
            shared=shared,
            dropout=dropout,
            input_dropout=input_dropout,
            hidden_dropout=hidden_dropout,
            output_dropout=output_dropout,
        )


def _apply_bilinear_core(u: Tensor, v: Tensor, core: Tensor, bias: Tensor) -> Tensor:
    """z_k = sum_ij u_i core_kij v_j + bias_k, for each chunk of (chunks, rows, ..., size)."""
    if u.shape == v.shape:  # the costly contraction comes last, so it need not be recomputed
        outer_product = u[..., :, None] * v[..., None, :]
        return _apply_chunk_linear(outer_product.flatten(-2), core.flatten(2), bias)
    if u.numel() < v.numel():  # contract the broadcast input first, as it has fewer rows
        return _apply_bilinear_core(v, u, core.mT, bias)
    maps = _apply_chunk_linear(v, core.flatten(1, 2)).unflatten(-1, core.shape[1:3])
    z = torch.einsum("...ki,...i->...k", maps, u)
    batch_axes = [1] * (z.ndim - 2)
    return z + bias.view(len(bias), *batch_axes, -1)


def _apply_low_rank_core(
    u: Tensor, v: Tensor, u_weight: Tensor, u_bias: Tensor, v_weight: Tensor, v_bias: Tensor
) -> Tensor:
    """z = sum_r (U_r u) * (V_r v), for each chunk."""
    product = _apply_chunk_linear(u, u_weight, u_bias) * _apply_chunk_linear(v, v_weight, v_bias)
    return product.unflatten(-1, (-1, u.shape[-1])).sum(-2)


def _apply_chunk_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """One map per chunk: (chunks, ..., in), (chunks, out, in) -> (chunks, ..., out)."""
    if len(x) == 1:
        chunk_bias = None if bias is None else bias.squeeze(0)
        return linear(x.squeeze(0), weight.squeeze(0), chunk_bias).unsqueeze(0)
    out = x.flatten(1, -2) @ weight.mT
    if bias is not None:
        out = out + bias[:, None]
    return out.unflatten(1, x.shape[1:-1])


def _apply_core_in_slices(
    core: Callable[..., Tensor], u: Tensor, v: Tensor, weights: Sequence[Tensor], row_elements: int
) -> Tensor:
    """`core(u, v, *weights)`, as (rows, ..., chunks, size).

    `row_elements` is the size of the core's largest intermediate, for one vector of one chunk.
    """
    chunks, rows, *inner = torch.broadcast_shapes(u.shape[:-1], v.shape[:-1])
    elements_per_row = max(1, math.prod(inner) * row_elements)
    element_count = chunks * rows * elements_per_row
    budget = piece_size(u, cached=_CACHE_SLICE_ELEMENTS, otherwise=_MAX_SLICE_ELEMENTS)
    # Each slice also computes a gradient for its weights, which should not dominate its cost.
    budget = max(budget, 2 * weights[0][0].numel())
    if element_count <= budget or torch.compiler.is_compiling():
        return core(u, v, *weights).movedim(0, -2)

    if torch.is_grad_enabled() and element_count > _MAX_SAVED_ELEMENTS:
        core = partial(checkpoint, core, use_reentrant=False, preserve_rng_state=False)
    slice_chunks = piece_size(u, cached=1, otherwise=chunks)
    slice_rows = max(1, budget // (slice_chunks * elements_per_row))
    split_operands = [operand.split(slice_chunks) for operand in (u, v, *weights)]
    groups = []
    for group_u, group_v, *group_weights in zip(*split_operands, strict=True):
        pairs = zip(group_u.split(slice_rows, 1), group_v.split(slice_rows, 1), strict=True)
        slices = [core(slice_u, slice_v, *group_weights) for slice_u, slice_v in pairs]
        groups.append(torch.cat(slices, 1).movedim(0, -2))
    return torch.cat(groups, -2)
