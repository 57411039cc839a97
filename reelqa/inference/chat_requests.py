"""Turn questions into a chat model's prompts, and its generations into replies."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from reelqa.datasets import Question
from reelqa.features.chat_format import ChatFormat
from reelqa.features.chat_model import Generation
from reelqa.features.segments import VideoSegment
from reelqa.inference import prompts
from reelqa.inference.base import FeatureSource
from reelqa.inference.choices import Reply, format_prompt, get_max_new_tokens, list_rotations
from reelqa.inference.prefix_cache import Prompt
from reelqa.inference.speech import iter_thinned_segments
from reelqa.runs.zero_shot_options import AnswerOptions
from reelqa.util.errors import ReelqaError


class Request(NamedTuple):
    """The prompts of one question: one for each rotation of its choices."""

    question_index: int
    prompts: list[Prompt]
    segment: VideoSegment
    """With as much of its speech as fits."""
    frame_times: Sequence[float]


class RequestBuilder:
    """It needs the model's processor, and not its weights."""

    def __init__(self, chat_format: ChatFormat, options: AnswerOptions) -> None:
        self.format = chat_format
        self.options = options

    def create_request(
        self,
        index: int,
        question: Question,
        source: FeatureSource,
        prefix_length: int,
        frame_times: Sequence[float],
    ) -> Request:
        question_prompts = self.list_prompts(question, source.task_name)
        for segment in iter_thinned_segments(source.get_segment(question), frame_times):
            speech = segment.speech_prefix
            counts = [self.estimate_token_count(prefix_length, p, speech) for p in question_prompts]
            if max(counts) <= self.format.max_token_count:
                break
        return Request(index, question_prompts, segment, frame_times)

    def list_prompts(self, question: Question, task_name: str) -> list[Prompt]:
        max_new_tokens = get_max_new_tokens(question, task_name, self.options)
        return [
            Prompt(format_prompt(self.options, question.text, choices, task_name), max_new_tokens)
            for choices in list_rotations(question.choices, self.options)
        ]

    def to_reply(self, generation: Generation, choice_count: int) -> Reply:
        probabilities = []
        if choice_count and self.options.scoring == "letters":
            probabilities = self.score_letters(generation, choice_count).exp().tolist()
        return Reply(
            generation.text, probabilities, generation.is_only_reasoning, generation.is_truncated
        )

    def estimate_token_count(self, prefix_length: int, prompt: Prompt, speech: str = "") -> int:
        """An upper bound on the tokens of a prompt and its reply, which is tight near the limit."""
        text = speech + prompt.text
        fixed_count = prefix_length + prompt.max_new_tokens
        # A token is at least a byte, so most prompts need not be encoded.
        bound = fixed_count + len(text.encode(errors="replace"))
        if bound <= self.format.max_token_count:
            return bound
        return fixed_count + len(self.format.encode_text(self.format.escape_control_tokens(text)))

    @cached_property
    def _letter_token_ids(self) -> list[list[int]]:
        """For each letter, the tokens that spell it with and without a leading space."""
        token_ids = []
        decode = self.format.tokenizer.decode
        for letter in prompts.LETTERS:
            last_ids = {self.format.encode_text(text)[-1] for text in (letter, f" {letter}")}
            token_ids.append([each for each in last_ids if decode(each).strip() == letter])
        return token_ids

    def score_letters(self, generation: Generation, letter_count: int) -> Tensor:
        """(letter_count,): the log-probability of each letter as the reply's first token."""
        letter_ids = self._letter_token_ids[:letter_count]
        if not all(letter_ids):
            raise ReelqaError(
                f"{self.format.name} has no token for each letter; give --scoring reply"
            )
        log_probabilities = generation.first_logits.double().log_softmax(0)
        return torch.stack([log_probabilities[ids].logsumexp(0) for ids in letter_ids])
