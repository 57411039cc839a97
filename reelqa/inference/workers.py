"""Map a zero-shot predictor over a split's segments, in this process or on a cluster."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from reelqa import accel
from reelqa.cluster import CancelledError, Pool, TaskMonitor
from reelqa.datasets import Question
from reelqa.decode.sampling_rules import OutsideClipError
from reelqa.inference.base import Prediction
from reelqa.inference.segment_sources import DatasetSource
from reelqa.inference.zero_shot import (
    PredictorSpec,
    SegmentBatch,
    WorkerSetup,
    ZeroShotPredictor,
    load_worker_predictor,
)
from reelqa.util.errors import Failure, ReelqaError
from reelqa.util.object_storage import StorageUnavailableError
from reelqa.util.progress import show_progress

BatchOutcome = list[Prediction] | Failure


@dataclass(frozen=True)
class PredictionJob:
    spec: PredictorSpec
    source: DatasetSource
    """Without `segments`, which each batch supplies."""
    setup: WorkerSetup | None

    def map_batches(
        self, pool: Pool, batches: Sequence[SegmentBatch]
    ) -> Iterator[tuple[SegmentBatch, BatchOutcome]]:
        """Yield each batch as it finishes, and show the progress."""
        total = sum(len(batch.questions) for batch in batches)
        finished_count = 0
        with show_progress("Answering", "questions") as update:

            def report_progress(_: list[int], running_count: float) -> None:
                count = min(total, finished_count + running_count)
                update(count / total, count, f"{count:,.0f} of {total:,}")

            for index, outcome in pool.map(self, batches, progress=report_progress):
                finished_count += len(batches[index].questions)
                yield batches[index], outcome

    def __call__(self, batches: Sequence[SegmentBatch], monitor: TaskMonitor) -> list[BatchOutcome]:
        outcomes = []
        source = replace(self.source)  # it caches frames and opens the store
        with accel.tuned_process():
            predictor = load_worker_predictor(self.spec)
            # Finished batches are kept if the task is cancelled.
            with (
                self.setup(predictor) if self.setup else nullcontext(),
                predictor.prefetch([batch.segment for batch in batches]),
                suppress(CancelledError),
            ):
                group_size = predictor.get_max_segment_count()
                for start in range(0, len(batches), group_size):
                    group = batches[start : start + group_size]
                    indices = range(start, start + len(group))
                    for index in indices:
                        monitor.begin_item(index)
                    outcomes += _try_group(predictor, group, source, monitor)
                    for index in indices:
                        monitor.end_item(index)
                    if monitor.should_return:
                        break
        return outcomes


def _try_group(
    predictor: ZeroShotPredictor,
    group: Sequence[SegmentBatch],
    source: DatasetSource,
    monitor: TaskMonitor,
) -> list[BatchOutcome]:
    """Answer several segments together. After an error, answer each alone to find its cause."""
    if len(group) > 1:
        source.segments = {q.id: segment for segment, questions in group for q in questions}
        questions = [question for batch in group for question in batch.questions]
        with suppress(ReelqaError, RuntimeError):  # including too little memory
            predictions = iter(_predict(predictor, questions, source, monitor))
            return [list(islice(predictions, len(batch.questions))) for batch in group]
    return [_try_batch(predictor, batch, source, monitor) for batch in group]


def _try_batch(
    predictor: ZeroShotPredictor, batch: SegmentBatch, source: DatasetSource, monitor: TaskMonitor
) -> BatchOutcome:
    try:
        try:
            return _predict_batch(predictor, batch, source, monitor)
        except OutsideClipError:
            whole_clip = batch._replace(segment=replace(batch.segment, span=None))
            predictions = _predict_batch(predictor, whole_clip, source, monitor)
            return [replace(prediction, is_span_outside=True) for prediction in predictions]
    except (CancelledError, OSError, StorageUnavailableError):
        raise
    except Exception as error:  # the run reports it and withholds the score, after the other clips
        return Failure.from_exception(error)


def _predict_batch(
    predictor: ZeroShotPredictor, batch: SegmentBatch, source: DatasetSource, monitor: TaskMonitor
) -> list[Prediction]:
    source.segments = {question.id: batch.segment for question in batch.questions}
    predictions = []
    for start in range(0, len(batch.questions), predictor.batch_size):
        questions = batch.questions[start : start + predictor.batch_size]
        predictions += _predict(predictor, questions, source, monitor)
    return predictions


def _predict(
    predictor: ZeroShotPredictor,
    questions: Sequence[Question],
    source: DatasetSource,
    monitor: TaskMonitor,
) -> list[Prediction]:
    predictions = validate_predictions(questions, predictor.predict(questions, source))
    monitor.send_heartbeat(len(questions))
    return source.add_frame_times(questions, predictions)


def validate_predictions(questions: Sequence[Question], predictions: Any) -> list[Prediction]:
    """Check what `predict` returned, and convert NumPy values to Python's."""
    is_valid = isinstance(predictions, Sequence) and len(predictions) == len(questions)
    if not (is_valid and all(isinstance(prediction, Prediction) for prediction in predictions)):
        raise ReelqaError(
            f"predict must return a list of {len(questions)} Prediction, got {predictions!r:.60}"
        )
    validated = []
    for question, prediction in zip(questions, predictions, strict=True):
        value = np.asarray(prediction.value).tolist()
        is_index = type(value) is int and 0 <= value < len(question.choices)
        if question.choices and value is not None and not is_index:
            raise ReelqaError(
                f"Prediction.value must be an index in 0..{len(question.choices) - 1} for "
                f"{question.text!r:.40}, got {value!r}"
            )
        value = tuple(value) if isinstance(value, list) else value
        confidence = np.asarray(prediction.confidence).tolist()
        validated.append(replace(prediction, value=value, confidence=confidence))
    return validated
