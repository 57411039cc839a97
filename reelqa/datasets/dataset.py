"""The base class of every dataset, and the function that opens one from its options."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from reelqa.datasets import clip_names, splitting
from reelqa.datasets.answers import has_duplicates, normalize_spelling
from reelqa.datasets.groups import describe_group_unit, find_shared_groups, has_split_groups
from reelqa.datasets.options import DatasetOptions
from reelqa.datasets.protocols import BenchmarkProtocol
from reelqa.datasets.question import SPLITS, TASK_NAMES, Question, assign_content_ids
from reelqa.datasets.readers import DATASETS
from reelqa.datasets.submissions import Submission
from reelqa.datasets.subtitles import Subtitles
from reelqa.datasets.text_files import require_symlink_target
from reelqa.datasets.validation import require_unique_ids, validate_questions
from reelqa.util.component_options import get_keyword_defaults, parse_pairs, validate_options
from reelqa.util.errors import ReelqaError
from reelqa.util.process_resources import disable_gc
from reelqa.util.registry import is_external, to_short_name, wrap_plugin_errors

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Dataset:
    """A set of questions. Subclass it and write `read`; everything else has a default.

    To declare options, make the subclass a `@dataclass(kw_only=True)`; its fields are then set by
    `--dataset-options`.
    """

    options: DatasetOptions

    fixed_task: ClassVar[str | None] = None
    """One of "choice", "word", "count" and "box", or a task of your own as FILE.py:Class.
    Without one, questions with choices are "choice" and the others are "word"."""
    count_range: ClassVar[tuple[int, int] | None] = None
    """The minimum and maximum count, if the dataset's metric rounds into a range."""
    family: ClassVar[str] = ""
    """Datasets of one family share the settings that a model's paper used for them."""
    folds: ClassVar[int] = 1
    may_hold_out: ClassVar[bool] = True
    """Whether a tenth of the training clips are held out if there is no val split."""
    takes_columns: ClassVar[bool] = False
    """Whether the dataset follows `options.columns`."""
    words: ClassVar[Literal["tvqa", "vqa"]] = "tvqa"
    """The tokenization style; see `tokens.py`."""
    span_in_rows: ClassVar[bool] = False
    """Whether spans are row indices, and not seconds."""
    min_word_count: ClassVar[int] = 1
    max_words: ClassVar[int | None] = None
    max_answers: ClassVar[int | None] = 1000
    submission: ClassVar[Submission | None] = None
    averages_groups: ClassVar[bool] = False
    """Whether the published score is the mean of the groups' accuracies."""

    def read(self, split: str) -> Iterable[Question]:
        """Yield the questions of one of `own_splits`."""
        raise NotImplementedError(f"{type(self).__name__} must define read(self, split)")

    def own_splits(self) -> Sequence[str]:
        """Return the splits that `read` accepts."""
        return SPLITS

    def task(self, question: Question) -> str:
        return self.fixed_task or ("choice" if question.choices else "word")

    def get_protocol(self) -> BenchmarkProtocol | None:
        """Return how the benchmark's published scores were obtained, for `zero-shot` to follow."""
        return None

    def answer_key(self, text: str) -> str:
        """Normalize an open answer. Answers with equal keys are equal."""
        return normalize_spelling(text)

    def credit(self, question: Question, answer: str) -> float:
        """Score an open answer from 0 to 1 by the dataset's metric."""
        return float(self.answer_key(answer) == self.answer_key(str(question.answer)))

    def extra_questions(self, folder: Path, answers: Collection[str]) -> list[Question]:
        """Return the training questions in `--extra-data` whose answers are in `answers`."""
        raise ReelqaError(f"the {self.name} dataset takes no --extra-data")

    @cached_property
    def subtitles(self) -> Subtitles:
        return Subtitles(self.folder, self.options.encoding)

    @property
    def name(self) -> str:
        return to_short_name(self.options.dataset)

    @property
    def folder(self) -> Path:
        return self.options.annotations

    def settings(self) -> dict[str, Any]:
        """Return the `--dataset-options` that differ from their defaults."""
        defaults = get_keyword_defaults(type(self))
        values = _parse_dataset_options(type(self), self.options)
        return {name: value for name, value in values.items() if value != defaults[name]}

    def splits(self) -> list[str]:
        """Return the splits that `load` accepts; at least one."""
        if self.options.folds and self.own_splits():
            return list(SPLITS)
        present = {*self.own_splits(), "val"} if self._needs_holdout else {*self.own_splits()}
        if not present:
            raise self.create_missing_split_error("train")
        return [split for split in SPLITS if split in present]

    def create_missing_split_error(self, split: str) -> ReelqaError:
        return ReelqaError(f"the {self.name} dataset in {self.folder} has no {split} split")

    def load(self, split: str) -> list[Question]:
        """Return the validated questions of one split. Its files are read once."""
        if split not in SPLITS:
            raise ReelqaError(f"unknown split {split!r}; choose from {', '.join(SPLITS)}")
        if self.options.folds:
            return list(self._fold_splits[split])
        if split != "test" and self._needs_holdout:
            return list(self._holdout_splits[split])
        return list(self.own_questions(split))

    @disable_gc()
    def own_questions(self, split: str) -> Sequence[Question]:
        """Return the output of `read`, validated and with ids, before any clips are held out."""
        if split not in self._split_cache:
            if split not in self.own_splits():
                raise self.create_missing_split_error(split)
            self._split_cache[split] = self._read_validated(split)
        return self._split_cache[split]

    def notes(self, split: str) -> dict[str, int]:
        """Return the counts to report with a score on `split`. Each key completes "12 ..."."""
        questions = self.load(split)
        is_holdout = split == "val" and (self._needs_holdout or self.options.folds)
        holdout_description = (
            f"held out from train (a tenth of its {describe_group_unit(questions)})"
        )
        counts = {
            holdout_description: len(questions) if is_holdout else 0,
            "with duplicate choices": sum(has_duplicates(q.choices) for q in questions),
        }
        if self.options.folds and split == "test":
            counts[f"held out as one of {self.options.folds} folds"] = len(questions)
        if has_split_groups(questions):
            counts["with an empty group, grouped by clip"] = sum(
                not q.split_group for q in questions
            )
            counts |= self._count_shared_groups(split)
        return {description: count for description, count in counts.items() if count}

    def _count_shared_groups(self, split: str) -> dict[str, int]:
        counts = {}
        for other_split in self.splits()[: self.splits().index(split)]:
            shared = find_shared_groups(self.load(split), self.load(other_split))
            counts[f"from groups that are also in {other_split}"] = shared.total()
        return counts

    def resolve_clips(self, known: clip_names.KnownClips, source: str) -> dict[str, str]:
        """Map the clips of every split to their names in `known`; see `clip_names`."""
        questions = (q for split in self.own_splits() for q in self.own_questions(split))
        return clip_names.resolve_clips(questions, known, source)

    @cached_property
    def _needs_holdout(self) -> bool:
        splits = self.own_splits()
        return self.may_hold_out and "train" in splits and "val" not in splits

    @cached_property
    def _holdout_splits(self) -> Mapping[str, list[Question]]:
        questions = self.own_questions("train")
        splits = splitting.split_holdout(questions, self.answer_key)
        logger.info(
            f"There is no val split, so {len(splits['val']):,} of the {len(questions):,} training "
            f"questions (a tenth of the {describe_group_unit(questions)}) are held out for "
            "validation"
        )
        return splits

    @cached_property
    def _fold_splits(self) -> Mapping[str, list[Question]]:
        options = self.options
        assert options.folds
        splits: dict[str, Sequence[Question]] = {
            name: self.own_questions(name) for name in SPLITS if name in self.own_splits()
        }
        if not splits:
            raise self.create_missing_split_error("train")
        if len({self.task(questions[0]) for questions in splits.values()}) > 1:
            raise ReelqaError(f"--folds needs one task, but the splits in {self.folder} differ")
        questions = splitting.pool_splits(splits)
        return splitting.split_fold(questions, self.answer_key, options.folds, options.fold)

    @cached_property
    def _split_cache(self) -> dict[str, list[Question]]:
        return {}

    def _read_validated(self, split: str) -> list[Question]:
        description = f"the {split} split of {self.name} in {self.folder}"
        with wrap_plugin_errors(f"cannot read {description}"):
            questions = list(self.read(split))
        if not questions:
            raise ReelqaError(f"{description} contains no questions")
        if not type(self).__module__.startswith(__package__):  # built-in readers validate each row
            validate_questions(questions, self.task, description)
        questions = assign_content_ids(questions)
        require_unique_ids(questions, description)
        return questions


def open_dataset(options: DatasetOptions) -> Dataset:
    """Create the dataset, importing its code if it is a plugin. Questions are read lazily."""
    return create_dataset(DATASETS[options.dataset], options)


def create_dataset(dataset_class: type[Dataset], options: DatasetOptions) -> Dataset:
    description = f"the {to_short_name(options.dataset)} dataset"
    _require_declarations(dataset_class, description)
    values = _parse_dataset_options(dataset_class, options)
    if options.folds and dataset_class.folds > 1:
        raise ReelqaError(f"{description} has its own folds; use --fold without --folds")
    fold_count = options.folds or dataset_class.folds
    if options.fold >= fold_count:
        valid = f"--fold must be in 0..{fold_count - 1}"
        raise ReelqaError(f"{description} has no fold {options.fold}; {valid}")
    if options.columns and not dataset_class.takes_columns:
        raise ReelqaError(f"{description} has fixed columns; --columns requires --dataset custom")
    _require_directory(options.annotations)
    with wrap_plugin_errors(f"cannot open {description}"):
        dataset = dataset_class(options, **values)
        unknown = [split for split in dataset.own_splits() if split not in SPLITS]
    if unknown:
        raise ReelqaError(f"{description} has the split {unknown[0]!r}; use {', '.join(SPLITS)}")
    return dataset


def _parse_dataset_options(dataset_class: type[Dataset], options: DatasetOptions) -> dict[str, Any]:
    values = parse_pairs(options.dataset_options, "--dataset-options")
    return validate_options(dataset_class, values, f"the {to_short_name(options.dataset)} dataset")


def _require_declarations(dataset_class: type[Dataset], description: str) -> None:
    if dataset_class.read is Dataset.read:
        raise ReelqaError(f"{description} must define read(self, split)")
    is_known = dataset_class.fixed_task in (None, *TASK_NAMES) or is_external(
        str(dataset_class.fixed_task)
    )
    if not callable(dataset_class.task) or not is_known:
        raise ReelqaError(
            f"{description} must name its task as fixed_task: {', '.join(TASK_NAMES)}"
        )


def _require_directory(directory: Path) -> None:
    require_symlink_target(directory)
    if not directory.is_dir():
        cause = "is a file" if directory.exists() else "does not exist"
        raise ReelqaError(f"--annotations must be a directory, but {directory} {cause}")
