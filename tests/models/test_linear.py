from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from reelqa import ReelqaError
from reelqa.models import MODELS, DataSummary
from reelqa.models.linear.ridge import RidgeProblem
from reelqa.streams.kinds import Stream
from reelqa.train import evaluate, train
from tests.small_data import write_labelled_clips

ANIMALS = np.array(["cat", "dog", "big owl"])


def create_problem(blocks, targets, weights=None, groups=None):
    weights = np.ones(len(targets)) if weights is None else weights
    groups = np.arange(len(targets)) if groups is None else groups
    tensors = {name: torch.tensor(block).float() for name, block in blocks.items()}
    return RidgeProblem(
        tensors, torch.tensor(targets).float(), torch.tensor(weights).float(), groups
    )


def write_animals(directory, create_columns=lambda labels: {"answer": ANIMALS[labels]}):
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3
    vectors = np.eye(8)[labels] + 0.1 * rng.normal(size=(90, 8))
    splits = ["train"] * 60 + ["val"] * 15 + ["test"] * 15
    options = write_labelled_clips(directory, vectors, split=splits, **create_columns(labels))
    return replace(options, model="linear")


@pytest.mark.parametrize("width", [6, 1100])
def test_ridge_equals_scikit_learns(width):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(40, width)) / width**0.5
    targets = rng.normal(size=(40, 3))
    weights = rng.uniform(0.5, 2, 40)
    fit = create_problem({"rows": rows}, targets, weights).fit(penalty=0.3)
    expected = Ridge(alpha=0.3).fit(rows, targets, weights)
    np.testing.assert_allclose(fit.coefficients["rows"], expected.coef_.T, atol=1e-4)  # float32
    np.testing.assert_allclose(fit.intercept, expected.intercept_, atol=1e-4)


def test_many_wide_rows_keep_their_leading_components():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(1030, 5))
    rows = latent @ rng.normal(size=(5, 1030)) / 1030**0.5
    fit = create_problem({"rows": rows}, latent[:, :1]).fit(penalty=0.3)
    expected = Ridge(alpha=0.3).fit(rows, latent[:, 0])
    np.testing.assert_allclose(fit.coefficients["rows"][:, 0], expected.coef_, atol=1e-3)


def test_inner_validation_penalizes_a_block_that_only_identifies_the_group():
    rng = np.random.default_rng(0)
    groups = np.arange(200) // 5
    signal = rng.normal(size=(200, 2))
    targets = signal[:, :1] + rng.normal(size=(40, 1))[groups]
    blocks = {"identity": rng.normal(size=(40, 40))[groups] / 40**0.5, "signal": signal}
    assert create_problem(blocks, targets, groups=groups).fit().penalties["identity"] >= 10
    assert create_problem(blocks, targets).fit().penalties["identity"] < 1


def create_shuffled_choices(labels):
    rng = np.random.default_rng(1)
    offered = [
        rng.permutation([n, *rng.permutation([(n + 1) % 3, (n + 2) % 3])[: rng.integers(1, 3)]])
        for n in labels
    ]
    return {"answer": ANIMALS[labels], "choices": ["|".join(ANIMALS[row]) for row in offered]}


def create_unseen_choices(labels):
    numbers = range(len(labels))
    return {
        "question": [f"Which is w{number}?" for number in numbers],
        "choices": [
            f"x{number}|w{number}" if number % 2 else f"w{number}|x{number}" for number in numbers
        ],
        "answer": [f"w{number}" for number in numbers],
    }


@pytest.mark.parametrize(
    "create_columns",
    [lambda labels: {"answer": ANIMALS[labels]}, create_shuffled_choices, create_unseen_choices],
)
def test_probe_learns_a_linear_task(create_columns, tmp_path):
    run = train(write_animals(tmp_path, create_columns), tmp_path / "run")
    result = evaluate(run.path, "test")
    assert result.scores["accuracy"] == 1
    assert np.mean(result.columns["confidence"]) > 0.9


def test_options_of_gradient_descent_do_not_change_the_probe(tmp_path):
    options = write_animals(tmp_path)
    first = train(options, tmp_path / "run")
    second = train(replace(options, epochs=7, learning_rate=0.5, seed=3), tmp_path / "run")
    assert second.record.to_json() == first.record.to_json()


def test_text_features_are_refused(tmp_path):
    with pytest.raises(ReelqaError, match="bert"):
        train(replace(write_animals(tmp_path), text="bert"), tmp_path / "run")


def test_small_transformer_includes_the_probe(tmp_path):
    options = write_animals(tmp_path)
    probe = evaluate(train(options, tmp_path / "probe").path, "test").columns
    changes = {
        "model": "transformer",
        "width": 8,
        "epochs": 1,
        "model_options": ("probe_weight=1",),
    }
    transformer = evaluate(
        train(replace(options, **changes), tmp_path / "run").path, "test"
    ).columns
    assert transformer["confidence"] == pytest.approx(probe["confidence"])
    assert transformer["votes"] == probe["votes"]


@pytest.mark.parametrize(("question_count", "expected"), [(2000, 0.6), (2001, 0)])
def test_large_transformer_has_no_probe(question_count, expected):
    data = DataSummary(family="", task="word", questions=question_count, clips=100)
    assert MODELS["transformer"].default_options(data)["probe_weight"] == expected


def test_transformer_that_matches_choices_against_text_has_no_probe():
    streams = {"subtitles": Stream("cues")}
    data = DataSummary(family="", task="choice", questions=100, clips=10, streams=streams)
    assert MODELS["transformer"].default_options(data)["probe_weight"] == 0
