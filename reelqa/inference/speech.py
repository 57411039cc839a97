"""Select the cues that a model reads with its frames."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from reelqa.datasets.subtitles import Cue, select_cues_in_span
from reelqa.features.segments import VideoSegment


def join_cues(cues: Sequence[Cue]) -> str:
    return "\n".join(" ".join(cue.text.split()) for cue in cues)


def add_speech(
    segment: VideoSegment, cues: Sequence[Cue], span: tuple[float, float] | None
) -> VideoSegment:
    """Return `segment` with the cues that a trained model would read for `span`."""
    selected_cues = tuple(select_cues_in_span(cues, span))
    return replace(segment, speech=join_cues(selected_cues), cues=selected_cues)


def iter_thinned_segments(
    segment: VideoSegment, frame_times: Sequence[float]
) -> Iterator[VideoSegment]:
    """Yield `segment`, and then copies that each keep the half of its cues nearest to a frame.

    A predictor uses the first that fits its context. Halving lets most of a clip's questions share
    one prefix, while each result depends on that question alone.
    """
    yield segment

    def get_distance(index: int) -> float:
        start, end, _ = segment.cues[index]
        return min((max(start - time, time - end) for time in frame_times), default=0)

    indices = sorted(range(len(segment.cues)), key=get_distance)
    while indices := indices[: len(indices) // 2]:
        yield add_speech(segment, [segment.cues[index] for index in sorted(indices)], None)
