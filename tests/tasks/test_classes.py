import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from reelqa import ReelqaError
from reelqa.datasets import Question
from reelqa.tasks import open_task
from reelqa.tasks.classes import ClassLabels
from reelqa.tasks.intervals import Clusters
from reelqa.tasks.metrics import get_signed_score
from tests.datasets.helpers import open_directory


@pytest.fixture
def score_answers(tmp_path):
    def score(answers, predictions, choices=()):
        questions = [
            Question(str(index), f"clip{index}", "what?", choices, answer)
            for index, answer in enumerate(answers)
        ]
        return open_task(open_directory(tmp_path), questions[0]).score(questions, predictions)

    return score


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(10))
def test_class_metrics_equal_scikit_learn(seed, score_answers):
    rng = np.random.default_rng(seed)
    answers = rng.choice(["cat", "dog", "eel", "fox"], 40, p=[0.6, 0.3, 0.07, 0.03]).tolist()
    predictions = rng.choice(["cat", "dog", "fox", "no class"], 40).tolist()
    labels = sorted(set(answers))
    options = {"labels": labels, "zero_division": 0}
    scores = score_answers(answers, predictions)

    expected = sklearn_metrics.balanced_accuracy_score(answers, predictions)
    assert scores["balanced_accuracy"] == pytest.approx(expected)
    expected = sklearn_metrics.f1_score(answers, predictions, average="macro", **options)
    assert scores["macro_f1"] == pytest.approx(expected)
    expected = sklearn_metrics.precision_recall_fscore_support(answers, predictions, **options)
    actual = [list(scores["classes"][label].values()) for label in labels]
    np.testing.assert_allclose(actual, np.transpose(expected))


def test_replicates_equal_the_metric_without_each_cluster():
    rng = np.random.default_rng(0)
    answers, predictions = rng.choice(list("abc"), (2, 60))
    keys = rng.choice(list("12345"), 60)
    labels = ClassLabels.from_keys(answers, [predictions], answers)
    actual = labels.resample_metrics(Clusters.from_keys(keys))["macro_f1"].replicates[0]
    expected = [
        sklearn_metrics.f1_score(answers[keys != key], predictions[keys != key], average="macro")
        for key in dict.fromkeys(keys)
    ]
    np.testing.assert_allclose(actual, expected)


def test_spellings_of_one_answer_are_one_class(score_answers):
    scores = score_answers(["Two", "2", "three", "three"], ["two.", "2", "3", "2"])
    assert [values["recall"] for values in scores["classes"].values()] == [1, 0.5]


def test_an_unparsed_choice_is_not_the_last_class(score_answers):
    scores = score_answers([0, 1], [0, -1], choices=("yes", "no"))
    assert scores["classes"]["no"]["recall"] == 0


@pytest.mark.parametrize("answers", [list("abcde"), [f"word{index}" for index in range(31)] * 3])
def test_many_or_unrepeated_answers_are_not_classes(answers, score_answers):
    with pytest.raises(ReelqaError, match="macro_f1"):
        get_signed_score(score_answers(answers, answers), "macro_f1")
