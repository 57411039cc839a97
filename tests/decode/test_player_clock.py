"""Spans, rows and cues count seconds as a player does."""

import numpy as np
import pytest

from reelqa import ReelqaError
from reelqa.decode import Sampling, sample_frames
from reelqa.decode.captions import embedded_captions
from tests.decode.helpers import run_ffmpeg

GREY_LEVELS = (30, 110, 200)


def write_level_video(ffmpeg, path, *, changes, seconds, audio_seconds, delay=0, options=""):
    """Write a 30 FPS video with three grey levels that switch at the times in `changes`."""
    level_indices = np.searchsorted(changes, np.arange(round(seconds * 30)) / 30 + 1e-6)
    levels = np.array(GREY_LEVELS, np.uint8)[level_indices]
    raw_path = path.with_suffix(".gray")
    levels.repeat(32 * 32).tofile(raw_path)
    video = f"-itsoffset {delay} -f rawvideo -pix_fmt gray -s 32x32 -framerate 30 -i"
    audio = f"-f lavfi -i sine=r=16000:d={audio_seconds}"
    output = f"-c:v libx264 -pix_fmt yuv420p -g 30 -fps_mode passthrough -c:a aac {options}"
    run_ffmpeg(ffmpeg, video, raw_path, audio, output, path)
    return path


def get_level_index(rgb):
    return int(np.abs(np.array(GREY_LEVELS) - rgb.mean()).argmin())


def read_level_indices(path, **options):
    return [get_level_index(sample.rgb) for sample in sample_frames(path, **options)]


@pytest.fixture(
    scope="module", params=[("mkv", 9), ("mp4", 9), ("ts", 9), ("mkv", 30)], ids=str
)  # 30 s has enough frames for seeking
def late_video(request, ffmpeg, tmp_path_factory):
    """The audio starts at 0 s and the video at 3 s. The level changes at 6 s and 9 s."""
    suffix, seconds = request.param
    path = tmp_path_factory.mktemp("late") / f"late.{suffix}"
    return write_level_video(
        ffmpeg, path, changes=(3, 6), seconds=seconds, audio_seconds=seconds + 3, delay=3
    )


@pytest.fixture(scope="module", params=["mp4", "mkv"])
def screen_recording(request, ffmpeg, tmp_path_factory):
    """A file of 20 s that stores a frame only at each change: at 0 s, 3 s and 7.1 s."""
    path = tmp_path_factory.mktemp("screen") / f"screen.{request.param}"
    options = "-bf 0 -vf select=eq(n\\,0)+eq(n\\,90)+eq(n\\,213)"
    return write_level_video(
        ffmpeg, path, changes=(3, 7.1), seconds=8, audio_seconds=20, options=options
    )


@pytest.mark.parametrize("options", [{"count": 4}, {"fps": 2}])
@pytest.mark.parametrize(("span", "level_index"), [((0, 2), 0), ((6.5, 8.5), 1), ((9.5, 11.5), 2)])
def test_a_span_counts_from_the_start_of_the_audio(late_video, span, level_index, options):
    assert set(read_level_indices(late_video, between=span, **options)) == {level_index}


def test_rows_count_from_the_start_of_the_audio(late_video):
    actual = read_level_indices(late_video, fps=0.4)
    assert actual[:5] == [0, 0, 0, 1, 2]


def test_embedded_captions_count_from_the_start_of_the_audio(late_video, ffmpeg, tmp_path):
    (tmp_path / "a.srt").write_text("1\n00:00:01,000 --> 00:00:02,500\nBefore the video\n")
    run_ffmpeg(ffmpeg, "-i", late_video, "-i", tmp_path / "a.srt", "-c copy", tmp_path / "a.mkv")
    (caption,) = embedded_captions(tmp_path / "a.mkv")
    assert caption.start_seconds == pytest.approx(1, abs=0.07)  # the AAC encoder's delay


def test_a_small_offset_from_the_audio_leaves_the_rows_unchanged(ffmpeg, tmp_path):
    path = tmp_path / "a.mkv"
    write_level_video(ffmpeg, path, changes=(1, 2), seconds=2.9, audio_seconds=3, delay=0.1)
    assert read_level_indices(path, fps=1) == [0, 1, 2]


@pytest.mark.parametrize(("options", "count"), [({"count": 4}, 4), ({"fps": 1}, 5)])
def test_a_span_after_the_last_frame_shows_that_frame(screen_recording, options, count):
    assert read_level_indices(screen_recording, between=(12, 16), **options) == [2] * count


def test_a_span_after_the_last_frame_is_reached_by_seeking(ffmpeg, tmp_path):
    path = write_level_video(
        ffmpeg, tmp_path / "a.mp4", changes=(3, 19.9), seconds=20, audio_seconds=30
    )
    assert read_level_indices(path, between=(22, 28), count=3) == [2] * 3


def test_a_span_after_the_end_of_the_file_is_rejected(screen_recording):
    with pytest.raises(ReelqaError, match=r"21 to 22 s.* 20\.\d s"):
        read_level_indices(screen_recording, between=(21, 22), count=1)


def test_the_last_row_of_a_screen_recording_shows_its_last_frame(screen_recording):
    assert read_level_indices(screen_recording, fps=1) == [0, 0, 0, 1, 1, 1, 1, 2]


def test_a_count_of_frames_covers_all_of_a_screen_recording(screen_recording):
    assert read_level_indices(screen_recording, count=5) == [0, 1, 2, 2, 2]


@pytest.mark.parametrize("context_frames", [0, 2])
def test_seeking_gives_a_screen_recording_the_same_rows(context_frames, ffmpeg, tmp_path):
    options = "-bf 0 -vf select=lt(n\\,601)+gte(n\\,930)"
    path = tmp_path / "a.mp4"
    write_level_video(
        ffmpeg, path, changes=(3, 31), seconds=31.2, audio_seconds=40, options=options
    )
    timed_frames = Sampling(fps=0.2).read_timed_frames(path, context_frames=context_frames)
    actual = [get_level_index(frame.rgb()) for frame, times in timed_frames for _ in times]
    assert actual == [0, 1, 1, 1, 1, 1, 2]
