import json
import subprocess
import sys
from bisect import insort
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from benchmarks.decoding import select_indices
from reelqa import ReelqaError
from reelqa.decode.decoder import FrameSkipper
from reelqa.extract import sample_frames
from tests.decode.helpers import SOURCE, convert, read_indices
from tests.inputs import marks
from tests.support import EXPECTED, INPUTS


def check_valid_input(path, expected):
    samples = list(sample_frames(path))
    assert [sample.time_seconds for sample in samples] == [k / 3 for k in range(len(samples))]
    actual = [marks.read_marks(sample.rgb) for sample in samples]
    assert [mark.index for mark in actual] == expected["rows"], path
    assert {mark.orientation for mark in actual} == {"upright"}
    size = expected.get("stored_size", [expected["width"], expected["height"]])
    assert [list(s.rgb.shape[1::-1]) for s in samples] == expected.get(
        "row_sizes", [size] * len(actual)
    )
    grey = expected.get("grey_rows", [])
    for row, mark in enumerate(actual):
        colours = np.array(list(marks.PATCHES.values()))
        if grey == "all" or row in grey:
            colours = (colours @ [0.299, 0.587, 0.114])[:, None]
        # Compression shifts a colour by up to 6; a wrong range or matrix, by 18 or more.
        assert np.abs(np.array(list(mark.colours.values())) - colours).max() <= 8, path


@pytest.mark.parametrize("name", EXPECTED["good"])
@pytest.mark.parametrize("cores", ["1", "2"])
def test_edge_case_inputs_give_the_expected_frames(name, cores, monkeypatch):
    monkeypatch.setenv("REELQA_THREADS", cores)
    check_valid_input(INPUTS / name, EXPECTED["good"][name])


@pytest.mark.parametrize("name", EXPECTED["damaged"])
@pytest.mark.parametrize("cores", ["1", "2"])
def test_damaged_inputs_are_rejected_by_name(name, cores, monkeypatch):
    monkeypatch.setenv("REELQA_THREADS", cores)
    with pytest.raises(ReelqaError, match=name):
        read_indices(INPUTS / name)


@pytest.mark.slow
def test_inputs_from_another_seed(ffmpeg, tmp_path):
    command = [sys.executable, "-B", INPUTS / "make_inputs.py", "--out", tmp_path, "--seed", "11"]
    subprocess.run(command, check=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    for name, entry in expected["good"].items():
        check_valid_input(tmp_path / name, entry)
    for name in expected["damaged"]:
        with pytest.raises(ReelqaError):
            read_indices(tmp_path / name)


def test_benchmark_indices_match_sampled_indices():
    assert select_indices(SOURCE) == read_indices(SOURCE)


@pytest.mark.parametrize("fps", [0.5, 1, 2.5, 7, 30000 / 1001, 40])
def test_any_fps_samples_the_displayed_frame(fps):
    rate = Fraction(fps).limit_denominator(2000)
    actual = read_indices(SOURCE, fps=fps)
    frame_count = len(read_indices(SOURCE, fps=25))
    assert actual == [int(row * 25 / rate) for row in range(-(-frame_count * rate // 25))]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("open_gop.mp4", "-x264-params open-gop=1:keyint=20:b-adapt=0:scenecut=0"),
        ("interlaced.mp4", "-flags +ildct+ilme -s 200x128"),
        ("fragmented.mp4", "-movflags frag_keyframe+empty_moov"),
        ("layers.mp4", "-c:v libx265 -x265-params log-level=error:temporal-layers=1:b-adapt=0"),
        ("h264.avi", "-c copy"),
        ("h264.flv", "-c copy"),
        ("raw.h264", "-c copy"),
        ("mpeg2.mpg", "-c:v mpeg2video -q:v 3 -bf 2"),
        ("mjpeg.mov", "-c:v mjpeg -q:v 3"),
        ("windows.wmv", "-q:v 3"),
        ("theora.ogv", "-q:v 8"),
        ("hidden_frames.webm", "-c:v libvpx -auto-alt-ref 1 -lag-in-frames 16 -b:v 500k"),
    ],
)
def test_other_codecs_and_containers(name, options, ffmpeg, tmp_path):
    path = convert(ffmpeg, tmp_path / name, f"-frames:v 104 {options}")
    assert read_indices(path)[:12] == EXPECTED["good"]["good/h264_long_gop.mp4"]["rows"][:12]


@pytest.mark.parametrize("suffix", ["ts", "m2ts", "mkv", "flv"])
def test_a_variable_frame_rate_is_not_reported_as_damage(suffix, ffmpeg, tmp_path):
    source = INPUTS / "good/variable_rate.mp4"
    expected = EXPECTED["good"]["good/variable_rate.mp4"]
    actual = read_indices(convert(ffmpeg, tmp_path / f"copy.{suffix}", "-c copy", source))
    assert np.abs(np.array(actual) - expected["rows"]).max() <= 1  # some round to milliseconds


def test_a_wrongly_skipped_frame_triggers_a_full_decode(monkeypatch):
    mark_packet = FrameSkipper._mark_packet

    def skip_too_much(self, packet):
        if self.origin_tick is not None and packet.pts > 60_000:
            insort(self._skipped_ticks, packet.pts)
            return packet, False
        return mark_packet(self, packet)

    monkeypatch.setattr(FrameSkipper, "_mark_packet", skip_too_much)
    assert read_indices(SOURCE) == EXPECTED["good"]["good/h264_long_gop.mp4"]["rows"]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv", "webm", "ts"])
@pytest.mark.parametrize("damage", ["cut", "hole"])
def test_damage_is_rejected_or_changes_no_row(suffix, damage, ffmpeg, tmp_path):
    if (suffix, damage) == ("ts", "cut"):
        pytest.skip("a transport stream states no length")
    codec = {
        "webm": "-c:v libvpx -g 50 -deadline realtime -cpu-used 8",
        "mp4": "-g 50 -movflags +faststart",
    }.get(suffix, "-c:v libx264 -g 50")
    intact = convert(ffmpeg, tmp_path / f"whole.{suffix}", f"-t 10 {codec}")
    data = intact.read_bytes()
    expected = read_indices(intact)
    rng = np.random.default_rng(0)
    for offset in rng.integers(len(data) * 0.3, len(data) * 0.8, 12):
        rest = bytes(1500) + data[offset + 1500 :] if damage == "hole" else b""
        (broken := tmp_path / f"broken.{suffix}").write_bytes(data[:offset] + rest)
        try:
            assert read_indices(broken) == expected, offset
        except ReelqaError:
            continue


@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile other.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nother.mp4\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_media_file_cannot_open_other_files(script, tmp_path):
    (tmp_path / "other.mp4").write_bytes(SOURCE.read_bytes())
    (tmp_path / "playlist.mp4").write_text(script)
    with pytest.raises(ReelqaError, match="supported format"):
        read_indices(tmp_path / "playlist.mp4")


def test_a_name_is_never_a_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "concat:a|b%d.mp4").write_bytes((INPUTS / "good/fps_1.mp4").read_bytes())
    assert read_indices("concat:a|b%d.mp4") == EXPECTED["good"]["good/fps_1.mp4"]["rows"]


def test_non_utf8_metadata_is_ignored(tmp_path):
    data = (INPUTS / "good/fps_1.mp4").read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler")
    (tmp_path / "latin.mp4").write_bytes(data)
    assert read_indices(tmp_path / "latin.mp4") == EXPECTED["good"]["good/fps_1.mp4"]["rows"]


def test_a_clip_over_the_duration_limit_is_rejected(ffmpeg, tmp_path):
    slow = convert(ffmpeg, tmp_path / "slow.mkv", "-vf setpts=N*50000/TB -frames:v 3 -fps_mode vfr")
    with pytest.raises(ReelqaError, match="24 h"):
        next(sample_frames(slow))


def test_a_frame_over_the_size_limit_is_rejected(tmp_path):
    (tmp_path / "huge").mkdir()
    Image.new("1", (9000, 9000)).save(tmp_path / "huge/1.png")
    with pytest.raises(ReelqaError, match="9000x9000"):
        next(sample_frames(tmp_path / "huge"))


def test_a_mirroring_display_matrix_is_applied(tmp_path):
    data = bytearray((INPUTS / "good/whole_seconds.mp4").read_bytes())
    data[(offset := data.rindex(b"tkhd") + 44) : offset + 4] = (-1 << 16).to_bytes(
        4, "big", signed=True
    )
    (tmp_path / "mirrored.mp4").write_bytes(data)
    sample = next(sample_frames(tmp_path / "mirrored.mp4"))
    assert marks.read_marks(sample.rgb).orientation == "mirrored"
