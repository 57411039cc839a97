"""Audio and embedded subtitles, on the player clock."""

import numpy as np
import pytest

from reelqa import ReelqaError
from reelqa.datasets.cues import read_cues
from reelqa.decode.captions import embedded_captions
from reelqa.decode.sound import SAMPLE_RATE, sound_chunks
from tests.decode.helpers import SOURCE, run_ffmpeg
from tests.support import INPUTS

BEEP_AT_2_S = "-f lavfi -i aevalsrc=0.5*sin(2*PI*440*t)*between(t\\,2\\,2.5):s=44100:c=stereo:d=4"
SRT = "1\n00:00:01,000 --> 00:00:02,500\n<i>One</i>, two\nThéo\n\n"
SRT += "2\n00:00:03,000 --> 00:00:03,500\n{}\n"


def read_samples(path, seconds=30):
    return np.concatenate([chunk.samples for chunk in sound_chunks(path, seconds)])


@pytest.mark.parametrize(
    ("name", "video_delay", "audio_delay", "options"),
    [
        ("plain.mp4", 0, 0, ""),
        ("late_audio.mkv", 0, 1, "-c:a pcm_s16le"),
        ("late_video.mkv", 0.8, 0, "-c:a flac"),
        ("offset.ts", 0, 0, "-output_ts_offset 500"),
        ("gap.mkv", 0, 0, "-af aselect=not(between(t\\,0.5\\,1.5)) -c:a pcm_s16le"),
    ],
)
def test_audio_is_timed_on_a_players_clock(
    name, video_delay, audio_delay, options, ffmpeg, tmp_path
):
    inputs = (f"-itsoffset {video_delay} -i", SOURCE, f"-itsoffset {audio_delay} {BEEP_AT_2_S}")
    run_ffmpeg(ffmpeg, *inputs, f"-t 5 -c:v copy {options}", tmp_path / name)
    samples = read_samples(tmp_path / name)
    loud = np.flatnonzero(np.abs(samples) > 0.2) / SAMPLE_RATE
    start = 2 + audio_delay
    assert (loud[0], loud[-1]) == pytest.approx((start, start + 0.5), abs=0.01)
    assert samples.dtype == np.float32
    assert np.quantile(samples, 0.995) == pytest.approx(0.5, abs=0.03)


def test_contiguous_chunks_match_ffmpeg(ffmpeg):
    path = INPUTS / "good/audio_first.mp4"
    chunks = list(sound_chunks(path, seconds=2))
    assert [chunk.start_seconds for chunk in chunks] == [0, 2, 4, 6]
    assert {len(chunk.samples) for chunk in chunks[:-1]} == {2 * SAMPLE_RATE}
    reference = np.frombuffer(run_ffmpeg(ffmpeg, "-i", path, "-f f32le -"), np.float32)
    length = 7 * SAMPLE_RATE  # versions of FFmpeg differ in the padding that they trim
    np.testing.assert_allclose(read_samples(path, 2)[:length], reference[:length], atol=1e-3)


@pytest.mark.parametrize(
    "name", ["good/fps_1.mp4", "good/zero_delays.gif", "good/frames_png", "everyday/animated.png"]
)
def test_a_clip_without_tracks_has_no_audio_or_captions(name):
    assert list(sound_chunks(INPUTS / name)) == []
    assert embedded_captions(INPUTS / name) is None


def test_damaged_audio_is_rejected(ffmpeg, tmp_path):
    path = tmp_path / "noisy.mp4"
    run_ffmpeg(ffmpeg, "-i", INPUTS / "good/audio_first.mp4", "-c copy -bsf:a noise=2", path)
    with pytest.raises(ReelqaError, match="audio track"):
        read_samples(path)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "mov_text"), ("a.mkv", "srt"), ("b.mkv", "ass"), ("c.mkv", "webvtt")],
)
def test_captions_are_plain_text_timed_from_the_first_frame(name, codec, ffmpeg, tmp_path):
    (tmp_path / "a.srt").write_text(SRT.format("1984"), "utf-8")
    inputs = ("-itsoffset 0.4 -i", SOURCE, "-i", tmp_path / "a.srt")
    run_ffmpeg(ffmpeg, *inputs, f"-t 5 -c:v copy -c:s {codec}", tmp_path / name)
    captions = embedded_captions(tmp_path / name)
    assert [caption.text for caption in captions] == ["One, two\nThéo", "1984"]
    times = [(caption.start_seconds, caption.end_seconds) for caption in captions]
    np.testing.assert_allclose(times, [(0.6, 2.1), (2.6, 3.1)], atol=0.002)


def test_language_and_disposition_select_the_subtitle_track(ffmpeg, tmp_path):
    arguments = ["-i", SOURCE]
    for text in ("forced", "english", "default"):
        (tmp_path / f"{text}.srt").write_text(SRT.format(text), "utf-8")
        arguments += ["-i", tmp_path / f"{text}.srt"]
    tracks = "-map 0 -map 1 -map 2 -map 3 -disposition:s:0 forced -disposition:s:1 0"
    tags = "-disposition:s:2 default -metadata:s:s:0 language=eng -metadata:s:s:1 language=eng"
    run_ffmpeg(ffmpeg, *arguments, f"-t 5 -c copy {tracks} {tags}", tmp_path / "a.mkv")
    assert embedded_captions(tmp_path / "a.mkv")[-1].text == "default"
    assert embedded_captions(tmp_path / "a.mkv", "eng")[-1].text == "english"


def test_a_bitmap_subtitle_track_is_ignored(ffmpeg, tmp_path):
    (tmp_path / "a.srt").write_text(SRT.format("words"), "utf-8")
    path = tmp_path / "a.mkv"
    run_ffmpeg(ffmpeg, "-i", SOURCE, "-i", tmp_path / "a.srt", "-t 5 -c copy", path)
    path.write_bytes(path.read_bytes().replace(b"S_TEXT/UTF8", b"S_HDMV/PGS\0"))
    assert embedded_captions(path) is None


@pytest.mark.parametrize(("right", "amplitude"), [("-1", 0.5), ("-0.8", 0.45), ("0", 0.25)])
def test_an_inverted_channel_does_not_cancel_the_other(right, amplitude, ffmpeg, tmp_path):
    audio = f"-f lavfi -i aevalsrc=0.5*sin(2000*t)|{right}*0.5*sin(2000*t):d=2"
    run_ffmpeg(ffmpeg, "-i", SOURCE, audio, "-t 2 -c:v copy -c:a flac", tmp_path / "a.mkv")
    assert np.quantile(read_samples(tmp_path / "a.mkv"), 0.995) == pytest.approx(
        amplitude, abs=0.01
    )


def test_a_silent_first_track_is_skipped(ffmpeg, tmp_path):
    inputs = ("-i", SOURCE, "-f lavfi -i anullsrc=d=4", BEEP_AT_2_S)
    run_ffmpeg(ffmpeg, *inputs, "-map 0 -map 1 -map 2 -t 4 -c:v copy", tmp_path / "a.mp4")
    assert read_samples(tmp_path / "a.mp4").max() > 0.4


ROLLING_LINES = ["one two", "one two\nthree four", "three four\nfive six", "five six\nseven"]


@pytest.mark.parametrize(
    ("suffix", "codec", "texts"),
    [
        ("srt", "copy", ["a < b and c > d", "<i>x</i> {y} & z"]),
        ("vtt", "copy", ["a &lt; b and c &gt; d", "<v Ann>a < b and c > d"]),
        ("srt", "copy", ROLLING_LINES),
        ("vtt", "copy", ROLLING_LINES),
        ("vtt", "ass", ROLLING_LINES),
        ("srt", "mov_text", ROLLING_LINES),
    ],
)
def test_a_subtitle_track_reads_like_its_sidecar_file(suffix, codec, texts, ffmpeg, tmp_path):
    header, point = ("WEBVTT\n\n", ".") if suffix == "vtt" else ("", ",")
    blocks = [
        f"{index + 1}\n00:00:0{index}{point}000 --> 00:00:0{index + 1}{point}000\n{text}\n\n"
        for index, text in enumerate(texts)
    ]
    (sidecar := tmp_path / f"a.{suffix}").write_text(header + "".join(blocks))
    path = tmp_path / ("a.mp4" if codec == "mov_text" else "a.mkv")
    run_ffmpeg(ffmpeg, "-i", SOURCE, "-i", sidecar, f"-t 5 -c:v copy -c:s {codec}", path)
    actual = [(cue.start_seconds, cue.end_seconds, cue.text) for cue in embedded_captions(path)]
    assert actual == read_cues(sidecar)
