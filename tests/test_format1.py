"""A store and a run as format 1 wrote them. They must never be regenerated."""

import shutil
from dataclasses import replace

import pytest

from reelqa import open_store
from reelqa.experiments import report
from reelqa.runs.run import Run
from reelqa.store.verify import verify_store
from reelqa.train import evaluate, train
from tests.support import ROOT


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(ROOT / "tests/format1", tmp_path / "copy")


def test_the_store_is_readable(directory):
    store = open_store(directory / "store")
    assert [(result.valid_count, result.corrupt_clips) for result in verify_store(store)] == [
        (4, {})
    ] * 4
    assert store.read("frames", "val0", 1, 2).shape == (3, 8)
    assert store.read("concepts", "val0")[0].endswith(" , man")


def test_the_run_is_reported(directory):
    assert len(report.build_report([directory / "run"])[0].rows) == 1


def test_the_run_gives_its_recorded_predictions(directory):
    expected = Run.open(directory / "run").read_json("results-val")["prediction"]
    result = evaluate(directory / "run", annotations=directory, store=directory / "store")
    assert list(result.predictions.values()) == expected


def test_the_run_resumes(directory):
    run = Run.open(directory / "run")
    paths = {"annotations": directory, "store": directory / "store"}
    assert len(train(replace(run.options, epochs=3, **paths), run.path).record.history) == 3
