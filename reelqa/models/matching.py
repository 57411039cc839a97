"""The layers shared by the TVQA and dual-stream models: encoder, context matching and scorer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from reelqa import accel
from reelqa.fusion.layers import Dropout
from reelqa.models.base import Model
from reelqa.models.config import DataSummary, ModelConfig
from reelqa.models.packed_lstm import LSTM, InputTerm
from reelqa.models.packing import Packing
from reelqa.streams.batch import Batch, Sequences
from reelqa.streams.kinds import SUBTITLES, Stream, StreamKind
from reelqa.util.errors import ReelqaError, require_positive

_CACHED_ROWS = 256

Encoded = tuple[Tensor, Packing]
"""The concatenated rows of some sequences, and their packing."""


class PaddedSequences(NamedTuple):
    rows: Tensor
    """(questions, k, steps, width). For queries, k runs over the question and its choices."""
    valid: Tensor
    """(questions, k or 1, steps)."""

    @classmethod
    def from_encoded(cls, encoded: Encoded, question_count: int) -> "PaddedSequences":
        joined, packing = encoded
        rows = packing.pad(joined).unflatten(0, (question_count, -1))
        return cls(rows, packing.valid_mask.unflatten(0, (question_count, -1)))


def compute_attention_weights(context: Tensor, query: PaddedSequences) -> Tensor:
    """For each step of (questions, k or 1, steps, width) contexts, weights over the query."""
    similarity = torch.einsum("bktd,bkld->bktl", context, query.rows)
    return similarity.masked_fill_(~query.valid[:, :, None], -torch.inf).softmax(-1)


def match_context(context: Tensor, query: PaddedSequences) -> Tensor:
    return compute_attention_weights(context, query) @ query.rows


def select_speech_stream(available: Mapping[str, Stream]) -> str:
    """Return the first stream of cues: the subtitles, or else a transcript."""
    return next((name for name, stream in available.items() if stream.kind == "cues"), SUBTITLES)


class ContextMatchingModel(Model):
    """Encodes the question, its choices and every context with one BiLSTM."""

    @dataclass(frozen=True, kw_only=True)
    class Options(Model.Options):
        width: int = 300
        stream_width: int | None = None
        """Units in each direction of a scorer's LSTM, if not `width`."""
        hidden_scorer: bool = False
        """Score through a hidden layer of 500, as the TVQA paper describes."""

        def __post_init__(self) -> None:
            require_positive(width=self.width, stream_width=self.stream_width)
            if self.width % 2:
                raise ReelqaError(f"width must be even for two LSTM directions, got {self.width}")

    options: Options
    stream_kinds: ClassVar[tuple[StreamKind, ...]] = ("rows", "items", "cues", "labels")

    @classmethod
    def default_training(cls, data: DataSummary) -> dict[str, Any]:
        return {
            "optimizer": "radam",
            "learning_rate": 3e-4,
            "weight_decay": 1e-5,
            "batch_size": 16,
            "epochs": 100,
            "patience": 3,
            "max_rows": 480,
        }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = self.options.width
        self.project = nn.ModuleDict()
        for name in config.withheld:
            self.add_constant(name)
        for name, stream in config.streams.items():
            if not stream.is_text:
                projection = nn.Linear(stream.width, config.text_width)
                self.project[name] = nn.Sequential(Dropout(0.5), projection, nn.Tanh())
        self.encoder = LSTM(config.text_width, width // 2, bidirectional=True)
        self.fused_width = 5 * width // 2
        self.operator = None
        if config.fusion not in self.plain_fusions:
            self.operator = config.operator(width, width, self.fused_width)

    def fuse(self, queries: Tensor, context: Tensor) -> list[Tensor]:
        """The operator's output for the question, (rows, 1, width), and for the choices."""
        assert self.operator is not None
        chunk_size = accel.piece_size(context, cached=_CACHED_ROWS, otherwise=len(context))
        chunks = zip(queries.split(chunk_size), context.split(chunk_size), strict=True)
        fused = [self.operator(*chunk).split([1, queries.shape[1] - 1], 1) for chunk in chunks]
        return [torch.cat(parts) for parts in zip(*fused, strict=True)]

    def encode(self, batch: Batch) -> tuple[list[Encoded], dict[str, Encoded]]:
        """Return the question and its choices, and each stream's context."""
        assert batch.choices is not None
        names = self.config.stream_names
        inputs = [self.embed(batch.question), self.embed(batch.choices)]
        inputs += [self._embed_context(name, batch) for name in names]
        rows = torch.cat([x.rows for x in inputs])
        packing = Packing(np.concatenate([x.lengths for x in inputs]), rows.device)
        outputs, _ = self.encoder.run([packing.pack(rows)[:, None]], packing)
        encoded_rows = packing.join(outputs.squeeze(1)).split([len(x.rows) for x in inputs])
        packings = [Packing(x.lengths, rows.device) for x in inputs]
        encoded = list(zip(encoded_rows, packings, strict=True))
        return encoded[:2], dict(zip(names, encoded[2:], strict=True))

    def _embed_context(self, name: str, batch: Batch) -> Sequences:
        if name in self.config.withheld:
            return self.constant(name, np.ones_like(batch.question.lengths))
        context = batch.contexts[name]
        if name in self.project:
            return Sequences(self.project[name](context.rows), context.lengths)
        return self.embed(context)


class StreamScorer(nn.Module):
    """A BiLSTM over a stream's fused steps, max pooling, and one score for each candidate."""

    def __init__(self, input_width: int, options: ContextMatchingModel.Options) -> None:
        super().__init__()
        width = options.stream_width or options.width
        self.lstm = LSTM(input_width, width, bidirectional=True)
        self.score: nn.Module = nn.Linear(2 * width, 1)
        if options.hidden_scorer:
            self.score = nn.Sequential(
                nn.Linear(2 * width, 500), nn.ReLU(), Dropout(0.5), nn.Linear(500, 1)
            )

    def forward(self, terms: Sequence[InputTerm], packing: Packing) -> Tensor:
        outputs, _ = self.lstm.run(terms, packing)
        return self.score(packing.max(outputs)).squeeze(-1)
