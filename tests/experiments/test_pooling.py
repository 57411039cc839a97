"""A report pools the folds of a cross-validation. Imported runs stand in for trained ones."""

import shutil

import pytest
from sklearn import metrics

from reelqa import ReelqaError
from reelqa.experiments import report
from reelqa.experiments.report.html import build_confusion_matrix
from tests.evaluation.helpers import import_run, write_table

GROUP_SIZES = [1, 2, 3, 3, 4, 5, 6, 8, 9, 12]
ANSWERS = {
    f"g{group}c{index}": "fight" if (group + index) % 3 == 0 else "calm"
    for group, size in enumerate(GROUP_SIZES)
    for index in range(size)
}
PREDICTIONS = {clip: "fight" if clip[-1] in "01" else answer for clip, answer in ANSWERS.items()}


@pytest.fixture
def runs(tmp_path):
    rows = [
        {"clip": clip, "question": "What?", "answer": answer, "group": clip[:2]}
        for clip, answer in ANSWERS.items()
    ]
    write_table(tmp_path / "qa/train.csv", rows)
    predictors = {"a": lambda question: PREDICTIONS[question.clip], "b": lambda q: q.answer}
    for name, predict in predictors.items():
        for fold in range(3):
            out = tmp_path / f"runs/{name}{fold}"
            import_run(tmp_path / "qa", out, predict, "test", name, folds=3, fold=fold)
    return tmp_path / "runs"


def test_pooled_scores_equal_scikit_learn_on_all_questions(runs):
    pair = list(ANSWERS.values()), list(PREDICTIONS.values())
    expected = {
        "accuracy": 100 * metrics.accuracy_score(*pair),
        "balanced_accuracy": 100 * metrics.balanced_accuracy_score(*pair),
        "macro_f1": 100 * metrics.f1_score(*pair, average="macro"),
    }
    scores = report.build_report([runs])[0].rows[0].scores
    assert {metric.key: score.value for metric, score in scores.items()} == pytest.approx(expected)


def test_pooled_intervals_equal_those_of_one_run_on_all_questions(runs, tmp_path):
    predictors = {"a": lambda question: PREDICTIONS[question.clip], "b": lambda q: q.answer}
    shutil.copytree(tmp_path / "qa", tmp_path / "whole")
    (tmp_path / "whole/train.csv").rename(tmp_path / "whole/val.csv")
    for name, predict in predictors.items():
        import_run(tmp_path / "whole", tmp_path / "unpooled" / name, predict)
    pooled, whole = (report.build_report([path])[0].rows for path in (runs, tmp_path / "unpooled"))
    assert pooled[0].score.bounds == pytest.approx(whole[0].score.bounds)
    assert pooled[1].offset.bounds == pytest.approx(whole[1].offset.bounds)


def test_the_confusion_matrix_equals_scikit_learn(runs):
    matrix = build_confusion_matrix(report.build_report([runs])[0].rows[0].group)
    expected = metrics.confusion_matrix(list(ANSWERS.values()), list(PREDICTIONS.values()))
    assert [counts for _, counts in matrix.rows] == expected.tolist()


def test_the_majority_row_is_one_answer_for_all_folds(runs):
    label, *_, score = report.build_report([runs])[0].tables[0].rows[-1][:3]
    expected = 100 * list(ANSWERS.values()).count("calm") / len(ANSWERS)
    assert (label, score) == ("majority baseline", f"{expected:.2f}")


def test_a_pooled_row_has_no_footnote_about_one_fold(runs):
    assert report.build_report([runs])[0].tables[0].footnotes == []


def test_a_row_with_a_missing_fold_has_no_score(runs):
    shutil.rmtree(runs / "b1")
    scored, rest = report.build_report([runs])
    assert [row.group.label for row in scored.rows] == ["a"]
    assert [run.path.name for run in rest.unscored] == ["b0", "b2"]


def test_a_copy_of_a_fold_is_rejected(runs):
    shutil.copytree(runs / "a0", runs / "copy")
    with pytest.raises(ReelqaError, match="copy"):
        report.build_report([runs])


def test_any_fold_names_its_row_as_the_baseline(runs):
    first, second = report.build_report([runs], baseline=runs / "b2")[0].rows
    assert first.baseline is second.group
