"""Ask a generative model a question in each order of its choices, and combine the replies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from reelqa.datasets import Question
from reelqa.datasets.reply_parser import parse_choice
from reelqa.inference import prompts
from reelqa.inference.base import Prediction
from reelqa.runs.zero_shot_options import AnswerOptions
from reelqa.tasks.ranking import select_candidate


class Reply(NamedTuple):
    text: str
    """Without reasoning."""
    letter_probabilities: Sequence[float] = ()
    """With --scoring letters, the probability of each choice's letter as the first token."""
    is_only_reasoning: bool = False
    is_truncated: bool = False


def format_prompt(
    options: AnswerOptions, text: str, choices: Sequence[str], open_task_name: str
) -> str:
    template = prompts.GENERATIVE.resolve(options.prompt, "choice" if choices else open_task_name)
    return prompts.format_question(template, text, choices)


def list_rotations(choices: tuple[str, ...], options: AnswerOptions) -> list[tuple[str, ...]]:
    """The orders to ask in: one, unless --rotate is given. An open question has one empty order."""
    rotation_count = len(choices) if options.rotate and choices else 1
    return [choices[shift:] + choices[:shift] for shift in range(rotation_count)]


def get_max_new_tokens(question: Question, open_task_name: str, options: AnswerOptions) -> int:
    if question.choices and options.scoring == "letters":
        return 1
    is_free = not question.choices and open_task_name == "free"
    return options.max_new_tokens or (128 if is_free else 16)


def combine_replies(question: Question, replies: Sequence[Reply]) -> Prediction:
    """`replies` are in the order of `list_rotations`. `question` also seeds a tie's break."""
    choices = question.choices
    probabilities = np.zeros(len(choices))
    letter_totals = []
    for shift, reply in enumerate(replies if choices else ()):
        if len(reply.letter_probabilities):
            letters = np.array(reply.letter_probabilities)
            letter_totals.append(letters.sum())
            probabilities += np.roll(letters, shift) / (letters.sum() or 1) / len(replies)
        elif (index := parse_choice(reply.text, choices[shift:] + choices[:shift])) is not None:
            probabilities[(index + shift) % len(choices)] += 1 / len(replies)
    prediction = Prediction(
        text=replies[-1].text,
        is_truncated=not letter_totals and any(reply.is_truncated for reply in replies),
        letter_probability=float(np.mean(letter_totals)) if letter_totals else None,
    )
    if not probabilities.any():
        return replace(prediction, is_only_reasoning=replies[-1].is_only_reasoning)

    with np.errstate(divide="ignore"):
        index, is_tied = select_candidate(np.log(probabilities), question, choices.__getitem__)
    prediction = replace(prediction, value=index, text=choices[index], is_tied=is_tied)
    if not letter_totals and len(replies) == 1:  # one parsed reply gives no distribution
        return prediction
    return replace(
        prediction,
        confidence=float(probabilities.max()),
        options=list(choices),
        probabilities=probabilities.tolist(),
    )
