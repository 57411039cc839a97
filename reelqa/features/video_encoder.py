"""`motion` from a transformers video encoder, such as VideoMAE or V-JEPA 2."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reelqa.features.deferred import pretrained, runtime, torch, transformers
from reelqa.features.extractor import Resolved, TorchExtractor, Window
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.store import Layout
from reelqa.util.errors import require_positive

_KIND = "a video encoder"


class VideoEncoder(TorchExtractor):
    """A row is the mean of the last layer's tokens, on the source frames around the row."""

    source = "windows"
    outputs = ("motion",)
    checkpoint = Checkpoint("facebook/vjepa2-vitl-fpc64-256", parts=("video",))

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return "model_type" in config

    @classmethod
    def resolve(cls, *, weights: str | None = None, stride: int = 1) -> Resolved:
        """A window takes every `stride`th source frame."""
        require_positive(stride=stride)
        fetched = fetch_weights(cls.checkpoint_named(weights), "--motion-weights")
        return Resolved(fetched, {"stride": stride})

    def __init__(self, weights: Path, *, stride: int = 1) -> None:
        super().__init__()
        config = pretrained.load_pretrained(transformers.AutoConfig, weights)
        frame_count = getattr(config, "num_frames", None) or getattr(
            config, "frames_per_clip", None
        )
        if not frame_count:
            raise pretrained.create_model_kind_error(weights, config, _KIND)
        length = frame_count * stride
        self.window = Window(length // 2, length - length // 2, stride=stride)
        self.details = {"window": vars(self.window)}
        self.batch_rows = 16 if self.device.type == "cuda" else 1
        self.network = pretrained.load_model(transformers.AutoModel, weights).to(self.device)
        has_predictor = pretrained.accepts_argument(self.network.forward, "skip_predictor")
        self.arguments = {"skip_predictor": True} if has_predictor else {}
        with pretrained.wrap_model_kind_errors(weights, self.network, _KIND):
            self.processor = _load_processor(weights, config)
            black_frame = self.prepare(np.zeros((48, 64, 3), np.uint8))
            width = self.compute([[black_frame] * frame_count])["motion"].shape[1]
        self.layouts = {"motion": Layout.dense(width)}

    def prepare(self, rgb: np.ndarray) -> torch.Tensor:
        """Return (3, height, width). Windows overlap, so each frame is preprocessed separately."""
        (pixels,) = self.processor([rgb], return_tensors="pt").values()
        return pixels[0, 0]

    def _forward(self, windows: Sequence[Sequence[torch.Tensor]]) -> dict[str, torch.Tensor]:
        videos = runtime.stack_windows(self.device, windows)
        return {"motion": self.network(videos, **self.arguments).last_hidden_state.mean(1)}


def _load_processor(directory: Path, config: Any) -> Any:
    """Older models, such as TimeSformer, use an image processor for videos."""
    if type(config) not in transformers.VIDEO_PROCESSOR_MAPPING:
        return pretrained.load_pretrained(transformers.AutoImageProcessor, directory)
    return pretrained.load_pretrained(
        transformers.AutoVideoProcessor, directory, do_sample_frames=False
    )
