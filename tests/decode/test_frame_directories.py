"""Directories of numbered frames, and the images in them."""

import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from reelqa import ReelqaError
from reelqa.decode import Sampling, sample_frames
from tests.decode.helpers import read_indices, read_row_indices
from tests.inputs import marks
from tests.support import INPUTS, write_clip


def write_frames(directory, names):
    for index, name in enumerate(names):
        Image.fromarray(marks.draw(index, 40, 24)).save(directory / name)


@pytest.mark.parametrize(
    "numbers", [(0, 10, 20, 100), (451, 452, 453, 454)], ids=["stride", "late"]
)
def test_irregular_numbering_requires_folder_numbering_any(numbers, tmp_path):
    write_frames(tmp_path, [f"{number}.png" for number in numbers])
    with pytest.raises(ReelqaError, match="--folder-numbering any"):
        read_indices(tmp_path)
    assert read_indices(tmp_path, folder_numbering="any") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "templates",
    [
        ("flow_x_{}.png", "flow_y_{}.png", "img_{}.png"),
        ("{}.png", "{}_flow.png"),
        ("{}.png", "flow{}.png"),
        ("{}.png", "{}.jpg"),
    ],
)
def test_the_mixed_sequence_error_suggests_a_pattern_for_each_sequence(templates, tmp_path):
    write_frames(tmp_path, [template.format(number) for template in templates for number in (1, 2)])
    with pytest.raises(ReelqaError, match="--folder-pattern") as error:
        read_indices(tmp_path)
    patterns = re.findall(r"'(\S+)'", str(error.value))
    actual = sorted(read_indices(tmp_path, folder_pattern=pattern) for pattern in patterns)
    assert actual == [[2 * kind, 2 * kind + 1] for kind in range(len(templates))]


def test_an_animation_is_rejected_as_a_frame(tmp_path):
    shutil.copy(INPUTS / "everyday/animated.png", write_clip(tmp_path, range(4)) / "2.png")
    with pytest.raises(ReelqaError, match=r"2\.png.*animation"):
        read_indices(tmp_path)


@pytest.mark.parametrize(
    ("change", "file_names"),
    [
        (lambda path: (path / "3.png").unlink(), "missing.*2.png.*4.png"),
        (lambda path: (path / "1.png").unlink(), "start.*2.png"),
        (lambda path: (path / "4.png").rename(path / "03.png"), "03.png.*3.png.*sequence"),
        (lambda path: (path / "4.png").rename(path / "b4.png"), "3.png.*b4.png.*sequence"),
    ],
)
def test_ambiguous_frame_numbering_is_rejected(change, file_names, tmp_path):
    change(write_clip(tmp_path, range(4)))
    with pytest.raises(ReelqaError, match=file_names):
        read_indices(tmp_path)


def test_folder_fps_sets_the_frame_rate(tmp_path):
    assert read_indices(write_clip(tmp_path, range(10)), folder_fps=10) == [0, 3, 6]


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(marks.draw(7, 80, 48))).save(tmp_path / "1.png", exif=exif)
    (sample,) = sample_frames(tmp_path)
    assert marks.read_marks(sample.rgb)[:2] == (7, "upright")


def test_16_bit_grey_is_scaled_to_8_bits(tmp_path):
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "1.png")
    (sample,) = sample_frames(tmp_path)
    assert (sample.rgb == 128).all()


@pytest.mark.parametrize("frame_count", [1, 7, 35, 120])
def test_frame_index_rules_match_the_papers(frame_count, tmp_path):
    write_clip(tmp_path, range(frame_count))
    inner = np.linspace(0, frame_count, 22)[1:21] + 1e-9
    at_most = np.linspace(0, frame_count, min(frame_count, 35), endpoint=False) + 1e-9
    assert read_row_indices(tmp_path, Sampling("inner", count=20)) == list(map(int, inner))
    assert read_row_indices(tmp_path, Sampling("at-most", count=35)) == list(map(int, at_most))
    assert read_row_indices(tmp_path, Sampling("every")) == list(range(frame_count))


def encode_jpeg(mode="RGB", **options):
    pixels = np.random.default_rng(0).integers(256, size=(15, 20, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((201, 151)).convert(mode)
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        *(encode_jpeg(subsampling=kind) for kind in (0, 1, 2)),
        encode_jpeg(progressive=True),
        encode_jpeg(keep_rgb=True),
        encode_jpeg("L"),
        encode_jpeg("CMYK"),
        encode_jpeg()[:-2] + bytes(20) + encode_jpeg()[-2:],
        encode_jpeg() + b"a trailer",
    ],
    ids=lambda data: len(data),
)
def test_valid_jpegs_match_pillow(data, tmp_path):
    (path := tmp_path / "1.jpg").write_bytes(data)
    (sample,) = sample_frames(tmp_path)
    np.testing.assert_array_equal(sample.rgb, Image.open(path).convert("RGB"))


@pytest.mark.parametrize("filler", [b"", bytes(2048)], ids=["lost", "zeroed"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_with_missing_data_is_rejected(filler, options, tmp_path):
    data = encode_jpeg(**options)
    (tmp_path / "1.jpg").write_bytes(data[:-2500] + filler + data[-452:])
    with pytest.raises(ReelqaError, match=r"1\.jpg"):
        list(sample_frames(tmp_path))
