"""The layers shared by MCB's models (Fukui et al., 2016): text encoder, fusion and scorer."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from reelqa import accel
from reelqa.fusion import CompactBilinear, default_options, usual_hidden_dim
from reelqa.fusion.layers import Dropout, apply_signed_root_norm, broadcast_batch_shape
from reelqa.models.base import Model
from reelqa.models.config import DataSummary, ModelConfig
from reelqa.models.packed_lstm import LSTM
from reelqa.models.packing import Packing
from reelqa.streams.batch import Sequences
from reelqa.util.errors import ReelqaError
from reelqa.util.files import normalize_json

_PLAIN_FUSIONS = ("concat", "sum", "product")
_CACHED_ELEMENTS = 2**24


def create_xavier_linear(in_dim: int, out_dim: int) -> nn.Linear:
    layer = nn.Linear(in_dim, out_dim)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class NormalizedFusion(nn.Module):
    """Fuses two inputs, then takes signed roots and scales to length 1. MCB has no output layer."""

    def __init__(self, config: ModelConfig, x_dim: int, y_dim: int) -> None:
        super().__init__()
        self.kind = config.fusion
        self.width = x_dim
        self.operator: nn.Module = nn.Identity()
        if self.kind == "mcb":
            self.width = config.fusion_options["hidden_dim"]
            self.operator = CompactBilinear((x_dim, y_dim), self.width)
        elif self.kind not in _PLAIN_FUSIONS:
            self.operator = config.operator(x_dim, y_dim, self.width)
        elif self.kind == "concat":
            self.width += y_dim
        elif x_dim != y_dim:
            self.operator = create_xavier_linear(y_dim, x_dim)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if self.kind not in _PLAIN_FUSIONS:
            z = self.operator(x, y)
        elif self.kind == "concat":
            z = torch.cat([part.expand(*broadcast_batch_shape(x, y), -1) for part in (x, y)], -1)
        else:
            z = x + self.operator(y) if self.kind == "sum" else x * self.operator(y)
        return apply_signed_root_norm(z)


class CandidateScorer(nn.Module):
    """Scores each of a question's (questions, items, width) by fusing it with a query."""

    def __init__(
        self,
        config: ModelConfig,
        dims: tuple[int, int],
        hidden: int,
        outputs: int,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.join = NormalizedFusion(config, *dims)
        self.dropout = Dropout(dropout)
        self.hidden = create_xavier_linear(self.join.width, hidden)
        self.score = create_xavier_linear(hidden, outputs)

    def forward(self, query: Tensor, items: Tensor) -> Tensor:
        # The fused items are large. On a CPU, chunks of questions keep temporaries in the cache.
        cached_count = max(1, _CACHED_ELEMENTS // (items.shape[1] * self.join.width))
        chunk_size = accel.piece_size(items, cached=cached_count, otherwise=len(items))
        chunks = zip(query[:, None].split(chunk_size), items.split(chunk_size), strict=True)
        hidden = torch.cat([self.hidden(self.dropout(self.join(*chunk))) for chunk in chunks])
        return self.score(hidden.relu())


class LSTMTextEncoder(nn.Module):
    """Stacked LSTMs over a text. Returns the concatenated last state of each layer."""

    def __init__(self, in_dim: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            LSTM(width if layer else in_dim, width) for layer in range(layers)
        )
        self.dropout = Dropout(dropout)
        for name, parameter in self.layers.named_parameters():
            bound = 0 if "bias" in name else 0.08
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, text: Sequences) -> Tensor:
        packing = Packing(text.lengths, text.rows.device)
        last_states = []
        x = packing.pack(text.rows)[:, None]
        for layer in self.layers:
            assert isinstance(layer, LSTM)
            x = self.dropout(layer.run([x], packing)[0])
            last_states.append(packing.select_last_step(x).squeeze(1))
        return torch.cat(last_states, -1)


class ImageModel(Model):
    """A learned embedding and its tanh, followed by a fixed GloVe vector if there is one."""

    plain_fusions = _PLAIN_FUSIONS
    stills_only = True
    keeps_last_tokens = True
    word_tables = ("embedding.weight", "choice_embedding.weight", "glove")
    sketch_width: ClassVar[int]
    """The output width of MCB in the paper."""
    glove: Tensor | None

    @classmethod
    def default_training(cls, data: DataSummary) -> dict[str, Any]:
        return {
            "optimizer": "adam",
            "weight_decay": 0.0,
            "batch_size": 64,
            "epochs": 100,
            "validate_every": 320_000,
            "max_rows": 35,
            "max_tokens": 15,
        }

    @classmethod
    def default_operator(cls, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        hidden_dim = cls.sketch_width if name == "mcb" else usual_hidden_dim(name, 1600)
        return {"hidden_dim": hidden_dim} if hidden_dim else {}

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        if config.fusion == "mcb":
            defaults = default_options("mcb")
            for name, value in config.fusion_options.items():
                if name != "hidden_dim" and normalize_json(value) != normalize_json(defaults[name]):
                    raise ReelqaError(f"this model uses MCB's bare sketch, which has no {name}")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        table = torch.zeros(config.vocabulary_size, config.text_width) if config.glove else None
        self.register_buffer("glove", table)
        self.word_width = config.text_width * (1 + config.glove)
        if self.embedding:
            nn.init.uniform_(self.embedding.weight, -0.08, 0.08)

    def glove_table(self) -> Tensor:
        assert self.glove is not None
        return self.glove

    def embed(self, text: Sequences, embedding: nn.Embedding | None = None) -> Sequences:
        embedding = embedding or self.embedding
        if embedding is None:
            return text
        glove_vectors = [] if self.glove is None else [self.glove[text.rows]]
        return Sequences(torch.cat([embedding(text.rows).tanh(), *glove_vectors], -1), text.lengths)
