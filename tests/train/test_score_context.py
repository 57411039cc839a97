"""Ties, the majority baseline and gold spans, as the commands report them."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

from reelqa.cli import main
from reelqa.train import evaluate, train
from tests.support import build_arguments
from tests.train.custom_tables import create_custom_options, write_table

UNKNOWN_QUESTION_COUNT = 120


def train_quietly(options, directory):
    return train(replace(options, trackers=("none",)), directory)


def write_unknown_choices(path, *, correct_first):
    """No choice occurs in training, so all are encoded as the same unknown token."""
    rows = []
    for index in range(UNKNOWN_QUESTION_COUNT):
        correct, wrong = f"good{index}", f"bad{index}"
        choices = f"{correct},{wrong}" if correct_first else f"{wrong},{correct}"
        rows.append(f"c{8 + index % 4},Which word {index}?,{choices},{correct}")
    write_table(path, rows)


def count_ties(scores):
    return sum(count for name, count in scores["adjustments"].items() if " tie " in name)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return create_custom_options(tmp_path_factory.mktemp("scores"))


@pytest.fixture(scope="module")
def run(options):
    return train_quietly(options, options.store.parent / "run").path


@pytest.fixture(scope="module")
def tied_evaluations(run, tmp_path_factory):
    evaluations = []
    for correct_first in (True, False):
        annotations = tmp_path_factory.mktemp("ties")
        write_unknown_choices(annotations / "test.csv", correct_first=correct_first)
        evaluations.append(evaluate(run, "test", annotations=annotations))
    return evaluations


def test_tied_choices_score_near_chance(tied_evaluations):
    assert tied_evaluations[0].scores["accuracy"] == pytest.approx(0.5, abs=0.15)


def test_tied_predictions_ignore_column_order(tied_evaluations):
    first, second = tied_evaluations
    assert first.columns["shown"] == second.columns["shown"]


def test_ties_are_counted(tied_evaluations):
    assert count_ties(tied_evaluations[0].scores) == UNKNOWN_QUESTION_COUNT


def test_distinct_scores_are_not_counted_as_ties(run):
    assert count_ties(evaluate(run, "test").scores) == 0


@pytest.mark.parametrize("batch_size", [1, 64])
def test_validation_breaks_ties_near_chance(batch_size, custom, tmp_path):
    write_unknown_choices(custom.annotations / "val.csv", correct_first=True)
    record = train_quietly(replace(custom, batch_size=batch_size), tmp_path / "run").record
    assert record.best["accuracy"] == pytest.approx(0.5, abs=0.15)
    assert count_ties(record.val) == UNKNOWN_QUESTION_COUNT
    assert "100.0%" not in " ".join(record.val.get("warnings", []))


@pytest.fixture
def imbalanced_annotations(tmp_path):
    """34 of 39 answers are blue."""
    rows = [
        f"c{8 + index % 4},Which colour {index}?,red,blue,{'red' if index < 5 else 'blue'}"
        for index in range(39)
    ]
    write_table(tmp_path / "imbalanced/test.csv", rows)
    return tmp_path / "imbalanced"


def test_evaluate_prints_majority_baseline(run, imbalanced_annotations, capsys):
    arguments = ["--split", "test", "--annotations", str(imbalanced_annotations)]
    assert main(["evaluate", str(run), *arguments]) == 0
    assert "majority baseline 87.18%" in capsys.readouterr().out


def test_evaluate_warns_below_majority_baseline(run, imbalanced_annotations):
    scores = evaluate(run, "test", annotations=imbalanced_annotations).scores
    assert "87.2%" in scores["warnings"][0]


def test_train_prints_majority_baseline(options, run, capsys):
    assert main(build_arguments(options, run)) == 0
    assert "majority baseline 50.00%" in capsys.readouterr().out


def train_open_answers(custom, task):
    shutil.rmtree(custom.annotations)
    custom.annotations.mkdir()
    if task == "word":
        for split, first_clip in (("train", 0), ("val", 4)):
            answers = enumerate(["cat", "Cat", "cat", "dog"], first_clip)
            rows = [f"c{index},What?,{answer}" for index, answer in answers]
            write_table(custom.annotations / f"{split}.csv", rows, "clip,question,answer")
    else:
        custom = replace(custom, dataset="tgif-count")
        for split, first_clip in (("Train", 0), ("Test", 4)):
            answers = enumerate([0, 2, 3, 6], first_clip)  # the protocol raises 0 to 1
            rows = [f"c{n}\tHow many?\t{answer}\tq{n}\t{n}" for n, answer in answers]
            header = "gif_name\tquestion\tanswer\tvid_id\tkey"
            write_table(custom.annotations / f"{split}_count_question.csv", rows, header)
    return train_quietly(
        replace(custom, model="transformer", width=16), custom.store.parent / "run"
    ).path


@pytest.mark.parametrize(
    ("task", "split", "expected"), [("word", "val", 75), ("count", "test", 3.5)]
)
def test_report_has_majority_baseline_of_open_answers(task, split, expected, custom):
    run = train_open_answers(custom, task)
    evaluate(run, split)
    assert float(read_report_row(run, split)["majority_baseline"]) == pytest.approx(expected)
    remove_score_context(run, split)
    assert float(read_report_row(run, split)["majority_baseline"]) == pytest.approx(expected)


def test_earlier_choice_result_gets_majority_baseline(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    remove_score_context(copy)
    assert float(read_report_row(copy)["majority_baseline"]) == 50


@pytest.mark.parametrize("flag", ["--html", "--markdown", "--latex"])
def test_report_formats_show_majority_baseline(flag, run, tmp_path):
    assert main(["report", str(run), flag, str(tmp_path / "report")]) == 0
    assert "majority baseline" in (tmp_path / "report").read_text()


def remove_score_context(run, split="val"):
    """Leave the result as earlier versions wrote it."""
    path = run / f"results-{split}.json"
    result = json.loads(path.read_text())
    result["scores"].pop("majority_baseline", None)
    result["scores"].pop("gold_spans", None)
    path.write_text(json.dumps(result))


def read_report_row(run, split="val"):
    path = run.parent / "report.csv"
    assert main(["report", str(run), "--split", split, "--csv", str(path)]) == 0
    with path.open() as file:
        return next(csv.DictReader(file))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, True), ({"no_timestamps": True}, False), ({"blind": True}, False)],
)
def test_gold_spans_are_stated_only_when_shown(overrides, expected, tiny, tmp_path, capsys):
    run = train_quietly(replace(tiny, streams=("I",), **overrides), tmp_path / "run").path
    assert main(["evaluate", str(run)]) == 0
    assert ("gold spans" in capsys.readouterr().out) == expected
    assert ("gold spans" in read_report_row(run)["setting"]) == expected
    remove_score_context(run)
    assert ("gold spans" in read_report_row(run)["setting"]) == expected


def test_questions_without_spans_are_not_labelled_gold_spans(run):
    assert evaluate(run).scores["gold_spans"] is False
