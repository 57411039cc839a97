from dataclasses import replace

import numpy as np
import pytest

from reelqa import ReelqaError
from reelqa.cluster import ClusterOptions
from reelqa.experiments.grouping import group_folds
from reelqa.experiments.report import build_report
from reelqa.experiments.sweep.grid import Grid
from reelqa.experiments.sweep.planning import Planner
from reelqa.experiments.sweep.runner import run_sweep
from reelqa.runs.results import load_result
from reelqa.runs.run import Run
from tests.small_data import write_labelled_clips
from tests.train.fine_tuning_data import create_options, save_learnable_model

IN_PROCESS = ClusterOptions(workers=0)
GROUP_COUNT = 56


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """Rows identify the group, and each group's label is arbitrary."""
    rng = np.random.default_rng(0)
    groups = np.arange(GROUP_COUNT).repeat(4)
    vectors = rng.normal(size=(GROUP_COUNT, 64))[groups] + 0.1 * rng.normal(size=(len(groups), 64))
    answers = np.array(["yes", "no"])[groups % 2]
    directory = tmp_path_factory.mktemp("grouped")
    options = write_labelled_clips(directory, vectors, answer=answers, source=groups)
    return replace(options, folds=4, width=16, epochs=4)


def cross_validate(options, sweep_directory):
    """Return each model's marks over all folds."""
    assert not run_sweep(options, Grid(), sweep_directory, IN_PROCESS)
    marks = {}
    for run in (Run.open(file.parent) for file in sweep_directory.glob("*/run.json")):
        marks.setdefault(run.options.model, []).extend(
            load_result(run, "test").columns["marks"][""]
        )
    assert {model: len(values) for model, values in marks.items()} == dict.fromkeys(
        ("linear", "transformer"), 4 * GROUP_COUNT
    )
    return list(marks.values())


def test_labels_that_depend_only_on_the_group_score_chance(grouped, tmp_path):
    for marks in cross_validate(grouped, tmp_path / "sweep"):
        assert np.mean(marks) == pytest.approx(0.5, abs=2.6 * 0.5 / GROUP_COUNT**0.5)  # 99%


def test_the_same_labels_leak_without_the_group_column(grouped, tmp_path):
    for marks in cross_validate(replace(grouped, columns=("ignore=source",)), tmp_path / "sweep"):
        assert np.mean(marks) > 0.7


def test_every_fold_tries_every_rate_beside_one_probe(grouped):
    runs = Planner().plan(Grid(pick_learning_rate=(0.1, 0.01), seeds=(0, 1)), grouped)
    rows = group_folds({run: run.record for run in runs}, ignore=("seed",))
    summary = [(row[0].point.options.model, row[0].point.picks_rate, len(row)) for row in rows]
    assert summary == [("transformer", True, 8), ("transformer", True, 8), ("linear", False, 4)]


def test_folds_on_either_side_of_a_size_limit_have_equal_defaults(tmp_path):
    groups = np.arange(8).repeat([60, 40, 30, 20, 20, 20, 20, 20])
    options = write_labelled_clips(tmp_path, np.ones((230, 2)), answer=["a"] * 230, group=groups)
    runs = Planner().plan(Grid(probe=False), replace(options, folds=4))
    sizes = [run.record.data["train"]["count"] for run in runs]
    assert min(sizes) <= 150 < max(sizes)
    assert len(group_folds({run: run.record for run in runs})) == 1


def test_a_listed_probe_is_not_added_again(grouped):
    runs = Planner().plan(Grid(models=("linear", "transformer")), grouped)
    assert [run.point.options.model for run in runs] == ["linear"] * 4 + ["transformer"] * 4


def test_too_many_folds_are_refused_before_any_work(grouped, tmp_path):
    with pytest.raises(ReelqaError, match=f"--folds 57.*{GROUP_COUNT}"):
        run_sweep(replace(grouped, folds=57), Grid(), tmp_path / "sweep", IN_PROCESS)
    assert not (tmp_path / "sweep").exists()


def test_a_fine_tuned_model_is_pooled_beside_a_blind_probe(tmp_path):
    model = save_learnable_model(tmp_path / "model")
    options = create_options(tmp_path, model, "choice", folds=3, epochs=1, max_new_tokens=2)
    assert not run_sweep(options, Grid(), tmp_path / "sweep", IN_PROCESS)
    (section,) = build_report([tmp_path / "sweep"])
    blind_by_kind = {
        row.group.record.is_fine_tuned: row.group.options["blind"] for row in section.rows
    }
    assert blind_by_kind == {True: False, False: True}
