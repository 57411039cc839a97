import json

import pytest

from reelqa.cli import main
from reelqa.datasets import load
from tests.datasets.helpers import write_json

ROWS = ["a,q,red,green,,green", "b,q,cat,dog,hen,hen"]


@pytest.fixture
def score(tmp_path, capsys):
    """A function that runs `score`, and returns the accuracy or the error output."""

    def run(predictions, *flags, rows=ROWS):
        (tmp_path / "test.csv").write_text("\n".join(["clip,question,A,B,C,answer", *rows]))
        ids = {question.clip: question.id for question in load("custom", tmp_path, "test")}
        if isinstance(predictions, dict):
            predictions = {ids.get(clip, clip): value for clip, value in predictions.items()}
        file = write_json(tmp_path / "out/p.json", predictions)
        dataset_flags = ["--dataset", "custom", "--annotations", str(tmp_path), "--split", "test"]
        status = main(["score", str(file), *dataset_flags, "--json", *flags])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)["accuracy"]

    return run


@pytest.mark.parametrize(
    "prediction",
    [1, 1.0, "B", "(b)", "B. green", "Green.", "Answer: B", {"prediction": 1, "answer": 0}],
)
def test_a_choice_is_an_index_a_letter_or_its_text(prediction, score):
    assert score({"a": prediction, "b": "cat"}) == 0.5


@pytest.mark.parametrize(
    ("predictions", "expected"),
    [
        ({"a": 0}, "1 of the 2"),
        ({"a": 2, "b": "D"}, "2 bad rows"),
        ({"a": "A. green", "b": 0}, "'A. green'"),
        ([{"id": 1, "answer": 0}, {"id": 1, "answer": 1}], "id 1"),
        ([{"id": 1, "answer": 0, "output": 1}], "prediction or pred or response"),
    ],
)
def test_bad_predictions(predictions, expected, score):
    assert expected in score(predictions)


def test_row_ids_are_rejected_by_default(score):
    assert "--row-ids" in score({"test-0": 1, "test-1": 2}, rows=ROWS[::-1])


def test_row_ids_are_accepted_with_the_flag(score):
    assert score({"test-0": 1, "test-1": 2}, "--row-ids") == 1
