"""A linear map from a question's words and each stream's mean row to a score for each answer.

A choice has the output of its text, if that text recurs in training. A second linear map, which
all choices share, reads each choice's own words and their overlap with the other texts.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reelqa.datasets.groups import compute_group_keys
from reelqa.datasets.tokens import RESERVED
from reelqa.models.base import Model, Result, TrainingSet
from reelqa.models.config import DataSummary, ModelConfig
from reelqa.models.linear.ridge import RidgeFit, RidgeProblem
from reelqa.models.transformer.evidence import WordOverlap
from reelqa.models.transformer.layers import RowStandardiser, SequenceLayout
from reelqa.models.transformer.overlap import get_spellings
from reelqa.models.transformer.readers import TEXT_VOTE
from reelqa.streams.batch import Batch, Sequences
from reelqa.streams.examples import Examples
from reelqa.streams.kinds import Stream
from reelqa.tasks.base import PADDING_SCORE
from reelqa.tasks.metrics import get_signed_score
from reelqa.util.errors import require_positive

logger = logging.getLogger(__name__)

MAX_QUESTION_COUNT = 20_000
"""A larger training split is sampled, so that time and memory are bounded."""

_MAX_TOTAL_CHOICE_COUNT = 100_000
_MAX_WORD_COUNT = 1024  # word ids are sorted by descending frequency
_MAX_CHOICE_WORD_COUNT = 256
_MAX_CHOICE_TEXT_COUNT = 256
_BATCH_SIZE = 128
_HASH_MODULUS = 2**31 - 1
_SCORE_SCALES = np.geomspace(1, 64, 13).tolist()


class _Choices(NamedTuple):
    """Each field is (questions, choices, ...)."""

    features: Tensor
    keys: Tensor
    """A positive hash of each choice's text, and 0 for padding."""


class _ClassHead:
    """One output for each class, or one for a count if `class_count` is 0."""

    def __init__(self, answers: Tensor, class_count: int) -> None:
        column = answers[:, None]
        self.targets = (column == torch.arange(class_count) if class_count else column).float()

    def compute_scores(self, rows: Tensor, outputs: Tensor) -> Tensor:
        return outputs


@dataclass
class _ChoiceHead:
    """One output for each recurring choice text, which is added to the shared map's score."""

    targets: Tensor
    output_indices: Tensor
    offsets: Tensor

    def compute_scores(self, rows: Tensor, outputs: Tensor) -> Tensor:
        return self.offsets[rows] + _gather_outputs(outputs, self.output_indices[rows])


class LinearProbe(Model):
    @dataclass(frozen=True, kw_only=True)
    class Options(Model.Options):
        penalty: float | None = None
        """The L2 penalty. Default: selected for each input by grouped inner validation."""

    options: Options

    tasks = ("choice", "word", "count")
    stream_kinds = ("rows", "grid", "items", "cues", "labels")
    takes_operators = False
    takes_text_features = False
    needs_words = True
    is_solved = True

    choice_keys: Tensor

    @classmethod
    def default_streams(
        cls, available: Mapping[str, Stream], options: Mapping[str, Any]
    ) -> tuple[str, ...]:
        """A grid takes several times as long as pooled rows, so it is read only in their place."""
        has_rows = any(stream.kind == "rows" for stream in available.values())
        if not has_rows:
            return tuple(available)
        return tuple(name for name, stream in available.items() if stream.kind != "grid")

    @classmethod
    def default_training(cls, data: DataSummary) -> dict[str, Any]:
        return {"epochs": 1, "unit_rows": False}

    @classmethod
    def needs_spellings(cls, options: Mapping[str, Any]) -> bool:
        return True

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        require_positive(penalty=cls.Options(**config.options).penalty)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.embedding = None
        self.word_count = min(config.vocabulary_size, _MAX_WORD_COUNT)
        self.choice_word_count = min(config.vocabulary_size, _MAX_CHOICE_WORD_COUNT)
        self.text_streams = [name for name, stream in config.streams.items() if stream.is_text]
        widths = {name: stream.width or self.word_count for name, stream in config.streams.items()}
        widths[TEXT_VOTE] = self.word_count
        has_choices = config.task == "choice"
        output_count = _MAX_CHOICE_TEXT_COUNT if has_choices else config.classes or 1
        self.coefficients = nn.ParameterDict(
            {name: torch.zeros(width, output_count) for name, width in widths.items()}
        )
        self.intercept = nn.Parameter(torch.zeros(output_count))
        self.row_scales = nn.ModuleDict(
            {name: RowStandardiser(s.width) for name, s in config.streams.items() if not s.is_text}
        )
        if has_choices:
            feature_count = self.choice_word_count + 1 + len(self.text_streams)
            self.choice_coefficients = nn.Parameter(torch.zeros(feature_count))
            self.overlap = WordOverlap(config.vocabulary_size, 0, by_spelling=True)
            self.overlap.requires_grad_(False)
            self.register_buffer("choice_keys", torch.full((_MAX_CHOICE_TEXT_COUNT,), -1))

    def forward(self, batch: Batch) -> Result:
        blocks = self._standardize(self._pool_inputs(batch))
        votes = {name: block @ self.coefficients[name] for name, block in blocks.items()}
        votes[TEXT_VOTE] = votes[TEXT_VOTE] + self.intercept
        if batch.choices:
            choices = self._encode_choices(batch)
            output_indices = self._find_output_indices(choices.keys)
            votes = {name: _gather_outputs(vote, output_indices) for name, vote in votes.items()}
            votes[TEXT_VOTE] = votes[TEXT_VOTE] + choices.features @ self.choice_coefficients
        scores = torch.stack(list(votes.values())).sum(0)
        return Result(scores[:, 0]) if self.config.task == "count" else Result(scores, votes)

    def _pool_inputs(self, batch: Batch) -> dict[str, Tensor]:
        pooled = {}
        for name, stream in self.config.streams.items():
            context = batch.contexts[name]
            pooled[name] = (
                _encode_words(context, self.word_count) if stream.is_text else context.mean()
            )
        return pooled | {TEXT_VOTE: _encode_words(batch.question, self.word_count)}

    def _standardize(self, pooled: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give rows a length near 1, as bags of words have."""
        blocks = dict(pooled)
        for name, scale in self.row_scales.items():
            blocks[name] = scale(pooled[name]) / pooled[name].shape[1] ** 0.5
        return blocks

    def _encode_choices(self, batch: Batch) -> _Choices:
        assert batch.choices
        shape = len(batch), -1
        words = _encode_words(batch.choices, self.choice_word_count).unflatten(0, shape)
        texts = [batch.question, *(batch.contexts[name] for name in self.text_streams)]
        overlaps = torch.stack([self.overlap(text, batch.choices) for text in texts], 2)
        keys = _hash_texts(batch.choices).view(shape)
        if batch.offered is not None:
            keys = keys * batch.offered
        return _Choices(torch.cat([words, overlaps], 2), keys)

    def _find_output_indices(self, keys: Tensor) -> Tensor:
        """A text without an output gets the index after the last."""
        matches = keys[..., None] == self.choice_keys
        return torch.where(matches.any(2), matches.byte().argmax(2), len(self.choice_keys))

    @torch.no_grad()
    def solve(self, data: TrainingSet) -> float:
        device = self.intercept.device
        self.cpu()
        indices = _sample_indices(data.examples)
        questions = [data.examples.questions[index] for index in indices]
        groups = np.unique(compute_group_keys(questions), return_inverse=True)[1]
        weights = data.weights[indices]
        blocks, choices, targets = self._read_examples(data.examples, indices)
        head: _ClassHead | _ChoiceHead
        if choices:
            head = self._fit_choices(choices, targets, weights, groups)
        else:
            head = _ClassHead(targets, self.config.classes)

        def score_outputs(rows: Tensor, outputs: Tensor) -> float:
            scores = head.compute_scores(rows, outputs)
            values = scores.argmax(1) if data.task.ranks else scores[:, 0]
            predictions = [data.task.prediction(value, None) for value in values.tolist()]
            validation = [questions[row] for row in rows.tolist()]
            return get_signed_score(data.task.score(validation, predictions), data.metric)

        problem = RidgeProblem(blocks, head.targets, weights, groups)
        fit = problem.fit(self.options.penalty, score_outputs)
        logger.info("L2 penalties: %s", ", ".join(f"{n} {p:g}" for n, p in fit.penalties.items()))
        scores = head.compute_scores(fit.validation_indices, fit.validation_outputs)
        scale, loss = _fit_logit_scale(scores, targets[fit.validation_indices], data.task.ranks)
        self._load_fit(fit, scale)
        self.to(device)
        return loss

    def _read_examples(
        self, examples: Examples, indices: Sequence[int]
    ) -> tuple[dict[str, Tensor], _Choices | None, Tensor]:
        """Return the standardized blocks, the choices and the targets. This fits the scales."""
        pooled = []
        choices: list[_Choices] = []
        targets = []
        for start in range(0, len(indices), _BATCH_SIZE):
            batch = examples[indices[start : start + _BATCH_SIZE], None].to("cpu")
            pooled.append(self._pool_inputs(batch))
            choices += [self._encode_choices(batch)] if batch.choices else []
            targets.append(batch.target)
        blocks = {name: torch.cat([each[name] for each in pooled]) for name in pooled[0]}
        for name, scale in self.row_scales.items():
            assert isinstance(scale, RowStandardiser)
            scale.fit(blocks[name])
        joined = (
            _Choices(*map(_concatenate_padded, zip(*choices, strict=True))) if choices else None
        )
        return self._standardize(blocks), joined, torch.cat(targets)

    def _fit_choices(
        self, choices: _Choices, targets: Tensor, weights: Tensor, groups: np.ndarray
    ) -> _ChoiceHead:
        """Fit the shared map, and select the choice texts whose outputs will fit its residuals."""
        is_valid = choices.keys > 0
        is_correct = functional.one_hot(targets, is_valid.shape[1]).float()
        labels = _center_choices(is_correct[..., None], is_valid)
        features = _center_choices(choices.features, is_valid)
        rows = is_valid.nonzero()[:, 0]
        problem = RidgeProblem(
            {"choices": features[is_valid]}, labels[is_valid], weights[rows], groups[rows]
        )
        self.choice_coefficients.copy_(
            problem.fit(self.options.penalty).coefficients["choices"][:, 0]
        )
        shared_scores = features @ self.choice_coefficients

        keys, counts = choices.keys[is_valid].unique(return_counts=True)
        order = counts.argsort(descending=True, stable=True)[: len(self.choice_keys)]
        order = order[counts[order] > 1]
        self.choice_keys.fill_(-1)[: len(order)] = keys[order]
        output_count = max(1, len(order))
        output_indices = self._find_output_indices(choices.keys).clamp_max(output_count)
        residuals = torch.zeros(len(targets), output_count + 1)
        residuals.scatter_add_(1, output_indices, labels[..., 0] - shared_scores)
        offsets = shared_scores.masked_fill(~is_valid, PADDING_SCORE)
        return _ChoiceHead(residuals[:, :-1], output_indices, offsets)

    def _load_fit(self, fit: RidgeFit, scale: float) -> None:
        output_count = len(fit.intercept)
        self.intercept[:output_count] = scale * fit.intercept
        for name, values in fit.coefficients.items():
            self.coefficients[name][:, :output_count] = scale * values
        if self.config.task == "choice":
            self.choice_coefficients.mul_(scale)


def _sample_indices(examples: Examples) -> list[int]:
    choice_count = max(len(question.choices) for question in examples.questions)
    max_count = min(MAX_QUESTION_COUNT, _MAX_TOTAL_CHOICE_COUNT // max(choice_count, 1))
    if len(examples) > max_count:
        logger.info(f"The probe is fitted to {max_count:,} of the {len(examples):,} questions")
    return sorted(np.random.default_rng(0).permutation(len(examples))[:max_count].tolist())


def _encode_words(text: Sequences, word_count: int) -> Tensor:
    """Return which of the `word_count` most frequent words each text has, scaled to length 1."""
    ids, _ = text.word_ids.padded()
    is_present = torch.zeros(len(ids), word_count + 1, device=ids.device)
    is_present.scatter_(1, ids.clamp_max(word_count), 1)
    is_present[:, : len(RESERVED)] = 0
    return functional.normalize(is_present[:, :word_count])


def _hash_texts(text: Sequences) -> Tensor:
    """Return a positive hash of each text's words and their order."""
    words = text.word_ids
    layout = SequenceLayout(words.lengths, words.rows.device)
    codes = (get_spellings(text) + words.rows) % _HASH_MODULUS
    terms = codes * (codes + layout.positions) % _HASH_MODULUS
    return 1 + layout.sum(terms[:, None].square() % _HASH_MODULUS)[:, 0]


def _gather_outputs(outputs: Tensor, indices: Tensor) -> Tensor:
    """The index after the last output gives 0."""
    return functional.pad(outputs, (0, 1)).gather(1, indices)


def _concatenate_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first axis, and pad the second with zeros."""
    rows = [row for tensor in tensors for row in tensor]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def _center_choices(values: Tensor, is_valid: Tensor) -> Tensor:
    """Subtract each question's mean from (questions, choices, width) values, and zero padding."""
    mask = is_valid[..., None]
    mean = (values * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    return (values - mean) * mask


def _fit_logit_scale(scores: Tensor, targets: Tensor, ranks: bool) -> tuple[float, float]:
    """Return the factor that makes held-out ridge outputs the best logits, and their mean loss."""
    if not ranks:
        return 1.0, functional.mse_loss(scores[:, 0], targets.float()).item()
    losses = {
        scale: functional.cross_entropy(scale * scores, targets, ignore_index=-1).item()
        for scale in _SCORE_SCALES
    }
    return min(losses.items(), key=lambda item: item[1])
