"""HME's two external memories. Each sequence has (slots, width) cells that start at zero.

Inputs and outputs are packed, (rows, candidates, width). Products of the inputs are taken for
all steps at once, and each step's products of one state are taken together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reelqa.accel import linear
from reelqa.models.packing import Packing


def create_normal_linear(
    in_dim: int, out_dim: int, bias: bool = False, std: float = 0.01
) -> nn.Linear:
    layer = nn.Linear(in_dim, out_dim, bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _split_steps(packed: Tensor, packing: Packing) -> Sequence[Tensor]:
    return packed.flatten(0, 1).split([size * packed.shape[1] for size in packing.batch_sizes])


def _drop_finished(size: int, *states: Tensor) -> Sequence[Tensor]:
    """Keep the first `size` rows of each state: the sequences that have not ended."""
    return states if len(states[0]) == size else [state[:size] for state in states]


def _read_memory(memory: Tensor, logits: Tensor) -> Tensor:
    """The mean of the (sequences, slots, width) cells, weighted by a softmax over the slots."""
    return _WeightedSum.apply(logits.softmax(-1).to(memory.dtype), memory)


class _WeightedSum(torch.autograd.Function):
    """A `bmm` with one row. torch would take its gradient by an outer-product `bmm`, and on a GPU
    it sends those to Triton, which needs a C compiler.
    """

    @staticmethod
    def forward(ctx: Any, weights: Tensor, cells: Tensor) -> Tensor:
        ctx.save_for_backward(weights, cells)
        return (weights[:, None] @ cells).squeeze(1).to(cells.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        weights, cells = ctx.saved_tensors
        grad_weights = (grad[:, None] @ cells.mT).squeeze(1)
        return grad_weights, weights[..., None] * grad[:, None]


class _ModalityTerms(NamedTuple):
    """The three summands of one modality's [content; address; hidden]."""

    from_input: Tensor
    state_weight: Tensor
    read_weight: Tensor
    """Applies only to the hidden part."""


class _Modality(nn.Module):
    """The linear layers of one modality: appearance or motion."""

    def __init__(self, width: int, slots: int) -> None:
        super().__init__()
        self.content = nn.Linear(2 * width, width)
        self.address = nn.Linear(2 * width, slots)
        self.hidden = nn.Linear(3 * width, width)

    def split(self, x: Tensor) -> _ModalityTerms:
        by_state, by_input = torch.cat([self.content.weight, self.address.weight]).chunk(2, 1)
        hidden_by_input, hidden_by_read, hidden_by_state = self.hidden.weight.chunk(3, 1)
        bias = torch.cat([self.content.bias, self.address.bias, self.hidden.bias])
        return _ModalityTerms(
            from_input=linear(x, torch.cat([by_input, hidden_by_input]), bias),
            state_weight=torch.cat([by_state, hidden_by_state]),
            read_weight=hidden_by_read,
        )


class VideoMemory(nn.Module):
    """Appearance and motion each keep a state and write to the cells. A third state reads both."""

    def __init__(self, width: int, slots: int) -> None:
        super().__init__()
        self.width = width
        self.slots = slots
        self.appearance = _Modality(width, slots)
        self.motion = _Modality(width, slots)
        self.read = nn.Linear(3 * width, slots)
        self.mix = nn.Linear(3 * width, 3)
        self.hidden = nn.Linear(2 * width, width)

    def forward(self, appearance: Tensor, motion: Tensor, packing: Packing) -> Tensor:
        modalities = [self.appearance.split(appearance), self.motion.split(motion)]
        joint_by_read, joint_by_state = (w.contiguous() for w in self.hidden.weight.chunk(2, 1))
        read_weight = torch.cat([*(terms.read_weight for terms in modalities), joint_by_read])
        control_weight = torch.cat([self.read.weight, self.mix.weight])
        control_bias = torch.cat([self.read.bias, self.mix.bias])

        count = len(packing) * appearance.shape[1]
        memory = appearance.new_zeros(count, self.slots, self.width)
        joint = appearance.new_zeros(count, self.width)
        states = [joint, joint]
        outputs = []
        inputs = [_split_steps(terms.from_input, packing) for terms in modalities]
        for from_inputs in zip(*inputs, strict=True):
            memory, joint, *states = _drop_finished(len(from_inputs[0]), memory, joint, *states)
            control = linear(torch.cat([*states, joint], 1), control_weight, control_bias)
            read_logits, mix = control.split([self.slots, 3], 1)
            *from_reads, joint_from_read = linear(
                _read_memory(memory, read_logits), read_weight
            ).chunk(3, 1)

            contents, addresses = [], []
            for index, terms in enumerate(modalities):
                sums = linear(states[index], terms.state_weight) + from_inputs[index]
                content, address, hidden = sums.split([self.width, self.slots, self.width], 1)
                contents.append(content.relu())
                addresses.append(address.softmax(-1))
                states[index] = (hidden + from_reads[index]).relu_()
            joint = (linear(joint, joint_by_state, self.hidden.bias) + joint_from_read).relu_()
            outputs.append(joint)

            keep, write = mix.softmax(-1)[:, None].split([1, 2], -1)
            written = torch.stack(addresses, -1) * write  # (sequences, slots, 2)
            memory = torch.baddbmm(memory * keep, written, torch.stack(contents, 1))
        return torch.cat(outputs).view(appearance.shape)


class QuestionMemory(nn.Module):
    def __init__(self, width: int, slots: int) -> None:
        super().__init__()
        self.width = width
        self.slots = slots
        self.read_gate = nn.Linear(2 * width, 1)
        self.read = nn.Linear(2 * width, slots)
        self.content = nn.Linear(2 * width, width)
        self.address = nn.Linear(2 * width, slots)
        self.write_gate = nn.Linear(2 * width, 1)
        self.by_word = create_normal_linear(width, width, bias=True)
        self.by_read = create_normal_linear(width, width)
        self.by_state = create_normal_linear(width, width)

    def forward(self, words: Tensor, packing: Packing) -> Tensor:
        layers = [self.read_gate, self.read, self.content, self.address, self.write_gate]
        by_word, by_state = torch.cat([layer.weight for layer in layers]).chunk(2, 1)
        by_state = torch.cat([by_state, self.by_state.weight])
        bias = torch.cat([*(layer.bias for layer in layers), self.by_word.bias])
        from_words = linear(words, torch.cat([by_word, self.by_word.weight]), bias)
        widths = [*(layer.out_features for layer in layers), self.width]

        count = len(packing) * words.shape[1]
        memory = words.new_zeros(count, self.slots, self.width)
        state = words.new_zeros(count, self.width)
        outputs = []
        for from_word in _split_steps(from_words, packing):
            memory, state = _drop_finished(len(from_word), memory, state)
            sums = linear(state, by_state) + from_word
            read_gate, read_logits, content, address, write_gate, hidden = sums.split(widths, 1)
            read_vector = read_gate.sigmoid() * _read_memory(memory, read_logits)
            state = (hidden + self.by_read(read_vector)).relu_()
            outputs.append(state)

            written = (write_gate.sigmoid() * content.relu())[:, None]
            write_weights = address.softmax(-1)[..., None]
            memory = torch.baddbmm(memory * (1 - write_weights), write_weights, written)
        return torch.cat(outputs).view(words.shape)
