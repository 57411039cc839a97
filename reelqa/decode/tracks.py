"""Open a clip's container to read its audio, subtitles or header."""

from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from reelqa.decode.clip_kinds import ClipKind, detect_clip_kind
from reelqa.decode.clip_path import ClipPath
from reelqa.decode.container import open_container
from reelqa.util.errors import ClipError


@contextmanager
def open_tracks(path: ClipPath, description: str) -> Iterator[InputContainer | None]:
    """Yield the container, or None for a clip that is not a video. Errors name `description`."""
    try:
        if detect_clip_kind(path) is ClipKind.VIDEO:
            with open_container(path) as container:
                yield container
        else:
            yield None
    except OSError as error:
        raise ClipError(f"cannot be read: {error.strerror}") from error
    except av.FFmpegError as error:
        raise ClipError(f"the {description} is damaged: {error.strerror}") from error


def read_duration_seconds(path: ClipPath) -> float:
    """Return the duration in a video's header, including audio, or 0 for other clips."""
    with open_tracks(path, "header") as container:
        if container is None:
            return 0.0
        return (container.duration or 0) / av.time_base
