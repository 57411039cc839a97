"""Map a split's questions to the segments that a zero-shot predictor reads."""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from reelqa.datasets import Dataset, Question
from reelqa.datasets.answers import remove_choice_labels
from reelqa.datasets.clip_names import normalize_clip_name, resolve_clips
from reelqa.features.segments import VideoSegment
from reelqa.inference.base import SplitPlan
from reelqa.inference.clip_locator import ClipLocator, is_frame_directory
from reelqa.inference.frame_selection import FrameSelection, SelectionInputs
from reelqa.inference.input_streams import ROWS, InputStreams
from reelqa.inference.protocol import ProtocolInputs, describe_protocol
from reelqa.inference.segment_sources import TRANSCRIPT, DatasetSource
from reelqa.inference.speech import add_speech
from reelqa.inference.split_selection import (
    SELECTED_TIMES_FILE,
    SelectedTimes,
    find_marked_spans,
    select_split_times,
)
from reelqa.inference.zero_shot import PredictorSpec
from reelqa.runs.run import Run
from reelqa.runs.zero_shot_options import (
    DEFAULT_FOLDER_FPS,
    AnswerOptions,
    ZeroShotOptions,
)
from reelqa.store import Source, open_store
from reelqa.store.locking import is_store
from reelqa.streams.contexts import SPAN_OUTSIDE
from reelqa.streams.fingerprints import hash_questions
from reelqa.streams.kinds import SUBTITLES
from reelqa.util.errors import ReelqaError, format_truncated_list
from reelqa.util.files import hash_json
from reelqa.util.registry import is_external

CLIP_HASHES_FILE = "clips"
NOT_SAMPLED = "more were left out of the sample"
LISTED_TIMES = "were shown the frame times that their table lists"
_NOT_SELECTED = "were shown evenly spaced frames, since the selector had no choice"


@dataclass(kw_only=True)
class SegmentPlan(SplitPlan):
    source: DatasetSource
    spec: PredictorSpec
    """With the frame rate of frame directories resolved."""
    options: ZeroShotOptions
    input_questions: dict[str, Question]
    """By question id: the question without its answer, and without labels on its choices."""
    input_keys: dict[str, str]
    """By question id: a hash of the predictor's inputs, under which its prediction is cached."""
    clip_hashes: dict[str, Source]
    """Every file that the run has hashed, by path."""
    name_conflicts: dict[str, Source]
    """By clip name: a different file that the store records under that name."""
    selected_times: SelectedTimes
    protocol_inputs: ProtocolInputs

    def write_caches(self, run: Run) -> None:
        """Keep in `run` what planning computed, so that a later plan need not repeat it."""
        run.write_json(CLIP_HASHES_FILE, self.clip_hashes)
        self.protocol_inputs.write_cache(run)
        if self.selected_times:
            run.write_json(SELECTED_TIMES_FILE, self.selected_times)

    def skip_questions(self, question_ids: Collection[str]) -> None:
        """Remove them, and update the fingerprint. Its hash `asked` still covers them."""
        self.questions = [q for q in self.questions if q.id not in question_ids]
        for question_id in question_ids:
            del self.input_questions[question_id]
        self.fingerprint |= {
            "count": len(self.questions),
            "skipped": int(self.fingerprint["skipped"]) + len(question_ids),
            "questions": hash_questions(self.questions),
            "shown": hash_json([self.input_keys[question.id] for question in self.questions]),
        }


class SegmentPlanner:
    def __init__(
        self,
        spec: PredictorSpec,
        options: ZeroShotOptions,
        dataset: Dataset,
        run: Run | None,
        *,
        accepts_deleted_clips: bool = False,
    ) -> None:
        """With `accepts_deleted_clips`, a hash that `run` recorded represents a missing file."""
        self.spec = spec
        self.options = options
        self.dataset = dataset
        self._fallback_fps = DEFAULT_FOLDER_FPS
        self._selected_times: SelectedTimes = {}
        self._protocol_inputs = ProtocolInputs(options, dataset, run)
        clip_hashes = {}
        if run:
            with suppress(ReelqaError):  # the frames are selected again
                self._selected_times = run.read_json(SELECTED_TIMES_FILE)
            if run.record.is_folder_fps_inferred:
                self._fallback_fps = run.record.option_values["folder_fps"]
            with suppress(ReelqaError, TypeError):  # the clips are hashed again
                stored_hashes = run.read_json(CLIP_HASHES_FILE)
                clip_hashes = {path: Source(*source) for path, source in stored_hashes.items()}
        # A store that only receives visual tokens need not exist yet.
        is_store_optional = options.clips or (accepts_deleted_clips and clip_hashes)
        store = None
        if options.store and (is_store(options.store) or not is_store_optional):
            store = open_store(options.store)
        self.streams = InputStreams(spec, options, dataset, store)
        self._locator = ClipLocator(options, store, clip_hashes, accepts_deleted_clips)

    def plan_split(self, split: str, sample_size: int | None) -> SegmentPlan:
        options = self.options
        task, candidates = self.streams.open_task(split)
        all_questions = self.dataset.load(split)
        sampled_questions = sample_questions(all_questions, sample_size)
        for name, clips in self.streams.contexts.sources.items():
            resolve_clips(all_questions, clips, f"the {name}")
        whole_clips, errors = self._locate_clips(all_questions, sampled_questions)
        questions = [question for question in sampled_questions if question.clip not in errors]
        skipped_count = len(sampled_questions) - len(questions)
        if errors and not (questions and options.skip_missing):
            listed = format_truncated_list([f"{clip} ({why})" for clip, why in errors.items()], 3)
            remedy = ", or leave the questions out with --skip-missing" if questions else ""
            raise ReelqaError(
                f"{skipped_count:,} of {len(sampled_questions):,} {split} questions are about "
                f"clips that cannot be used: {listed}; add those{remedy}"
            )

        decoded_clips = [segment for segment in whole_clips.values() if segment.source]
        directory_fps = self._locator.resolve_directory_fps(decoded_clips, self._fallback_fps)
        if self.streams.rows is not None and "sampling" in self.streams.rows.settings:
            directory_fps = self.streams.rows.settings["sampling"]["folder_fps"]
        counts = Counter(self.dataset.notes(split))
        counts[NOT_SAMPLED] = len(all_questions) - len(sampled_questions)
        segments = {q.id: self._create_segment(whole_clips[q.clip], q, counts) for q in questions}
        input_questions = {q.id: self._create_input_question(q) for q in _group_by_clip(questions)}
        spec = replace(self.spec, options=replace(options.answer_options, folder_fps=directory_fps))
        frame_times = self._select_frame_times(questions, segments, spec.options, counts)
        for question_id, times in frame_times.items():
            segments[question_id] = replace(segments[question_id], frame_times=times)
        self._protocol_inputs.update_segments(questions, segments, directory_fps, counts)
        uses_spans = not options.blind and (
            self.dataset.span_in_rows or self.streams.contexts.uses_spans
        )
        rows_directory = None if self.streams.rows is None else self.streams.rows.directory
        plan = SegmentPlan(
            split,
            task,
            questions,
            source=DatasetSource(spec.options, segments, task.name, candidates, rows_directory),
            fingerprint={"skipped": skipped_count, "asked": hash_questions(sampled_questions)},
            counts=counts,
            uses_spans=uses_spans,
            marked_spans=find_marked_spans(questions, segments, includes_spans=not uses_spans),
            spec=spec,
            options=replace(options, sample=sample_size),
            input_questions=input_questions,
            input_keys={
                question_id: self._compute_input_key(segments[question_id], question, directory_fps)
                for question_id, question in input_questions.items()
            },
            clip_hashes=self._locator.known_sources,
            name_conflicts=self._locator.find_name_conflicts(decoded_clips),
            selected_times=self._selected_times,
            protocol_inputs=self._protocol_inputs,
            protocol=describe_protocol(options, self.dataset, questions, split),
        )
        plan.skip_questions(())  # completes the fingerprint
        return plan

    def _select_frame_times(
        self,
        questions: Sequence[Question],
        segments: Mapping[str, VideoSegment],
        options: AnswerOptions,
        counts: Counter[str],
    ) -> Mapping[str, tuple[float, ...] | None]:
        """By question id. A question that is absent or None gets evenly spaced frames."""
        if options.blind or (self.options.no_timestamps and not self.streams.has_selector):
            return {}
        if not self.streams.has_selector:
            listed = {q.id: tuple(sorted(q.frame_times)) for q in questions if q.frame_times}
            if listed:
                counts[LISTED_TIMES] = len(listed)
            return listed
        inputs = SelectionInputs(self.streams.store, self.streams.selection_rows)
        selection = FrameSelection(options.frame_selection, inputs, options)
        visible_questions = [
            replace(self._create_input_question(question), aliases=question.aliases)
            for question in questions
        ]
        windows = {q.id: self._get_selection_window(segments[q.id]) for q in questions}
        times = select_split_times(selection, visible_questions, windows, self._selected_times)
        counts[_NOT_SELECTED] = sum(each is None for each in times.values())
        return times

    def _get_selection_window(self, segment: VideoSegment) -> VideoSegment:
        """Spans that count rows define the clip, so they limit the selection."""
        if not (self.dataset.span_in_rows and segment.rows):
            return segment
        assert self.streams.rows
        times = self.streams.rows.times(segment.clip)[slice(*segment.rows)]
        return replace(segment, span=(float(times[0]), float(times[-1])))

    def _create_input_question(self, question: Question) -> Question:
        """The prompt adds its own letters, and a dataset from outside reelqa may keep others."""
        choices = question.choices
        if not self.options.verbatim_cells:
            choices = remove_choice_labels(choices)
        span = None if self.streams.has_selector else question.span
        return Question(question.id, question.clip, question.text, choices, span=span)

    def _compute_input_key(
        self, segment: VideoSegment, question: Question, directory_fps: float
    ) -> str:
        """Hash all that the predictor reads and that the run's identity does not cover."""
        if self.streams.rows is not None:
            content = str(self.streams.rows.entry(segment.clip).checksum)
        else:
            content = segment.source.content if segment.source else ""
        inputs: list[object] = [content, segment.span, segment.rows, segment.speech]
        inputs += [question.text, question.choices, *self.spec.input_conventions]
        if segment.frame_times:
            inputs.append({"frame_times": segment.frame_times})
        if segment.frame_texts:
            inputs.append({"frame_texts": segment.frame_texts})
        is_rate_inferred = directory_fps != self.options.effective_folder_fps
        if is_rate_inferred and segment.source and is_frame_directory(segment.source):
            inputs.append(float(directory_fps))
        if is_external(self.spec.name):  # it may read any field of the question
            inputs += [question.id, question.clip, question.span]
        return hash_json(inputs)

    def _locate_clips(
        self, all_questions: Sequence[Question], sampled_questions: Sequence[Question]
    ) -> tuple[Mapping[str, VideoSegment], dict[str, str]]:
        """By `Question.clip`: a segment for each whole clip, and the error for each other clip."""
        contexts = self.streams.contexts
        errors = {}
        questions = {}
        for clip, question in {question.clip: question for question in sampled_questions}.items():
            missing = [
                name for name in contexts.find_missing_streams(question) if name != SUBTITLES
            ]
            if missing:
                errors[clip] = f"the store has no {' or '.join(missing)} for it"
            else:
                questions[clip] = question
        if self.options.blind:
            return {clip: VideoSegment(clip) for clip in questions}, errors
        if self.streams.rows is not None:
            names = {clip: contexts.get_row_range(ROWS, q).clip for clip, q in questions.items()}
            self.streams.rows.require_present(names.values())
            if self.options.clips:
                located = self._locator.locate_clips(list(questions.values()))
                errors |= self._find_mismatches(self._locator.hash_clips(located)[0], questions)
            return {clip: VideoSegment(name) for clip, name in names.items()}, errors

        located = self._locator.locate_clips(all_questions)
        errors |= {clip: "it was not found" for clip in questions if clip not in located}
        if errors and not self.options.skip_missing:
            return {}, errors  # before the other clips are hashed
        segments, read_errors = self._locator.hash_clips(
            {clip: located[clip] for clip in questions if clip in located}
        )
        return segments, errors | read_errors | self._find_mismatches(segments, questions)

    def _find_mismatches(
        self, segments: Mapping[str, VideoSegment], questions: Mapping[str, Question]
    ) -> dict[str, str]:
        """The error for each clip whose stored rows or transcript came from other content."""
        errors = {}
        for stream, feature in self.streams.contexts.features.items():
            for clip, segment in segments.items():
                assert segment.source
                entry = feature.entry(self.streams.contexts.get_clip_name(stream, questions[clip]))
                if entry.content in ("", segment.source.content):  # imported rows have no hash
                    continue
                # A frame directory has no audio, so its transcript comes from another file.
                if stream == TRANSCRIPT and self._locator.is_stored_frame_directory(segment):
                    continue
                errors[clip] = (
                    f"{feature.directory} was computed from {entry.path}, whose content differed "
                    f"from that of {segment.source.path}"
                )
        return errors

    def _create_segment(
        self, whole_clip: VideoSegment, question: Question, counts: Counter[str]
    ) -> VideoSegment:
        if self.options.blind:
            return whole_clip
        contexts = self.streams.contexts
        span = contexts.get_span_seconds(question)
        row_range = None
        if self.streams.rows is not None or (self.dataset.span_in_rows and question.span):
            rows = contexts.get_row_range(ROWS, question)
            counts[SPAN_OUTSIDE] += rows.is_outside_clip
            row_range = rows.start, rows.stop
            if self.streams.rows is None:
                times = contexts.features[ROWS].times(rows.clip)
                span = float(times[rows.start]), float(times[rows.stop - 1])
        segment = whole_clip
        if self.streams.speech != "none":
            cues = contexts.get_cues(self.streams.speech, question)
            counts[f"without any {self.streams.speech}"] += not cues
            segment = add_speech(segment, cues, span)
        if self.streams.rows is not None:
            return replace(segment, rows=row_range)
        return replace(segment, span=span)


def _group_by_clip(questions: Sequence[Question]) -> list[Question]:
    """Make each clip's questions adjacent, so that a worker can reuse its encoded frames."""
    clip_indices = {clip: i for i, clip in enumerate(dict.fromkeys(q.clip for q in questions))}
    return sorted(questions, key=lambda question: clip_indices[question.clip])


def sample_questions(questions: Sequence[Question], count: int | None) -> list[Question]:
    """Take whole clips in the order of their names' hashes, so that samples are nested."""
    if count is None or count >= len(questions):
        return list(questions)

    def get_sort_key(question: Question) -> tuple[bytes, str]:
        name = f"sample {normalize_clip_name(question.clip)}".encode(errors="surrogatepass")
        return hashlib.sha256(name).digest(), question.id

    sampled_ids = {question.id for question in sorted(questions, key=get_sort_key)[:count]}
    return [question for question in questions if question.id in sampled_ids]
