"""What a fine-tuned run reads: a zero-shot run's segments, with their visual tokens stored."""

import logging
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from reelqa.cluster import ClusterOptions
from reelqa.datasets import Dataset
from reelqa.features.prompt_prefix import UnsupportedPrefixError
from reelqa.inference.base import require_spans_inside
from reelqa.inference.cached import group_by_segment, probe_spans
from reelqa.inference.generative import GenerativePredictor
from reelqa.inference.planning import SegmentPlan, SegmentPlanner
from reelqa.inference.token_extraction import TokenExtraction, extract_visual_tokens
from reelqa.inference.zero_shot import PredictorSpec, Workload, find_predictor
from reelqa.runs.run import Run
from reelqa.runs.train_options import TrainOptions
from reelqa.runs.zero_shot_options import AnswerOptions, Precision, ZeroShotOptions
from reelqa.streams.contexts import SPAN_OUTSIDE
from reelqa.util.component_options import get_option_traits
from reelqa.util.errors import LockHeldError, ReelqaError, format_truncated_list

logger = logging.getLogger(__name__)

_WEIGHT_PRECISIONS: dict[str, Precision] = {
    "auto": "auto",
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
}
_LOCK_RETRY_SECONDS = 2


def _select_shared_values(options: TrainOptions, group: type) -> dict[str, Any]:
    """The values that `options` sets for fields of `group`. Its `precision` is another option."""
    names = get_option_traits(group).keys() - {"precision"}
    return {n: value for n, value in vars(options).items() if n in names and value is not None}


def find_base_model(
    options: TrainOptions, run: Run | None, *, has_remote_gpu: bool = False
) -> PredictorSpec:
    """Fetch the model that `options` fine-tune. An existing `run` fixes its revision and dtype."""
    answer_options = AnswerOptions(
        **_select_shared_values(options, AnswerOptions),
        precision=run.record.model["precision"] if run else _WEIGHT_PRECISIONS[options.precision],
        scoring="letters",
    )
    revision = run.record.weights["revision"] if run else ""
    spec = find_predictor(
        options.model, answer_options, revision, local_copy_count=0, has_remote_gpu=has_remote_gpu
    )
    if spec.name != "generative":
        raise ReelqaError(
            f"{options.model} is a joint encoder, and only an image-text-to-text model can be "
            "fine-tuned; store its features with `reelqa extract`, and train on those"
        )
    if run is None:
        return spec
    if spec.weights.sha256 != run.record.weights["sha256"]:
        raise ReelqaError(f"{options.model} has changed since {run.path} was created")
    return spec.for_run(run)


def create_planner(
    spec: PredictorSpec, options: TrainOptions, dataset: Dataset, run: Run | None
) -> SegmentPlanner:
    """The planner of the zero-shot run that has the same inputs."""
    if not (options.store or options.blind):
        raise ReelqaError("fine-tuning keeps visual tokens in a store; give --store, or --blind")
    zero_shot_options = ZeroShotOptions(
        **_select_shared_values(options, ZeroShotOptions),
        precision=spec.options.precision,
        scoring=spec.options.scoring,
        protocol="none",
    )
    is_run_store = run is not None and options.store == run.options.store
    return SegmentPlanner(spec, zero_shot_options, dataset, run, accepts_deleted_clips=is_run_store)


def check_inputs(plan: SegmentPlan, *, is_new_run: bool) -> int:
    """Raise for what would fail later, and return the prefix length of one segment in tokens."""
    batches = group_by_segment(plan, ())
    source = replace(plan.source, segments={})
    store = plan.options.store
    workload = Workload(batches, batches, source, store, plan.name_conflicts, is_new_run)
    probe_spans(plan)
    predictor = GenerativePredictor(plan.spec)
    predictor.check_workload(workload)
    return predictor.probe_prefix_length(workload)


def store_visual_tokens(plan: SegmentPlan, cluster: ClusterOptions) -> None:
    """Extract the tokens that the store lacks, and update `plan` for the segments that failed."""
    if plan.options.blind:
        return
    try:
        extraction = _extract_when_unlocked(plan, cluster)
    except UnsupportedPrefixError as error:
        logger.warning("No visual tokens are stored, so each epoch decodes the clips: %s", error)
        return
    segments = plan.source.segments
    outside_count = sum(segments[q.id] in extraction.whole_clips for q in plan.questions)
    plan.counts = Counter(plan.counts) + Counter({SPAN_OUTSIDE: outside_count})
    span_count = sum(question.span is not None for question in plan.questions)
    require_spans_inside(plan.counts[SPAN_OUTSIDE], span_count, plan.split)

    failed_ids = {q.id for q in plan.questions if segments[q.id] in extraction.failures}
    if failed_ids:
        causes = [f"{segment.clip} ({cause})" for segment, cause in extraction.failures.items()]
        summary = (
            f"{len(failed_ids):,} of {len(plan.questions):,} {plan.split} questions are about "
            f"clips that cannot be encoded: {format_truncated_list(causes, 3)}"
        )
        if not plan.options.skip_missing or len(failed_ids) == len(plan.questions):
            raise ReelqaError(f"{summary}; repair those, or leave them out with --skip-missing")
        logger.warning("%s", summary)
        plan.skip_questions(failed_ids)
    plan.source.segments = {
        question_id: extraction.whole_clips.get(segment, segment)
        for question_id, segment in segments.items()
        if question_id not in failed_ids
    }


def _extract_when_unlocked(plan: SegmentPlan, cluster: ClusterOptions) -> TokenExtraction:
    """Of the processes that need the same tokens, one extracts them and the others wait."""
    store = plan.options.store
    assert store
    is_waiting = False
    while True:
        try:
            return extract_visual_tokens(plan.spec, plan.source.segments.values(), store, cluster)
        except LockHeldError:
            if not is_waiting:
                logger.info("Waiting for another process to store visual tokens in %s", store)
            is_waiting = True
            time.sleep(_LOCK_RETRY_SECONDS)
