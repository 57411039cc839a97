"""MCB's model for questions about still images (Fukui et al., 2016)."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reelqa.fusion.layers import Dropout
from reelqa.models.base import Model, Result
from reelqa.models.config import DataSummary, ModelConfig
from reelqa.models.factory import IncompatibleConfigError
from reelqa.models.image_base import (
    CandidateScorer,
    ImageModel,
    LSTMTextEncoder,
    NormalizedFusion,
    create_xavier_linear,
)
from reelqa.streams.batch import Batch
from reelqa.streams.kinds import Stream
from reelqa.util.errors import ReelqaError, require_positive

_HIDDEN_WIDTH = 512


class ImageQA(ImageModel):
    @dataclass(frozen=True, kw_only=True)
    class Options(Model.Options):
        width: int = 1024
        glimpses: int = 2
        """Attention maps over a grid. With 0 the model reads one pooled vector."""

        def __post_init__(self) -> None:
            require_positive(width=self.width)
            if self.glimpses < 0:
                raise ReelqaError(f"glimpses cannot be negative, got {self.glimpses}")

    options: Options
    tasks = ("choice", "word")
    stream_kinds = ("grid", "rows")
    class_tables = ("out.weight", "out.bias")
    sketch_width = 16_000

    @classmethod
    def default_streams(
        cls, available: Mapping[str, Stream], options: Mapping[str, Any]
    ) -> tuple[str, ...]:
        return ("frames",) if options.get("glimpses") == 0 else ("grid",)

    @classmethod
    def default_options(cls, data: DataSummary) -> dict[str, Any]:
        has_pooled_rows = any(stream.kind == "rows" for stream in data.streams.values())
        return {"glimpses": 0} if has_pooled_rows else {}

    @classmethod
    def default_training(cls, data: DataSummary) -> dict[str, Any]:
        return {**super().default_training(data), "learning_rate": 7e-4, "patience": 8}

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        required_kind = "grid" if cls.Options(**config.options).glimpses else "rows"
        kinds = {stream.kind for stream in config.streams.values()}
        if len(config.stream_names) != 1 or not kinds <= {required_kind}:
            raise IncompatibleConfigError(
                "image-qa reads the grid with --glimpses 1 or more, or frames with 0"
            )

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = self.options.width
        question_width = 2 * width  # the reader gives the last states of its two layers
        (self.stream,) = config.stream_names
        if config.withheld:
            self.add_constant(self.stream)
            cell_width = config.text_width
            glimpses = 0
        else:
            cell_width = config.streams[self.stream].width
            glimpses = self.options.glimpses
        self.reader = LSTMTextEncoder(self.word_width, width, 2, 0.3)
        self.attention = None
        if glimpses:
            dims = question_width, cell_width
            self.attention = CandidateScorer(config, dims, _HIDDEN_WIDTH, glimpses)
        self.join = NormalizedFusion(config, question_width, cell_width * max(1, glimpses))
        self.dropout = Dropout(0.1)
        output_width = question_width if config.task == "choice" else config.classes
        self.out = create_xavier_linear(self.join.width, output_width)
        if config.task == "choice":
            self.choice_embedding = copy.deepcopy(self.embedding)
            self.choice_reader = LSTMTextEncoder(self.word_width, width, 2, 0.3)
            self.choose = CandidateScorer(
                config, (question_width, question_width), _HIDDEN_WIDTH, 1
            )

    def forward(self, batch: Batch) -> Result:
        question = self.reader(self.embed(batch.question))
        if self.config.withheld:
            context = self.constant(self.stream, np.ones(len(batch), np.int64))
        else:
            context = batch.contexts[self.stream]
        cells = context.rows.unflatten(0, (len(batch), -1))  # all images have one cell count
        weights = None
        if self.attention:
            weights = self.attention(question, cells).softmax(1).mT  # (questions, glimpses, cells)
            cells = weights @ cells
        joint = self.join(question, cells.flatten(1))
        if batch.choices is None:
            return Result(self.out(self.dropout(joint)), attention=weights)
        choices = self.choice_reader(self.embed(batch.choices, self.choice_embedding))
        scores = self.choose(self.out(joint).relu(), choices.unflatten(0, (len(batch), -1)))
        return Result(scores.squeeze(-1), attention=weights)
