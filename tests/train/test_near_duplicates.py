from dataclasses import replace

import numpy as np

from reelqa.evaluation.leakage import NEAR_DUPLICATE
from reelqa.train import evaluate, train
from tests.small_data import write_labelled_clips


def test_noisy_copies_of_training_clips_are_counted(tmp_path, capsys):
    rng = np.random.default_rng(0)
    vectors = 5 + rng.normal(size=(50, 128))  # the offset makes every raw cosine above 0.9
    vectors[[41, 45, 46]] = vectors[[3, 7, 7]] + 0.2 * rng.normal(size=(3, 128))
    splits = ["train"] * 30 + ["val"] * 10 + ["test"] * 10
    options = write_labelled_clips(tmp_path, vectors, answer=["a", "b"] * 25, split=splits)
    run = train(replace(options, model="linear"), tmp_path / "run")
    assert NEAR_DUPLICATE not in run.record.val["adjustments"]
    assert evaluate(run.path, "test").scores["adjustments"][NEAR_DUPLICATE] == 3
    assert "c41 ~ c3" in capsys.readouterr().err
