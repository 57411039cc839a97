"""Decode many prompts greedily, with one forward pass for a token of every unfinished reply.

A row of a batch holds one prefix and the sequences that follow it. Finished sequences are evicted
from the key-value cache, so that the longest reply is not decoded at the cost of all of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, RepetitionPenaltyLogitsProcessor

from reelqa.features.chat_model import ChatModel, Generation, wrap_rejected_inputs
from reelqa.features.prompt_prefix import UnsupportedPrefixError
from reelqa.inference.packing import PREFIX_BRANCH, PackedTokens, Span, to_mask_argument
from reelqa.inference.prefix_cache import PrefixCache, Prompt, TokenSequence

MAX_PACK_TOKEN_COUNT = 2048
"""For the prompts and replies that follow one prefix. Attention is quadratic in it."""
_MAX_CACHE_BYTES = 2**29
"""For a batch's key-value cache, including padding. A batch always has at least one row."""
_BATCHES_PROMPTS = {"cuda": True, "cpu": False}
"""One row's prompts already saturate a CPU, so padding them to a batch would only add work."""
_EVICTION_SHARE = 0.25
"""The cache is compacted once this share of its sequences has finished."""


def generate_replies(
    model: ChatModel, groups: Iterable[tuple[PrefixCache, Sequence[Prompt]]], *, is_packed: bool
) -> Iterator[Generation]:
    """Yield a generation for each prompt, in order. `groups` is consumed a batch at a time."""
    if not is_packed:
        return (reply for cache, prompts in groups for reply in cache.generate_singly(prompts))
    rows = (row for cache, prompts in groups for row in _split_rows(cache, prompts))
    return (reply for batch in _group_rows(rows) for reply in _generate_batch(model, batch))


class _PackedRow(NamedTuple):
    prefix_cache: PrefixCache
    sequences: list[TokenSequence]

    @property
    def token_count(self) -> int:
        """The length of the row's key-value cache if every reply reaches its limit."""
        prefix_length = len(self.prefix_cache.token_ids)
        lengths = [len(each.prompt_ids) + each.max_new_tokens for each in self.sequences]
        return prefix_length + sum(length - prefix_length for length in lengths)


def _split_rows(prefix_cache: PrefixCache, prompts: Sequence[Prompt]) -> Iterator[_PackedRow]:
    """Divide `prompts`, in order, into rows of MAX_PACK_TOKEN_COUNT tokens after the prefix."""
    sequences = prefix_cache.prepare_sequences(prompts)
    max_token_count = len(prefix_cache.token_ids) + MAX_PACK_TOKEN_COUNT
    row = _PackedRow(prefix_cache, sequences[:1])
    for sequence in sequences[1:]:
        extended_row = _PackedRow(prefix_cache, [*row.sequences, sequence])
        if extended_row.token_count > max_token_count:
            yield row
            extended_row = _PackedRow(prefix_cache, [sequence])
        row = extended_row
    yield row


def _group_rows(rows: Iterable[_PackedRow]) -> Iterator[list[_PackedRow]]:
    batch: list[_PackedRow] = []
    for row in rows:
        padded_count = (len(batch) + 1) * max(each.token_count for each in (*batch, row))
        if batch and padded_count * row.prefix_cache.bytes_per_token > _MAX_CACHE_BYTES:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


class _RowState(NamedTuple):
    """One row's part of the key-value cache, without padding."""

    row: _PackedRow
    tokens: PackedTokens
    layers: list[tuple[Tensor, Tensor]]
    """Each layer's keys and values, as (1, heads, tokens, width)."""

    @classmethod
    def from_prefix(cls, row: _PackedRow) -> "_RowState":
        prefix_cache = row.prefix_cache
        span = Span(PREFIX_BRANCH, 0, prefix_cache.token_ids)
        tokens = PackedTokens.from_spans([[span]], prefix_cache.model.device)
        return cls(row, tokens, [(keys, values) for keys, values, *_ in prefix_cache.cache])


@torch.no_grad()
def _generate_batch(model: ChatModel, rows: Sequence[_PackedRow]) -> list[Generation]:
    prompt_batches = [rows] if _BATCHES_PROMPTS[model.device.type] else [[row] for row in rows]
    states: list[_RowState] = []
    for batch in prompt_batches:
        decoder = _PackedDecoder(model, list(map(_RowState.from_prefix, batch)))
        decoder.decode_token()
        states += decoder.list_unfinished_states()
    while states:
        decoder = _PackedDecoder(model, states)
        del states  # the decoder has copied their caches
        eviction_count = (1 - _EVICTION_SHARE) * len(decoder.list_active_sequences())
        while len(decoder.list_active_sequences()) > eviction_count:
            decoder.decode_token()
        states = decoder.list_unfinished_states()
    return [
        model.create_generation(sequence.prompt_ids, sequence.reply_ids, sequence.first_logits)
        for row in rows
        for sequence in row.sequences
    ]


class _PackedDecoder:
    """A batch's key-value cache, to which each step appends a token of each unfinished reply."""

    def __init__(self, model: ChatModel, states: Sequence[_RowState]) -> None:
        self._model = model
        self._rows = [state.row for state in states]
        self._keys = PackedTokens.from_rows([state.tokens for state in states])
        self._cache = DynamicCache()
        for layer_index, pairs in enumerate(zip(*(state.layers for state in states), strict=True)):
            keys, values = map(_stack_padded, zip(*pairs, strict=True))
            self._cache.update(keys, values, layer_index)

    def list_active_sequences(self) -> list[TokenSequence]:
        return [each for row in self._rows for each in row.sequences if not each.is_finished]

    def decode_token(self) -> None:
        """Append a token to each unfinished reply."""
        sequences = self.list_active_sequences()
        logits = self._compute_next_logits()
        if not sequences[0].reply_ids:
            for sequence, first_logits in zip(sequences, logits.cpu(), strict=True):
                sequence.first_logits = first_logits
        token_ids = _apply_repetition_penalty(self._model, sequences, logits).argmax(1).tolist()
        for sequence, token_id in zip(sequences, token_ids, strict=True):
            sequence.reply_ids.append(token_id)
            is_at_limit = len(sequence.reply_ids) >= sequence.max_new_tokens
            sequence.is_finished = is_at_limit or token_id in self._model.stop_token_ids

    def list_unfinished_states(self) -> list[_RowState]:
        """Return the cached tokens of the unfinished sequences, and of their prefixes."""
        states = []
        for row_index, row in enumerate(self._rows):
            branches = [index for index, each in enumerate(row.sequences) if not each.is_finished]
            if not branches:
                continue
            columns = self._keys.find_columns(row_index, [PREFIX_BRANCH, *branches])
            select = partial(_select_columns, row_index=row_index, columns=columns)
            layers = [(select(keys), select(values)) for keys, values, *_ in self._cache]
            states.append(_RowState(row, self._keys.select(row_index, columns), layers))
        return states

    def _compute_next_logits(self) -> Tensor:
        """Return the float32 logits of each unfinished sequence's next token, in order."""
        model = self._model
        spans_by_row = [list(_iter_uncached_spans(row)) for row in self._rows]
        queries = PackedTokens.from_spans(spans_by_row, model.device)
        self._keys = self._keys.concatenate(queries)
        is_last = torch.zeros(queries.token_ids.shape, dtype=torch.bool)
        for row_index, spans in enumerate(spans_by_row):
            lengths = torch.tensor([len(span.token_ids) for span in spans], dtype=torch.long)
            is_last[row_index, lengths.cumsum(0) - 1] = True
        position_deltas = [row.prefix_cache.position_delta for row in self._rows]
        with model.attention_context(), wrap_rejected_inputs():
            output = model.network(
                input_ids=queries.token_ids,
                position_ids=queries.create_position_ids(position_deltas),
                attention_mask=to_mask_argument(queries.create_masks(self._keys, model)),
                cache=self._cache,
                use_cache=True,
                logits_to_keep=is_last,
            )
        if output.logits.shape[:-1] != (is_last.sum(),):
            raise UnsupportedPrefixError("it does not select its logits by logits_to_keep")
        return output.logits.float()


def _iter_uncached_spans(row: _PackedRow) -> Iterator[Span]:
    for index, sequence in enumerate(row.sequences):
        if not sequence.reply_ids:
            start = len(row.prefix_cache.token_ids)
            yield Span(index, start, sequence.prompt_ids[start:])
        elif not sequence.is_finished:
            start = len(sequence.prompt_ids) + len(sequence.reply_ids) - 1
            yield Span(index, start, sequence.reply_ids[-1:])


def _select_columns(states: Tensor, row_index: int, columns: Tensor) -> Tensor:
    """A model that is spread over several GPUs keeps each layer's cache on that layer's device."""
    return states[row_index : row_index + 1].index_select(2, columns.to(states.device))


def _stack_padded(states: Sequence[Tensor]) -> Tensor:
    """Concatenate (1, heads, length, width) tensors, padded on the right to one length."""
    length = max(state.shape[2] for state in states)
    return torch.cat([pad(state, (0, 0, 0, length - state.shape[2])) for state in states])


def _apply_repetition_penalty(
    model: ChatModel, sequences: Sequence[TokenSequence], logits: Tensor
) -> Tensor:
    """`generate` applies the checkpoint's penalty even when it decodes greedily."""
    penalty = model.network.generation_config.repetition_penalty
    if penalty in (None, 1):
        return logits
    context_ids = [list({*each.prompt_ids, *each.reply_ids}) for each in sequences]
    length = max(map(len, context_ids))
    padded_ids = [ids + ids[:1] * (length - len(ids)) for ids in context_ids]
    processor = RepetitionPenaltyLogitsProcessor(float(penalty))
    return processor(torch.tensor(padded_ids, device=logits.device), logits)
