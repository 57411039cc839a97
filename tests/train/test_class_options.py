from dataclasses import replace

import numpy as np
import pytest

from reelqa import ReelqaError
from reelqa.train import train
from tests.small_data import write_labelled_clips

GRADIENT_ONLY = {"width": 8, "epochs": 6, "model_options": ("probe_weight=0",)}


@pytest.fixture(scope="module")
def imbalanced(tmp_path_factory):
    """One clip in ten is rare, and the classes overlap, so that ignoring it is most accurate."""
    is_rare = np.arange(400) % 10 == 0
    vectors = np.random.default_rng(0).normal(size=(400, 2)) + 0.7 * is_rare[:, None]
    columns = {
        "answer": np.where(is_rare, "rare", "usual"),
        "split": ["train"] * 200 + ["val"] * 200,
    }
    return write_labelled_clips(tmp_path_factory.mktemp("imbalanced"), vectors, **columns)


@pytest.mark.parametrize("model", [{"model": "linear"}, {**GRADIENT_ONLY, "learning_rate": 0.02}])
def test_balancing_raises_the_recall_of_a_rare_class(imbalanced, model, tmp_path):
    recalls = []
    for is_balanced in (False, True):
        options = replace(imbalanced, balance_classes=is_balanced, **model)
        run = train(options, tmp_path / str(is_balanced))
        recalls.append(run.record.val["classes"]["rare"]["recall"])
    assert recalls[0] < 0.25 < 0.5 <= recalls[1]


def test_checkpoint_is_selected_on_the_given_metric(imbalanced, tmp_path):
    options = replace(imbalanced, keep="best", balance_classes=True, **GRADIENT_ONLY)
    record = train(replace(options, select_metric="balanced_accuracy"), tmp_path / "run").record
    assert record.best == max(record.history, key=lambda point: point["balanced_accuracy"])
    assert record.best != max(record.history, key=lambda point: point["accuracy"])


@pytest.mark.parametrize(
    ("changes", "flag"),
    [({"balance_classes": True}, "--balance-classes"), ({"select_metric": "macro_f1"}, "macro_f1")],
)
def test_answers_that_are_not_classes_are_refused(changes, flag, tmp_path):
    options = write_labelled_clips(tmp_path, np.eye(40), answer=[f"w{n}" for n in range(40)])
    with pytest.raises(ReelqaError, match=flag):
        train(replace(options, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
