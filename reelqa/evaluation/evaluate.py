"""Score a run of any kind on a split of its own data, or on other data."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from reelqa.datasets import open_dataset
from reelqa.evaluation.baselines import annotate_result
from reelqa.evaluation.judging import judge_result, open_judge
from reelqa.evaluation.leakage import QuestionKeys
from reelqa.evaluation.scoring import evaluate_predictor
from reelqa.inference.base import PREDICTOR_ROLE, Predictor, SplitPlan
from reelqa.inference.loading import load_predictor
from reelqa.runs.record import RunOptions
from reelqa.runs.results import SplitResult, load_result
from reelqa.runs.run import Run
from reelqa.streams.fingerprints import hash_questions
from reelqa.util.errors import ReelqaError, describe_differences
from reelqa.util.files import PathLike
from reelqa.util.object_storage import Location
from reelqa.util.process_resources import is_main_process

logger = logging.getLogger(__name__)

_UNCHECKED = "that could not be checked against the training questions"


def evaluate(
    run: PathLike,
    split: str = "val",
    *,
    annotations: Path | None = None,
    store: Location | None = None,
    skip_missing: bool = False,
    encoding: str | None = None,
    columns: Sequence[str] = (),
    trust_code: bool = False,
    code: Mapping[str, str] | None = None,
    judge: str | None = None,
    judge_base_url: str | None = None,
) -> SplitResult:
    """Score a run of any kind. The data, and how to read it, default to the run's own.

    A run that names code from outside reelqa needs `trust_code`, or that code's current location
    in `code`, such as {"fusion": "gated.py:Gated"}.

    `judge` names a chat model, local or at `judge_base_url`, that also grades open answers.
    """
    if judge_base_url is not None and judge is None:
        raise ReelqaError("--judge-base-url needs the model's name in --judge")
    opened_run = Run.open(Path(run))
    code = code or {}
    component_code = {role: name for role, name in code.items() if role != PREDICTOR_ROLE}
    run_options = opened_run.get_trusted_options(trust_code=trust_code, code=component_code)
    run_options = replace(run_options, skip_missing=skip_missing or run_options.skip_missing)
    options = replace(
        run_options,
        annotations=annotations or run_options.annotations,
        store=store or run_options.store,
        encoding=encoding or run_options.encoding,
        columns=tuple(columns) or run_options.columns,
    )
    is_data_named = bool(annotations or store)
    # The judge is opened first, so that a mistyped name fails before the split is scored.
    opened_judge = None
    if judge is not None and is_main_process():
        opened_judge = open_judge(opened_run, judge, judge_base_url)
    with closing(load_predictor(opened_run, trust_code=trust_code, code=code)) as predictor:
        evaluation = _RunEvaluation(opened_run, predictor, run_options, options, is_data_named)
        result = evaluation.score_split(split)
    if opened_judge:
        del predictor, evaluation  # the judge needs the model's memory
        with closing(opened_judge):
            judge_result(opened_run, split, result, opened_judge)
    return result


@dataclass
class _RunEvaluation:
    run: Run
    predictor: Predictor
    run_options: RunOptions
    options: RunOptions
    """`run_options` with the caller's data."""
    is_data_named: bool
    """Whether the caller gave a path for the annotations or the store."""

    def score_split(self, split: str) -> SplitResult:
        run = self.run
        predictor = self.predictor
        stored = load_result(run, split)
        if stored and not self.is_data_named and predictor.is_archived(stored, self.options, split):
            return stored

        plan = predictor.plan_split(self.options, split)
        overlaps = self._check_fitted_data(plan) if predictor.fitted_splits else {}
        result = evaluate_predictor(predictor, plan)
        is_run_data = _UNCHECKED not in overlaps and self._is_run_data(plan, stored)
        if not is_run_data:
            logger.info(
                "This is not the %s data of %s, so reports will not show the result",
                split,
                run.path,
            )
        if predictor.fitted_splits:
            baselines = run.record.guesses if is_run_data and split == "val" else {}
            annotate_result(result, run, overlaps, baselines)
        predictor.save_result(plan, result, is_run_data=is_run_data)
        return result

    def _check_fitted_data(self, plan: SplitPlan) -> dict[str, int]:
        """Count the planned questions that the weights were fitted on. Raise if most may be."""
        run = self.run
        recorded = run.record.data.get(plan.split, {})
        changes = describe_differences(recorded, plan.fingerprint) if recorded else []
        if changes and not self.is_data_named:  # held-out clips may now be ones it trained on
            raise ReelqaError(
                f"the {plan.split} data has changed since {run.path} trained: "
                f"{'; '.join(changes)}. To score it as other data, name it with --annotations"
            )
        keys = QuestionKeys.load(run) or self._rebuild_question_keys()
        if keys:
            return keys.count_overlaps(plan, str(run.path))
        if recorded.get("questions") == hash_questions(plan.questions):
            return {}  # they were checked when the run began
        if not self.is_data_named:
            raise ReelqaError(
                f"the training questions have changed since {run.path} trained, and it is too old "
                f"to have kept them, so the {plan.split} questions may be ones that it learned. "
                "Restore the training questions, or score these as other data by naming "
                "--annotations"
            )
        return {_UNCHECKED: len(plan.questions)}

    def _rebuild_question_keys(self) -> QuestionKeys | None:
        """Recover the keys of a format 1 run from annotations that still hold its questions."""
        for options in (self.options, self.run_options):
            with suppress(ReelqaError):
                training = self.predictor.plan_split(options, "train")
                validation = self.predictor.plan_split(options, "val")
                if all(
                    hash_questions(plan.questions) == self.run.record.data[plan.split]["questions"]
                    for plan in (training, validation)
                ):
                    contexts = training.source.get_contexts()
                    return QuestionKeys.from_questions(
                        contexts, training.questions, validation.questions
                    )
        return None

    def _is_run_data(self, plan: SplitPlan, stored: SplitResult | None) -> bool:
        """Whether a score on `plan` is the run's own, which reports compare with other runs'."""
        split = plan.split
        record = self.run.record
        if _get_data_location(self.options) == _get_data_location(self.run_options):
            is_fitted = split in self.predictor.fitted_splits
            return not is_fitted or record.data[split] == plan.fingerprint
        if split in record.data:
            # A fingerprint does not cover the questions' types, and a result does.
            groups = [list(question.groups) for question in plan.questions]
            has_same_groups = not stored or stored.columns.get("groups", groups) == groups
            return record.data[split] == plan.fingerprint and has_same_groups
        with suppress(ReelqaError):
            run_plan = self.predictor.plan_split(self.run_options, split)
            return run_plan.fingerprint == plan.fingerprint

        # The run's data has moved or is damaged, so only its recorded fingerprints remain.
        if recorded := (stored.data if stored else record.test_data):
            return recorded == plan.fingerprint
        with suppress(ReelqaError):
            run_questions = open_dataset(self.run_options).load(split)
            if hash_questions(run_questions) != hash_questions(plan.task.dataset.load(split)):
                return False
        with suppress(ReelqaError):
            validation = self.predictor.plan_split(self.options, "val")
            return validation.fingerprint == record.data.get("val")
        return False


def _get_data_location(options: RunOptions) -> tuple[object, ...]:
    store = options.store and options.store.resolve()
    return options.annotations.resolve(), store, options.encoding, options.columns
