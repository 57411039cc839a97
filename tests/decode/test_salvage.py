"""Decoding a clip up to its damage, with `on_damage`."""

import pytest

from reelqa import ReelqaError
from reelqa.decode import Sampling
from tests.decode.helpers import read_row_indices
from tests.support import EXPECTED, INPUTS


@pytest.mark.parametrize(
    ("name", "min_count", "expected_cause"),
    [
        ("corrupt_middle.mp4", 48, "damaged after"),
        ("truncated_moov_first.mp4", 50, "truncated"),
        ("truncated_between_frames.mp4", 51, "truncated"),
        ("frames_truncated_jpeg", 5, "00006.jpg"),
    ],
)
def test_the_frames_before_the_damage_are_kept(name, min_count, expected_cause):
    path = INPUTS / "damaged" / name
    causes = []
    actual = read_row_indices(path, on_damage=causes.append, threads=2)
    assert min_count <= len(actual) <= min_count + 3
    # Frames near the damage may be missing, because of frame reordering.
    assert actual == sorted(actual)
    assert actual[: min_count - 4] == list(range(min_count - 4))
    inner_indices = read_row_indices(path, Sampling("inner", count=3), on_damage=causes.append)
    assert inner_indices == [actual[len(actual) * row // 4] for row in (1, 2, 3)]
    assert len(causes) == 2
    assert expected_cause in causes[0]


@pytest.mark.parametrize("name", ["empty.mp4", "audio_only.mp4", "truncated_no_moov.mp4"])
def test_a_clip_without_decodable_frames_is_rejected(name):
    with pytest.raises(ReelqaError):
        read_row_indices(INPUTS / "damaged" / name, on_damage=pytest.fail)


@pytest.mark.parametrize("name", ["edit_list.mp4", "uneven_delays.gif", "frames_padded"])
def test_an_intact_clip_is_unaffected(name):
    actual = read_row_indices(INPUTS / "good" / name, Sampling(), on_damage=pytest.fail)
    assert actual == EXPECTED["good"][f"good/{name}"]["rows"]
