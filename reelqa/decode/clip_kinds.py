"""Detect the kind of a clip, which determines its reader."""

from enum import Enum, auto

from reelqa.decode.clip_path import ClipPath
from reelqa.decode.images import detect_image_format, is_animated, is_image

_GIF_SIGNATURE = b"GIF8"


class ClipKind(Enum):
    DIRECTORY = auto()
    STILL = auto()
    ANIMATION = auto()
    """An animated PNG or WebP."""
    GIF = auto()
    VIDEO = auto()


def detect_clip_kind(path: ClipPath) -> ClipKind:
    """Classify images by content, since downloads often have the wrong image extension.

    An image with a video extension is a failed download, so the video reader must reject it.
    """
    if path.is_dir():
        return ClipKind.DIRECTORY
    has_gif_suffix = path.suffix.lower() == ".gif"
    if not has_gif_suffix and not is_image(path.name):
        return ClipKind.VIDEO
    with path.open("rb") as file:
        if file.read(len(_GIF_SIGNATURE)) == _GIF_SIGNATURE:
            return ClipKind.GIF if has_gif_suffix or is_animated(path) else ClipKind.STILL
    if has_gif_suffix and detect_image_format(path) is None:
        return ClipKind.VIDEO
    return ClipKind.ANIMATION if is_animated(path) else ClipKind.STILL
