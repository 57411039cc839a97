"""The clips in inputs/reported give the results in its expected.json.

tests/datasets covers its tables and replies, and tests/features/test_transcript.py its noise.
"""

import json

import pytest

from reelqa.decode import sample_frames
from reelqa.extract import compute_features
from tests.support import requires_real_weights


@pytest.fixture
def load_case(shared):
    directory = shared / "inputs/reported"
    expected = json.loads((directory / "expected.json").read_text())
    return lambda name: (directory / "clips" / name, expected[f"clips/{name}"])


def test_an_opaque_square_on_a_transparent_background_stays_visible(load_case):
    path, expected = load_case("transparent.png")
    (sample,) = sample_frames(path, count=1)
    inside, outside = (sample.rgb[tuple(expected[key])].mean() for key in ("inside", "outside"))
    assert outside - inside >= 32


@pytest.mark.parametrize("name", ["still_ending.mp4", "picture_starts_late.mkv"])
def test_a_span_shows_the_frames_that_a_player_shows(name, load_case):
    path, expected = load_case(name)
    samples = sample_frames(path, count=4, between=tuple(expected["span"]))
    levels = [sample.rgb.mean() for sample in samples]
    assert levels == pytest.approx([expected["grey"]] * 4, abs=8)


@requires_real_weights
@pytest.mark.parametrize("name", ["out_of_phase.mp4", "speech_on_second_track.mp4"])
def test_the_transcript_has_the_spoken_words(name, load_case):
    path, expected = load_case(name)
    features = compute_features(
        path, features=("transcript",), transcript_weights="openai/whisper-small"
    )
    text = " ".join(features["transcript"].values).lower()
    assert [word for word in expected["words"] if word not in text] == []
