"""The predictor of an imported run, which replays the predictions of another program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from reelqa.datasets import DatasetOptions, Question, open_dataset
from reelqa.datasets.prediction_files import RawPrediction, parse_predictions
from reelqa.inference.base import FeatureSource, Prediction, Predictor, SplitPlan
from reelqa.inference.video_input import VideoInput
from reelqa.runs.imported_options import ImportedOptions
from reelqa.runs.record import RunOptions
from reelqa.runs.results import SplitResult, save_result
from reelqa.runs.run import Run
from reelqa.streams.fingerprints import hash_questions
from reelqa.tasks import open_task
from reelqa.util.errors import ReelqaError
from reelqa.util.files import hash_json

_DECLINED = "with the prediction -1, counted as wrong"


def plan_questions(options: DatasetOptions, split: str) -> SplitPlan:
    """Plan a split for predictions that already exist, and so read no inputs."""
    dataset = open_dataset(options)
    questions = dataset.load(split)
    return SplitPlan(
        split,
        open_task(dataset, questions[0]),
        questions,
        FeatureSource(),
        {"count": len(questions), "skipped": 0, "questions": hash_questions(questions)},
        dataset.notes(split),
        uses_spans=isinstance(options, ImportedOptions) and options.gold_spans,
    )


@dataclass(frozen=True)
class ImportedPredictions:
    """One split's predictions, as a run keeps them in predictions-SPLIT.json."""

    by_id: dict[str, RawPrediction]
    asked: str
    """A hash of the questions without their answers, which may be released or corrected later."""
    path: Path = field(compare=False)
    """For error messages."""

    @classmethod
    def from_questions(
        cls, questions: Sequence[Question], predictions: Sequence[RawPrediction], path: Path
    ) -> "ImportedPredictions":
        by_id = dict(zip((question.id for question in questions), predictions, strict=True))
        return cls(by_id, _hash_prompts(questions), path)

    @classmethod
    def load(cls, run: Run, split: str) -> "ImportedPredictions | None":
        name = f"predictions-{split}"
        if not run.has_json(name):
            return None
        stored = run.read_json(name)
        path = run.path / f"{name}.json"
        try:
            by_id = {key: RawPrediction(*values) for key, values in stored["by_id"].items()}
            return cls(by_id, stored["asked"], path)
        except (AttributeError, KeyError, TypeError) as error:
            raise ReelqaError(f"cannot read {path}: {error!r}") from error

    def save(self, run: Run, split: str) -> None:
        run.write_json(f"predictions-{split}", {"asked": self.asked, "by_id": self.by_id})

    def to_predictions(self, plan: SplitPlan) -> list[Prediction]:
        """Parse the predictions. Raise if `plan` has other questions than they were made for."""
        if _hash_prompts(plan.questions) != self.asked:
            raise ReelqaError(f"{self.path} answers other {plan.split} questions than these")
        raw = [self.by_id[question.id] for question in plan.questions]
        values = parse_predictions(raw, plan.questions, plan.task.name, self.path)
        if plan.task.name == "choice":
            plan.counts = {**plan.counts, _DECLINED: values.count(-1)}
        return [
            Prediction(value, each.value if isinstance(each.value, str) else "", each.confidence)
            for value, each in zip(values, raw, strict=True)
        ]


def _hash_prompts(questions: Sequence[Question]) -> str:
    prompts = {q.id: (q.clip, q.text, q.choices, q.span) for q in questions}
    return hash_json(sorted(prompts.items()))


class ImportedPredictor(Predictor):
    def __init__(self, run: Run) -> None:
        self.run = run

    @classmethod
    def from_run(
        cls, run: Run, *, trust_code: bool, code: Mapping[str, str]
    ) -> "ImportedPredictor":
        return cls(run)

    def check_question(self, question: Question) -> None:
        self._raise_no_model()

    def open_clip(self, video: VideoInput) -> FeatureSource:
        self._raise_no_model()

    def _raise_no_model(self) -> NoReturn:
        raise ReelqaError(f"{self.run.path} holds imported predictions, and has no model to ask")

    def is_archived(self, result: SplitResult, options: RunOptions, split: str) -> bool:
        return not options.annotations.exists()

    def plan_split(self, options: RunOptions, split: str) -> SplitPlan:
        return plan_questions(options, split)

    def predict_split(self, plan: SplitPlan) -> list[Prediction]:
        imported = ImportedPredictions.load(self.run, plan.split)
        if imported is None:
            raise ReelqaError(
                f"{self.run.path} has no {plan.split} predictions; add them with "
                f"`reelqa score PREDICTIONS --split {plan.split} --out {self.run.path}`"
            )
        return imported.to_predictions(plan)

    def save_result(self, plan: SplitPlan, result: SplitResult, *, is_run_data: bool) -> None:
        run = self.run
        save_result(run, plan.split, result, is_run_data=is_run_data)
        if is_run_data and run.record.data.get(plan.split) != plan.fingerprint:
            data = run.record.data | {plan.split: plan.fingerprint}
            run.update_record(data=data, status="finished")
            run.save()
