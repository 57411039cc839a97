"""Fully supervised GroundeR, as MCB's authors used it (Fukui et al., 2016)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.nn import functional

from reelqa.models.base import Model, Result
from reelqa.models.config import DataSummary, ModelConfig
from reelqa.models.factory import IncompatibleConfigError
from reelqa.models.image_base import (
    CandidateScorer,
    ImageModel,
    LSTMTextEncoder,
    create_xavier_linear,
)
from reelqa.models.packing import Packing
from reelqa.streams.batch import Batch
from reelqa.streams.kinds import Stream
from reelqa.tasks.base import PADDING_SCORE
from reelqa.util.errors import require_positive


class Grounding(ImageModel):
    """Selects the proposal that a phrase describes. Scores are (phrases, max proposals)."""

    @dataclass(frozen=True, kw_only=True)
    class Options(Model.Options):
        width: int = 500

        def __post_init__(self) -> None:
            require_positive(width=self.width)

    options: Options
    tasks = ("box",)
    stream_kinds = ("items",)
    sketch_width = 2048

    @classmethod
    def default_streams(
        cls, available: Mapping[str, Stream], options: Mapping[str, Any]
    ) -> tuple[str, ...]:
        return ("regions",)

    @classmethod
    def default_training(cls, data: DataSummary) -> dict[str, Any]:
        overrides = {"learning_rate": 1e-4, "patience": 10, "max_regions": 100, "unit_rows": False}
        return {**super().default_training(data), **overrides}

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        if config.withheld:
            raise IncompatibleConfigError("grounding needs its proposals, so it cannot be blind")
        if len(config.streams) != 1:
            raise IncompatibleConfigError("grounding reads one stream: the proposals")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = self.options.width
        (regions,) = config.streams.values()
        self.reader = LSTMTextEncoder(self.word_width, width, 1, 0)
        self.project = create_xavier_linear(regions.width, width)
        self.rank = CandidateScorer(config, (width, width), width, 1, dropout=0)

    def forward(self, batch: Batch) -> Result:
        (regions,) = batch.contexts.values()
        packing = Packing(regions.lengths, regions.rows.device)
        phrase = functional.normalize(self.reader(self.embed(batch.question)))
        proposals = packing.pad(functional.normalize(self.project(regions.rows)))
        scores = self.rank(phrase, proposals).squeeze(-1)
        return Result(scores.masked_fill(~packing.valid_mask, PADDING_SCORE))
