import pytest

from reelqa.datasets import Question
from reelqa.datasets.vqa_accuracy import compute_vqa_accuracy
from reelqa.tasks import TASKS, open_task
from tests.datasets.helpers import open_directory


def test_tgif_count_errors(tmp_path):
    questions = [Question(str(count), "c", "", answer=count) for count in (0, 3, 10)]
    task = open_task(open_directory(tmp_path, "tgif-count"), questions[0])
    expected = {"questions": 3, "mse": 1 / 3, "mse_unrounded": 5 / 3, "mse_raw_labels": 2 / 3}
    assert task.score(questions, [0.2, 3.6, 12.0]) == pytest.approx(expected)


@pytest.mark.parametrize(("box", "expected"), [((0, 0, 10, 5), 1), ((0, 0, 10, 4.9), 0)])
def test_box_is_correct_from_half_overlap(box, expected):
    question = Question("1", "image", "two men", answer=(0, 0, 10, 10))
    assert TASKS["box"](None).score_each_question([question], [box]) == [expected]


@pytest.mark.parametrize(
    ("prediction", "answers", "credit"),
    [
        *(
            ("cat", ["cat"] * n + ["dog"] * (10 - n), credit)
            for n, credit in enumerate([0, 0.3, 0.6, 0.9, 1])
        ),
        ("Two!", ["2"] * 9 + ["none"], 1),
        ("Two", ["2"] * 10, 0),
        ("the man dont run.", ["man don't run"] * 4 + ["x"] * 6, 1),
        ("1,000.5", ["1000.5"] * 4 + ["x"] * 6, 1),
        ("t-shirt", ["t shirt"] * 2 + ["tshirt"] * 8, 0.6),
    ],
)
def test_vqa_accuracy(prediction, answers, credit):
    assert compute_vqa_accuracy(prediction, answers) == pytest.approx(credit)
