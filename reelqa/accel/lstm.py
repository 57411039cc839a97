"""A packed-sequence LSTM for a CPU, where torch's has a slow backward pass.

The input projections of all steps are computed at once. A term that all candidates share is
projected once, and a mixture of tokens is projected before it is mixed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from reelqa.accel.dispatch import make_check_tensor, require_same_gradients
from reelqa.accel.matmul import add_linear, compute_weight_gradient, linear, prepare_linear

_MINUS_ONE = torch.tensor(-1.0, device="cpu")


class TokenMixture(Protocol):
    """(rows, candidates, width) values that are each a weighted sum of a few tokens."""

    @property
    def tokens(self) -> Tensor: ...

    @property
    def shape(self) -> tuple[int, int, int]: ...

    def apply_to_tokens(self, tokens: Tensor) -> Tensor: ...

    def to(self, dtype: torch.dtype) -> Self: ...


Term = Tensor | TokenMixture


def supports(layer: nn.LSTM, *_: object) -> bool:
    return layer.get_parameter("weight_hh_l0").is_cpu


@torch.autocast("cpu", enabled=False)
def run(
    layer: nn.LSTM,
    terms: Sequence[Term],
    candidates: int,
    sizes: list[int],
    start: Sequence[Tensor] | None,
) -> tuple[Tensor, Tensor]:
    zeros = layer.get_parameter("weight_hh_l0").new_zeros(sizes[0], layer.hidden_size)
    state = [x.to(zeros.dtype) for x in start or (zeros, zeros)]
    unshared, shared = _InputProjection(), _InputProjection()
    column = 0
    for term in terms:
        group = unshared if term.shape[1] == candidates else shared
        group.add(term.to(zeros.dtype), slice(column, column + term.shape[2]))
        column += term.shape[2]

    outputs, last_cells = [], []
    for suffix in ("", "_reverse")[: 1 + layer.bidirectional]:
        input_weight, hidden_weight, input_bias, hidden_bias = (
            layer.get_parameter(f"{name}_l0{suffix}")
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        bias = input_bias + hidden_bias
        shared_gates = shared.project(input_weight, bias)  # the shared gates have fewer rows
        gates = unshared.project(input_weight, bias if shared_gates is None else None)
        schedule = _StepSchedule(sizes, candidates, reverse=bool(suffix))
        output, last_cell = _Recurrence.apply(gates, shared_gates, hidden_weight, *state, schedule)
        outputs.append(output)
        last_cells.append(last_cell)
    return _concat_columns(outputs), last_cells[0]


def check() -> None:
    layer = nn.LSTM(3, 2, bidirectional=True, device="meta")
    weights = {name: make_check_tensor(*weight.shape) for name, weight in layer.named_parameters()}
    layer.load_state_dict(weights, assign=True)
    x = make_check_tensor(5, 3).requires_grad_()
    sizes = [2, 2, 1]
    expected, _ = layer(nn.utils.rnn.PackedSequence(x, torch.tensor(sizes)))
    actual, _ = run(layer, [x[:, None]], 1, sizes, None)
    require_same_gradients(actual, expected.data, [x, *layer.parameters()])


class _InputProjection:
    """The input projection of a subset of a layer's terms, each with its columns of the weight."""

    def __init__(self) -> None:
        self._mixtures: list[tuple[TokenMixture, slice]] = []
        self._dense: list[Tensor] = []
        self._dense_columns: list[slice] = []
        self._batch_shape: Sequence[int] = ()

    def add(self, term: Term, columns: slice) -> None:
        self._batch_shape = term.shape[:2]
        if isinstance(term, Tensor):
            self._dense.append(term)
            self._dense_columns.append(columns)
        else:
            self._mixtures.append((term, columns))

    def project(self, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """(rows, candidates or 1, gates), or None if there are no terms."""
        if not self._batch_shape:
            return None
        mixed = [
            term.apply_to_tokens(linear(term.tokens, weight[:, part]))
            for term, part in self._mixtures
        ]
        if not mixed:
            return linear(*self._get_dense_operands(weight), bias).unflatten(0, self._batch_shape)
        gates = reduce(Tensor.add_, mixed)
        if self._dense:
            gates = add_linear(gates, *self._get_dense_operands(weight))
        if bias is not None:
            gates.add_(bias)
        return gates.unflatten(0, self._batch_shape)

    def _get_dense_operands(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        self._dense = [_concat_columns(self._dense)]  # once, for both directions
        dense_weight = _concat_columns([weight[:, columns] for columns in self._dense_columns])
        return self._dense[0].flatten(0, 1), dense_weight


def _concat_columns(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, -1)


@dataclass(frozen=True)
class _StepSchedule:
    sizes: list[int]
    """The row count of each step: its active sequences times the candidates."""
    candidates: int
    reverse: bool

    def list_steps(self) -> list[int]:
        return sorted(range(len(self.sizes)), reverse=self.reverse)


class _Recurrence(torch.autograd.Function):
    """The time loop, given the `unshared` and the `shared` input projections.

    The gates are the largest tensor of a training step, so one buffer is reused: `unshared` is
    overwritten by the activations, and those by their gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        unshared: Tensor | None,
        shared: Tensor | None,
        weight: Tensor,
        initial_hidden: Tensor,
        initial_cell: Tensor,
        schedule: _StepSchedule,
    ) -> tuple[Tensor, Tensor]:
        sizes = schedule.sizes
        rows = sum(sizes)
        width = weight.shape[1]
        gates = weight.new_empty(rows, 4 * width) if unshared is None else unshared.detach()
        gates = gates.view(rows, -1)
        outputs = weight.new_empty(rows, width)
        last_cell = initial_cell.clone()
        step_gates = gates.split(sizes)
        step_outputs = outputs.split(sizes)
        sequences = [size // schedule.candidates for size in sizes]
        step_shared = () if shared is None else shared.split(sequences)
        project = prepare_linear(weight, sizes[0])
        needs_grad = any(ctx.needs_input_grad)
        previous_hidden, cells = {}, {}

        hidden, cell = initial_hidden[:0], initial_cell[:0]
        for time in schedule.list_steps():
            size = sizes[time]
            if size < len(cell):
                last_cell[size : len(cell)] = cell[size:]
            hidden = _get_active_states(hidden, initial_hidden, size)
            previous_cell = _get_active_states(cell, initial_cell, size)

            step = step_gates[time]
            recurrent = project(hidden).view(-1, schedule.candidates, 4 * width)
            if unshared is None:
                torch.add(recurrent, step_shared[time], out=step.view_as(recurrent))
            elif shared is None:
                step += recurrent.view_as(step)
            else:
                step += recurrent.add_(step_shared[time]).view_as(step)

            input_gate, forget_gate, cell_gate, output_gate = _apply_gate_activations(step)
            cell = torch.addcmul(forget_gate * previous_cell, input_gate, cell_gate)
            cell_tanh = cell.tanh()
            if needs_grad:
                previous_hidden[time] = hidden
                cells[time] = (previous_cell, cell_tanh)
            hidden = torch.mul(output_gate, cell_tanh, out=step_outputs[time])
        last_cell[: len(cell)] = cell

        if needs_grad:
            previous = torch.cat([previous_hidden[time] for time in range(len(sizes))])
            ctx.save_for_backward(gates, weight, previous)
            ctx.cells = cells
            ctx.schedule = schedule
        return outputs, last_cell

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, grad_outputs: Tensor, grad_last_cell: Tensor
    ) -> tuple[Tensor | None, ...]:
        gates, weight, previous = ctx.saved_tensors
        schedule: _StepSchedule = ctx.schedule
        sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
        tanh_backward = torch.ops.aten.tanh_backward
        grad_hidden = torch.zeros_like(grad_last_cell)
        grad_cell = grad_last_cell.clone()
        step_gates = gates.split(schedule.sizes)
        step_grad_outputs = grad_outputs.split(schedule.sizes)
        project = prepare_linear(weight.T, schedule.sizes[0])

        for time in reversed(schedule.list_steps()):
            size = schedule.sizes[time]
            previous_cell, cell_tanh = ctx.cells[time]
            input_gate, forget_gate, cell_gate, output_gate = step_gates[time].chunk(4, 1)
            grad_h = grad_hidden[:size].add_(step_grad_outputs[time])
            grad_c = tanh_backward.default(grad_h * output_gate, cell_tanh).add_(grad_cell[:size])
            torch.mul(grad_c, forget_gate, out=grad_cell[:size])
            grad_input_gate = grad_c * cell_gate
            grad_cell_gate = grad_c * input_gate
            sigmoid_backward(grad_h.mul_(cell_tanh), output_gate, grad_input=output_gate)
            sigmoid_backward(grad_c.mul_(previous_cell), forget_gate, grad_input=forget_gate)
            sigmoid_backward(grad_input_gate, input_gate, grad_input=input_gate)
            tanh_backward.grad_input(grad_cell_gate, cell_gate, grad_input=cell_gate)
            grad_h.copy_(project(step_gates[time]))

        by_candidate = gates.view(-1, schedule.candidates, gates.shape[1])
        grad_unshared = by_candidate if ctx.needs_input_grad[0] else None
        grad_shared = by_candidate.sum(1, keepdim=True) if ctx.needs_input_grad[1] else None
        grad_weight = compute_weight_gradient(gates, previous)
        return grad_unshared, grad_shared, grad_weight, grad_hidden, grad_cell, None


def _get_active_states(previous: Tensor, start: Tensor, size: int) -> Tensor:
    """Return the active sequences' states. In reverse, shorter sequences become active later."""
    if size <= len(previous):
        return previous[:size]
    return torch.cat([previous, start[len(previous) : size]])


def _apply_gate_activations(gates: Tensor) -> tuple[Tensor, ...]:
    """In place. As tanh(x) = 2 sigmoid(2x) - 1, one contiguous sigmoid covers all four gates."""
    input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, 1)
    cell_gate *= 2
    gates.sigmoid_()
    torch.add(_MINUS_ONE, cell_gate, alpha=2, out=cell_gate)
    return input_gate, forget_gate, cell_gate, output_gate
