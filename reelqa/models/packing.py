"""Index tables for ragged sequences, so that no model computes on padding."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class Mixture(NamedTuple):
    """(rows, k, width) values that are each a weighted sum of a few tokens.

    A linear map of them is the same mixture of the mapped tokens, which costs far less.
    """

    tokens: Tensor
    indices: Tensor
    offsets: Tensor
    weights: Tensor
    shape: tuple[int, int, int]

    def apply_to_tokens(self, tokens: Tensor) -> Tensor:
        """The same mixture of other tokens, as (rows x k, width)."""
        tokens = tokens.to(self.weights.dtype)
        return functional.embedding_bag(
            self.indices, tokens, self.offsets, mode="sum", per_sample_weights=self.weights
        )

    def to(self, dtype: torch.dtype) -> "Mixture":
        return self._replace(tokens=self.tokens.to(dtype))

    def compute_values(self) -> Tensor:
        return self.apply_to_tokens(self.tokens).view(self.shape)


class Packing:
    """Converts between three layouts of sequences with the given `lengths`.

    *joined*: sequence after sequence. *packed*: step after step, longest sequence first, so that
    each step is one slice. *padded*: (sequences, max length), where padding repeats a valid row.
    The index tables are built on the host, so that they never synchronize a GPU.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.lengths = lengths
        self.device = device
        self._order = np.argsort(-lengths, kind="stable")
        self._valid = np.arange(lengths.max()) < lengths[:, None]
        self._steps, ranks = np.nonzero(self._valid[self._order].T)
        self._sequences = self._order[ranks]
        self._starts = np.cumsum(lengths) - lengths
        self._joined_rows = self._starts[self._sequences] + self._steps
        self.batch_sizes: list[int] = self._valid.sum(0).tolist()
        """The number of sequences that have not ended at each step."""

    def __len__(self) -> int:
        return len(self.lengths)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def _select_rows(self, x: Tensor, rows: np.ndarray) -> Tensor:
        return x.index_select(0, self._to_device(rows.ravel())).unflatten(0, rows.shape)

    @cached_property
    def _packed_rows(self) -> np.ndarray:
        return np.argsort(self._joined_rows)

    @cached_property
    def _padded_rows(self) -> np.ndarray:
        return self._starts[:, None] + np.arange(len(self.batch_sizes)) * self._valid

    @cached_property
    def valid_mask(self) -> Tensor:
        """(sequences, longest): False for padding."""
        return self._to_device(self._valid)

    @cached_property
    def sequence_of_row(self) -> Tensor:
        return self._to_device(self._sequences)

    def pack(self, joined: Tensor) -> Tensor:
        return self._select_rows(joined, self._joined_rows)

    def join(self, packed: Tensor) -> Tensor:
        return self._select_rows(packed, self._packed_rows)

    def pad(self, joined: Tensor) -> Tensor:
        return self._select_rows(joined, self._padded_rows)

    def pack_padded(self, padded: Tensor) -> Tensor:
        """(sequences, k, longest, width) -> (rows, k, width)."""
        _, candidates, max_length, _ = padded.shape
        texts = self._sequences[:, None] * candidates + np.arange(candidates)
        rows = texts * max_length + self._steps[:, None]
        return self._select_rows(padded.flatten(0, 2), rows)

    def mix(self, weights: Tensor, tokens: Tensor, token_packing: "Packing") -> Mixture:
        """Build a `Mixture` from padded weights (sequences, k, longest, tokens) over k texts."""
        _, candidates, max_length, max_token_count = weights.shape
        texts = (self._sequences[:, None] * candidates + np.arange(candidates)).ravel()
        counts = token_packing.lengths[texts]
        offsets = np.cumsum(counts) - counts
        token_offsets = np.arange(counts.sum()) - offsets.repeat(counts)
        first_indices = (texts * max_length + self._steps.repeat(candidates)) * max_token_count
        token_weights = self._select_rows(
            weights.flatten(), first_indices.repeat(counts) + token_offsets
        )
        indices = self._to_device(token_packing._starts[texts].repeat(counts) + token_offsets)
        token_weights = token_weights.to(torch.promote_types(token_weights.dtype, torch.float32))
        shape = (len(self._steps), candidates, tokens.shape[1])
        return Mixture(tokens, indices, self._to_device(offsets), token_weights, shape)

    def sort(self, per_sequence: Tensor) -> Tensor:
        return self._select_rows(per_sequence, self._order)

    def restore_order(self, longest_first: Tensor) -> Tensor:
        return self._select_rows(longest_first, np.argsort(self._order))

    def select_last_step(self, packed: Tensor) -> Tensor:
        return self._select_rows(packed, self._packed_rows[self._starts + self.lengths - 1])

    def sum(self, packed: Tensor) -> Tensor:
        totals = packed.new_zeros(len(self), *packed.shape[1:])
        return totals.index_add_(0, self.sequence_of_row, packed)

    def max(self, packed: Tensor) -> Tensor:
        """Over the steps of each sequence. Padding repeats a valid row, so it needs no mask."""
        return self._select_rows(packed, self._packed_rows[self._padded_rows]).max(1).values

    def compute_softmax(self, packed: Tensor) -> Tensor:
        """Over the steps of each sequence, for (rows, k) scores."""
        padded = self.pad(self.join(packed)).masked_fill(~self.valid_mask[..., None], -torch.inf)
        weights = padded.softmax(1).transpose(1, 2)
        return self.pack_padded(weights[..., None]).squeeze(-1)
