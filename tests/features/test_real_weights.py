"""Downloads about 1.6 GB, so it runs only when REELQA_REAL_WEIGHTS is set."""

from pathlib import Path

import numpy as np

from reelqa import open_store
from reelqa.extract import TextOptions, extract
from reelqa.features.glove import read_vectors
from tests.support import INPUTS, requires_real_weights

pytestmark = requires_real_weights


def test_the_default_recipes_checkpoints_load(tmp_path):
    assert extract(INPUTS / "good/short_200ms.mp4", tmp_path).stored == 1
    store = open_store(tmp_path)
    assert store.read("frames", "short_200ms").shape == (1, 2048)
    assert store.read("motion", "short_200ms").any()
    assert store.read("concepts", "short_200ms")[0].count(",") >= 9


def test_glove_6b_ranks_related_words_higher():
    path = Path(TextOptions(text=("glove",)).resolve()[0].weights.path)
    vectors, width = read_vectors(path, {"cat", "dog", "carburetor"})
    assert width == 300
    assert np.dot(vectors["cat"], vectors["dog"]) > np.dot(vectors["cat"], vectors["carburetor"])
