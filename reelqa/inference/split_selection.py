"""Frame selection for a dataset's questions, whose results a run keeps."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

from reelqa.datasets import Question
from reelqa.decode.clip_path import to_clip_path
from reelqa.decode.container import select_video_stream
from reelqa.decode.tracks import open_tracks
from reelqa.features.segments import VideoSegment
from reelqa.inference.frame_selection import FrameSelection
from reelqa.util.errors import ClipError
from reelqa.util.progress import show_progress

SELECTED_TIMES_FILE = "frame_times"
_MARKED_FRAME_TOLERANCE_SECONDS = 2

SelectedTimes = dict[str, Sequence[float] | None]
"""By a hash of the selector's inputs. None stands for evenly spaced frames."""


def select_split_times(
    selection: FrameSelection,
    questions: Sequence[Question],
    segments: Mapping[str, VideoSegment],
    known_times: SelectedTimes,
) -> dict[str, tuple[float, ...] | None]:
    """Return each question's frame times by id, and add the new ones to `known_times`.

    Scores are rounded differently on each device, so selecting again could change a run's frames.
    """
    keys = {q.id: selection.hash_inputs(q, segments[q.id]) for q in questions}
    pending = [question for question in questions if keys[question.id] not in known_times]
    selection.embed_questions(pending)
    with show_progress("Selecting frames", "questions", bool(pending)) as update:
        for count, question in enumerate(pending, 1):
            known_times[keys[question.id]] = selection.select_times(question, segments[question.id])
            update(count / len(pending), count, f"{count:,} of {len(pending):,}")
    return {question_id: tuple(known_times[key] or ()) or None for question_id, key in keys.items()}


def find_marked_spans(
    questions: Sequence[Question], segments: Mapping[str, VideoSegment], *, includes_spans: bool
) -> dict[str, list[tuple[float, float]]]:
    """By question id: the seconds around its marked frames, or else its annotated span."""
    read_frame_rate = cache(_read_frame_rate)
    tolerance = _MARKED_FRAME_TOLERANCE_SECONDS
    marked_spans = {}
    for question in questions:
        source = segments[question.id].source
        if question.marked_frames and source and (fps := read_frame_rate(source.path)):
            times = [index / fps for index in question.marked_frames]
            marked_spans[question.id] = [(time - tolerance, time + tolerance) for time in times]
        elif question.span and includes_spans:
            marked_spans[question.id] = [question.span]
    return marked_spans


def _read_frame_rate(path: str) -> float | None:
    """The rate in a video's header. None for another kind of clip, or an unreadable one."""
    with suppress(ClipError), open_tracks(to_clip_path(path), "header") as container:
        if container and (rate := select_video_stream(container).average_rate):
            return float(rate)
    return None
