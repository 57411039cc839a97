"""The rule that selects one candidate from a model's scores."""

from collections import Counter
from itertools import permutations

import pytest

from reelqa import ReelqaError
from reelqa.datasets import Question
from reelqa.tasks.ranking import select_candidate

QUESTIONS = [Question("", f"clip{index}", "Which one?") for index in range(300)]


def select_indices(scores, labels):
    return [
        select_candidate(scores, question, labels.__getitem__).candidate_index
        for question in QUESTIONS
    ]


@pytest.mark.parametrize("labels", ["abc", "aaa"])
def test_ties_are_uniform_over_clips(labels):
    counts = Counter(select_indices([1, 1, 1], labels))
    assert [counts[index] for index in range(3)] == pytest.approx([100] * 3, abs=25)


def test_selected_label_ignores_candidate_order():
    selections = {
        "".join(labels[index] for index in select_indices([1, 1, 1], labels))
        for labels in permutations("abc")
    }
    assert len(selections) == 1


@pytest.mark.parametrize("score", [0.0, -0.5, 80.0])
def test_float32_rounding_does_not_break_a_tie(score):
    noise = 1e-6 * max(1, abs(score))
    assert select_indices([score + noise, score], "ab") == select_indices([score, score], "ab")


def test_lower_scores_are_never_selected():
    assert set(select_indices([0.999, 1, float("-inf"), 1], "abcd")) == {1, 3}


def test_nan_scores_are_refused():
    with pytest.raises(ReelqaError, match="NaN"):
        select_indices([0, float("nan")], "ab")
