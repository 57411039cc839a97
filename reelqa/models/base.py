"""The base class of every model, with defaults that suit a small new model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reelqa.models.config import DataSummary, ModelConfig
from reelqa.streams.batch import AnswerClasses, Batch, Sequences
from reelqa.streams.examples import Examples
from reelqa.streams.kinds import Stream, StreamKind
from reelqa.tasks import TASKS, Task

EMBEDDING_STD = 0.4  # close to GloVe's, so that words without a GloVe vector have a similar norm

TRAINING_DEFAULTS: Mapping[str, Any] = {
    "optimizer": "adamw",
    "learning_rate": 1e-3,
    "weight_decay": 0.01,
    "schedule": "constant",
    "warmup_epochs": 0.0,
    "clip_norm": 0.0,
    "label_smoothing": 0.0,
    "average_epochs": 0.0,
    "keep": "best",
    "batch_size": 32,
    "epochs": 20,
    "patience": 5,
    "validate_every": 25_600,
    "max_rows": 64,
    "max_regions": 20,
    "max_tokens": 300,
    "thinning": "even",
    "unit_rows": True,
    "word_vectors": "none",
}


@dataclass
class Result:
    """A model's output for one batch."""

    scores: Tensor
    """(questions, choices or classes or proposals), or (questions,) unrounded counts."""
    votes: dict[str, Tensor] = field(default_factory=dict)
    """Each stream's contribution to `scores`, if the model sums over streams."""
    penalty: Tensor | float = 0.0
    """Added to every question's loss."""
    attention: Tensor | None = None
    """(questions, glimpses, cells) weights over a grid."""


@dataclass(frozen=True)
class TrainingSet:
    """The input of `Model.solve`."""

    examples: Examples
    task: Task
    weights: Tensor
    """(questions,) The factor of each question's loss."""
    metric: str
    """The score on which to select settings."""


class Model(nn.Module):
    """A network from a `Batch` to a `Result`. Scores never depend on the rest of the batch."""

    @dataclass(frozen=True, kw_only=True)
    class Options:
        """The fields that `--model-options` sets. A model with options subclasses this."""

    tasks: ClassVar[tuple[str, ...]] = ("choice",)
    stream_kinds: ClassVar[tuple[StreamKind, ...]] = ("rows", "cues", "labels")
    plain_fusions: ClassVar[tuple[str, ...]] = ("concat",)
    """The values of `--fusion` that the model implements itself, without an operator."""
    takes_operators: ClassVar[bool] = True
    takes_text_features: ClassVar[bool] = True
    """Whether `--text` may be anything but learned."""
    is_solved: ClassVar[bool] = False
    """Whether `solve` fits it, in place of gradient descent. It then depends on no seed."""
    needs_words: ClassVar[bool] = False
    """Whether embedded texts should carry their word ids too, in `Sequences.words`."""
    takes_joint_text: ClassVar[bool] = False
    """Whether batches should carry image-text embeddings, when the store has them."""
    takes_word_vectors: ClassVar[bool] = False
    """Whether it reads `self.word_vectors`, a frozen row for each word from `--word-vectors`."""
    aligned_streams: ClassVar[bool] = False
    """Whether all streams of vectors must have the same number of rows."""
    stills_only: ClassVar[bool] = False
    keeps_last_tokens: ClassVar[bool] = False
    """Whether a text over `max_tokens` is truncated at its start instead of its end."""
    word_tables: ClassVar[tuple[str, ...]] = ("embedding.weight",)
    """The weights with one row for each word, which `--init-from` matches by spelling."""
    class_tables: ClassVar[tuple[str, ...]] = ()
    """Likewise, the weights with one row for each open answer."""
    prepared_tables: tuple[str, ...] = ()
    """The buffers that `--init-from` leaves for `prepare` and `solve` to set."""

    @classmethod
    def default_streams(
        cls, available: Mapping[str, Stream], options: Mapping[str, Any]
    ) -> tuple[str, ...]:
        """Return the streams to read without `--streams`. `options` are the user's values."""
        return tuple(name for name, stream in available.items() if stream.kind in cls.stream_kinds)

    @classmethod
    def default_options(cls, data: DataSummary) -> dict[str, Any]:
        """Return values of `Options` that override the class defaults for `data`."""
        return {}

    @classmethod
    def default_training(cls, data: DataSummary) -> dict[str, Any]:
        """Return values of `TrainOptions` that override `TRAINING_DEFAULTS` for `data`."""
        return {}

    @classmethod
    def default_operator(cls, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return overrides for the defaults of the operator `name`, given the model's `options`."""
        return {}

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        """Raise `ReelqaError` if the streams and options are incompatible with each other."""

    @classmethod
    def needs_spellings(cls, options: Mapping[str, Any]) -> bool:
        """Return whether texts need `Sequences.spellings`, and speech its `Sequences.cues`."""
        return False

    @classmethod
    def mixes_questions(cls, fusion: str) -> bool:
        """Return whether a question's loss depends on the other questions in its micro-batch."""
        return False

    word_vectors: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.options = self.Options(**config.options)
        self.embedding = None
        if not config.embedded_text:
            self.embedding = nn.Embedding(config.vocabulary_size, config.text_width)
            nn.init.normal_(self.embedding.weight, std=EMBEDDING_STD)
        self.constants = nn.ParameterDict()
        word_vectors = torch.zeros(config.vocabulary_size, config.word_vector_width)
        self.register_buffer("word_vectors", word_vectors, persistent=word_vectors.numel() > 0)

    def prepare(self, batches: Iterable[Batch], classes: AnswerClasses) -> None:
        """Inspect the training data before the first step, for example to standardize features.

        `batches` is lazy and in random order. Store the results in buffers, since a resumed or
        reloaded model is not prepared again.
        """

    def solve(self, data: TrainingSet) -> float | None:
        """Fit the weights that take no gradient steps, after `prepare` and before the first step.

        If `is_solved`, that is every weight, and the result is a mean loss for the run's history.
        """
        return None

    def embed(self, text: Sequences) -> Sequences:
        """Return `text` as vectors of `config.text_width`, embedding it if it has word ids."""
        if self.embedding is None:
            return text
        return Sequences(self.embedding(text.rows), text.lengths)

    def losses(self, result: Result, batch: Batch) -> Tensor:
        """Return one loss for each question."""
        task = TASKS[self.config.task]
        return task.losses(result.scores, batch, self.config.label_smoothing) + result.penalty

    def glove_table(self) -> Tensor:
        """Return the tensor that receives GloVe's vectors, one row for each word."""
        assert self.embedding is not None
        return self.embedding.weight

    def add_constant(self, stream: str) -> None:
        """Add a learned row that replaces a stream that the model does not receive."""
        self.constants[stream] = nn.Parameter(EMBEDDING_STD * torch.randn(self.config.text_width))

    def constant(self, stream: str, lengths: np.ndarray) -> Sequences:
        return Sequences(self.constants[stream].expand(int(lengths.sum()), -1), lengths)
