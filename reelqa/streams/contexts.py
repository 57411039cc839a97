"""Select a question's context: its row range in each feature and its text in each text stream.

Embedding and training both build their texts here, so that the two always agree.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from reelqa.datasets.clip_names import find_stored_name
from reelqa.datasets.cues import Cue, format_cue, select_cues_in_span
from reelqa.datasets.question import Question
from reelqa.store import Feature
from reelqa.streams.kinds import SUBTITLES, Stream, normalize_stream_names, require_stream
from reelqa.util.errors import ReelqaError

SPAN_MARGIN_SECONDS = 1
SPAN_OUTSIDE = "with a span wholly outside the clip"
_MAX_TRAILING_SILENCE_SECONDS = 30


class CuesByClip(Protocol):
    def __contains__(self, clip: object, /) -> bool: ...

    def __getitem__(self, clip: str, /) -> Sequence[Cue]: ...


class RowRange(NamedTuple):
    clip: str
    start: int
    stop: int
    is_clamped: bool = False
    """Whether the question's span ends after the clip."""
    is_outside_clip: bool = False
    """Whether the question's span starts after the clip."""

    @property
    def size(self) -> int:
        return self.stop - self.start


class Contexts:
    def __init__(
        self,
        features: Mapping[str, Feature],
        subtitles: CuesByClip | None,
        *,
        timestamps: bool = True,
        span_in_rows: bool = False,
        tag_all_cues: bool = False,
    ) -> None:
        """`features` maps each stream except the subtitles to its feature."""
        self.features = features
        self.subtitles = subtitles
        self.uses_spans = timestamps
        self.span_in_rows = span_in_rows
        self.tag_all_cues = tag_all_cues
        self.sources: dict[str, Feature | CuesByClip] = dict(features)
        streams = {name: require_stream(feature) for name, feature in features.items()}
        if subtitles is not None:
            self.sources[SUBTITLES] = subtitles
            streams[SUBTITLES] = Stream("cues")
        self.streams = {name: streams[name] for name in normalize_stream_names(streams)}
        self._stored_names: dict[tuple[str, str], str | None] = {}
        self._cues: dict[tuple[str, str], Sequence[Cue]] = {}
        self._full_clip_texts: dict[tuple[str, str], str] = {}

    def find_stored_clip_name(self, stream: str, question: Question) -> str | None:
        """Return the name of the question's clip in the source of `stream`, or None if absent."""
        key = stream, question.clip
        if key not in self._stored_names:
            self._stored_names[key] = find_stored_name(question, self.sources[stream])
        return self._stored_names[key]

    def get_clip_name(self, stream: str, question: Question) -> str:
        """Like `find_stored_clip_name`, but an absent clip keeps the question's spelling."""
        return self.find_stored_clip_name(stream, question) or question.clip

    def find_missing_streams(self, question: Question) -> list[str]:
        """Return the streams that do not contain the question's clip."""
        return [name for name in self.sources if self.find_stored_clip_name(name, question) is None]

    def get_span(self, question: Question) -> tuple[float, float] | None:
        # Without its span, an EgoVQA question would be about a whole recording.
        return question.span if self.uses_spans or self.span_in_rows else None

    def get_span_seconds(self, question: Question) -> tuple[float, float] | None:
        return None if self.span_in_rows else self.get_span(question)

    def get_origin_seconds(self, question: Question) -> float:
        span = self.get_span_seconds(question)
        return span[0] if span else 0

    def get_row_range(self, stream: str, question: Question) -> RowRange:
        """Return the non-empty range of rows displayed during the span and its margins."""
        feature = self.features[stream]
        clip = self.get_clip_name(stream, question)
        row_count = feature.get_row_count(clip)
        if not row_count:
            raise ReelqaError(f"the clip {clip!r} has no rows in {feature.directory}")
        span = self.get_span(question)
        if span is None:
            return RowRange(clip, 0, row_count)

        span_start, span_end = span
        margin = SPAN_MARGIN_SECONDS
        if self.span_in_rows:
            first_row = start = int(span_start)
            last_row = int(span_end)
            stop = last_row + 1
        elif feature.layout.timed:
            times = [span_start, span_start - margin, span_end - margin, span_end + margin]
            first_row, start, last_row, stop = feature.rows_on_screen(clip, times)
        else:
            raise ReelqaError(
                f"the question {question.id!r} has a span, but {feature.directory} has "
                "no times; import it with --fps, or use whole clips with --no-timestamps"
            )
        is_end_known = row_count > 1 or bool(feature.layout.fps)  # one row gives no spacing
        is_outside_clip = first_row >= row_count and is_end_known
        is_clamped = max(start, last_row) >= row_count
        duration_seconds = feature.entry(clip).duration_seconds
        if duration_seconds and not self.span_in_rows:  # the last row lasts until the file ends
            is_outside_clip = is_outside_clip and span_start >= duration_seconds
            is_clamped = is_clamped and span_end - margin >= duration_seconds
        start = min(start, row_count - 1)
        stop = min(max(stop, start + 1), row_count)
        return RowRange(clip, start, stop, is_clamped, is_outside_clip)

    def is_span_after_text(self, question: Question) -> bool:
        """Whether the span starts after the clip, estimated from the text streams alone."""
        span = self.get_span_seconds(question)
        for name, stream in self.streams.items():
            if stream.kind == "labels":
                return self.get_row_range(name, question).is_outside_clip
        for name in self.streams:
            cues = self.get_cues(name, question)
            if span and cues:
                return span[0] > cues[-1].end_seconds + _MAX_TRAILING_SILENCE_SECONDS
        return False

    def get_cues(self, stream: str, question: Question) -> Sequence[Cue]:
        """Return all cues of the question's clip; none if the clip has no subtitle file."""
        clip = self.find_stored_clip_name(stream, question)
        if clip is None:
            return ()
        if stream == SUBTITLES and self.subtitles is not None:
            return self.subtitles[clip]
        if (stream, clip) not in self._cues:
            self._cues[stream, clip] = [Cue(*cue) for cue in self.features[stream].cues(clip)]
        return self._cues[stream, clip]

    def get_text(self, stream: str, question: Question) -> str:
        if self.get_span(question) is not None:
            return self._build_text(stream, question)
        # Questions without a span share one string, because a clip's subtitles may be long.
        key = stream, question.clip
        if key not in self._full_clip_texts:
            self._full_clip_texts[key] = self._build_text(stream, question)
        return self._full_clip_texts[key]

    def _build_text(self, stream: str, question: Question) -> str:
        if self.streams[stream].kind == "labels":
            rows = self.get_row_range(stream, question)
            return _join_distinct_labels(
                self.features[stream].values(rows.clip, rows.start, rows.stop)
            )
        cues = select_cues_in_span(self.get_cues(stream, question), self.get_span_seconds(question))
        return "\n".join([format_cue(cue, tag_all=self.tag_all_cues) for cue in cues])

    def iterate_texts(
        self, questions: Iterable[Question], streams: Iterable[str] | None = None
    ) -> Iterator[str]:
        """Yield each question's text, its choices, and its context in each text stream.

        `streams` restricts the contexts. The text of a whole clip is yielded only once.
        """
        selected = self.streams if streams is None else set(streams)
        names = [name for name in self.streams if self.streams[name].is_text and name in selected]
        completed_clips = set()
        for question in questions:
            yield question.text
            yield from question.choices
            if self.get_span(question) is None:
                if question.clip in completed_clips:
                    continue
                completed_clips.add(question.clip)
            for name in names:
                if name == SUBTITLES or self.find_stored_clip_name(name, question) is not None:
                    yield self.get_text(name, question)


def _join_distinct_labels(rows: Sequence[str]) -> str:
    spellings = dict.fromkeys(",".join(dict.fromkeys(rows)).lower().split(","))
    labels = filter(None, map(str.strip, spellings))
    return ", ".join(dict.fromkeys(labels))
