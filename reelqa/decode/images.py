"""Read still and animated images."""

import io
import re
import struct
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial

import numpy as np
import simplejpeg
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base
from PIL.JpegImagePlugin import JpegImageFile

from reelqa.decode.clip_path import ClipPath
from reelqa.decode.colour import flatten_alpha
from reelqa.decode.frames import Frame, check_duration, check_size, normalize_frame_delay
from reelqa.util.errors import ClipError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".apng", ".bmp", ".webp", ".tif", ".tiff")
ANIMATION_SUFFIXES = (".png", ".apng", ".webp")
_ANIMATION_FORMATS = ("PNG", "WEBP", "GIF")
_FORMATS = ("JPEG", *_ANIMATION_FORMATS, "BMP", "TIFF")
_WEBP_FLAGS_OFFSET, _WEBP_ALPHA_FLAG = 20, 0x10  # in the VP8X chunk, which comes first
_READ_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, struct.error),
    Image.DecompressionBombError,
)
# Cameras write a few extraneous bytes, but 100 or more indicate a misdecoded scan.
_JPEG_DAMAGE = re.compile(
    r"[Pp]remature end|bad \w+ code|instead of RST|\d{3} extraneous bytes before marker 0xd[0-79]"
)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")


def detect_image_format(path: ClipPath) -> str | None:
    """Return Pillow's format name from the file's content, or None if it is not an image."""
    with suppress(ClipError), _open_image(path) as image:
        return image.format
    return None


def is_animated(path: ClipPath) -> bool:
    with suppress(ClipError), _open_image(path) as image:
        return _has_animation(image)
    return False


def read_image(path: ClipPath) -> np.ndarray:
    """Return the upright image, or an animation's first frame, as (height, width, 3) uint8."""
    with _open_image(path) as image:
        return _to_upright_rgb(image, path)


def read_image_frames(files: list[ClipPath], fps: Fraction) -> Generator[Frame, None, None]:
    """Yield one lazily decoded frame per file."""
    check_duration(len(files) / fps)
    for index, file in enumerate(files):
        yield Frame(index / fps, (index + 1) / fps, partial(_read_frame, file))


def read_animation_frames(path: ClipPath) -> Generator[Frame, None, None]:
    """Yield one loop of an animated PNG or WebP, timed as in a browser."""
    with _open_image(path) as image:
        # An APNG may start with a fallback image that is not part of the animation.
        first_index = 1 if image.info.get("default_image") else 0
        start = Fraction(0)
        for index in range(first_index, getattr(image, "n_frames", 1)):
            image.seek(index)
            canvas = ImageOps.exif_transpose(image)  # a copy, since `seek` reuses the canvas
            milliseconds = Fraction(image.info.get("duration") or 0).limit_denominator(2**16)
            end = start + normalize_frame_delay(milliseconds / 1000)
            check_duration(end)
            yield Frame(start, end, partial(_to_rgb, canvas), 4 * image.width * image.height)
            start = end


@contextmanager
def _open_image(path: ClipPath) -> Iterator[Image.Image]:
    try:
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            check_size(*image.size)
            is_opaque_webp = image.format == "WEBP" and image.mode == "RGB"
            yield _open_with_alpha(path) if is_opaque_webp and _has_animation(image) else image
    except UnidentifiedImageError as error:
        raise ClipError(f"{path.name} cannot be read: cannot identify the image format") from error
    except _READ_ERRORS as error:
        raise ClipError(f"{path.name} cannot be read: {error}") from error


def _open_with_alpha(path: ClipPath) -> Image.Image:
    """Set an animated WebP's alpha flag, without which Pillow 12 makes uncovered pixels black.

    An encoder may omit the flag after cropping every frame to its opaque area.
    """
    data = bytearray(path.read_bytes())
    data[_WEBP_FLAGS_OFFSET] |= _WEBP_ALPHA_FLAG
    return Image.open(io.BytesIO(data), formats=["WEBP"])


def _has_animation(image: Image.Image) -> bool:
    """Additional images in a TIFF or JPEG are pages or previews, not frames."""
    return image.format in _ANIMATION_FORMATS and getattr(image, "is_animated", False)


def _read_frame(path: ClipPath) -> np.ndarray:
    with _open_image(path) as image:
        if _has_animation(image):
            raise ClipError(f"{path.name} is an animation, not one frame; pass it as an input")
        return _to_upright_rgb(image, path)


def _to_upright_rgb(image: Image.Image, path: ClipPath) -> np.ndarray:
    if isinstance(image, JpegImageFile):
        rgb = _decode_jpeg_strictly(path)
        is_upright = image.getexif().get(Base.Orientation, 1) == 1
        if rgb is not None and is_upright and image.mode != "CMYK":
            return rgb
    ImageOps.exif_transpose(image, in_place=True)
    return _to_rgb(image)


def _to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):  # Pillow would clip these to white
        grey = (np.asarray(image) >> 8).astype(np.uint8)
        return np.repeat(grey[..., None], 3, axis=2)
    if image.has_transparency_data:
        return flatten_alpha(np.array(image.convert("RGBA")))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_jpeg_strictly(path: ClipPath) -> np.ndarray | None:
    """Decode strictly, since Pillow conceals damage. Return None after a harmless warning."""
    try:
        return simplejpeg.decode_jpeg(path.read_bytes(), strict=True)
    except ValueError as error:
        if _JPEG_DAMAGE.search(str(error)):
            raise
        return None
