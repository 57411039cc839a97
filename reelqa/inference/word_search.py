"""Rank the cues of transcripts or subtitles by the share of a query's words that they hold."""

import math
import re
import sqlite3
import unicodedata
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from reelqa.inference.moments import Moment
from reelqa.util.cue_text import Cue

_MAX_PAUSE_SECONDS = 2
"""Cues with a longer pause between them belong to different moments."""
# These scripts have no spaces, so each of their characters is indexed as a word.
_UNSPACED_CHARACTER = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")


class WordSearch:
    """SQLite's full-text index finds the words, whatever their case, accents and English stem."""

    def __init__(self, name: str, cues_by_clip: Iterable[tuple[str, Sequence[Cue]]]) -> None:
        self._name = name
        self._cues = [(clip, cue) for clip, cues in cues_by_clip for cue in cues]
        self._lengths = np.array([len(cue.text) for _, cue in self._cues])
        self._is_continued = np.array(
            [self._has_continuation(row) for row in range(len(self._cues))]
        )
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute(
            "CREATE VIRTUAL TABLE cues USING fts5(text, content='', tokenize='porter unicode61')"
        )
        texts = enumerate(_separate_words(cue.text) for _, cue in self._cues)
        self._database.executemany("INSERT INTO cues(rowid, text) VALUES (?, ?)", texts)

    def __len__(self) -> int:
        return len(self._cues)

    def _has_continuation(self, row: int) -> bool:
        """Whether the next cue follows this one closely, in the same clip."""
        if row + 1 == len(self._cues):
            return False
        (clip, cue), (next_clip, next_cue) = self._cues[row : row + 2]
        return clip == next_clip and next_cue.start_seconds - cue.end_seconds <= _MAX_PAUSE_SECONDS

    def find_moments(self, text: str, top_k: int, min_score: float) -> list[Moment]:
        """A moment is one cue, or two if a phrase runs across them."""
        cue_scores, pair_scores = self._score_cues(text)
        is_pair = pair_scores > np.maximum(cue_scores, np.roll(cue_scores, -1))
        scores = np.where(is_pair, pair_scores, cue_scores)
        rows = np.flatnonzero((scores > 0) & (scores >= min_score))
        order = np.lexsort((self._lengths[rows], is_pair[rows], -scores[rows]))
        moments: list[Moment] = []
        used_rows: set[int] = set()
        for first in rows[order].tolist():
            last = first + int(is_pair[first])
            previous = first - int(self._is_continued[first - 1])
            following = last + int(self._is_continued[last])
            if used_rows.isdisjoint(range(previous, following + 1)):
                used_rows.update((first, last))
                moments.append(self._create_moment(first, last, float(scores[first])))
            if len(moments) == top_k:
                break
        return moments

    def _score_cues(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The share of the words' inverse document frequency in each cue, and with the next cue."""
        cue_scores, pair_scores = np.zeros((2, len(self._cues)))
        total_weight = 0.0
        for word in dict.fromkeys(_separate_words(text).lower().split()):
            if not any(character.isalnum() for character in word):
                continue
            literal = '"' + word.replace('"', '""') + '"'  # so that no word is an operator
            rows = self._database.execute("SELECT rowid FROM cues WHERE cues MATCH ?", [literal])
            has_word = np.zeros(len(self._cues), bool)
            has_word[[row for (row,) in rows]] = True
            weight = math.log(1 + len(self._cues) / max(1, has_word.sum()))
            total_weight += weight
            cue_scores += weight * has_word
            pair_scores += weight * (has_word | (np.roll(has_word, -1) & self._is_continued))
        return cue_scores / (total_weight or 1), pair_scores / (total_weight or 1)

    def _create_moment(self, first: int, last: int, score: float) -> Moment:
        clip = self._cues[first][0]
        cues = [cue for _, cue in self._cues[first : last + 1]]
        start = cues[0].start_seconds
        end = max(cue.end_seconds for cue in cues)
        text = " ".join(" ".join(cue.text for cue in cues).split())
        return Moment(clip, start, end, score, (start + end) / 2, {self._name: score}, text)


def _separate_words(text: str) -> str:
    text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode())
    return _UNSPACED_CHARACTER.sub(r" \1 ", text.replace("\0", " "))
