"""The stored rows that a question's span selects, from clip to `Contexts`."""

import numpy as np
import pytest

from reelqa import ReelqaError, open_store
from reelqa.datasets import Question
from reelqa.extract import ExtractOptions, extract
from reelqa.extract.from_metadata import extract_clip_from_metadata
from reelqa.features import Extractor
from reelqa.store import Layout, PartWriter, write_feature
from reelqa.streams.contexts import SPAN_MARGIN_SECONDS, Contexts
from tests.support import INPUTS

CLIPS = INPUTS / "reported/clips"


class MeanLevel(Extractor):
    outputs = ("level",)

    def __init__(self, weights):
        self.layouts = {"level": Layout.dense(1)}

    def prepare(self, rgb):
        return rgb.mean()

    def compute(self, batch):
        return {"level": np.array(batch)[:, None]}


@pytest.fixture(scope="module")
def levels(tmp_path_factory):
    store = tmp_path_factory.mktemp("spans") / "store"
    clips = [CLIPS / "picture_starts_late.mkv", CLIPS / "still_ending.mp4"]
    extract(clips, store, ExtractOptions(features=(f"{__file__}:MeanLevel",), workers=0))
    return open_store(store)["level"]


def select_rows(feature, clip, span):
    question = Question("q1", clip, "What is shown?", span=span)
    return Contexts({"level": feature}, None).get_row_range("level", question)


@pytest.mark.parametrize(
    ("clip", "span"), [("picture_starts_late", (7.1, 7.9)), ("still_ending", (12, 16))]
)
def test_a_span_selects_rows_on_a_players_clock(levels, clip, span):
    rows = select_rows(levels, clip, span)
    assert not rows.is_outside_clip
    assert not rows.is_clamped
    np.testing.assert_allclose(levels.values(clip, rows.start, rows.stop), 110, atol=8)


def test_a_span_after_the_end_of_the_file_is_outside(levels):
    assert select_rows(levels, "still_ending", (21, 23)).is_outside_clip


def test_a_span_on_rows_without_times_is_refused(tmp_path):
    with write_feature(tmp_path / "store", "level", {}) as writer:
        destination = writer.destination(Layout.dense(1, timed=False), {})
        with PartWriter(destination) as part:
            part.append({"values": np.zeros((5, 1))})
            part.commit("clip")
    with pytest.raises(ReelqaError, match=r"'q1'.*--fps"):
        select_rows(open_store(tmp_path / "store")["level"], "clip", (1, 2))


@pytest.mark.parametrize(
    ("name", "span"), [("picture_starts_late.mkv", (7.1, 7.9)), ("still_ending.mp4", (12, 16))]
)
def test_a_clip_extracted_for_one_span_gives_the_stored_rows(levels, name, span):
    clip = (CLIPS / name).stem
    partial = extract_clip_from_metadata(
        CLIPS / name,
        {"level": levels.record},
        span=(span[0] - SPAN_MARGIN_SECONDS, span[1] + SPAN_MARGIN_SECONDS),
        moved={},
        trust_code=True,
    )["level"]
    actual = select_rows(partial, clip, span)
    expected = select_rows(levels, clip, span)
    np.testing.assert_array_equal(
        partial.values(clip, actual.start, actual.stop),
        levels.values(clip, expected.start, expected.stop),
    )
