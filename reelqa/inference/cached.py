"""The predictor of a zero-shot run. It asks the model only what the run's cache lacks."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property

from reelqa.cluster import ClusterOptions, open_pool
from reelqa.datasets import Question, open_dataset
from reelqa.decode.sampling_rules import OutsideClipError
from reelqa.features.deferred import torch
from reelqa.features.weights import Weights
from reelqa.inference.base import (
    PREDICTOR_ROLE,
    FeatureSource,
    Prediction,
    Predictor,
    SplitPlan,
    require_spans_inside,
)
from reelqa.inference.planning import (
    NOT_SAMPLED,
    SegmentPlan,
    SegmentPlanner,
    sample_questions,
)
from reelqa.inference.prediction_cache import PredictionCache
from reelqa.inference.run_description import create_zero_shot_record
from reelqa.inference.segment_sources import TRANSCRIPT, read_segment_frames
from reelqa.inference.video_input import VideoInput
from reelqa.inference.workers import BatchOutcome, PredictionJob
from reelqa.inference.zero_shot import (
    SERVED,
    PredictorSpec,
    SegmentBatch,
    UnusableRepliesError,
    Workload,
    ZeroShotPredictor,
    find_predictor,
    release_worker_predictor,
    require_usable_replies,
)
from reelqa.runs.record import RunOptions
from reelqa.runs.results import SplitResult, load_result, save_result
from reelqa.runs.run import Run, lock_run_directory
from reelqa.runs.zero_shot_options import AnswerOptions, ServerOptions, ZeroShotOptions
from reelqa.streams.contexts import SPAN_OUTSIDE
from reelqa.streams.fingerprints import hash_questions
from reelqa.streams.kinds import SUBTITLES
from reelqa.util.component_options import get_keyword_defaults
from reelqa.util.errors import AbortedError, ClipError, Failure, ReelqaError, format_truncated_list
from reelqa.util.files import normalize_json
from reelqa.util.registry import require_trust, require_unchanged_code, to_absolute_name

logger = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 100
"""A segment with more questions is split, so that a kill loses little."""
_EARLY_CHECK_REPLY_COUNT = 20
_PROBED_SPAN_COUNT = 20


def resolve_cluster(cluster: ClusterOptions, spec: PredictorSpec) -> ClusterOptions:
    """By default, one process uses every core. GPUs that each hold the model get a worker each."""
    if cluster.workers is not None or cluster.scheduler:
        return cluster
    is_one_process = torch.cuda.device_count() < 2 or spec.build().needs_several_gpus()
    return replace(cluster, workers=0) if is_one_process else cluster


class CachedPredictor(Predictor):
    def __init__(self, run: Run, spec: PredictorSpec, cluster: ClusterOptions) -> None:
        self.run = run
        self._spec = spec
        self._cluster = cluster
        self._stack = ExitStack()
        self._is_locked = False

    @classmethod
    def from_run(cls, run: Run, *, trust_code: bool, code: Mapping[str, str]) -> "CachedPredictor":
        """The model's files are not needed until a prediction is missing from the cache."""
        record = run.record
        weights = Weights.from_record(record.weights)
        if PREDICTOR_ROLE in record.sources:
            name = to_absolute_name(code.get(PREDICTOR_ROLE, weights.source))
            require_trust([name], run.path, trust_code or PREDICTOR_ROLE in code)
            if name.rpartition(":")[2] != weights.source.rpartition(":")[2]:
                raise ReelqaError(f"{name} is not the class that {run.path} was created with")
            remedy = f"restore it, or name a copy with --code {PREDICTOR_ROLE}=FILE.py:Class"
            since = f"{run.path} was created"
            require_unchanged_code(name, weights.sha256, since=since, remedy=remedy)
            weights = replace(weights, source=name, path=name)
        elif PREDICTOR_ROLE in code:
            raise ReelqaError(f"{run.path} has no {PREDICTOR_ROLE} from outside reelqa")
        elif SERVED in record.input_conventions:
            name = SERVED
        else:  # the record names no kind, but only a dual encoder's prompt has this placeholder
            name = "dual-encoder" if "{answer}" in record.identity["prompt"] else "generative"
        option_names = get_keyword_defaults(AnswerOptions).keys() & record.option_values.keys()
        options = AnswerOptions(**{name: record.option_values[name] for name in option_names})
        spec = PredictorSpec(name, weights, options, tuple(record.input_conventions))
        return cls(run, spec, ClusterOptions())

    @cached_property
    def _predictor(self) -> ZeroShotPredictor:
        """The run's model, at its recorded revision."""
        if self._spec.name == SERVED:
            return self._stack.enter_context(closing(self._spec.build()))
        recorded = self._spec.weights
        spec = find_predictor(recorded.source, self._spec.options, recorded.revision)
        if spec.weights.sha256 != recorded.sha256:
            raise ReelqaError(f"{recorded.source} has changed since {self.run.path} was created")
        return spec.for_run(self.run).build()

    def use_server(self, server: ServerOptions) -> None:
        if self._spec.name != SERVED:
            super().use_server(server)
        self._spec = replace(self._spec, server=server)

    def predict(self, questions: Sequence[Question], source: FeatureSource) -> list[Prediction]:
        return self._predictor.predict(questions, source)

    def check_question(self, question: Question) -> None:
        self._predictor.check_question(question)

    def open_clip(self, video: VideoInput) -> FeatureSource:
        return self._predictor.open_clip(video, self.run)

    def lock_run(self) -> None:
        """Hold the run's lock until `close`."""
        if not self._is_locked:
            self._stack.enter_context(lock_run_directory(self.run.path))
            self._is_locked = True

    def _lock_and_reload(self) -> None:
        """Another process may have changed the record since it was read."""
        if not self._is_locked:
            self.lock_run()
            self.run.record = Run.open(self.run.path).record

    def close(self) -> None:
        self._stack.close()

    def is_archived(self, result: SplitResult, options: RunOptions, split: str) -> bool:
        assert isinstance(options, ZeroShotOptions)
        if not options.annotations.exists():
            return True
        if options.blind or options.store is None or options.store.exists():
            return False
        reads_features = bool(self.run.record.features) or options.speech == TRANSCRIPT
        if options.speech == SUBTITLES or (options.clips and not reads_features):
            return False
        # Only the store is gone, so the questions can still be compared.
        sample_size = self.run.record.samples.get(split)
        questions = sample_questions(open_dataset(options).load(split), sample_size)
        groups_by_id = {question.id: list(question.groups) for question in questions}
        scored_groups = dict(zip(result.columns["id"], result.columns["groups"], strict=True))
        return (
            result.data["asked"] == hash_questions(questions)
            and scored_groups.items() <= groups_by_id.items()
        )

    def plan_split(self, options: RunOptions, split: str) -> SegmentPlan:
        assert isinstance(options, ZeroShotOptions)
        record = self.run.record
        dataset = open_dataset(options)
        is_run_store = options.store == record.options.store

        def create_planner(spec: PredictorSpec) -> SegmentPlanner:
            return SegmentPlanner(
                spec, options, dataset, self.run, accepts_deleted_clips=is_run_store
            )

        planner = create_planner(self._spec)
        plan = planner.plan_split(split, record.samples.get(split))
        cache = PredictionCache(self.run.path, plan.task.name)
        if cache.predictions.keys() >= set(plan.input_keys.values()):
            return plan
        self.run.require_resumable(create_zero_shot_record(planner.streams, split))
        spec = self._predictor.spec
        if spec.input_conventions != self._spec.input_conventions:  # they are part of each key
            return create_planner(spec).plan_split(split, record.samples.get(split))
        plan.spec = replace(plan.spec, weights=spec.weights)
        return plan

    def predict_split(self, plan: SplitPlan) -> list[Prediction]:
        assert isinstance(plan, SegmentPlan)
        span_count = sum(question.span is not None for question in plan.questions)
        require_spans_inside(plan.counts.get(SPAN_OUTSIDE, 0), span_count, plan.split)
        cache = PredictionCache(self.run.path, plan.task.name)
        if pending := group_by_segment(plan, cache.predictions):
            self._lock_and_reload()
            _skip_failures(plan, self._fill_cache(plan, pending, cache))
        predictions = [cache.predictions[plan.input_keys[q.id]] for q in plan.questions]
        if self.run.record.refuses_unusable_replies:
            require_usable_replies(self._spec.weights.source, predictions)
        outside_count = sum(prediction.is_span_outside for prediction in predictions)
        require_spans_inside(
            plan.counts.get(SPAN_OUTSIDE, 0) + outside_count, span_count, plan.split
        )
        return predictions

    def _fill_cache(
        self, plan: SegmentPlan, pending: Sequence[SegmentBatch], cache: PredictionCache
    ) -> dict[str, Failure]:
        """Return the failures by input key. The run is saved only once every check has passed."""
        workload = Workload(
            pending,
            group_by_segment(plan, ()),
            replace(plan.source, segments={}),
            plan.options.store,
            plan.name_conflicts,
            is_new_run=not cache.predictions,
        )
        probe_spans(plan)
        predictor = plan.spec.build()
        predictor.check_workload(workload)
        check_count = min(_EARLY_CHECK_REPLY_COUNT, sum(len(batch.questions) for batch in pending))
        is_check_due = self.run.record.refuses_unusable_replies
        is_check_due &= len(cache.predictions) < check_count
        failures: dict[str, Failure] = {}
        with ExitStack() as stack:
            for batch, outcome in self._start_workload(plan, predictor, workload, stack):
                keys = [plan.input_keys[question.id] for question in batch.questions]
                if isinstance(outcome, Failure):
                    failures |= dict.fromkeys(keys, outcome)
                else:
                    cache.add(dict(zip(keys, outcome, strict=True)))
                if is_check_due and len(cache.predictions) >= check_count:
                    _check_first_replies(predictor.name, cache, workload.is_new_run)
                    is_check_due = False
        return failures

    def _start_workload(
        self, plan: SegmentPlan, predictor: ZeroShotPredictor, workload: Workload, stack: ExitStack
    ) -> Iterable[tuple[SegmentBatch, BatchOutcome]]:
        """A server is asked from this process, and any other model on a pool of workers."""
        if plan.spec.name == SERVED:
            from reelqa.inference.served import ServedPredictor  # it imports openai

            assert isinstance(predictor, ServedPredictor)
            self._save_run(plan)
            return stack.enter_context(closing(predictor.map_batches(workload, self.run.path)))
        stack.callback(release_worker_predictor)
        cluster = resolve_cluster(self._cluster, plan.spec)
        pool = stack.enter_context(open_pool(cluster, len(workload.pending)))
        setup, record_fields = predictor.start_workers(workload, pool, stack)
        self._save_run(plan, input_conventions=plan.spec.input_conventions, **record_fields)
        job = PredictionJob(plan.spec, workload.source, setup)
        return job.map_batches(pool, workload.pending)

    def _save_run(self, plan: SegmentPlan, **record_fields: object) -> None:
        self.run.update_record(**record_fields)
        self.run.save()
        plan.write_caches(self.run)

    def save_result(self, plan: SplitPlan, result: SplitResult, *, is_run_data: bool) -> None:
        """An unchanged result is not written, so that a read-only run can be evaluated."""
        assert isinstance(plan, SegmentPlan)
        split = plan.split
        if not self._is_locked and _is_same_result(load_result(self.run, split), result):
            return
        if not os.access(self.run.path, os.W_OK):  # an older result lacks today's intervals
            logger.warning("The result is not saved for reports: %s is read-only", self.run.path)
            return
        self._lock_and_reload()
        save_result(self.run, split, result, is_run_data=is_run_data)
        if is_run_data:
            record = self.run.record
            sample_size = plan.options.sample if plan.counts[NOT_SAMPLED] else None
            self.run.update_record(
                data=record.data | {split: plan.fingerprint},
                samples=record.samples | {split: sample_size},
                status="finished",
            )
        self._save_run(plan)


def group_by_segment(plan: SegmentPlan, cached_keys: Collection[str]) -> list[SegmentBatch]:
    """Batch the questions that are not cached. Of those with equal inputs, only one is asked."""
    covered_keys = set(cached_keys)
    questions_by_segment = defaultdict(list)
    for question_id, question in plan.input_questions.items():
        if plan.input_keys[question_id] not in covered_keys:
            covered_keys.add(plan.input_keys[question_id])
            questions_by_segment[plan.source.get_segment(question)].append(question)
    return [
        SegmentBatch(segment, questions[start : start + _MAX_BATCH_SIZE])
        for segment, questions in questions_by_segment.items()
        for start in range(0, len(questions), _MAX_BATCH_SIZE)
    ]


def probe_spans(plan: SegmentPlan) -> None:
    """Decode one frame of a few segments from across the split, to detect spans in wrong units."""
    unique_segments = dict.fromkeys(plan.source.segments.values())
    segments = [segment for segment in unique_segments if segment.span and segment.has_file]
    probed_segments = segments[:: max(1, len(segments) // _PROBED_SPAN_COUNT)]
    outside_count = 0
    for segment in probed_segments:
        try:
            read_segment_frames(segment, replace(plan.spec.options, frame_count=1))
        except ClipError as error:
            outside_count += isinstance(error, OutsideClipError)
    require_spans_inside(outside_count, len(probed_segments), plan.split)


def _check_first_replies(model_name: str, cache: PredictionCache, is_new_run: bool) -> None:
    """A new run that is refused discards its replies, so that other options can reuse --out."""
    try:
        require_usable_replies(model_name, cache.predictions.values())
    except UnusableRepliesError:
        if is_new_run:
            cache.clear()
        raise


def _skip_failures(plan: SegmentPlan, failures: Mapping[str, Failure]) -> None:
    """Remove the failed questions from `plan` with --skip-missing, and raise without it."""
    failed = [question for question in plan.questions if plan.input_keys[question.id] in failures]
    if not failed:
        return
    causes = {question.clip: failures[plan.input_keys[question.id]] for question in failed}
    listed = format_truncated_list([f"{clip} ({cause})" for clip, cause in causes.items()])
    summary = f"{len(failed):,} of {len(plan.questions):,} questions failed: {listed}"
    if not plan.options.skip_missing or len(failed) == len(plan.questions):
        raise AbortedError(
            f"{summary}. The other replies are kept; run the command again, with --skip-missing "
            "to leave these out"
        )
    logger.warning("%s", summary)
    plan.skip_questions({question.id for question in failed})


def _is_same_result(stored: SplitResult | None, result: SplitResult) -> bool:
    if stored is None:
        return False
    scores, data, columns = normalize_json([result.scores, result.data, result.columns])
    return (scores, data) == (stored.scores, stored.data) and (
        columns.items() <= stored.columns.items()
    )
