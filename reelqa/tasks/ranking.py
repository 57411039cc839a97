"""Select the highest-scoring candidate, and break ties without regard to position."""

import hashlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reelqa.datasets import Question
from reelqa.datasets.clip_names import normalize_clip_name
from reelqa.util.errors import ReelqaError

TIED = "with a tie for the highest score, broken at random"
"""The key, among a score's `adjustments`, of the number of tied questions."""

# Identical inputs in different rows of a float32 matrix product differ by a few roundings.
_TIE_TOLERANCE = 1e-5


class Selection(NamedTuple):
    candidate_index: int
    is_tied: bool


def select_candidate(
    scores: ArrayLike, question: Question, get_label: Callable[[int], object]
) -> Selection:
    """Return the index of the highest of `scores`, which are logits or log-probabilities.

    `get_label` maps an index to its choice, answer class or box. A tie is broken by a hash of the
    label and the question's clip, span and text. The result is therefore uniform over the tied
    candidates, repeatable, and independent of the batch and of the order of the candidates.
    """
    values = np.asarray(scores, dtype=np.float64)
    if np.isnan(values).any():
        raise ReelqaError(f"the model's scores for {question.text!r:.60} contain NaN")
    is_highest = np.isclose(values, values.max(), rtol=_TIE_TOLERANCE, atol=_TIE_TOLERANCE)
    tied_indices = np.flatnonzero(is_highest).tolist()
    if len(tied_indices) == 1:
        return Selection(tied_indices[0], is_tied=False)

    # The id is excluded, because a generated id depends on the order of the choices.
    clip = normalize_clip_name(question.clip)
    span = question.span and [float(bound) for bound in question.span]
    occurrences = Counter[str]()
    digests = {}
    for index in tied_indices:
        label = str(get_label(index))
        occurrences[label] += 1  # a repeated label must not resolve to its first column
        key = ascii((clip, span, question.text, label, occurrences[label]))
        digests[index] = hashlib.sha256(key.encode()).digest()
    return Selection(min(digests, key=digests.__getitem__), is_tied=True)
