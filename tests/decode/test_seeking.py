"""Seeking must give exactly the rows of a full decode, while decoding far fewer packets."""

import random
import struct
import zlib
from bisect import bisect_right
from fractions import Fraction

import pytest

from reelqa import ReelqaError
from reelqa.decode import Sampling, frame_sampler, index, sample_frames, seeking
from reelqa.decode.decoder import Decoder
from reelqa.decode.frames import FastPathError
from tests.decode.helpers import SOURCE, read_indices, run_ffmpeg
from tests.support import EXPECTED, INPUTS

PATTERN = "-f lavfi -i testsrc2=s=64x48:r=30:d=80"
X264 = "-c:v libx264 -preset superfast -pix_fmt yuv420p -threads 1 -x264-params"
OPEN_GOPS = "keyint=50:open-gop=1:scenecut=0:b-adapt=0:bframes=5:ref=3"
UNEVEN = "-vf select=gt(random(1)\\,0.1)*not(between(t\\,20\\,24)) -fps_mode vfr"
ENCODED = {
    "open.mp4": f"{X264} {OPEN_GOPS}",
    "uneven.mp4": f"{UNEVEN} {X264} keyint=40",
    "hevc.mp4": "-c:v libx265 -preset ultrafast -x265-params log-level=error:pools=none:keyint=50",
    "vp9.webm": "-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -g 60 -color_range pc",
    "refresh.mp4": f"-t 30 {X264} keyint=50:intra-refresh=1",
}
COPIED = {
    "edited.mp4": ("-ss 5.3", "open.mp4", "-t 72"),
    "cut.mkv": ("-ss 5.3", "open.mp4", ""),
    "mid_gop.mp4": ("", "uneven.mp4", "-ss 0.5 -copyinkf"),
    "fragments.mp4": ("", "uneven.mp4", "-movflags frag_keyframe"),
    "hevc.ts": ("", "hevc.mp4", ""),
}


@pytest.fixture(scope="module")
def long_video(ffmpeg, tmp_path_factory):
    directory = tmp_path_factory.mktemp("long")

    def make(name):
        if not (directory / name).exists() and name in ENCODED:
            run_ffmpeg(ffmpeg, PATTERN, ENCODED[name], directory / name)
        elif not (directory / name).exists():
            before, source, after = COPIED[name]
            run_ffmpeg(ffmpeg, before, "-i", make(source), f"-c copy {after}", directory / name)
        return directory / name

    return make


@pytest.fixture
def decoded_packets(monkeypatch):
    """A list with one entry for each packet passed to any decoder."""
    packets = []
    decode = Decoder.decode

    def record_decode(self, packet, is_required=True):
        packets.append(is_required)
        return decode(self, packet, is_required)

    monkeypatch.setattr(Decoder, "decode", record_decode)
    return packets


def get_frame_key(frame):
    return frame.start, zlib.crc32(frame.rgb())


class FullDecode:
    def __init__(self, path):
        frames = [frame for frame, _ in Sampling("every").read_timed_frames(path)]
        self.path = path
        self.frames = [get_frame_key(frame) for frame in frames]
        self.starts = [frame.start for frame in frames]
        self.seconds = frames[-1].end

    def get_expected_indices(self, sampling):
        """Compute each row's frame index independently, from the rule's definition."""
        frame_count, count = len(self.frames), sampling.count
        if sampling.rule == "inner":
            return [frame_count * row // (count + 1) for row in range(1, count + 1)]
        if sampling.rule == "even":
            times = [self.seconds * Fraction(2 * row + 1, 2 * count) for row in range(count)]
        else:
            low, high = sampling.between or (0, self.seconds)
            fps = Fraction(str(sampling.fps))
            times = [row / fps for row in range(int(self.seconds * fps) + 1)]
            times = [time for time in times if low <= time <= high and time < self.seconds]
        return [bisect_right(self.starts, time) - 1 for time in times]

    def check(self, sampling, context_frames=0, threads=1):
        timed = list(
            sampling.read_timed_frames(self.path, context_frames=context_frames, threads=threads)
        )
        frame_indices = self.get_expected_indices(sampling)
        rows = [get_frame_key(frame) for frame, times in timed for _ in times]
        assert rows == [self.frames[frame_index] for frame_index in frame_indices], sampling
        if context_frames:
            actual = [get_frame_key(frame) for frame, _ in timed]
            assert actual == sorted(set(actual))
            for frame_index in frame_indices:
                neighbours = self.frames[
                    max(0, frame_index - context_frames) : frame_index + context_frames + 1
                ]
                assert set(neighbours) <= set(actual), sampling


@pytest.mark.parametrize("name", [name for name in ENCODED | COPIED if name != "refresh.mp4"])
def test_sparse_rows_of_long_videos(name, long_video, decoded_packets):
    full = FullDecode(long_video(name))
    rng = random.Random(name)
    start = rng.randrange(30, 60)
    for sampling, context_frames in [
        (Sampling("even", count=rng.randint(5, 15)), 0),
        (Sampling("inner", count=rng.randint(5, 15)), 0),
        (Sampling("inner", count=3), 16),
        (Sampling(fps=0.15), 0),
        (Sampling(fps=0.05), 9),
        (Sampling(between=(start, start + 4)), 8),
        (Sampling(between=(70, 1000)), 0),
    ]:
        decoded_packets.clear()
        full.check(sampling, context_frames, threads=rng.choice([1, 2]))
        assert len(decoded_packets) < len(full.frames) / 3, sampling


@pytest.mark.parametrize("name", ["open.mp4", "edited.mp4"])
def test_an_mp4_is_indexed_without_scanning_packets(name, long_video, monkeypatch):
    monkeypatch.setattr(index.VideoIndex, "read_all_packets", None)
    assert len(list(sample_frames(long_video(name), count=4))) == 4
    assert len(list(Sampling("inner", count=4).read_timed_frames(long_video(name)))) == 4


def test_intra_refresh_key_frames_are_not_seek_targets(long_video):
    full = FullDecode(long_video("refresh.mp4"))
    for sampling in (Sampling("inner", count=4), Sampling(fps=0.2)):
        full.check(sampling)


def write_with_edit_list(source, path, edits):
    """Copy an MP4 with a trailing header, setting its (duration, start) edit list in seconds."""
    data = bytearray(source.read_bytes())
    header = data.rindex(b"moov")
    entries = [struct.pack(">III", round(a * 1000), round(b * 15360), 1 << 16) for a, b in edits]
    box = struct.pack(">I4sII", 16 + 12 * len(edits), b"elst", 0, len(edits)) + b"".join(entries)
    start = data.index(b"elst", header) - 4
    (old_size,) = struct.unpack_from(">I", data, start)
    data[start : start + old_size] = box
    for parent in (b"moov", b"trak", b"edts"):
        offset = data.index(parent, header) - 4
        (size,) = struct.unpack_from(">I", data, offset)
        struct.pack_into(">I", data, offset, size + len(box) - old_size)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("edits", [[(30, 3.3), (40, 37.7)], [(0.2, 50), (70, 2.1)]])
def test_an_edit_list_with_several_edits(edits, long_video, tmp_path):
    source_checksums = [checksum for _, checksum in FullDecode(long_video("hevc.mp4")).frames]
    full = FullDecode(write_with_edit_list(long_video("hevc.mp4"), tmp_path / "edited.mp4", edits))
    assert len(full.frames) == pytest.approx(30 * sum(length for length, _ in edits), abs=2)
    assert {checksum for _, checksum in full.frames} <= set(source_checksums)
    full.check(Sampling("inner", count=5))


def test_a_failed_seek_resumes_sequentially(long_video, monkeypatch):
    read_around = seeking._PacketWindow.read_around

    def fail_after_50_seconds(self, target):
        if target * self._index.clock.time_base > 50:
            raise FastPathError
        return read_around(self, target)

    monkeypatch.setattr(seeking._PacketWindow, "read_around", fail_after_50_seconds)
    full = FullDecode(long_video("open.mp4"))
    full.check(Sampling("even", count=8))
    full.check(Sampling("inner", count=5), context_frames=4)


def test_seeking_matches_a_full_decode_on_every_input(monkeypatch):
    """These inputs are below the seeking threshold, so seeking is forced."""
    monkeypatch.setattr(frame_sampler, "MIN_SEEK_FRAME_COUNT", 0)
    monkeypatch.setattr(frame_sampler, "should_seek", lambda *_: True)
    everyday = [p for p in (INPUTS / "everyday").iterdir() if p.suffix in (".mp4", ".mkv", ".ts")]
    for path in [*(INPUTS / name for name in EXPECTED["good"]), *everyday]:
        full = FullDecode(path)
        for sampling in (Sampling("even", count=7), Sampling("inner", count=4), Sampling(fps=0.4)):
            full.check(sampling, threads=2)


@pytest.mark.parametrize("name", [name for name in EXPECTED["damaged"] if name.endswith(".mp4")])
def test_damage_in_a_short_clip_is_detected_by_every_rule(name):
    for options in ({"count": 1}, {"fps": 0.1}):
        with pytest.raises(ReelqaError, match=name):
            read_indices(INPUTS / name, **options)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_truncated_long_video_is_rejected(suffix, long_video, ffmpeg, tmp_path):
    path = tmp_path / f"cut.{suffix}"
    run_ffmpeg(ffmpeg, "-i", long_video("uneven.mp4"), "-c copy -movflags +faststart", path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 19 // 20])
    for sampling in (Sampling("even", count=2), Sampling("inner", count=2), Sampling(fps=0.02)):
        with pytest.raises(ReelqaError, match="truncated"):
            list(sampling.read_timed_frames(path))


def test_count_samples_the_midpoints_of_equal_intervals():
    samples = list(sample_frames(INPUTS / "good/fps_1.mp4", count=8))
    assert [sample.time_seconds for sample in samples] == [0.25 + k / 2 for k in range(8)]
    assert read_indices(INPUTS / "good/fps_1.mp4", count=8) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_samples_of_one_frame_do_not_share_an_array():
    first, second, *_ = sample_frames(INPUTS / "good/fps_1.mp4", count=8)
    assert first.rgb is not second.rgb


def test_count_is_spread_over_a_span():
    assert read_indices(SOURCE, count=2, between=(10, 14)) == [275, 325]


def test_count_repeats_a_still_image():
    assert read_indices(INPUTS / "everyday/jpeg_named.gif", count=2) == [7, 7]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"count": 2, "between": (100, 200)}, "100 to 200 s.*26.2 s"),
        ({"count": 2, "between": (5, 1)}, r"\(5, 1\)"),
        ({"count": 0}, "count.* 0$"),
        ({"count": 2, "fps": 1}, "fps=1 and count=2"),
    ],
)
def test_invalid_sampling_options_are_rejected(options, pattern):
    with pytest.raises(ReelqaError, match=pattern):
        read_indices(SOURCE, **options)


def test_counting_frames_sends_heartbeats():
    heartbeats = []
    path = INPUTS / "good/mpeg4_bframes.avi"
    next(Sampling("inner", count=2).read_timed_frames(path, tick=lambda: heartbeats.append(1)))
    assert len(heartbeats) == 75


def test_a_short_clip_is_decoded_once_for_a_count(decoded_packets):
    list(Sampling("inner", count=20).read_timed_frames(INPUTS / "good/bt709.mp4"))
    assert len(decoded_packets) == 135
