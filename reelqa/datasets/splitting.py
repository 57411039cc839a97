"""Automatic splits: the validation holdout, and the folds of cross-validation.

They depend on the questions alone, and not on their order or on a run's seed, so that every run
is scored on the same questions.
"""

import hashlib
import logging
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, compress

import numpy as np

from reelqa.datasets.classes import MAX_CLASS_COUNT, get_answer_labels
from reelqa.datasets.clip_names import find_shortest_names
from reelqa.datasets.groups import compute_group_keys, has_split_groups
from reelqa.datasets.question import Question
from reelqa.datasets.tokens import select_most_frequent
from reelqa.util.errors import ReelqaError, format_truncated_list

logger = logging.getLogger(__name__)

AnswerKey = Callable[[str], str]

_HOLDOUT_DIVISOR = 10
_MIN_MEAN_CLASS_SIZE = 5  # with fewer questions for each answer, answers are not classes
_ANY_EXTENSION = re.compile(r"\.(?=[0-9]?[A-Za-z])[A-Za-z0-9]{2,4}$")
_GROUP_ADVICE = (
    "if the group column is not a source video, subject or speaker, name another with "
    "--columns group=COLUMN, or exclude it with --columns ignore=COLUMN"
)


def split_holdout(
    questions: Sequence[Question], answer_key: AnswerKey
) -> dict[str, list[Question]]:
    """Return `train` and `val`, which has about a tenth of the groups, or else of the clips."""
    if has_split_groups(questions):
        return _split_stratified_holdout(questions, answer_key)
    holdout_clips = _select_holdout_clips({question.clip for question in questions})
    train, val = _partition(questions, np.array([q.clip in holdout_clips for q in questions]))
    return {"train": train, "val": val}


def _select_holdout_clips(clips: Collection[str]) -> set[str]:
    """Select a tenth of the clips by hash, including every spelling of each."""
    spellings = defaultdict(list)
    for clip, name in find_shortest_names(clips).items():
        spellings[name].append(clip)
    # Stored runs depend on this selection, so the format of these keys must not change.
    sort_keys: dict[str, str] = {}
    for variants in spellings.values():
        stems = [_ANY_EXTENSION.sub("", clip.replace("\\", "/")) for clip in variants]
        sort_keys |= dict.fromkeys(variants, min(stems))
    names = sorted(set(sort_keys.values()), key=_hash_name)
    if len(names) < 2:
        raise ReelqaError("holding out validation questions needs at least two training clips")
    holdout_clips = set(names[: math.ceil(len(names) / _HOLDOUT_DIVISOR)])
    return {clip for clip, name in sort_keys.items() if name in holdout_clips}


def _split_stratified_holdout(
    questions: Sequence[Question], answer_key: AnswerKey
) -> dict[str, list[Question]]:
    groups = compute_group_keys(questions)
    group_count = len(set(groups))
    if group_count < 2:
        raise ReelqaError(
            "holding out validation questions needs at least two groups, but every training "
            f"question is in the {groups[0]}; {_GROUP_ADVICE}"
        )
    strata = _compute_strata(get_answer_labels(questions, answer_key))
    folds = _assign_folds(groups, strata, min(_HOLDOUT_DIVISOR, group_count))

    def rank_holdout(is_val: np.ndarray) -> tuple[int, int, float]:
        """Prefer every class in train, then every class in val, then a size near a tenth."""
        size_error = abs(float(is_val.mean()) - 1 / _HOLDOUT_DIVISOR)
        return -len(set(strata[~is_val])), -len(set(strata[is_val])), size_error

    is_val = min((folds == fold for fold in np.unique(folds)), key=rank_holdout)
    train, val = _partition(questions, is_val)
    return {"train": train, "val": val}


def pool_splits(splits: Mapping[str, Sequence[Question]]) -> list[Question]:
    """Concatenate the splits that have answers. If ids collide, each gains its split's name."""
    answered = {}
    for split, questions in splits.items():
        unanswered_ids = [question.id for question in questions if question.answer is None]
        if not unanswered_ids:
            answered[split] = questions
        elif len(unanswered_ids) < len(questions):
            ids = format_truncated_list(unanswered_ids)
            raise ReelqaError(f"--folds needs every answer, but {split} lacks them for ids {ids}")
    pooled = list(chain.from_iterable(answered.values()))
    if not pooled:
        raise ReelqaError(f"--folds needs answers, but {' and '.join(splits)} have none")
    logger.info(f"Cross-validating over the {len(pooled):,} questions of {' and '.join(answered)}")
    if len({question.id for question in pooled}) == len(pooled):
        return pooled
    return [replace(q, id=f"{split}/{q.id}") for split in answered for q in answered[split]]


def split_fold(
    questions: Sequence[Question], answer_key: AnswerKey, fold_count: int, fold: int
) -> dict[str, list[Question]]:
    """Return `test`, which is the fold `fold`, and `train` and `val` from the other folds."""
    groups = compute_group_keys(questions)
    _require_group_count(groups, fold_count, has_split_groups(questions))
    labels = get_answer_labels(questions, answer_key)
    folds = _assign_folds(groups, _compute_strata(labels), fold_count)
    if _are_classes(questions, labels):
        _check_class_coverage(labels, groups, folds)
    remaining, test = _partition(questions, folds == fold)
    return {**_split_stratified_holdout(remaining, answer_key), "test": test}


def get_training_share(fold_count: int) -> float:
    """Return the nominal share of all questions that each fold trains on."""
    return (1 - 1 / fold_count) * (1 - 1 / _HOLDOUT_DIVISOR)


def _assign_folds(groups: Sequence[str], strata: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each question's fold. No fold is empty, given at least `fold_count` groups."""
    group_ranks = {name: rank for rank, name in enumerate(sorted(set(groups), key=_hash_name))}
    group_ids = tuple(group_ranks[name] for name in groups)
    folds = np.array(_stratify_groups(group_ids, tuple(strata.tolist()), fold_count))
    group_counts = Counter(dict(zip(groups, folds, strict=True)).values())
    min_remaining_count = len(group_ranks) - max(group_counts.values())
    if len(group_counts) == fold_count and min_remaining_count >= 2:
        return folds
    # With very few groups, stratification can leave a fold empty or too little to train on.
    return np.array(group_ids) % fold_count


@lru_cache(maxsize=32)  # a sweep opens each fold's dataset several times
def _stratify_groups(
    group_ids: tuple[int, ...], strata: tuple[int, ...], fold_count: int
) -> tuple[int, ...]:
    from sklearn.model_selection import StratifiedGroupKFold  # slow to import

    folds = np.zeros(len(group_ids), int)
    if max(Counter(strata).values()) < fold_count:  # scikit-learn refuses such strata
        strata = (0,) * len(strata)
    splits = StratifiedGroupKFold(fold_count).split(folds, np.array(strata), np.array(group_ids))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # `split_fold` names it
        for fold, (_, indices) in enumerate(splits):
            folds[indices] = fold
    return tuple(folds.tolist())


def _compute_strata(labels: Sequence[str]) -> np.ndarray:
    """Number the most frequent labels. All others share one stratum."""
    frequent = select_most_frequent(Counter(labels), 2, MAX_CLASS_COUNT)
    strata = {label: index for index, label in enumerate(frequent)}
    return np.array([strata.get(label, len(frequent)) for label in labels])


def _require_group_count(groups: Sequence[str], fold_count: int, has_groups: bool) -> None:
    """Each fold needs a group to test, and two among the other folds to train and validate."""
    names = sorted(name.partition(" ")[2] for name in set(groups))
    min_count = 4 if fold_count == 2 else fold_count
    if len(names) < min_count:
        unit = "groups" if has_groups else "clips"
        advice = f". Use fewer folds; or, {_GROUP_ADVICE}" if has_groups else ""
        raise ReelqaError(
            f"--folds {fold_count} needs at least {min_count} {unit}, but there are "
            f"{len(names)}: {format_truncated_list(names)}{advice}"
        )


def _are_classes(questions: Sequence[Question], labels: Sequence[str]) -> bool:
    """A model can select a choice that it was never trained on, unless the choices are fixed."""
    is_open = isinstance(questions[0].answer, str)
    has_fixed_choices = len({frozenset(question.choices) for question in questions}) == 1
    max_class_count = min(MAX_CLASS_COUNT, len(labels) / _MIN_MEAN_CLASS_SIZE)
    is_categorical = is_open or (bool(questions[0].choices) and has_fixed_choices)
    return is_categorical and len(set(labels)) <= max_class_count


def _check_class_coverage(labels: Sequence[str], groups: Sequence[str], folds: np.ndarray) -> None:
    """Raise for a class that a fold cannot train on, and warn of one that it cannot test."""
    for label in sorted(set(labels)):
        is_label = np.array(labels) == label
        label_groups = sorted(set(compress(groups, is_label)))
        present_folds = set(folds[is_label].tolist())
        if len(present_folds) == 1:
            raise ReelqaError(
                f"the class {label!r} occurs only in {format_truncated_list(label_groups)}, so "
                f"fold {min(present_folds)} would test it with no training example; add examples "
                "from another group, or merge or remove the class"
            )
        if absent_folds := sorted(set(folds.tolist()) - present_folds):
            logger.warning(
                f"The class {label!r} is absent from the test split of fold "
                f"{', '.join(map(str, absent_folds))}: it occurs in only {len(label_groups)} "
                "groups or clips. The pooled score still covers all of its questions"
            )


def _partition(
    questions: Sequence[Question], is_held_out: np.ndarray
) -> tuple[list[Question], list[Question]]:
    return list(compress(questions, ~is_held_out)), list(compress(questions, is_held_out))


def _hash_name(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()
