"""Word overlap between a question, its choices and a text stream, as features with no weights.

Words are compared by the hash of their stem, so a name that never occurred in training matches
like any other. Padded shapes use B questions, K choices, A choice words, Q question words,
S stream words and C cues.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reelqa.datasets.tokens import RESERVED, UNKNOWN, hash_stem
from reelqa.models.transformer.layers import SequenceLayout
from reelqa.streams.batch import CueTable, Sequences

QUESTION_FEATURE_COUNT = 8
CHOICE_FEATURE_COUNT = 14
STREAM_FEATURE_COUNT = 8
CUE_FEATURE_COUNT = 7
CHOICE_CUE_FEATURE_COUNT = 12

_UNKNOWN_ID = RESERVED.index(UNKNOWN)
_COLON_SPELLING = hash_stem(":")
_OFFSET_SCALE_SECONDS = 2
_COMMON_WORD_COUNT = 8


class Words:
    """Texts as joined word ids, with padded copies of the values that are compared."""

    def __init__(self, text: Sequences, lengths: np.ndarray, word_vectors: Tensor) -> None:
        """`lengths` may join several of `text`'s sequences into one."""
        self.ids = text.word_ids.rows
        self.layout = SequenceLayout(lengths, self.ids.device)
        self.vectors = word_vectors[self.ids]
        self.padded_vectors = self.layout.pad(self.vectors)
        self.spellings = self.pad(get_spellings(text))
        self.rarity = self.pad(_estimate_rarity(self.ids, len(word_vectors)))

    def pad(self, values: Tensor) -> Tensor:
        return self.layout.pad(values[:, None])[..., 0]


class Cues:
    """The cues of a batch's streams. A stream without times is a single cue."""

    def __init__(self, stream: Sequences, words: Words) -> None:
        device = words.ids.device
        tables = stream.cues or [
            CueTable(np.array([length]), np.zeros((1, 4))) for length in stream.word_ids.lengths
        ]
        self.layout = SequenceLayout(np.array([len(table.word_counts) for table in tables]), device)
        self.word_layout = SequenceLayout(
            np.concatenate([table.word_counts for table in tables]), device
        )
        offsets = np.concatenate([table.span_offsets for table in tables])
        offsets = np.tanh(offsets / _OFFSET_SCALE_SECONDS, dtype=np.float32)
        self.span_offsets = self.layout.pad(torch.from_numpy(offsets).to(device, non_blocking=True))
        cue_positions = self.layout.positions[self.word_layout.sequence_indices]
        max_cue_count = self.layout.mask.shape[1]
        self.membership = words.layout.pad(functional.one_hot(cue_positions, max_cue_count).float())
        """(B, S, C)"""


class Comparison(NamedTuple):
    """Each word of one text against each word of another, (B, words, other words)."""

    exact: Tensor
    similarity: Tensor
    """1 for an exact match, and otherwise the cosine of the word vectors."""
    bigram: Tensor
    """Whether the preceding words match too."""

    def summarize(self, rarity: Tensor, dim: int) -> list[Tensor]:
        exact = self.exact.amax(dim)
        similarity = self.similarity.amax(dim)
        return [exact, exact * rarity, similarity, similarity * rarity, self.bigram.amax(dim)]


@dataclass(frozen=True)
class Overlap:
    question_features: Tensor
    """(question words, QUESTION_FEATURE_COUNT), joined like the next three."""
    choice_features: Tensor
    stream_features: Tensor
    cue_features: Tensor
    choice_cue_features: Tensor
    """(B, K, C, CHOICE_CUE_FEATURE_COUNT)"""
    is_speaker: Tensor
    """(stream words,)"""
    choice_stream_similarity: Tensor


def get_spellings(text: Sequences) -> Tensor:
    """Return the spellings of `text`, or its masked word ids if it has none."""
    return mask_reserved_ids(text.word_ids.rows) if text.spellings is None else text.spellings


def mask_reserved_ids(ids: Tensor) -> Tensor:
    """Give reserved words the id 0, which matches nothing."""
    return ids * (ids >= len(RESERVED))


@torch.no_grad()
def compute_overlap(
    question: Words,
    choices: Words,
    stream: Words,
    cues: Cues,
    choice_layout: SequenceLayout,
    choice_mask: Tensor,
) -> Overlap:
    """`choices` joins each question's choices, which `choice_layout` tells apart."""
    choice_stream = _compare_words(choices, stream)
    choice_question = _compare_words(choices, question)
    stream_question = _compare_words(stream, question)
    is_speaker = _roll_with_zeros(stream.spellings == _COLON_SPELLING, -1, dim=1).float()
    speaker_membership = cues.membership * is_speaker[..., None]
    choice_in_cue = (choice_stream.exact @ cues.membership).clamp_max(1)
    choice_is_speaker = choice_stream.exact @ speaker_membership

    choice_count = choice_mask.shape[1]
    choice_indices = choices.pad(choice_layout.sequence_indices % choice_count)
    choice_membership = functional.one_hot(choice_indices, choice_count).float()
    choice_membership *= choices.layout.mask[..., None]
    rival_share = _compute_rival_share(
        choices, choice_membership * choice_mask[:, None], choice_mask
    )
    is_inside_span = (cues.span_offsets[..., 2] >= 0) & (cues.span_offsets[..., 1] <= 0)
    choice_features = [
        *choice_stream.summarize(choices.rarity, 2),
        *choice_question.summarize(choices.rarity, 2),
        rival_share,
        choices.rarity,
        (choice_in_cue * is_inside_span[:, None]).amax(2),
        choice_is_speaker.sum(2).log1p(),
    ]

    question_is_speaker = stream_question.exact.mT @ speaker_membership
    question_features = [
        *stream_question.summarize(question.rarity, 1),
        question.rarity,
        question_is_speaker.sum(2).log1p(),
        question.pad(question.layout.compute_progress()),
    ]
    stream_features = [
        *stream_question.summarize(stream.rarity, 2),
        stream.rarity,
        is_speaker,
        choice_stream.exact.amax(1) * stream.rarity,
    ]
    question_in_cue = (stream_question.exact.mT @ cues.membership).clamp_max(1)
    cue_features = [
        *cues.span_offsets.unbind(2),
        (question_in_cue * question.rarity[..., None]).sum(1),
        question_is_speaker.amax(1).clamp_max(1),
        cues.membership.sum(1).clamp_min(1).log() / 2,
    ]

    # A word tells choices apart if it is rare, and in neither the question nor the other choices.
    is_distinct = (1 - rival_share)[..., None]
    weight = is_distinct * (choices.rarity * (1 - choice_question.exact.amax(2)))[..., None]
    # In the fourth power, a cosine of 0.5 between unrelated words counts as 0.06.
    soft_match = choice_stream.similarity.square().square_() @ cues.membership
    is_first_word = choices.pad(choice_layout.positions == 0)[..., None]
    choice_is_speaker = choice_is_speaker.clamp_max(1)

    def sum_by_choice(values: Tensor) -> Tensor:
        return choice_membership.mT @ values

    total_weight = sum_by_choice(weight) + 0.3
    exact_weight = sum_by_choice(choice_in_cue * weight)
    soft_weight = sum_by_choice(soft_match.clamp_max(1) * weight)
    speaker_weight = sum_by_choice(choice_is_speaker * is_distinct)
    choice_cue_features = [
        sum_by_choice(choice_in_cue * choices.rarity[..., None]),
        exact_weight,
        exact_weight / total_weight,
        soft_weight,
        soft_weight / total_weight,
        sum_by_choice((choice_stream.bigram @ cues.membership).clamp_max(1)).log1p(),
        speaker_weight,
        sum_by_choice(choice_is_speaker * is_first_word),
        *(
            _roll_with_zeros(values, steps, 2)
            for values in (soft_weight, speaker_weight)
            for steps in (1, -1)
        ),
    ]
    return Overlap(
        question_features=question.layout.join(torch.stack(question_features, -1)),
        choice_features=choices.layout.join(torch.stack(choice_features, -1)),
        stream_features=stream.layout.join(torch.stack(stream_features, -1)),
        cue_features=cues.layout.join(torch.stack(cue_features, -1)),
        choice_cue_features=torch.stack(choice_cue_features, -1),
        is_speaker=stream.layout.join(is_speaker),
        choice_stream_similarity=choice_stream.similarity,
    )


def _match_spellings(first: Words, second: Words) -> Tensor:
    # -1 keeps padding and <eos>, which are 0 on both sides, from matching.
    spellings = first.spellings.masked_fill(first.spellings == 0, -1)
    return spellings[:, :, None] == second.spellings[:, None]


def _compare_words(first: Words, second: Words) -> Comparison:
    exact = _match_spellings(first, second).float()
    cosines = first.padded_vectors @ second.padded_vectors.mT
    bigram = functional.pad(exact, (1, -1, 1, -1)).mul_(exact)
    return Comparison(exact, cosines.clamp_min_(exact), bigram)


def _compute_rival_share(choices: Words, membership: Tensor, choice_mask: Tensor) -> Tensor:
    """(B, A): the share of a question's other choices that contain each word."""
    containing_count = (_match_spellings(choices, choices).float() @ membership).clamp_max(1).sum(2)
    rival_count = (choice_mask.sum(1, keepdim=True) - 1).clamp_min(1)
    return (containing_count - 1).clamp_min(0) / rival_count


def _estimate_rarity(ids: Tensor, vocabulary_size: int) -> Tensor:
    """About 0 to 1. Ids rank words by frequency, so by Zipf's law this is an inverse frequency."""
    ranks = torch.where(ids == _UNKNOWN_ID, vocabulary_size, ids)
    return (ranks / _COMMON_WORD_COUNT).clamp_min(1).log() / 8


def _roll_with_zeros(values: Tensor, steps: int, dim: int) -> Tensor:
    """Move `values` by `steps` along `dim`, and fill with zeros."""
    return functional.pad(values.movedim(dim, -1), (steps, -steps)).movedim(-1, dim)
