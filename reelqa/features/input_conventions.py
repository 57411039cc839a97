"""Model-specific changes to a generative model's default inputs, which a run records."""

from collections.abc import Collection

NO_THINKING = "enable_thinking=false"
PIXEL_CAP = "cap_pixels_per_frame=true"
"""Limits a video's pixels per frame as Qwen's reference pipeline does."""
UNTILED_FRAME = "do_image_splitting=false"
"""A video's only frame is one tile, as each of several is. As an image, it would take up to 17."""
_OPTIONAL_FOR_RECORDED_RUNS = (PIXEL_CAP, UNTILED_FRAME)


def match_recorded_conventions(
    conventions: tuple[str, ...], recorded: Collection[str]
) -> tuple[str, ...]:
    """A run that began without the pixel cap, or with a tiled frame, continues so."""
    return tuple(
        each for each in conventions if each not in _OPTIONAL_FOR_RECORDED_RUNS or each in recorded
    )
