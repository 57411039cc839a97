"""The rows and labels that a span selects from a feature at 3 rows a second."""

import math

import numpy as np
import pytest

from reelqa import open_store
from reelqa.datasets import Question
from reelqa.store import Layout, string_rows
from reelqa.streams.contexts import Contexts
from tests.support import store_rows


@pytest.fixture(scope="module")
def contexts(tmp_path_factory):
    path = tmp_path_factory.mktemp("store")
    store_rows(path, "frames", Layout.dense(1), {"a": {"values": np.zeros((180, 1))}})
    labels = string_rows(["Red cup , man", "", "man, hat"])
    store_rows(path, "concepts", Layout.strings(), {"a": labels})
    store = open_store(path)
    return Contexts({name: store[name] for name in store.features()}, None)


@pytest.mark.parametrize(
    ("span", "expected"),
    [
        ((26.2, 34.4), (75, 106, False)),
        (None, (0, 180, False)),
        ((59, 60), (174, 180, False)),
        ((90, 99), (179, 180, True)),
    ],
)
def test_row_range_is_never_empty(span, expected, contexts):
    rows = contexts.get_row_range("frames", Question("", "a", "", span=span))
    assert (rows.start, rows.stop, rows.is_clamped) == expected


def test_row_range_follows_the_tvqa_formula(contexts):
    for start, end in np.sort(np.random.default_rng(0).integers(5900, size=(500, 2))).tolist():
        expected = max(0, math.floor(3 * start / 100 - 3)), math.floor(3 * end / 100 + 3)
        question = Question("", "a", "", span=(start / 100, end / 100))
        rows = contexts.get_row_range("frames", question)
        assert (rows.start, rows.stop) == expected


def test_labels_are_deduplicated(contexts):
    assert contexts.get_text("concepts", Question("", "a", "")) == "red cup, man, hat"
