"""Transparency, and colour tags that change within a stream."""

import numpy as np
import pytest
from PIL import Image

from reelqa.decode import Sampling, sample_frames
from tests.decode.helpers import run_ffmpeg

MIN_CONTRAST = 32


def make_square(level, offset=0):
    """Return an opaque square on transparent pixels that have the same grey level."""
    rgba = np.full((48, 64, 4), level, np.uint8)
    rgba[..., 3] = 0
    rgba[16:32, 24 + offset : 40 + offset, 3] = 255
    return Image.fromarray(rgba)


def assert_square_is_visible(path, level):
    samples = list(sample_frames(path))
    assert samples
    for sample in samples:
        assert sample.rgb[24, 32] == pytest.approx([level] * 3, abs=6)
        assert abs(sample.rgb[4, 4].mean() - level) >= MIN_CONTRAST


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGBA"), ("a.png", "LA"), ("a.png", "P"), ("a.webp", "RGBA"), ("a.tif", "RGBA")],
)
def test_a_transparent_still_keeps_its_content_visible(name, mode, level, tmp_path):
    make_square(level).convert(mode).save(tmp_path / name, lossless=True, exact=True)
    assert_square_is_visible(tmp_path / name, level)


@pytest.mark.parametrize("level", [0, 255])
@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_a_transparent_animation_keeps_its_content_visible(name, level, tmp_path):
    first, second = make_square(level), make_square(level, offset=2)
    first.save(tmp_path / name, save_all=True, append_images=[second], duration=500, lossless=True)
    assert_square_is_visible(tmp_path / name, level)


def test_a_transparent_frame_directory_keeps_its_content_visible(tmp_path):
    make_square(0).save(tmp_path / "1.png")
    assert_square_is_visible(tmp_path, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mov", "-c:v qtrle"),
        ("a.mov", "-c:v prores_ks -pix_fmt yuva444p10le"),
        ("a.mkv", "-c:v ffv1 -pix_fmt yuva420p"),
        ("a.webm", "-c:v libvpx-vp9 -pix_fmt yuva420p"),
        ("a.webm", "-c:v libvpx -pix_fmt yuva420p -auto-alt-ref 0"),
    ],
)
def test_a_transparent_video_keeps_its_content_visible(name, options, ffmpeg, tmp_path):
    make_square(0).save(tmp_path / "a.png")
    run_ffmpeg(ffmpeg, "-loop 1 -r 3 -t 1 -i", tmp_path / "a.png", options, tmp_path / name)
    assert_square_is_visible(tmp_path / name, 0)


def test_partial_transparency_blends_like_pillow(tmp_path):
    rgba = np.random.default_rng(0).integers(256, size=(16, 16, 4), dtype=np.uint8)
    Image.fromarray(rgba).save(tmp_path / "a.png")
    background = Image.new("RGBA", (16, 16), (128, 128, 128))
    expected = Image.alpha_composite(background, Image.fromarray(rgba)).convert("RGB")
    (sample,) = sample_frames(tmp_path / "a.png")
    np.testing.assert_allclose(sample.rgb, np.asarray(expected, int), atol=1)


def test_an_unused_alpha_channel_is_ignored(tmp_path):
    rgba = np.random.default_rng(0).integers(256, size=(16, 16, 4), dtype=np.uint8)
    rgba[..., 3] = 0
    Image.fromarray(rgba).save(tmp_path / "a.png")
    (sample,) = sample_frames(tmp_path / "a.png")
    assert np.array_equal(sample.rgb, rgba[..., :3])


@pytest.mark.parametrize(
    ("codec", "container"), [("libx264", "h264"), ("libx265", "hevc"), ("mpeg2video", "mpeg2video")]
)
def test_frames_before_a_change_of_colour_tags_keep_their_own(codec, container, ffmpeg, tmp_path):
    source = "-f lavfi -i color=0x20c040:s=64x64:r=10:d=1,format=rgb24"
    output = f"-pix_fmt yuv420p -c:v {codec} -bf 2 -f {container} -"
    untagged = run_ffmpeg(ffmpeg, source, output)
    tagged = run_ffmpeg(ffmpeg, source, "-vf scale=out_color_matrix=bt709 -colorspace 1", output)
    (path := tmp_path / "joined.bin").write_bytes(untagged + tagged)
    colours = [sample.rgb[8, 8] for sample in sample_frames(path, count=20)]
    np.testing.assert_allclose(colours, [(0x20, 0xC0, 0x40)] * 20, atol=5)


@pytest.mark.parametrize("stills", [False, True])
def test_an_uncovered_webp_canvas_is_transparent_without_the_alpha_flag(stills, tmp_path):
    """Some libwebp versions crop each frame to its opaque area and then omit the flag."""
    path = tmp_path / "a.webp"
    first, second = (Image.new("RGB", (16, 16), (level, 0, 0)) for level in (0, 3))
    first.save(path, save_all=True, append_images=[second], duration=500, lossless=True)
    data = bytearray(path.read_bytes())
    data[20] &= ~0x10  # the alpha flag of the VP8X chunk
    data[24] = 32 - 1  # the canvas width
    path.write_bytes(data)
    frame, _ = next(Sampling(stills=stills).read_timed_frames(path))
    assert frame.rgb()[8, [8, 24]].tolist() == [[0, 0, 0], [128, 128, 128]]
