"""Prefill a segment's frames and speech once, for all of its prompts."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from transformers import DynamicCache

from reelqa.features.chat_model import (
    ChatModel,
    Generation,
    capture_arguments,
    wrap_rejected_inputs,
)
from reelqa.features.prompt_prefix import PromptPrefix, UnsupportedPrefixError
from reelqa.inference.packing import (
    count_common_tokens,
    get_position_delta,
    list_layer_types,
)

# These change greedy decoding, and only `generate` implements them.
_UNPACKED_GENERATION_SETTINGS = (
    *("bad_words_ids", "begin_suppress_tokens", "suppress_tokens", "sequence_bias"),
    *("no_repeat_ngram_size", "min_length", "min_new_tokens", "exponential_decay_length_penalty"),
    *("forced_bos_token_id", "forced_eos_token_id", "stop_strings"),
)


class Prompt(NamedTuple):
    text: str
    max_new_tokens: int


@dataclass
class TokenSequence:
    """A prompt's tokens, and as much of its reply as has been decoded."""

    prompt_ids: list[int]
    max_new_tokens: int
    reply_ids: list[int] = field(default_factory=list)
    first_logits: Tensor = field(init=False)
    is_finished: bool = False


class PrefixCache:
    """The language model's key-value cache after one segment's frames and speech."""

    def __init__(
        self, model: ChatModel, prefix: PromptPrefix, speech_prefix: str, *, is_packed: bool
    ) -> None:
        self.model = model
        self.prefix = prefix
        self._speech_prefix = speech_prefix
        self._is_packed = is_packed
        if is_packed:
            _require_packable(model)
        # The prompts of two different questions diverge where the speech ends.
        probes = self.encode_prompt("A"), self.encode_prompt("1")
        self.token_ids = probes[0][: count_common_tokens(probes)]
        self._is_filled = False

    def encode_prompt(self, text: str) -> list[int]:
        return self.prefix.encode_prompt(self.model.format, self._speech_prefix + text)

    def prepare_sequences(self, prompts: Sequence[Prompt]) -> list[TokenSequence]:
        """Tokenise `prompts`, and fill the cache with tokens that all of them start with."""
        sequences = []
        for text, max_new_tokens in prompts:
            token_ids = self.encode_prompt(text)
            self.model.format.require_prompt_fits(len(token_ids) + max_new_tokens, f"{text!r:.40}")
            sequences.append(TokenSequence(token_ids, max_new_tokens))
        # A question's first characters can merge with the last cached token.
        prompt_ids = [sequence.prompt_ids[:-1] for sequence in sequences]
        shared_count = count_common_tokens([self.token_ids, *prompt_ids])
        if not self._is_filled or shared_count < len(self.token_ids):
            self.prefill(self.token_ids[:shared_count])
        return sequences

    def prefill(self, token_ids: list[int]) -> None:
        inputs = self.model.create_plain_inputs(self.prefix, token_ids)
        if self._is_packed:  # without a config, layers with a sliding window keep every token
            inputs["cache"] = DynamicCache()
        decoder = self.model.network.get_decoder()
        with wrap_rejected_inputs(), capture_arguments(decoder) as decoder_arguments:
            self.cache = self.model.generate(inputs, 1).cache
        if self.cache is None:
            raise UnsupportedPrefixError("it returns no key-value cache")
        if self._is_packed:
            self.position_delta = get_position_delta(decoder_arguments)
        self.token_ids = token_ids
        self._is_filled = True

    @property
    def bytes_per_token(self) -> int:
        total = sum(keys.nbytes + values.nbytes for keys, values, *_ in self.cache)
        return total // len(self.token_ids)

    def generate_singly(self, prompts: Sequence[Prompt]) -> Iterator[Generation]:
        """Continue from a copy of the cache for each prompt, which recurrent layers need."""
        for sequence in self.prepare_sequences(prompts):
            inputs = self.prefix.create_text_inputs(sequence.prompt_ids)
            inputs["cache"] = copy.deepcopy(self.cache)
            with wrap_rejected_inputs():
                generation = self.model.generate(inputs, sequence.max_new_tokens)
            yield generation


def _require_packable(model: ChatModel) -> None:
    list_layer_types(model)
    for name in _UNPACKED_GENERATION_SETTINGS:
        if getattr(model.network.generation_config, name, None):
            raise UnsupportedPrefixError(f"its generation config sets {name}")
