"""Turn a predictor's predictions into a split's scores and per-question columns."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from reelqa.datasets.groups import compute_group_keys
from reelqa.datasets.reply_parser import strip_reasoning
from reelqa.inference.base import MIN_LETTER_PROBABILITY, Prediction, Predictor, SplitPlan
from reelqa.runs.results import SplitResult
from reelqa.streams.contexts import SPAN_OUTSIDE
from reelqa.tasks import AnswerValue
from reelqa.tasks.majority import score_majority_baseline
from reelqa.tasks.metrics import FRAME_HIT_RATE
from reelqa.tasks.ranking import TIED
from reelqa.tasks.word import Word

UNPARSED = "with a reply that could not be parsed, counted as wrong"
_UNPARSED_COUNT = "with a reply that holds no number, counted as the least count"
_IMPROBABLE_LETTERS = f"with under {MIN_LETTER_PROBABILITY:.0%} of the probability on the letters"
_ONLY_REASONING = "with a reply that ended inside its reasoning"
_UNPARSED_VALUES: dict[str, AnswerValue] = {"choice": -1, "count": 0, "box": (0, 0, 0, 0)}


def evaluate_predictor(predictor: Predictor, plan: SplitPlan) -> SplitResult:
    """Predict and score the questions of `plan`."""
    input_counts = predictor.count_adjustments(plan)
    predictions = predictor.predict_split(plan)
    return score_predictions(plan, predictions, input_counts)


def score_predictions(
    plan: SplitPlan, predictions: Sequence[Prediction], input_counts: Mapping[str, int]
) -> SplitResult:
    """The task's metric, its majority baseline and every count that qualifies them."""
    task = plan.task
    questions = plan.questions
    counts = Counter(plan.counts) + Counter(input_counts)
    values = []
    labels = []
    for question, prediction in zip(questions, predictions, strict=True):
        counts.update(_iter_adjustments(prediction))
        value = prediction.value
        if value is None and not question.choices:
            value = task.parse_reply(question, prediction.text)
        if value is None:
            counts[UNPARSED if task.ranks else _UNPARSED_COUNT] += 1
            values.append(_UNPARSED_VALUES.get(task.name, ""))
            labels.append(f"(not parsed) {prediction.text}".strip())
        else:
            values.append(value)
            labels.append(task.shown(question, value))

    scores = task.score(questions, values) | score_majority_baseline(task, questions)
    scores["gold_spans"] = plan.uses_spans and any(question.span for question in questions)
    scores["adjustments"] = dict(counts)
    scores["skipped"] = plan.fingerprint["skipped"]
    if plan.protocol:
        scores["protocol"] = dict(plan.protocol)
    token_usage = Counter[str]()
    for prediction in predictions:
        token_usage.update(prediction.token_usage)
    if token_usage:
        scores["token_usage"] = dict(token_usage)
    votes = {
        stream: [prediction.stream_values[stream] for prediction in predictions]
        for stream in predictions[0].stream_values
    }
    marks = {}
    if "without_answers" not in scores:
        for stream, stream_values in {"": values, **votes}.items():
            marks[stream] = task.score_each_question(questions, stream_values)
    columns = {
        "id": [question.id for question in questions],
        "clip": [question.clip for question in questions],
        "span": [question.span for question in questions],
        "question": [question.text for question in questions],
        "choices": [question.choices for question in questions],
        "groups": [question.groups for question in questions],
        "group_key": compute_group_keys(questions),
        "answer": [task.format_answer(question) for question in questions],
        "prediction": values,
        "shown": labels,
        "confidence": [prediction.confidence for prediction in predictions],
        "votes": {name: list(map(task.shown, questions, vote)) for name, vote in votes.items()},
        "marks": marks,
    }
    if isinstance(task, Word):  # a judge reads the whole reply, and not only its parsed answer
        replies = [strip_reasoning(prediction.text) for prediction in predictions]
        if any(reply and reply != value for reply, value in zip(replies, values, strict=True)):
            columns["reply"] = replies
    if keys := task.list_class_keys(questions, values):
        columns["answer_class"] = keys.actual
        columns["predicted_class"] = keys.predicted
    result = SplitResult(scores, columns, plan.fingerprint)
    if any(prediction.frame_times for prediction in predictions):
        _add_frame_times(result, plan, predictions)
    return result


def _add_frame_times(
    result: SplitResult, plan: SplitPlan, predictions: Sequence[Prediction]
) -> None:
    """Record the times that each answer saw, and whether any lies in a marked span."""
    result.columns["frame_times"] = [prediction.frame_times for prediction in predictions]
    hits: list[int | None] = []
    for question, prediction in zip(plan.questions, predictions, strict=True):
        spans = plan.marked_spans.get(question.id, ())
        times = prediction.frame_times
        is_hit = any(start <= time <= end for start, end in spans for time in times)
        hits.append(int(is_hit) if spans and times else None)
    result.add_proportion(FRAME_HIT_RATE, hits)


def _iter_adjustments(prediction: Prediction) -> Iterator[str]:
    if prediction.is_tied:
        yield TIED
    if prediction.has_improbable_letters:
        yield _IMPROBABLE_LETTERS
    if prediction.is_only_reasoning:
        yield _ONLY_REASONING
    if prediction.is_truncated:
        yield "with a reply cut off by the token limit"
    if prediction.is_speech_thinned:
        yield "with speech thinned to the cues near the frames"
    if prediction.fallback_reason:
        yield f"answered by the plain call, because {prediction.fallback_reason}"
    if prediction.is_span_outside:
        yield SPAN_OUTSIDE
