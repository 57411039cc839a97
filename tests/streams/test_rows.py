from dataclasses import replace

import numpy as np
import pytest

from reelqa.streams.batching import create_shuffled_batches
from tests.support import create_resolved_inputs


@pytest.mark.parametrize(
    ("rule", "row_indices"),
    [("even", [0, 11, 22, 33]), ("first", [0, 1, 2, 3]), ("egovqa", [0, 11, 22, 33, 44])],
)
def test_thinning(rule, row_indices, tiny):
    inputs = create_resolved_inputs(
        replace(tiny, streams=("frames",), no_timestamps=True, max_rows=4, thinning=rule)
    )
    loaded = inputs.load_split("val")
    batch = inputs.build_examples(loaded, inputs.build_lexicon(loaded.questions))[[0], None]
    assert np.array_equal(
        batch.contexts["frames"].rows, inputs.features["frames"].values("val0")[row_indices]
    )


LENGTHS = np.random.default_rng(0).integers(100, size=5003)


def test_batches_cover_every_question():
    batches = create_shuffled_batches(LENGTHS, 16, (0, 1))
    assert sorted(index for batch in batches for index in batch) == list(range(5003))


def test_batches_have_similar_lengths():
    batches = create_shuffled_batches(LENGTHS, 16, (0, 1))
    assert np.mean([np.ptp(LENGTHS[batch]) for batch in batches]) < 4


def test_seed_determines_the_batches():
    first, repeated, other = (create_shuffled_batches(LENGTHS, 16, (0, n)) for n in (1, 1, 2))
    assert first == repeated != other
