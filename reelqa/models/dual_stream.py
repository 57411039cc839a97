"""The dual-stream model of "Trying Bilinear Pooling in Video-QA" (Winterbottom et al., 2020)."""

from collections.abc import Mapping
from typing import Any

import torch

from reelqa import fusion
from reelqa.models.base import Result
from reelqa.models.config import DataSummary, ModelConfig
from reelqa.models.factory import IncompatibleConfigError
from reelqa.models.matching import (
    ContextMatchingModel,
    PaddedSequences,
    StreamScorer,
    match_context,
    select_speech_stream,
)
from reelqa.streams.batch import Batch
from reelqa.streams.kinds import Stream


class DualStream(ContextMatchingModel):
    """Fuses the video with the subtitles, after matching both with each query."""

    stream_kinds = ("rows", "cues")

    @classmethod
    def default_streams(
        cls, available: Mapping[str, Stream], options: Mapping[str, Any]
    ) -> tuple[str, ...]:
        return select_speech_stream(available), "frames"

    @classmethod
    def default_training(cls, data: DataSummary) -> dict[str, Any]:
        return {**super().default_training(data), "batch_size": 8}

    @classmethod
    def default_operator(cls, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        return fusion.paper_options(name, fusion.usual_hidden_dim(name, 1500))

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        kinds = {stream.kind for stream in config.streams.values()}
        if len(config.stream_names) != 2 or len(kinds) == 1:
            raise IncompatibleConfigError(
                "the dual-stream model needs both streams, one of cues and one of rows, "
                f"got {config.stream_names}"
            )

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.speech = select_speech_stream(config.streams) if config.streams else config.withheld[0]
        input_width = 4 * self.options.width if self.operator is None else 2 * self.fused_width
        self.scorer = StreamScorer(input_width, self.options)

    def forward(self, batch: Batch) -> Result:
        queries, contexts = self.encode(batch)
        speech = PaddedSequences.from_encoded(contexts.pop(self.speech), len(batch))
        ((joined, packing),) = contexts.values()
        video = packing.pad(joined)[:, None]
        video_terms = []
        speech_terms = []
        for encoded in queries:
            query = PaddedSequences.from_encoded(encoded, len(batch))
            in_video = match_context(video, query)
            in_speech = PaddedSequences(match_context(speech.rows, query), speech.valid)
            video_terms.append(packing.pack_padded(in_video))
            speech_terms.append(packing.pack_padded(match_context(in_video, in_speech)))
        if self.operator is None:
            terms = [video_terms[0], speech_terms[0], video_terms[1], speech_terms[1]]
        else:
            terms = self.fuse(torch.cat(video_terms, 1), torch.cat(speech_terms, 1))
        return Result(self.scorer(terms, packing))
