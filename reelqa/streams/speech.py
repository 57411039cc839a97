"""Encode the speech around a question's span with cue boundaries and cue times."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from reelqa.datasets.cues import format_cue, select_cues_in_span
from reelqa.datasets.question import Question
from reelqa.datasets.tokens import Vocabulary
from reelqa.streams.batch import CueTable, InputSequence
from reelqa.streams.contexts import Contexts

MARGIN_CUE_COUNT = 5
"""Cues shown on each side of the span's own. Questions often ask what is said next."""


class _EncodedClip(NamedTuple):
    words: np.ndarray
    """(words, 2) ids and spellings of all cues."""
    word_offsets: np.ndarray
    """(cues + 1,)"""
    times: np.ndarray
    """(cues, 2) start and end seconds."""


@dataclass
class SpeechEncoder:
    """Each clip is tokenized once, and a question's input is a slice of it."""

    contexts: Contexts
    vocabulary: Vocabulary
    max_tokens: int
    _clips: dict[tuple[str, str], _EncodedClip] = field(default_factory=dict)

    def encode(self, stream: str, question: Question) -> InputSequence:
        cues = self.contexts.get_cues(stream, question)
        if not cues:
            words = self.vocabulary.encode_with_spellings("")
            table = CueTable(np.array([len(words)]), np.zeros((1, 4)))
            return InputSequence(words[:, 0], spellings=words[:, 1], cues=table)

        span = self.contexts.get_span_seconds(question)
        selected = select_cues_in_span(cues, span)
        first_index = cues.index(selected[0])
        start = max(first_index - MARGIN_CUE_COUNT, 0)
        stop = min(first_index + len(selected) + MARGIN_CUE_COUNT, len(cues))

        clip = self._encode_clip(stream, question)
        word_offsets = clip.word_offsets[start : stop + 1]
        word_offsets = np.minimum(word_offsets, word_offsets[0] + self.max_tokens)
        word_counts = word_offsets[1:] - word_offsets[:-1]
        word_counts = word_counts[word_counts > 0]
        times = clip.times[start : start + len(word_counts), :, None]
        span_offsets = (times - np.array(span or (-math.inf, math.inf))).reshape(-1, 4)
        words = clip.words[word_offsets[0] : word_offsets[-1]]
        return InputSequence(
            words[:, 0], spellings=words[:, 1], cues=CueTable(word_counts, span_offsets)
        )

    def _encode_clip(self, stream: str, question: Question) -> _EncodedClip:
        key = stream, question.clip
        if key not in self._clips:
            cues = self.contexts.get_cues(stream, question)
            lines = [format_cue(cue, tag_all=self.contexts.tag_all_cues) for cue in cues]
            encoded = [self.vocabulary.encode_with_spellings(line) for line in lines]
            word_offsets = np.cumsum([0, *map(len, encoded)])
            times = np.array([(cue.start_seconds, cue.end_seconds) for cue in cues])
            self._clips[key] = _EncodedClip(np.concatenate(encoded), word_offsets, times)
        return self._clips[key]
