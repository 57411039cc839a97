"""Files produced by cutting, remuxing, recording and downloading."""

import json

import numpy as np
import pytest
from PIL import Image

from reelqa import ReelqaError
from reelqa.decode import Sampling, sample_frames
from reelqa.decode.colour import apply_tone_mapping
from tests.decode.helpers import (
    convert,
    read_ffmpeg_indices,
    read_indices,
    read_row_indices,
    run_ffmpeg,
)
from tests.inputs import marks
from tests.support import INPUTS

EVERYDAY = INPUTS / "everyday"
EXPECTED = json.loads((EVERYDAY / "expected.json").read_text())["clips"]
X265 = "-c:v libx265 -preset ultrafast -x265-params log-level=error:pools=none"
FIXED_GOPS = "keyint=18:min-keyint=18:open-gop=1:scenecut=0:b-adapt=0:bframes=3"


def check_everyday(path, expected):
    actual = [marks.read_marks(sample.rgb) for sample in sample_frames(path)]
    tolerance = expected.get("slack", 0)
    assert abs(len(actual) - len(expected["rows"])) <= tolerance, path
    for mark, index in zip(actual, expected["rows"], strict=False):
        assert abs(mark.index - index) <= tolerance, path
        error = np.subtract(list(mark.colours.values()), list(marks.PATCHES.values()))
        assert np.abs(error).max() <= (20 if "colour_slack" in expected else 12), path


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("cores", ["1", "2"])
def test_everyday_files_give_the_expected_frames(name, cores, monkeypatch):
    monkeypatch.setenv("REELQA_THREADS", cores)
    check_everyday(EVERYDAY / name, EXPECTED[name])


@pytest.mark.parametrize(
    "codec",
    [
        f"-c:v libx264 -x264-params {FIXED_GOPS}:repeat-headers=1",
        f"{X265}:{FIXED_GOPS}",
        f"{X265}:keyint=18:min-keyint=18:scenecut=0:open-gop=0:radl=2",
        "-c:v mpeg2video -q:v 3 -g 18 -bf 2",
        "-c:v mpeg4 -q:v 3 -g 18 -bf 2 -bsf:v dump_extra",
    ],
    ids=lambda codec: codec.split()[1],
)
def test_stream_copied_cuts_match_ffmpeg(codec, ffmpeg, tmp_path):
    source = convert(ffmpeg, tmp_path / "whole.mp4", f"-t 3 -s 80x48 {codec}")
    cuts = [tmp_path / f"cut.{suffix}" for suffix in ("mp4", "mkv", "ts")]
    run_ffmpeg(ffmpeg, "-ss 1.1 -i", source, *(word for cut in cuts for word in ("-c copy", cut)))
    for cut in cuts:
        assert read_row_indices(cut) == read_ffmpeg_indices(ffmpeg, cut)


@pytest.mark.parametrize("name", ["rewrapped_h264_avi.mp4", "rewrapped_xvid_avi.mp4"])
def test_a_remuxed_avi_follows_decoder_order(name, ffmpeg):
    assert read_row_indices(EVERYDAY / name) == read_ffmpeg_indices(ffmpeg, EVERYDAY / name)


@pytest.mark.parametrize("name", ["open_gop_cut.mp4", "open_gop_segment.mp4", "hevc_cut.mkv"])
def test_damage_in_a_cut_is_still_rejected(name, tmp_path):
    data = bytearray((EVERYDAY / name).read_bytes())
    middle = len(data) // 2 if name.endswith("mkv") else (data.index(b"moov") + 800) // 2
    data[middle : middle + 300] = np.random.default_rng(0).bytes(300)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ReelqaError, match=r"damaged|truncated"):
        read_indices(tmp_path / name)


def test_concatenated_captures_with_restarting_timestamps_are_rejected(tmp_path):
    (tmp_path / "joined.ts").write_bytes(2 * (INPUTS / "good/nonzero_start.ts").read_bytes())
    with pytest.raises(ReelqaError, match=r"joined\.ts"):
        read_indices(tmp_path / "joined.ts")


# BT.2408 specifies the PQ and HLG signal levels of 18% grey and of reference white.
@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_keeps_mid_tones_and_the_order_of_highlights(transfer, grey, white):
    levels = np.array([0, grey, white, white + 0.04, white + 0.1, 1])
    signal = np.repeat((levels * 65535).astype(np.uint16), 3).reshape(1, -1, 3)
    rgb = apply_tone_mapping(signal, transfer, primaries=9)[0].astype(int)
    assert np.ptp(rgb, axis=1).max() <= 1
    assert rgb[0, 0] == 0
    assert rgb[1, 0] == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=2)
    assert rgb[2, 0] > 235
    assert (np.diff(rgb[:, 0]) > 0).all()


def test_a_colour_matrix_that_cannot_be_converted_is_named(ffmpeg, tmp_path):
    path = convert(ffmpeg, tmp_path / "odd.mp4", "-frames:v 1 -colorspace ycgco")
    with pytest.raises(ReelqaError, match="YCgCo"):
        read_indices(path)


def write_animation(path, delays, image_format=None, **options):
    first, *rest = (Image.fromarray(marks.draw(i, 80, 48)) for i in range(len(delays)))
    first.save(path, image_format, save_all=True, append_images=rest, duration=delays, **options)
    return path


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP"])
@pytest.mark.parametrize("suffix", [".gif", ".png", ".jpg"])
def test_animations_are_timed_as_in_a_browser_whatever_their_name(image_format, suffix, tmp_path):
    path = write_animation(tmp_path / f"a{suffix}", [10, 200, 0, 20, 80, 300], image_format)
    assert read_indices(path, fps=10) == [0, 1, 1, 2, 3, 5, 5, 5]
    assert read_row_indices(path, Sampling("every", stills=True)) == [0]


def test_an_apng_fallback_image_is_not_a_frame(tmp_path):
    first, *rest = (Image.fromarray(marks.draw(i, 80, 48)) for i in (9, 1, 2))
    first.save(tmp_path / "a.png", save_all=True, append_images=rest, default_image=True)
    assert read_row_indices(tmp_path / "a.png") == [1, 2]


@pytest.mark.parametrize("name", ["animated.png", "animated.webp"])
def test_a_truncated_animation_is_rejected(name, tmp_path):
    data = (EVERYDAY / name).read_bytes()
    for length in range(len(data) // 3, len(data) - 20, 97):
        (tmp_path / name).write_bytes(data[:length])
        with pytest.raises(ReelqaError, match=name):
            read_indices(tmp_path / name)


def test_an_image_with_a_video_extension_is_rejected(tmp_path):
    (tmp_path / "a.mp4").write_bytes((EVERYDAY / "jpeg_named.gif").read_bytes())
    with pytest.raises(ReelqaError, match=r"a\.mp4.*supported format"):
        read_indices(tmp_path / "a.mp4")
