"""Word tokenization for GloVe and learned embeddings, following TVQA's or MCB's code."""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

PAD, UNKNOWN, END = "<pad>", "<unk>", "<eos>"
RESERVED = (PAD, UNKNOWN, END)

_NOT_WORD = re.compile(r"[^A-Za-z0-9!?:.'`]")
_CLITIC = re.compile(r"'s|'ve|n't|'re|'d|'ll|'m")
_VQA_PUNCTUATION = str.maketrans("-/", "  ", "?!'\"$:@(),.;")
_PUNCTUATION = re.compile(r"[:!.?]")
# Applied in order, so that "hugging" and "hugs" give "hug", and "moved" and "move" give "mov".
_SUFFIX_RULES = (
    (re.compile(r"(?<=[a-z]{3})(ing|ed|es|s|ly)$"), ""),
    (re.compile(r"(?<=[a-z]{2})([b-df-hj-np-tv-z])\1$"), r"\1"),
    (re.compile(r"(?<=[a-z]{3})[eiy]$"), ""),
)


def split_chunk(chunk: str) -> list[str]:
    """Split a string without whitespace into words, by TVQA's rule."""
    chunk = unicodedata.normalize("NFC", chunk).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    chunk = _NOT_WORD.sub(_replace_non_letter, chunk)
    chunk = _CLITIC.sub(r" \g<0>", chunk).replace("...", ".")
    chunk = _PUNCTUATION.sub(r" \g<0> ", chunk)
    return chunk.lower().split()


def _replace_non_letter(match: re.Match[str]) -> str:
    """TVQA's rule keeps only ASCII. Letters, marks and digits of other scripts are kept too."""
    return match[0] if unicodedata.category(match[0])[0] in "LMN" else " "


def _split_vqa_chunk(chunk: str) -> list[str]:
    """MCB's rule for questions about images."""
    return chunk.lower().translate(_VQA_PUNCTUATION).split()


_SPLITTERS = {"tvqa": split_chunk, "vqa": _split_vqa_chunk}


def count_words(texts: Iterable[str], style: str = "tvqa") -> Counter[str]:
    # Most chunks repeat, so count them first and split each distinct chunk once.
    chunks = Counter[str]()
    remaining = iter(texts)
    while batch := list(islice(remaining, 4096)):
        chunks.update(" ".join(batch).split())
    words = Counter[str]()
    for chunk, count in chunks.items():
        for word in _SPLITTERS[style](chunk):
            words[word] += count
    return words


def select_most_frequent(counts: Counter[str], min_count: int, max_count: int | None) -> list[str]:
    """Sort by descending count. Ties are sorted by spelling, so that row order has no effect."""
    frequent = (word for word, count in counts.items() if count >= min_count)
    return sorted(frequent, key=lambda word: (-counts[word], word))[:max_count]


def hash_stem(word: str) -> int:
    """Return a positive hash that a word shares with its regular English inflections."""
    for pattern, replacement in _SUFFIX_RULES:
        word = pattern.sub(replacement, word)
    return zlib.crc32(word.encode()) + 1


class Vocabulary:
    def __init__(self, words: Sequence[str], style: str = "tvqa") -> None:
        """`words` begins with `RESERVED`."""
        self._ids = {word: index for index, word in enumerate(words)}
        self._split = _SPLITTERS[style]
        self._ends_lines = style == "tvqa"
        self._chunk_cache: dict[str, list[int]] = {}

    def encode_with_spellings(self, text: str) -> np.ndarray:
        """Return each word's id and `hash_stem`, as (words, 2) with at least one row.

        In TVQA's style, every line, and so every cue, ends in <eos>, whose hash is 0.
        """
        numbers: list[int] = []
        for line in text.split("\n"):
            for chunk in line.split():
                if chunk not in self._chunk_cache:
                    self._chunk_cache[chunk] = self._encode_chunk(chunk)
                numbers += self._chunk_cache[chunk]
            if self._ends_lines or not numbers:
                numbers += (self._ids[END], 0)
        return np.array(numbers, np.int64).reshape(-1, 2)

    def _encode_chunk(self, chunk: str) -> list[int]:
        numbers: list[int] = []
        for word in self._split(chunk):
            numbers += (self._ids.get(word, self._ids[UNKNOWN]), hash_stem(word))
        return numbers
