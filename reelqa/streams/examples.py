"""Turn questions into batches, reading only the rows that each one needs."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Protocol

import numpy as np
import torch

from reelqa.datasets.question import Question, Seed
from reelqa.store import Feature, text_key
from reelqa.streams.batch import AnswerClasses, Batch, Example, InputSequence, Sequences, collate
from reelqa.streams.contexts import SPAN_OUTSIDE, Contexts
from reelqa.streams.rows import RowSelection
from reelqa.streams.speech import SpeechEncoder
from reelqa.streams.texts import TextEncoder
from reelqa.util.errors import ReelqaError

BatchKey = tuple[Sequence[int], int | None]
"""The indices of a batch's questions, and the seed, which is None outside training."""


class Targets(Protocol):
    """The part of a task that a batch needs."""

    classes: Sequence[str]
    unanswerable_description: str

    def target(self, question: Question, boxes: np.ndarray | None, seed: Seed) -> int: ...


@dataclass(eq=False)
class Examples:
    """The model inputs of a list of questions. Indexing with a `BatchKey` returns a batch."""

    questions: Sequence[Question]
    contexts: Contexts
    selection: RowSelection
    text: TextEncoder
    task: Targets
    joint: Feature | None = None

    def __post_init__(self) -> None:
        self._speech = None
        if self.text.with_spellings and self.text.vocabulary:
            self._speech = SpeechEncoder(self.contexts, self.text.vocabulary, self.text.max_tokens)
        self.ranges = {
            name: [self.contexts.get_row_range(name, question) for question in self.questions]
            for name, stream in self.contexts.streams.items()
            if not stream.is_text
        }
        if self.selection.stills_only:
            self._require_stills()
        if self.selection.aligned and len(self.ranges) > 1:
            self._align_ranges()

    def _require_stills(self) -> None:
        for rows in chain.from_iterable(self.ranges.values()):
            if rows.size > 1:
                raise ReelqaError(
                    f"{rows.clip} has {rows.size} rows, and this model takes still images"
                )

    def _align_ranges(self) -> None:
        """Truncate to the shortest stream: imported frames and motion can differ by a few rows."""
        for index, question_ranges in enumerate(zip(*self.ranges.values(), strict=True)):
            min_size = min(rows.size for rows in question_ranges)
            for ranges, rows in zip(self.ranges.values(), question_ranges, strict=True):
                ranges[index] = rows._replace(stop=rows.start + min_size)

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, key: BatchKey) -> Batch:
        indices, seed = key
        return collate([self.get_example(index, seed) for index in indices])

    def get_example(self, index: int, seed: int | None = None) -> Example:
        question = self.questions[index]
        example_seed = None if seed is None else (seed, index)
        contexts = {}
        for name, stream in self.contexts.streams.items():
            if stream.is_text:
                contexts[name] = self._encode_stream_text(name, question)
            else:
                feature = self.contexts.features[name]
                origin = self.contexts.get_origin_seconds(question)
                rows = self.ranges[name][index]
                contexts[name] = self.selection.read_rows(feature, rows, origin, example_seed)
        return Example(
            question=self.text(question.text),
            choices=[self.text(choice) for choice in question.choices],
            contexts=contexts,
            target=self.task.target(question, self.get_proposal_boxes(index), example_seed),
            joint=self._read_joint_embeddings(question.choices),
        )

    def _encode_stream_text(self, name: str, question: Question) -> InputSequence:
        if not self._speech or self.contexts.streams[name].kind != "cues":
            return self.text(self.contexts.get_text(name, question))
        words = self._speech.encode(name, question)
        if self.text.tokens:
            return self.text.add_tokens(words, self.contexts.get_text(name, question))
        return words

    def get_proposal_boxes(self, index: int) -> np.ndarray | None:
        """Return the question's candidate boxes, or None if the task does not select a region."""
        if not self.selection.as_proposals:
            return None
        for name, stream in self.contexts.streams.items():
            if stream.kind == "items":
                feature = self.contexts.features[name]
                return self.selection.read_items(feature, self.ranges[name][index], "boxes")
        raise ReelqaError("a box is chosen among proposals, so the run needs a stream of regions")

    def encode_answer_classes(self) -> AnswerClasses:
        texts = self.task.classes
        if not texts:
            return AnswerClasses()
        words = None
        if self.text.vocabulary:
            encoder = replace(self.text, tokens=None)
            words = Sequences.from_input_sequences(
                [encoder(text.replace("_", " ")) for text in texts]
            )
        joint = self._read_joint_embeddings(texts)
        return AnswerClasses(texts, words, None if joint is None else torch.tensor(joint).float())

    def _read_joint_embeddings(self, texts: Sequence[str]) -> np.ndarray | None:
        if self.joint is None or not texts:
            return None
        return np.concatenate([self.joint.values(text_key(text)) for text in texts])

    def estimate_lengths(self) -> np.ndarray:
        """Estimate each question's length from one stream, since all streams grow with the span."""
        for ranges in self.ranges.values():
            return np.array([rows.size for rows in ranges])
        for name, stream in self.contexts.streams.items():
            if stream.kind == "cues":
                return np.array([len(self.contexts.get_text(name, q)) for q in self.questions])
        return np.array([len(question.text) for question in self.questions])

    @cached_property
    def span_counts(self) -> Counter[str]:
        """The number of questions whose span is missing, too long, or outside the clip."""
        counts = Counter[str]()
        spans = [self.contexts.get_span(question) for question in self.questions]
        if not (self.contexts.streams and any(spans)):
            return counts
        counts["without a span"] = spans.count(None)
        if not self.ranges:
            counts[SPAN_OUTSIDE] = sum(map(self.contexts.is_span_after_text, self.questions))
        for question_ranges in zip(*self.ranges.values(), strict=True):
            if any(rows.is_outside_clip for rows in question_ranges):
                counts[SPAN_OUTSIDE] += 1
            elif any(rows.is_clamped for rows in question_ranges):
                counts["with a span past the clip's end"] += 1
        return counts

    def count_adjustments(self, *, measure_texts: bool = True) -> dict[str, int]:
        """Count the questions whose inputs were subsampled, truncated or missing, by cause.

        `measure_texts=False` skips the text streams, which take seconds on a large split.
        """
        counts = self.span_counts.copy()
        for name, stream in self.contexts.streams.items():
            if stream.kind in ("rows", "grid"):
                sizes = (rows.size for rows in self.ranges[name])
                counts[f"with {name} thinned"] = sum(n > self.selection.max_rows for n in sizes)
            if stream.kind == "cues":
                with_cues = self._count_by_clip(partial(self.contexts.get_cues, name))
                counts[f"without any {name}"] = len(self) - with_cues
        counts["about a clip stored only up to its damage"] = self._count_by_clip(
            self._is_clip_partial
        )
        counts["with text cut"] = sum(
            self._has_truncated_text(q, measure_texts) for q in self.questions
        )
        for index, question in enumerate(self.questions):
            if self.task.unanswerable_description and question.answer is not None:
                target = self.task.target(question, self.get_proposal_boxes(index), None)
                counts[self.task.unanswerable_description] += target < 0
        return dict(+counts)

    def _count_by_clip(self, predicate: Callable[[Question], object]) -> int:
        """Count the questions that satisfy `predicate`, which is called once for each clip."""
        clip_questions = {question.clip: question for question in self.questions}
        clips = {clip for clip, question in clip_questions.items() if predicate(question)}
        return sum(question.clip in clips for question in self.questions)

    def _has_truncated_text(self, question: Question, with_streams: bool) -> bool:
        question_texts = (question.text, *question.choices)
        texts = self.contexts.iterate_texts([question]) if with_streams else question_texts
        return any(map(self.text.is_truncated, texts))

    def _is_clip_partial(self, question: Question) -> bool:
        return any(
            feature.entry(self.contexts.get_clip_name(name, question)).note
            for name, feature in self.contexts.features.items()
        )
