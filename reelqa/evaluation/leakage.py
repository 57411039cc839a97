"""The questions that a run was trained or validated on, and their overlap with a scored split."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from reelqa.datasets import Question
from reelqa.datasets.groups import has_split_groups
from reelqa.datasets.leakage import (
    check_split_overlap,
    compute_question_key,
    find_repeated_questions,
)
from reelqa.features.segments import VideoSegment
from reelqa.inference.base import SplitPlan
from reelqa.runs.run import Run
from reelqa.streams.contexts import Contexts
from reelqa.util.errors import format_truncated_list
from reelqa.util.registry import is_external

logger = logging.getLogger(__name__)

NEAR_DUPLICATE = "about a clip that nearly duplicates a training clip"

_FILE_NAME = "questions"
_TRAIN_BY_CONTENT = "train by content"
_TRAIN_CLIPS = "train clips"
_VERBS_BY_SPLIT = {"train": "trained on", "val": "validated on"}
_CONTENT_HASH_LENGTH = 32

ClipSources = Contexts | Mapping[str, VideoSegment]
"""The stored streams, or for a model that reads frames, a segment for each `Question.clip`."""


@dataclass(frozen=True)
class QuestionKeys:
    keys: dict[str, list[str]]
    """For train and val, a key for each question; for train, also one by its clip's content,
    and the stored names of its clips."""

    @classmethod
    def from_questions(
        cls, contexts: ClipSources, training: Sequence[Question], validation: Sequence[Question]
    ) -> "QuestionKeys":
        groups = {
            "train": _use_stored_names(contexts, training),
            "val": _use_stored_names(contexts, validation),
            _TRAIN_BY_CONTENT: _use_content_hashes(contexts, training),
        }
        keys = {name: list(map(compute_question_key, group)) for name, group in groups.items()}
        return cls(keys | {_TRAIN_CLIPS: sorted({question.clip for question in groups["train"]})})

    @classmethod
    def load(cls, run: Run) -> "QuestionKeys | None":
        """None for a run of format 1, which stored no keys."""
        return cls(run.read_json(_FILE_NAME)) if run.has_json(_FILE_NAME) else None

    def save(self, run: Run) -> None:
        run.write_json(_FILE_NAME, self.keys)

    def merge_training_keys(self, other: "QuestionKeys") -> "QuestionKeys":
        """A run that starts from another's weights has been trained on its questions too."""
        keys = dict(self.keys)
        for name in ("train", _TRAIN_BY_CONTENT, _TRAIN_CLIPS):
            keys[name] = list(dict.fromkeys([*keys[name], *other.keys.get(name, ())]))
        return QuestionKeys(keys)

    def count_overlaps(self, plan: SplitPlan, run_name: str) -> dict[str, int]:
        """Count the planned questions that an earlier split contains. Raise if most are."""
        split = plan.split
        contexts = _get_clip_sources(plan)
        questions = _use_stored_names(contexts, plan.questions)
        counts = {}
        for fitted_split, verb in _VERBS_BY_SPLIT.items():
            if fitted_split == split:
                break
            counts[f"that the run also {verb}"] = check_split_overlap(
                questions,
                self.keys[fitted_split],
                f"the {split} split",
                f"the questions that {run_name} {verb}",
                f"take them out of the {split} split, or out of {fitted_split} and train a new run",
            )
        if split != "train":
            by_name = find_repeated_questions(questions, self.keys["train"])
            by_content = find_repeated_questions(
                _use_content_hashes(contexts, plan.questions), self.keys.get(_TRAIN_BY_CONTENT, ())
            )
            copy_ids = {question.id for question in by_content} - {q.id for q in by_name}
            counts["that the run trained on with a copy of the same file"] = len(copy_ids)
            counts[NEAR_DUPLICATE] = self._count_near_duplicates(plan)
        return {description: count for description, count in counts.items() if count}

    def _count_near_duplicates(self, plan: SplitPlan) -> int:
        """A group column makes the search unnecessary, and a published split cannot be changed."""
        from reelqa.evaluation import near_duplicates  # it imports torch

        dataset_name = plan.task.dataset.options.dataset
        is_published = dataset_name != "custom" and not is_external(dataset_name)
        contexts = _get_clip_sources(plan)
        if not isinstance(contexts, Contexts):
            return 0
        stream = near_duplicates.select_comparable_stream(contexts)
        if stream is None or is_published or has_split_groups(plan.questions):
            return 0
        clips = [contexts.get_clip_name(stream, question) for question in plan.questions]
        training_clips = self.keys.get(_TRAIN_CLIPS, ())
        matches = near_duplicates.find_near_duplicates(
            contexts.features[stream], clips, training_clips
        )
        if matches:
            pairs = format_truncated_list([f"{clip} ~ {other}" for clip, other in matches.items()])
            logger.warning(
                f"{len(matches):,} {plan.split} clips nearly duplicate a training clip: {pairs}. "
                "If they share a source, give them one value in a `group` column"
            )
        return sum(clip in matches for clip in clips)


def _get_clip_sources(plan: SplitPlan) -> ClipSources:
    source = plan.source
    if source.has_segments:
        return {question.clip: source.get_segment(question) for question in plan.questions}
    return source.get_contexts()


def _identify_clip(contexts: ClipSources, question: Question) -> tuple[str, str]:
    """The clip's name as the store spells it, and its content hash. An imported clip has none."""
    if not isinstance(contexts, Contexts):
        segment = contexts[question.clip]
        return segment.clip, segment.source.content if segment.source else ""
    stream = next(iter(contexts.features), None)
    if stream is None:
        return question.clip, ""
    name = contexts.get_clip_name(stream, question)
    return name, contexts.features[stream].entry(name).content


def _use_stored_names(contexts: ClipSources, questions: Sequence[Question]) -> list[Question]:
    renamed = []
    for question in questions:
        name, _ = _identify_clip(contexts, question)
        renamed.append(question if name == question.clip else replace(question, clip=name))
    return renamed


def _use_content_hashes(contexts: ClipSources, questions: Sequence[Question]) -> list[Question]:
    """Name each question's clip by its content hash. Those without one are omitted."""
    renamed = []
    for question in questions:
        _, content = _identify_clip(contexts, question)
        if len(content) == _CONTENT_HASH_LENGTH:
            renamed.append(replace(question, clip=content))
    return renamed
