"""Direct evidence that an answer is present in a stream, valid for answers absent from training."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelqa.models.transformer.overlap import get_spellings, mask_reserved_ids
from reelqa.streams.batch import Sequences

_MAX_CLASS_WORD_COUNT = 4


class AnswerSimilarity(nn.Module):
    """How much more a question's rows resemble an answer's text than the average row does.

    Some texts are close to every image. Taking away the average row removes that bias.
    """

    average_row: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("average_row", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))

    def fit(self, samples: Sequence[tuple[Sequences, Tensor]]) -> None:
        """Each sample is a batch's arguments to `forward`."""
        self.average_row.copy_(
            torch.cat([_compute_mean_direction(rows) for rows, _ in samples]).mean(0)
        )
        self.spread.fill_(1)
        variances = [self(rows, answers).var(1, correction=0) for rows, answers in samples]
        spread = torch.cat(variances).mean().sqrt()
        if spread > 1e-4:  # with a single clip, there is only rounding to measure
            self.spread.copy_(spread)

    def forward(self, rows: Sequences, answers: Tensor) -> Tensor:
        """`answers` are (questions, choices, width) or (classes, width) text embeddings."""
        centered = (_compute_mean_direction(rows) - self.average_row) / self.spread
        texts = functional.normalize(answers, dim=-1)
        return (centered[:, None] @ texts.mT)[:, 0]


def _compute_mean_direction(rows: Sequences) -> Tensor:
    return functional.normalize(rows.mean())


class WordOverlap(nn.Module):
    """The share of an answer's words that a stream of text holds, with a weight for each word."""

    class_words: Tensor
    class_spellings: Tensor

    def __init__(self, vocabulary_size: int, classes: int, *, by_spelling: bool) -> None:
        """Without `by_spelling`, words are compared by id, so an unknown word never matches."""
        super().__init__()
        self.by_spelling = by_spelling
        self.log_weights = nn.Parameter(torch.zeros(vocabulary_size))
        table = torch.zeros(classes, _MAX_CLASS_WORD_COUNT, dtype=torch.long)
        self.register_buffer("class_words", table)
        self.register_buffer("class_spellings", table.clone(), persistent=by_spelling)

    def fit(self, class_words: Sequences) -> None:
        ids, spellings = _pad_words(class_words)
        word_count = min(ids.shape[1], _MAX_CLASS_WORD_COUNT)
        self.class_words[:, :word_count] = ids[:, :word_count]
        self.class_spellings[:, :word_count] = spellings[:, :word_count]

    def forward(self, text: Sequences, choices: Sequences | None) -> Tensor:
        """(questions, choices or classes)"""
        question_count = len(text.lengths)
        if choices:
            ids, spellings = (x.unflatten(0, (question_count, -1)) for x in _pad_words(choices))
        elif self.by_spelling:
            ids, spellings = self.class_words, self.class_spellings
        else:
            ids, spellings = self.class_words, mask_reserved_ids(self.class_words)
        is_word = spellings > 0
        weights = self.log_weights[ids].exp() * is_word
        candidates = spellings.expand(question_count, -1, -1)
        is_present = _is_in_rows(candidates.flatten(1), _pad_words(text)[1]).view(candidates.shape)
        return (is_present * weights).sum(-1) / is_word.sum(-1).clamp_min(1)


def _pad_words(text: Sequences) -> tuple[Tensor, Tensor]:
    """Word ids and spellings, each (texts, longest), with 0 for padding."""
    words = text.word_ids
    return words.padded()[0], Sequences(get_spellings(text), words.lengths).padded()[0]


def _is_in_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Whether each of (batch, n) `values` occurs in the same row of (batch, m) `rows`."""
    sorted_rows = rows.sort(1).values
    indices = torch.searchsorted(sorted_rows, values.contiguous()).clamp_max(rows.shape[1] - 1)
    return sorted_rows.gather(1, indices) == values
