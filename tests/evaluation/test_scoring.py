"""What a score records of the predictions, besides the task's metric."""

import pytest

from reelqa.datasets import Question
from reelqa.evaluation.scoring import score_predictions
from reelqa.inference.base import FeatureSource, Prediction, SplitPlan
from reelqa.tasks import open_task
from tests.datasets.helpers import open_directory


@pytest.fixture
def plan(tmp_path):
    types = ["plot", "plot", "plot", "count"]
    questions = [
        Question(str(index), f"c{index}", "What?", ("x", "y"), 0, groups=(name,))
        for index, name in enumerate(types)
    ]
    task = open_task(open_directory(tmp_path), questions[0])
    return SplitPlan("val", task, questions, FeatureSource(), {"skipped": 0})


def test_the_frame_hit_rate_is_over_questions_with_marked_spans(plan):
    plan.marked_spans = {"0": [(1, 2), (8, 9)], "1": [(3, 4)], "2": [(5, 6)]}
    result = score_predictions(plan, [Prediction(0, frame_times=(4.5, 8.0))] * 4, {})
    assert result.columns["frame_hit_rate"] == [1, 0, 0, None]
    assert result.scores["frame_hit_rate"] == pytest.approx(1 / 3)


def test_token_counts_are_summed(plan):
    result = score_predictions(plan, [Prediction(0, token_usage={"prompt_tokens": 7})] * 4, {})
    assert result.scores["token_usage"] == {"prompt_tokens": 28}


def test_the_mean_over_types_weights_each_type_equally(plan):
    plan.task.dataset.averages_groups = True
    scores = score_predictions(plan, list(map(Prediction, [0, 1, 1, 0])), {}).scores
    assert scores["group_mean_accuracy"] == pytest.approx((1 / 3 + 1) / 2)
