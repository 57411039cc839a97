"""Encode a text as word ids, or as its stored token embeddings."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from reelqa.datasets.tokens import Vocabulary
from reelqa.store import Feature, text_key
from reelqa.streams.batch import InputSequence

_MAX_CACHED_TEXTS = 2**16

_get_text_key = lru_cache(_MAX_CACHED_TEXTS)(text_key)


@dataclass
class TextEncoder:
    """Gives rows from `tokens` if that is set, and word ids if `vocabulary` is set."""

    vocabulary: Vocabulary | None
    tokens: Feature | None
    max_tokens: int
    keep_last: bool = False
    with_spellings: bool = False
    # Many questions share a text, and a whole clip's subtitles are long.
    _word_cache: dict[str, tuple[np.ndarray, bool]] = field(default_factory=dict)

    def __call__(self, text: str) -> InputSequence:
        if not self.vocabulary:
            return InputSequence(self._read_tokens(text))
        words, _ = self._encode_words(text)
        sequence = InputSequence(
            words[:, 0], spellings=words[:, 1] if self.with_spellings else None
        )
        return self.add_tokens(sequence, text) if self.tokens else sequence

    def add_tokens(self, words: InputSequence, text: str) -> InputSequence:
        """Return the stored embeddings of `text` as rows, with the ids in `words` attached."""
        return words._replace(rows=self._read_tokens(text), words=words.rows)

    def is_truncated(self, text: str) -> bool:
        if len(text) < self.max_tokens:  # a token takes at least a character
            return False
        if self.tokens:
            return self.tokens.get_row_count(_get_text_key(text)) >= self.max_tokens
        return self._encode_words(text)[1]

    def _read_tokens(self, text: str) -> np.ndarray:
        assert self.tokens
        return self._truncate(self.tokens.values(_get_text_key(text)))

    def _encode_words(self, text: str) -> tuple[np.ndarray, bool]:
        """Return the first or last `max_tokens` ids and stem hashes, and whether any were cut."""
        assert self.vocabulary
        if text in self._word_cache:
            return self._word_cache[text]
        words = self.vocabulary.encode_with_spellings(text)
        encoded = self._truncate(words).copy(), len(words) > self.max_tokens
        if len(self._word_cache) < _MAX_CACHED_TEXTS:
            self._word_cache[text] = encoded
        return encoded

    def _truncate(self, rows: np.ndarray) -> np.ndarray:
        return rows[-self.max_tokens :] if self.keep_last else rows[: self.max_tokens]
