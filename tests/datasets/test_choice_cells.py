import json

import pytest

from reelqa import ReelqaError
from reelqa.datasets import DatasetOptions
from reelqa.evaluation.prediction_files import score_file
from tests.datasets.helpers import open_directory, write_json

REPORTED_TABLES = "inputs/reported/tables"


def load_rows(directory, *rows, **options):
    write_json(directory / "test.json", [{"clip": "k", **row} for row in rows])
    return [
        (q.text, q.choices, q.answer) for q in open_directory(directory, **options).load("test")
    ]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Which?\nA. red\nB. blue", "B"),
        ("Which?\nA. red\nB. blue", "B. blue"),
        ("Which?\n\nOptions:\n(a) red\n(b) blue\n", "blue"),
        ("Which?\nA) red\nB) blue\nAnswer with the option's letter directly.", "B"),
        ("Which?\nOption 1: red\nOption 2: blue", "Option 2: blue"),
        ("Which?\n1. red\n2. blue", "2"),
        ("Which? Options: (A) red (B) blue", "(B)"),
        ("Which? A. red B. blue", "B"),
    ],
)
def test_choices_are_moved_out_of_the_question(text, answer, tmp_path):
    row = {"question": text, "answer": answer}
    assert load_rows(tmp_path, row) == [("Which?", ("red", "blue"), 1)]


def test_choices_repeated_in_the_question_are_removed_from_it(tmp_path):
    row = {"question": "Which?\nA. red\nB. blue", "options": ["red", "blue"], "answer": "B"}
    assert load_rows(tmp_path, row) == [("Which?", ("red", "blue"), 1)]


@pytest.mark.parametrize("text", ["In which order?\nA. sit\nB. run", "Is J. K. Rowling there?"])
def test_open_question_keeps_its_text(text, tmp_path):
    assert load_rows(tmp_path, {"question": text, "answer": "b, a"}) == [(text, (), "b, a")]


@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        (["A. red", "B. blue"], "B"),
        (["A.red", "B.blue"], "B.blue"),
        (["(a) red", "(b) blue"], "blue"),
        (["1. red", "2. blue"], "2. blue"),
        (["B. red", "A. blue"], "A"),
        ([{"id": 7, "text": "red"}, {"id": 0, "text": "blue"}], 0),
        ([{"label": "A", "text": "red"}, {"label": "B", "text": "blue"}], "B"),
        ([{"text": "red", "correct": False}, {"text": "blue", "correct": True}], None),
        ({"label": ["A", "B"], "text": ["red", "blue"]}, "B"),
    ],
)
def test_labels_are_not_part_of_a_choice(choices, answer, tmp_path):
    row = {"question": "Which?", "options": choices, "answer": answer}
    assert load_rows(tmp_path, row) == [("Which?", ("red", "blue"), 1)]


@pytest.mark.parametrize("choices", [("1.5", "2.5"), ("A. Smith", "J. Jones"), ("1:30", "2:30")])
def test_choices_that_only_resemble_labels_are_kept(choices, tmp_path):
    row = {"question": "Which?", "options": choices, "answer": choices[1]}
    assert load_rows(tmp_path, row) == [("Which?", choices, 1)]


def test_two_correct_choices_are_refused(tmp_path):
    choices = [{"text": text, "correct": True} for text in ("red", "blue")]
    with pytest.raises(ReelqaError, match=r"'options'.*found 2"):
        load_rows(tmp_path, {"question": "Which?", "options": choices})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Which?\nA. x\nB. y"}, ("Which?\nA. x\nB. y", (), "b")),
        ({"question": "Which?", "options": ["A. x", "B. y"]}, ("Which?", ("A. x", "B. y"), 1)),
    ],
)
def test_verbatim_cells_gives_the_questions_of_older_runs(row, expected, tmp_path):
    assert load_rows(tmp_path, {**row, "answer": "B"}, verbatim_cells=True) == [expected]


@pytest.mark.parametrize("name", ["choices_in_question", "number_words"])
def test_reported_predictions_are_all_correct(name, shared):
    directory = shared / REPORTED_TABLES / name
    options = DatasetOptions(dataset="custom", annotations=directory)
    assert score_file(directory / "predictions.json", options, "val")["accuracy"] == 1


@pytest.mark.parametrize(
    "name", ["labelled_choices", "object_choices", "video_struct", "conversations"]
)
def test_reported_tables(name, shared):
    expected = json.loads((shared / "inputs/reported/expected.json").read_text())
    [rows] = [case["questions"] for path, case in expected.items() if f"/{name}/" in path]
    questions = open_directory(shared / REPORTED_TABLES / name).load("val")
    assert [[q.clip, q.text, list(q.choices), q.answer] for q in questions] == [
        [row["clip"], row["text"], row["choices"], row["answer"]] for row in rows
    ]
