"""The TVQA baseline (Lei et al., 2018)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from reelqa import fusion
from reelqa.models.base import Result
from reelqa.models.config import ModelConfig
from reelqa.models.matching import (
    ContextMatchingModel,
    PaddedSequences,
    StreamScorer,
    compute_attention_weights,
    select_speech_stream,
)
from reelqa.models.packed_lstm import InputTerm
from reelqa.models.packing import Mixture
from reelqa.streams.batch import Batch
from reelqa.streams.kinds import Stream
from reelqa.util.errors import ReelqaError


class TVQA(ContextMatchingModel):
    """Each stream scores the choices on its own, and the scores are summed."""

    @dataclass(frozen=True, kw_only=True)
    class Options(ContextMatchingModel.Options):
        dcca_weight: float = 0.1
        """With dcca, the weight of the correlation loss; 0 trains on the answers alone."""

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.dcca_weight < 0:
                raise ReelqaError(f"dcca_weight cannot be negative, got {self.dcca_weight}")

    options: Options
    plain_fusions = ("concat", "no-question", "dcca")

    @classmethod
    def default_streams(
        cls, available: Mapping[str, Stream], options: Mapping[str, Any]
    ) -> tuple[str, ...]:
        standard_names = (select_speech_stream(available), "concepts", "frames")
        present = tuple(name for name in standard_names if name in available)
        return present or super().default_streams(available, options) or standard_names

    @classmethod
    def default_operator(cls, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        return fusion.paper_options(name, fusion.usual_hidden_dim(name, 1600))

    @classmethod
    def mixes_questions(cls, fusion: str) -> bool:
        return fusion == "dcca"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = self.options.width
        input_width = 5 * width if self.operator is None else 2 * self.fused_width
        names = config.stream_names
        self.scorers = nn.ModuleDict(
            {name: StreamScorer(input_width, self.options) for name in names}
        )
        self.dcca = nn.ModuleDict()
        if config.fusion == "dcca":
            self.dcca.update({name: fusion.DeepCCA(width, width, width) for name in names})

    def forward(self, batch: Batch) -> Result:
        queries, contexts = self.encode(batch)
        padded_queries = [PaddedSequences.from_encoded(query, len(batch)) for query in queries]
        votes = {}
        penalties: list[Tensor] = []
        for name, (joined, packing) in contexts.items():
            padded = packing.pad(joined)[:, None]
            question, choices = (
                packing.mix(compute_attention_weights(padded, padded_query), *query)
                for padded_query, query in zip(padded_queries, queries, strict=True)
            )
            context = packing.pack(joined)[:, None]
            terms = self._build_scorer_input(name, context, question, choices, penalties)
            votes[name] = self.scorers[name](terms, packing)
        penalty = self.options.dcca_weight * sum(penalties) / max(1, len(penalties))
        return Result(torch.stack(list(votes.values())).sum(0), votes, penalty)

    def _build_scorer_input(
        self, name: str, c: Tensor, question: Mixture, choices: Mixture, penalties: list[Tensor]
    ) -> Sequence[InputTerm]:
        """Combine the context `c` with the question and choices that each of its steps matched.

        Each term is (rows, 1 or choices, width). Any correlation loss is appended to `penalties`.
        """
        q = question.compute_values()
        a = choices.compute_values()
        if self.operator is not None:
            return self.fuse(torch.cat([q, a], 1), c)
        if self.config.fusion == "no-question":
            product = a * c
            total = a + c
            return [c, choices, product, total, product * total]
        if name in self.dcca:
            q, c = self.dcca[name](q, c)
            if self.training and self.options.dcca_weight:
                penalties.append(fusion.cca_loss(q[:, 0], c[:, 0]) / self.options.width)
            return [c, choices, q, a * c, q * c]
        return [c, choices, question, a * c, q * c]
