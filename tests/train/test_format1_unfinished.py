"""A store, and a run stopped within its second epoch, as format 1 wrote them."""

import json
import shutil
from contextlib import chdir

import numpy as np
import pytest

from reelqa import ReelqaError, accel
from reelqa.cli import main
from reelqa.runs.run import Run
from reelqa.store import Layout
from reelqa.train import evaluate
from tests.support import ROOT, store_rows

COMMAND = (
    "train --dataset custom --annotations annotations --store store --fusion mlb --fusion-dim 4 "
    "--width 2 --epochs 3 --batch-size 4 --optimizer adam --learning-rate 0.01 --out run"
)
UNBROKEN_LOSSES = [0.7007210595267159, 0.6834474291120257, 0.6878940037318638]
"""What the release that wrote the run gives when it is not stopped."""


@pytest.fixture
def directory(tmp_path):
    with chdir(shutil.copytree(ROOT / "tests/format1_unfinished", tmp_path / "copy")):
        yield tmp_path / "copy"


def add_test_clips(directory):
    clips = {f"c{n}": {"values": np.tile(np.eye(4)[n % 2], (9, 1))} for n in range(8, 12)}
    store_rows(directory / "store", "frames", Layout.dense(4), clips)


def test_the_store_grows_and_the_run_ends_as_it_would_have(directory):
    add_test_clips(directory)
    assert main(COMMAND.split()) == 0
    run = Run.open(directory / "run")
    losses = [point["loss"] for point in run.record.history]
    same_masks = accel.is_on("dropout") and run.record.hardware["device"] == "cpu"
    assert losses == pytest.approx(UNBROKEN_LOSSES, abs=1e-5 if same_masks else 0.2)
    assert evaluate(run.path, "test").scores["questions"] == 4


def test_an_old_run_is_not_scored_once_its_training_questions_are_unknown(directory):
    add_test_clips(directory)
    table = directory / "annotations/train.csv"
    table.write_text(table.read_text().replace("c0.mp4,Which colour?,red,blue,red\n", ""))
    with pytest.raises(ReelqaError, match="training questions have changed"):
        evaluate(directory / "run", "test")
    scores = evaluate(directory / "run", "test", annotations=directory / "annotations").scores
    assert scores["adjustments"] == {"that could not be checked against the training questions": 4}


def test_opening_an_old_run_never_imports_what_it_names(directory):
    record = json.loads((directory / "run/run.json").read_text())
    record["model"]["model"] = "mine.py:Model"
    (directory / "run/run.json").write_text(json.dumps(record))
    with pytest.raises(ReelqaError, match="format 1 cannot name the model"):
        Run.open(directory / "run")
