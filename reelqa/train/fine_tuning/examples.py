"""Training questions as prompts and replies, and batches that keep a segment's together."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from reelqa.datasets import Question
from reelqa.features.chat_format import ChatFormat
from reelqa.features.segments import VideoSegment
from reelqa.inference.generative import GenerativePredictor
from reelqa.inference.planning import SegmentPlan
from reelqa.inference.prompts import LETTERS
from reelqa.util.errors import ReelqaError

MAX_GROUP_SIZE = 16
"""A segment with more questions is spread over several batches, so that a batch mixes clips."""
_REPLY_MARKER = "Wherethereplygoes"
_CHOICE_REFERENCE = re.compile(
    r"(?i:\b(of the|the|both|all) (above|below|preceding)\b)|\b[A-H](,| and| or| nor| &) [A-H]\b"
)
"""Matches a choice such as "all of the above" or "both A and C", which fixes the order."""
_MERGE_SLACK = 4
"""Tokens by which a prompt may exceed the sum of its separately encoded parts."""


class ChatExample(NamedTuple):
    prompt: str
    """The speech and the question."""
    reply_ids: list[int]
    """The answer's tokens, and the token that ends the turn. Only these have a loss."""
    weight: float = 1.0


class ReplyFormat:
    """Encodes an answer as the model's chat template writes the assistant's turn."""

    def __init__(self, chat_format: ChatFormat) -> None:
        processor = chat_format.processor
        if not processor.chat_template:
            raise ReelqaError(
                f"{chat_format.name} has no chat template, which fine-tuning needs; use the "
                "model's instruction-tuned version"
            )
        self._format = chat_format
        question, reply = (
            {"role": role, "content": [{"type": "text", "text": text}]}
            for role, text in (("user", "?"), ("assistant", _REPLY_MARKER))
        )
        variables = chat_format.template_variables
        prompt = processor.apply_chat_template([question], add_generation_prompt=True, **variables)
        conversation = processor.apply_chat_template([question, reply], **variables)
        before, _, after = conversation.partition(_REPLY_MARKER)
        self._opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        self.closing_ids = chat_format.encode_text(after)

    def encode_answer(self, answer: str) -> list[int]:
        return self._format.encode_text(self._opening + self._format.escape_control_tokens(answer))

    def encode_letter(self, index: int) -> list[int]:
        """One token, since a choice is scored by the reply's first."""
        space = " " if self._opening == " " else ""
        return self._format.encode_text(space + LETTERS[index])[-1:]

    def select_stop_id(self, stop_ids: set[int]) -> int:
        """The token that closes the turn, of those at which generation stops."""
        candidates = [*self.closing_ids, self._format.tokenizer.eos_token_id, *sorted(stop_ids)]
        stop_id = next((token_id for token_id in candidates if token_id in stop_ids), None)
        if stop_id is None:
            raise ReelqaError(f"the generation config of {self._format.name} has no eos_token_id")
        return stop_id


def list_answers(question: Question) -> Sequence[str]:
    """Every text that training may use as the reply to a question without choices."""
    return question.answers or [str(question.answer)]


class ChatExamples:
    """The questions of `plan`, by index."""

    def __init__(self, plan: SegmentPlan, predictor: GenerativePredictor) -> None:
        self.questions = [plan.input_questions[question.id] for question in plan.questions]
        self.segments = list(map(plan.source.get_segment, plan.questions))
        self.reply_format = ReplyFormat(predictor.format)
        self._plan = plan
        self._predictor = predictor
        self.indices_by_segment: dict[VideoSegment, list[int]] = defaultdict(list)
        for index, segment in enumerate(self.segments):
            self.indices_by_segment[segment].append(index)
        self.reply_lengths = np.array(list(map(self._measure_reply, plan.questions)))
        prompt_lengths = [
            self._measure_text(self._format_prompt(question, question.choices)) + _MERGE_SLACK
            for question in self.questions
        ]
        self.text_lengths = self.reply_lengths + prompt_lengths
        """Upper bounds on the tokens that each question does not share."""

    def _measure_text(self, text: str) -> int:
        chat_format = self._predictor.format
        return len(chat_format.encode_text(chat_format.escape_control_tokens(text))) if text else 0

    def _measure_reply(self, question: Question) -> int:
        if question.choices:
            return 2
        return 1 + max(map(len, map(self.reply_format.encode_answer, set(list_answers(question)))))

    def _format_prompt(self, question: Question, choices: Sequence[str]) -> str:
        return self._predictor.format_prompt(question.text, choices, self._plan.task.name)

    def measure_shared_lengths(self, prefix_lengths: Mapping[VideoSegment, int]) -> np.ndarray:
        """Count each question's shared tokens, and raise if an example exceeds the context."""
        lengths = np.zeros(len(self.questions), dtype=int)
        for segment, indices in self.indices_by_segment.items():
            lengths[indices] = prefix_lengths[segment] + self._measure_text(segment.speech_prefix)
        totals = lengths + self.text_lengths
        question = self.questions[totals.argmax()]
        description = f"the training question {question.text!r:.40} about {question.clip}"
        self._predictor.format.require_prompt_fits(int(totals.max()), description)
        return lengths

    def create_example(
        self, index: int, seed: int, stop_id: int, *, shuffle_choices: bool
    ) -> ChatExample:
        """`seed` draws the order of the choices, or one of several annotators' answers."""
        rng = np.random.default_rng([seed, index])
        question = self.questions[index]
        labelled = self._plan.questions[index]
        choices = question.choices
        if choices:
            order = list(range(len(choices)))
            if shuffle_choices and not any(map(_CHOICE_REFERENCE.search, choices)):
                rng.shuffle(order)
            assert isinstance(labelled.answer, int)
            choices = tuple(choices[position] for position in order)
            answer_ids = self.reply_format.encode_letter(order.index(labelled.answer))
        else:
            answers = list_answers(labelled)
            answer_ids = self.reply_format.encode_answer(answers[int(rng.integers(len(answers)))])
        prompt = self.segments[index].speech_prefix + self._format_prompt(question, choices)
        return ChatExample(prompt, [*answer_ids, stop_id])


def create_grouped_batches(
    indices_by_segment: Sequence[Sequence[int]], batch_size: int, seed: Sequence[int]
) -> list[list[int]]:
    """Shuffle groups of one segment's questions into batches of about `batch_size`.

    No group is cut at the end of a batch, since its prefix would be read twice.
    """
    rng = np.random.default_rng(seed)
    max_group_size = max(1, min(MAX_GROUP_SIZE, batch_size // 2))
    groups: list[np.ndarray] = []
    for indices in indices_by_segment:
        groups += np.array_split(rng.permutation(indices), math.ceil(len(indices) / max_group_size))
    question_count = sum(map(len, groups))
    batches: list[list[int]] = [[] for _ in range(math.ceil(question_count / batch_size))]
    offset = 0
    for group_index in rng.permutation(len(groups)):
        group = groups[group_index].tolist()
        # A batch takes the groups whose midpoints fall in its equal share of the questions.
        batches[(2 * offset + len(group)) * len(batches) // (2 * question_count)] += group
        offset += len(group)
    return batches


def split_by_length(indices: Sequence[int], lengths: np.ndarray, limit: int) -> Iterator[list[int]]:
    """Yield consecutive runs whose lengths sum to at most `limit`, or that have one index."""
    run: list[int] = []
    for index in indices:
        if run and lengths[run].sum() + lengths[index] > limit:
            yield run
            run = []
        run.append(index)
    yield run
