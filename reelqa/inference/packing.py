"""Pack sequences that share a prefix into one row of a batch, so that the prefix is read once.

A token attends to the prefix and to the earlier tokens of its own sequence, and each sequence's
positions restart at the end of the prefix. Its logits are therefore those of a plain call.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map

from reelqa.features.chat_model import ChatModel, capture_arguments, wrap_rejected_inputs
from reelqa.features.prompt_prefix import PromptPrefix, UnsupportedPrefixError

PREFIX_BRANCH = -1
_PADDING_BRANCH = -2
_FULL_ATTENTION = "full_attention"
_SLIDING_ATTENTION = "sliding_attention"


class Span(NamedTuple):
    """Consecutive tokens of the prefix or of one sequence."""

    branch: int
    """The sequence's index, or PREFIX_BRANCH."""
    start: int
    """The first token's index in the unpacked sequence."""
    token_ids: Sequence[int]


@dataclass(frozen=True)
class PackedTokens:
    """Each tensor is (rows, length), padded on the right."""

    token_ids: Tensor
    branches: Tensor
    offsets: Tensor
    """Each token's index in its unpacked sequence."""

    @classmethod
    def from_spans(cls, rows: Sequence[Sequence[Span]], device: torch.device) -> "PackedTokens":
        length = max(sum(len(span.token_ids) for span in spans) for spans in rows)
        token_ids: list[int] = []
        branches: list[int] = []
        offsets: list[int] = []
        for spans in rows:
            padding_length = length - sum(len(span.token_ids) for span in spans)
            for span in (*spans, Span(_PADDING_BRANCH, 0, [0] * padding_length)):
                token_ids += span.token_ids
                branches += [span.branch] * len(span.token_ids)
                offsets += range(span.start, span.start + len(span.token_ids))
        stacked = torch.tensor([token_ids, branches, offsets], device=device)
        return cls(*stacked.view(3, len(rows), length))

    @classmethod
    def from_rows(cls, rows: Sequence["PackedTokens"]) -> "PackedTokens":
        """Stack batches of one row each."""
        return cls(
            pad_sequence([row.token_ids[0] for row in rows], batch_first=True),
            pad_sequence([row.branches[0] for row in rows], True, padding_value=_PADDING_BRANCH),
            pad_sequence([row.offsets[0] for row in rows], batch_first=True),
        )

    def find_columns(self, row_index: int, branches: Sequence[int]) -> Tensor:
        """The indices of the row's tokens that belong to one of `branches`."""
        row = self.branches[row_index]
        return torch.isin(row, row.new_tensor(branches)).nonzero()[:, 0]

    def select(self, row_index: int, columns: Tensor) -> "PackedTokens":
        return PackedTokens(*(tensor[row_index, columns][None] for tensor in vars(self).values()))

    def concatenate(self, other: "PackedTokens") -> "PackedTokens":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return PackedTokens(*(torch.cat(pair, 1) for pair in pairs))

    def create_position_ids(self, position_deltas: Sequence[Tensor]) -> Tensor:
        """`position_deltas` has the result of `get_position_delta` for each row."""
        return self.offsets + torch.cat(list(position_deltas), -2).to(self.offsets.device)

    def create_masks(self, keys: "PackedTokens", model: ChatModel) -> dict[str, Tensor]:
        """By layer type: the additive (rows, 1, queries, keys) mask, with `self` as the queries."""
        key_branches = keys.branches[:, None, None, :]
        key_offsets = keys.offsets[:, None, None, :]
        query_offsets = self.offsets[:, None, :, None]
        is_same_branch = key_branches == self.branches[:, None, :, None]
        is_causal = is_same_branch | (key_branches == PREFIX_BRANCH)
        is_causal &= key_offsets <= query_offsets
        masks = {}
        for layer_type in list_layer_types(model):
            is_visible = is_causal
            if layer_type == _SLIDING_ATTENTION:
                window = model.text_config.sliding_window
                is_visible = is_causal & (key_offsets > query_offsets - window)
            masks[layer_type] = _to_additive_mask(is_visible, model.dtype)
        return masks


def list_layer_types(model: ChatModel) -> set[str]:
    """Raise for layers that a mask cannot separate the sequences in, such as recurrent ones."""
    config = model.text_config
    has_window = getattr(config, "sliding_window", None) is not None
    default_type = _SLIDING_ATTENTION if has_window else _FULL_ATTENTION
    layer_types = set(getattr(config, "layer_types", None) or [default_type])
    if other_types := layer_types - {_FULL_ATTENTION, _SLIDING_ATTENTION}:
        raise UnsupportedPrefixError(f"it has {', '.join(sorted(other_types))} layers")
    return layer_types


def _to_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


def to_mask_argument(masks: dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
    """A model with one type of layer may not accept a dict."""
    return masks if len(masks) > 1 else next(iter(masks.values()))


def get_position_delta(decoder_arguments: Mapping[str, Any]) -> Tensor:
    """(..., 1, 1): position id minus token index, for the text that follows a prefix.

    It is nonzero, with one value for each axis, where frames have three-dimensional positions.
    """
    position_ids = decoder_arguments.get("position_ids")
    if position_ids is None:
        raise UnsupportedPrefixError("its language model is given no position ids")
    return position_ids[..., -1:] - (position_ids.shape[-1] - 1)


def count_common_tokens(sequences: Iterable[Sequence[int]]) -> int:
    """The length of the longest common prefix."""
    count = 0
    for token_ids in zip(*sequences, strict=False):
        if len(set(token_ids)) > 1:
            break
        count += 1
    return count


@dataclass(frozen=True)
class Pack:
    """Sequences about one segment."""

    prefix: PromptPrefix
    sequences: Sequence[list[int]]
    """Each is `prefix.encode_prompt(...)`, followed by any other token ids."""
    output_counts: Sequence[int]
    """For each sequence, the number of final positions whose logits are needed."""

    def split_spans(self) -> list[Span]:
        """The shared tokens, and then the remainder of each sequence."""
        pairs = zip(self.sequences, self.output_counts, strict=True)
        shared_count = count_common_tokens(ids[: len(ids) - count] for ids, count in pairs)
        spans = [Span(PREFIX_BRANCH, 0, self.sequences[0][:shared_count])]
        for index, token_ids in enumerate(self.sequences):
            spans.append(Span(index, shared_count, token_ids[shared_count:]))
        return spans


def compute_logits(model: ChatModel, packs: Sequence[Pack]) -> Tensor:
    """Return (sum of output counts, vocabulary) logits in order, from one pass with gradients.

    The gradients reach the language model's layers, and neither the embeddings of the prefix nor
    the vision encoder. A backward pass that recomputes layers needs `model.attention_context()`.
    """
    rows = [pack.split_spans() for pack in packs]
    tokens = PackedTokens.from_spans(rows, model.device)
    output_indices: list[int] = []
    for row_index, (pack, (shared, *spans)) in enumerate(zip(packs, rows, strict=True)):
        stop = row_index * tokens.token_ids.shape[1] + len(shared.token_ids)
        for span, count in zip(spans, pack.output_counts, strict=True):
            stop += len(span.token_ids)
            output_indices += range(stop - count, stop)
    output_index = torch.tensor(output_indices, device=model.device)
    prefix_arguments = [
        _capture_decoder_arguments(model, pack.prefix, spans[0].token_ids)
        for pack, spans in zip(packs, rows, strict=True)
    ]
    arguments = _merge_decoder_arguments(model, tokens, prefix_arguments)
    with model.attention_context(), wrap_rejected_inputs():
        hidden_states = model.network.get_decoder()(**arguments, use_cache=False)[0]
    outputs = hidden_states.flatten(0, 1)[output_index.to(hidden_states.device)]
    return model.network.get_output_embeddings()(outputs)


def _capture_decoder_arguments(
    model: ChatModel, prefix: PromptPrefix, token_ids: Sequence[int]
) -> dict[str, Any]:
    """The embeddings, positions and masks that the model builds for its language model."""
    decoder = model.network.get_decoder()
    with wrap_rejected_inputs(), capture_arguments(decoder, stop=True) as arguments:
        model.generate(model.create_plain_inputs(prefix, token_ids), 1)
    if arguments.get("inputs_embeds") is None:
        raise UnsupportedPrefixError("its language model is given no input embeddings")
    return arguments


def _merge_decoder_arguments(
    model: ChatModel, tokens: PackedTokens, prefix_arguments: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Build the arguments for `tokens` as text, and overwrite each row's prefix with its own."""
    embedding = model.network.get_input_embeddings()
    # An image placeholder's id may be outside the vocabulary.
    embeddings = embedding(tokens.token_ids.clamp(max=embedding.num_embeddings - 1)).clone()
    position_ids = tokens.create_position_ids(list(map(get_position_delta, prefix_arguments)))
    masks = tokens.create_masks(tokens, model)
    for row, arguments in enumerate(prefix_arguments):
        length = arguments["inputs_embeds"].shape[1]
        embeddings[row, :length] = arguments["inputs_embeds"][0].detach()
        position_ids[..., row, :length] = arguments["position_ids"][..., 0, :]
        # In Gemma 3, the tokens of one image attend to each other in both directions.
        if isinstance(prefix_masks := arguments.get("attention_mask"), dict):
            for layer_type, mask in masks.items():
                if (prefix_mask := prefix_masks[layer_type]) is not None:
                    mask[row, :, :length, :length] = _to_additive_mask(prefix_mask[0], mask.dtype)
    return {
        "inputs_embeds": embeddings,
        "position_ids": position_ids,
        "attention_mask": to_mask_argument(masks),
        **_merge_deepstack_arguments(prefix_arguments, embeddings.shape[1]),
    }


def _merge_deepstack_arguments(
    prefix_arguments: Sequence[Mapping[str, Any]], length: int
) -> dict[str, Any]:
    """Qwen3-VL adds further visual features to the outputs of its first layers."""
    if prefix_arguments[0].get("deepstack_visual_embeds") is None:
        return {}
    masks = [arguments["visual_pos_masks"] for arguments in prefix_arguments]
    features = [arguments["deepstack_visual_embeds"] for arguments in prefix_arguments]
    return {
        "visual_pos_masks": torch.cat([pad(mask, (0, length - mask.shape[1])) for mask in masks]),
        "deepstack_visual_embeds": tree_map(lambda *rows: torch.cat(rows), *features),
    }
