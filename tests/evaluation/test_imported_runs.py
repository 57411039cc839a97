"""`score --out` makes an ordinary run of another program's predictions."""

import json

import pytest
from sklearn import metrics

from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.datasets.prediction_files import read_predictions
from reelqa.evaluation.evaluate import evaluate
from reelqa.experiments import report
from reelqa.inference.loading import load_predictor
from reelqa.runs.run import Run
from tests.evaluation.helpers import import_run, read_table, write_table

ANIMALS = ["cat", "cat", "cat", "dog", "dog", "eel"]
ROWS = [
    {"id": f"q{index}", "clip": f"c{index}", "question": "What?", "answer": ANIMALS[index % 6]}
    | {"group": f"g{index // 4}"}
    for index in range(24)
]


@pytest.fixture
def annotations(tmp_path):
    for split in ("val", "test"):
        rows = [row | {"clip": split + row["clip"], "group": split + row["group"]} for row in ROWS]
        write_table(tmp_path / f"qa/{split}.csv", rows)
    return tmp_path / "qa"


def predict_mostly(question):
    return "dog" if int(question.id[1:]) % 5 == 0 else question.answer


def test_scores_equal_scikit_learn_on_the_exported_answers(annotations, tmp_path, capsys):
    import_run(annotations, tmp_path / "run", predict_mostly)
    path = tmp_path / "answers.csv"
    assert main(["evaluate", str(tmp_path / "run"), "--answers", str(path), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    rows = read_table(path)
    pair = [row["right_answer"] for row in rows], [row["prediction"] for row in rows]
    assert [scores[key] for key in ("accuracy", "balanced_accuracy", "macro_f1")] == pytest.approx(
        [
            metrics.accuracy_score(*pair),
            metrics.balanced_accuracy_score(*pair),
            metrics.f1_score(*pair, average="macro"),
        ]
    )


def test_the_interval_resamples_groups(annotations, tmp_path):
    result = import_run(annotations, tmp_path / "run", predict_mostly)
    assert result.scores["resampling"] == {"unit": "group", "count": 6}


def test_the_command_writes_a_run_with_a_row(annotations, tmp_path):
    path = tmp_path / "p.json"
    path.write_text(json.dumps({row["id"]: "cat" for row in ROWS}))
    command = f"score {path} --dataset custom --annotations {annotations} --out {tmp_path}/run"
    assert main([*command.split(), "--name", "my loop"]) == 0
    (row,) = report.build_report([tmp_path / "run"])[0].rows
    assert (row.group.label, row.score.value) == ("my loop", 50)


def test_runs_of_one_name_are_seeds_of_one_row(annotations, tmp_path):
    for seed, answer in enumerate(["cat", "eel"]):
        import_run(annotations, tmp_path / f"runs/{seed}", lambda _, a=answer: a, "val", "x", seed)
    (row,) = report.build_report([tmp_path / "runs"])[0].rows
    assert row.seeds == pytest.approx([50, 100 / 6])


def test_an_imported_row_gets_a_paired_offset(annotations, tmp_path):
    import_run(annotations, tmp_path / "runs/a", lambda _: "cat")
    import_run(annotations, tmp_path / "runs/b", lambda question: question.answer)
    offset = report.build_report([tmp_path / "runs"])[0].rows[1].offset
    assert offset.value == pytest.approx(50)
    assert offset.excludes_zero


def test_errors_are_ranked_by_a_given_confidence(annotations, tmp_path):
    def predict(question):
        return {"prediction": "cat", "confidence": int(question.id[1:]) / 100}

    import_run(annotations, tmp_path / "run", predict)
    html = report.to_html(report.build_report([tmp_path / "run"]))
    assert html.index("with 23%") < html.index("with 22%")


def test_another_split_can_be_added(annotations, tmp_path):
    import_run(annotations, tmp_path / "run", lambda _: "cat")
    import_run(annotations, tmp_path / "run", lambda _: "eel", "test")
    accuracies = [evaluate(tmp_path / "run", split).scores["accuracy"] for split in ("val", "test")]
    assert accuracies == pytest.approx([1 / 2, 1 / 6])


def test_other_predictions_never_replace_a_runs_own(annotations, tmp_path):
    import_run(annotations, tmp_path / "run", lambda _: "cat")
    import_run(annotations, tmp_path / "run", lambda _: "cat")
    with pytest.raises(ReelqaError, match="other val predictions"):
        import_run(annotations, tmp_path / "run", lambda _: "dog")


def test_predictions_are_not_applied_to_changed_questions(annotations, tmp_path):
    import_run(annotations, tmp_path / "run", lambda _: "cat")
    write_table(annotations / "val.csv", [row | {"question": "Who?"} for row in ROWS])
    with pytest.raises(ReelqaError, match=r"predictions-val\.json"):
        evaluate(tmp_path / "run")


def test_an_imported_run_cannot_be_asked(annotations, tmp_path):
    import_run(annotations, tmp_path / "run", lambda _: "cat")
    with pytest.raises(ReelqaError, match="imported"):
        load_predictor(Run.open(tmp_path / "run")).open_clip(None)


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 0, "b": 0, "a": 1, "c": 0, "c": 0}',
        json.dumps([{"id": name, "prediction": 0} for name in "abacc"]),
    ],
)
def test_repeated_ids_are_listed(text, tmp_path):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(ReelqaError, match=r"id a, id c$"):
        read_predictions(tmp_path / "p.json")
