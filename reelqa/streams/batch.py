"""A model's input types. Ragged sequences are concatenated without padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

TensorFunction = Callable[[Tensor], Tensor]


class CueTable(NamedTuple):
    """How a text's words divide into cues, and when each cue is spoken."""

    word_counts: np.ndarray
    """(cues,), each at least 1."""
    span_offsets: np.ndarray
    """(cues, 4) seconds: the cue's start and end, each minus the span's start and end."""


class InputSequence(NamedTuple):
    """One input of one question: its text, a choice, or a stream's context."""

    rows: np.ndarray
    """Word ids (length,) or vectors (length, width)."""
    times: np.ndarray | None = None
    words: np.ndarray | None = None
    unit: bool = False
    spellings: np.ndarray | None = None
    """For each word id, the hash of the word's stem, which an unknown word has too."""
    cues: CueTable | None = None


@dataclass(frozen=True)
class Example:
    """One question, ready for `collate`."""

    question: InputSequence
    choices: list[InputSequence]
    contexts: dict[str, InputSequence]
    target: int
    joint: np.ndarray | None = None
    """(choices, width): the choices' image-text embeddings."""


@dataclass(frozen=True)
class Sequences:
    rows: Tensor
    """Word ids (total,) or vectors (total, width)."""
    lengths: np.ndarray
    """Each length is at least 1. The array stays on the host."""
    unit: bool = False
    """Whether `to` should scale each row to length 1."""
    times: Tensor | None = None
    """For rows and grids, (total,) seconds from the start of the question's span or clip."""
    words: "Sequences | None" = None
    """For an embedded text, its word ids too, if the model asks for them."""
    spellings: Tensor | None = None
    """For a text, the hash of each word's stem, if the model asks for them."""
    cues: Sequence[CueTable] = ()
    """For timed speech with spellings, one table for each sequence. They stay on the host."""

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> "Sequences":
        lengths = np.array([len(array) for array in arrays], np.int64)
        return cls(torch.from_numpy(np.concatenate(arrays)), lengths)

    @classmethod
    def from_input_sequences(cls, inputs: Sequence[InputSequence]) -> "Sequences":
        times = [item.times for item in inputs if item.times is not None]
        words = [item.words for item in inputs if item.words is not None]
        spellings = [item.spellings for item in inputs if item.spellings is not None]
        return replace(
            cls.from_arrays([item.rows for item in inputs]),
            unit=inputs[0].unit,
            times=cls.from_arrays(times).rows if times else None,
            words=cls.from_arrays(words) if words else None,
            spellings=cls.from_arrays(spellings).rows if spellings else None,
            cues=[item.cues for item in inputs if item.cues],
        )

    @property
    def word_ids(self) -> "Sequences":
        """A text's word ids, whether or not its rows are embeddings."""
        return self.words or self

    def padded(self) -> tuple[Tensor, Tensor]:
        """Return the zero-padded rows (sequences, max length, ...) and the mask of valid rows."""
        is_valid = np.arange(self.lengths.max()) < self.lengths[:, None]
        indices = _copy_to_device(np.flatnonzero(is_valid), self.rows)
        zeros = self.rows.new_zeros(is_valid.size, *self.rows.shape[1:])
        flat = zeros.index_copy(0, indices, self.rows)
        return flat.unflatten(0, is_valid.shape), _copy_to_device(is_valid, self.rows)

    def mean(self) -> Tensor:
        """Each sequence's mean vector, (sequences, width)."""
        indices = _copy_to_device(np.arange(len(self.lengths)).repeat(self.lengths), self.rows)
        zeros = self.rows.new_zeros(len(self.lengths), self.rows.shape[1])
        sums = zeros.index_add(0, indices, self.rows)
        return sums / _copy_to_device(self.lengths, self.rows)[:, None]

    def map_tensors(self, function: TensorFunction) -> "Sequences":
        return replace(
            self,
            rows=function(self.rows),
            times=None if self.times is None else function(self.times),
            words=self.words and self.words.map_tensors(function),
            spellings=None if self.spellings is None else function(self.spellings),
        )

    def to(self, device: torch.device | str) -> "Sequences":
        """Transfer rows in their stored dtype, often float16, and convert them on `device`."""
        moved = self.map_tensors(lambda tensor: _move_tensor(tensor, device))
        if self.unit:
            return replace(moved, rows=functional.normalize(moved.rows), unit=False)
        return moved


@dataclass(frozen=True)
class Batch:
    """The inputs and targets of several questions."""

    question: Sequences
    choices: Sequences | None
    """Every question's choices in turn. A question with fewer than the others repeats its last."""
    contexts: dict[str, Sequences]
    target: Tensor
    """A choice, a class or a count for each question; -1 where there is none."""
    offered: Tensor | None = None
    """(questions, choices): False for padded choices. None if there is no padding."""
    joint: Tensor | None = None
    """(questions, choices, width): the choices' image-text embeddings."""

    def __len__(self) -> int:
        return len(self.question.lengths)

    def pin_memory(self) -> "Batch":
        return self._map_fields(lambda x: x.map_tensors(Tensor.pin_memory), Tensor.pin_memory)

    def to(self, device: torch.device | str) -> "Batch":
        return self._map_fields(lambda x: x.to(device), lambda tensor: _move_tensor(tensor, device))

    def _map_fields(
        self, map_sequences: Callable[[Sequences], Sequences], function: TensorFunction
    ) -> "Batch":
        return Batch(
            question=map_sequences(self.question),
            choices=self.choices and map_sequences(self.choices),
            contexts={name: map_sequences(context) for name, context in self.contexts.items()},
            target=function(self.target),
            offered=None if self.offered is None else function(self.offered),
            joint=None if self.joint is None else function(self.joint),
        )


@dataclass(frozen=True)
class AnswerClasses:
    """The texts of an open-ended task's classes, in the order of the model's scores."""

    texts: Sequence[str] = field(default_factory=list)
    words: Sequences | None = None
    """Their word ids, if the run has a vocabulary."""
    joint: Tensor | None = None
    """(classes, width) image-text embeddings, if the run has them."""


def collate(examples: Sequence[Example]) -> Batch:
    """Join examples into a batch. Call its `to(device)` before giving it to a model."""
    counts = np.array([len(example.choices) for example in examples])
    positions = np.arange(counts.max())
    choice_indices = np.minimum(positions, counts[:, None] - 1).tolist()
    choices = []
    joint = []
    for example, indices in zip(examples, choice_indices, strict=True):
        choices += [example.choices[index] for index in indices]
        if example.joint is not None:
            joint.append(example.joint[indices])
    contexts = {
        name: Sequences.from_input_sequences([example.contexts[name] for example in examples])
        for name in examples[0].contexts
    }
    is_valid = positions < counts[:, None]
    return Batch(
        question=Sequences.from_input_sequences([example.question for example in examples]),
        choices=Sequences.from_input_sequences(choices) if choices else None,
        contexts=contexts,
        target=torch.tensor([example.target for example in examples]),
        offered=None if is_valid.all() else torch.from_numpy(is_valid),
        joint=torch.from_numpy(np.stack(joint)) if joint else None,
    )


def _move_tensor(tensor: Tensor, device: torch.device | str) -> Tensor:
    tensor = tensor.to(device, non_blocking=True)
    return tensor.float() if tensor.is_floating_point() else tensor


def _copy_to_device(array: np.ndarray, tensor: Tensor) -> Tensor:
    """Copy a host array to the device of `tensor` without synchronizing."""
    return torch.from_numpy(array).to(tensor.device, non_blocking=True)
