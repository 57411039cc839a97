"""Follow a benchmark's published protocol in a zero-shot run, and say where the run departs."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from reelqa.datasets import Dataset, Question
from reelqa.datasets.clip_names import find_stored_name
from reelqa.datasets.protocols import BenchmarkProtocol, Timeline
from reelqa.decode import Sampling
from reelqa.decode.clip_path import to_clip_path
from reelqa.decode.frame_list import IndexedFrames, select_frames_by_index
from reelqa.features.segments import VideoSegment
from reelqa.inference.speech import add_speech, join_cues
from reelqa.inference.zero_shot import ZeroShotPredictor
from reelqa.runs.run import Run
from reelqa.runs.zero_shot_options import DEFAULT_FRAME_COUNT, ZeroShotOptions
from reelqa.streams.kinds import SUBTITLES
from reelqa.util.cue_text import Cue
from reelqa.util.errors import ClipError, ReelqaError
from reelqa.util.files import hash_json
from reelqa.util.progress import show_progress

OTHER_PROMPT = "another prompt"
_FRAMES_FILE = "protocol_frames"
_NOT_INDEXED = "were not shown the protocol's frames, since their clip's frames cannot be counted"
_TICKS_PER_SECOND = 1000


def resolve_protocol_options(
    options: ZeroShotOptions, dataset: Dataset, split: str, predictor: type[ZeroShotPredictor]
) -> ZeroShotOptions:
    """Fill in the unset options from the protocol, so that the run records ordinary values."""
    protocol = dataset.get_protocol()
    if options.protocol == "published" and not protocol:
        raise ReelqaError(f"the {dataset.name} dataset declares no protocol; omit --protocol")
    if options.protocol == "published" and not predictor.follows_protocol:
        raise ReelqaError("only a generative model can follow --protocol published; omit it")
    has_choices = bool(dataset.load(split)[0].choices)
    if options.protocol == "none" or not (protocol and predictor.follows_protocol):
        scoring = predictor.default_scoring if has_choices else "letters"
        return replace(options, protocol="none", scoring=options.scoring or scoring)

    has_subtitles = bool(dataset.subtitles.source_path) and not options.blind
    speech = options.speech
    if speech is None:
        speech = "subtitles" if protocol.requires_subtitles and has_subtitles else "none"
    prompt = options.prompt or protocol.get_prompt(has_speech=speech != "none")
    if "{unlettered_choices}" in prompt and (options.rotate or options.scoring == "letters"):
        raise ReelqaError(
            f"the prompt for {dataset.name} gives the choices no letters, which --rotate and "
            "--scoring letters need; add --protocol none"
        )
    scoring = options.scoring or ("reply" if has_choices else "letters")
    return replace(options, protocol="published", speech=speech, prompt=prompt, scoring=scoring)


def describe_protocol(
    options: ZeroShotOptions, dataset: Dataset, questions: Sequence[Question], split: str
) -> dict[str, str | list[str]]:
    """The protocol's `name` and the run's `departures` from it. Empty if there is no protocol."""
    protocol = dataset.get_protocol()
    if protocol is None:
        return {}
    has_speech = options.speech not in (None, "none")
    has_spans = any(question.span for question in questions)
    conditions = {
        "no frames": options.blind,
        OTHER_PROMPT: options.prompt != protocol.get_prompt(has_speech=has_speech),
        "scored by the letters' probabilities": options.scoring == "letters"
        and bool(questions[0].choices),
        "rotated choices": options.rotate,
        "selected frames": options.frame_selection != "uniform",
        "whole clips, not their spans": options.no_timestamps and has_spans,
        "no subtitles": protocol.requires_subtitles and not has_speech,
        "speech, which the benchmark does not show": has_speech and not protocol.select_cues,
        "a transcript, not subtitles": options.speech == "transcript",
        f"only {len(questions):,} of its questions": len(questions) < len(dataset.load(split)),
    }
    if options.protocol != "published":
        conditions = {"reelqa's own prompt, frames, speech and scoring": True}
    departures = [description for description, applies in conditions.items() if applies]
    return {"name": protocol.name, "departures": departures}


class ProtocolInputs:
    """Gives segments a protocol's frames and speech. The run keeps the frames' times."""

    def __init__(self, options: ZeroShotOptions, dataset: Dataset, run: Run | None) -> None:
        self._options = options
        self._dataset = dataset
        self._known_frames: dict[str, IndexedFrames] = {}
        if run:
            with suppress(ReelqaError, TypeError):  # the frames are counted again
                stored = run.read_json(_FRAMES_FILE)
                self._known_frames = {key: IndexedFrames(*each) for key, each in stored.items()}

    def write_cache(self, run: Run) -> None:
        if self._known_frames:
            run.write_json(_FRAMES_FILE, self._known_frames)

    def update_segments(
        self,
        questions: Sequence[Question],
        segments: dict[str, VideoSegment],
        directory_fps: float,
        counts: Counter[str],
    ) -> None:
        """Replace the items of `segments`, which is by question id."""
        protocol = self._dataset.get_protocol()
        if protocol is None or self._options.protocol != "published" or self._options.blind:
            return
        with show_progress("Counting frames", "questions") as update:
            for done, question in enumerate(questions, 1):
                segment = segments[question.id]
                try:
                    frames = self._select_frames(protocol, question, segment, directory_fps)
                except (ClipError, OSError):  # decoding names the cause, if it fails too
                    counts[_NOT_INDEXED] += 1
                    continue
                if frames.times:
                    segment = replace(segment, frame_times=tuple(frames.times))
                    segments[question.id] = self._select_speech(protocol, question, segment, frames)
                update(done / len(questions), done, f"{done:,} of {len(questions):,}")

    def _select_frames(
        self,
        protocol: BenchmarkProtocol,
        question: Question,
        segment: VideoSegment,
        directory_fps: float,
    ) -> IndexedFrames:
        """Select none for a span that starts after its clip, which decoding then counts."""
        if segment.frame_times:  # from --frame-selection
            ticks = [round(time * _TICKS_PER_SECOND) for time in segment.frame_times]
            return IndexedFrames(ticks, segment.frame_times, _TICKS_PER_SECOND)
        assert segment.source
        path = to_clip_path(segment.source.path)
        count = self._options.frame_count or DEFAULT_FRAME_COUNT
        span = segment.span

        def select_indices(frame_count: int, fps: float) -> list[int]:
            if span and span[0] * fps >= frame_count:
                return []
            timeline = Timeline(frame_count, fps, path.is_dir())
            indices = protocol.select_frames(timeline, replace(question, span=span), count)
            return sorted(min(max(index, 0), frame_count - 1) for index in indices)

        inputs = [protocol.name, question.clip, segment.source.content, span, count]
        key = hash_json([*inputs, float(directory_fps)])
        if key not in self._known_frames:
            sampling = Sampling(
                "every",
                folder_fps=directory_fps,
                folder_pattern=segment.folder_pattern,
                folder_numbering=segment.folder_numbering,
            )
            self._known_frames[key] = select_frames_by_index(path, sampling, select_indices)
        return self._known_frames[key]

    def _select_speech(
        self,
        protocol: BenchmarkProtocol,
        question: Question,
        segment: VideoSegment,
        frames: IndexedFrames,
    ) -> VideoSegment:
        if protocol.select_cues is None or self._options.speech == "none":
            return segment
        cues: Sequence[Cue] = segment.cues
        if protocol.read_subtitles and self._options.speech == SUBTITLES:
            clip = find_stored_name(question, self._dataset.subtitles)
            cues = protocol.read_subtitles(clip) if clip else ()
        groups = protocol.select_cues(cues, frames.indices, frames.fps)
        if len(groups) > 1:
            texts = tuple(f"\n{join_cues(group)}\n" if group else "" for group in groups)
            return replace(segment, speech="", cues=(), frame_texts=texts)
        segment = replace(segment, speech_template=protocol.speech_template)
        return add_speech(segment, groups[0], None)
