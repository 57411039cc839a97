"""`bert`: per-token embeddings from the last layer of any transformers text encoder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from reelqa.features.deferred import pretrained, runtime, torch, transformers
from reelqa.features.extractor import Resolved, TorchExtractor
from reelqa.features.hub import get_checkpoint_name
from reelqa.features.joint_text import resolve_text_encoder
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.store import Layout
from reelqa.util.errors import ReelqaError, require_positive

_PADDING_ID = -1
_MIN_FILL = 0.8  # minimum length of a text, relative to the longest in its batch


class TokenEncoder(TorchExtractor):
    source = "text"
    outputs = ("bert",)
    checkpoint = Checkpoint(
        "google-bert/bert-base-uncased", licence="Apache-2.0", parts=("tokenizer",)
    )
    published: ClassVar = {"bert": checkpoint}
    implied: ClassVar = {"lowercase": False}

    @classmethod
    def resolve(cls, *, weights: str | None = None, max_tokens: int = 300) -> Resolved:
        """Texts are truncated to `max_tokens`, or to the model's limit if that is lower."""
        require_positive(max_tokens=max_tokens)
        fetched = fetch_weights(cls.checkpoint_named(weights), "--bert-weights")
        return resolve_text_encoder(fetched, {"max_tokens": max_tokens})

    def __init__(self, weights: Path, *, max_tokens: int, lowercase: bool = False) -> None:
        super().__init__()
        self.lowercase = lowercase
        self.batch_tokens = 32_768 if self.device.type == "cuda" else 768
        self.tokenizer = pretrained.load_tokenizer(weights)
        network = pretrained.load_model(transformers.AutoModel, weights)
        if network.config.is_encoder_decoder:
            name = get_checkpoint_name(weights)
            raise ReelqaError(f"{name} has a decoder; --bert-weights requires an encoder")
        if pretrained.has_joint_space(network):
            network = network.text_model
        self.network = network.to(self.device)
        model_limit = pretrained.get_max_token_count(self.tokenizer, network.config)
        self.max_tokens = min(max_tokens, model_limit)

        # In some encoders, such as ConvBERT and FNet, padding affects the other tokens.
        ids = self.tokenizer("a short text")["input_ids"]
        fft_detector = runtime.FftDetector()
        with pretrained.wrap_model_kind_errors(weights, network, "a text encoder"), fft_detector:
            unpadded = self._forward(torch.tensor([ids]))["tokens"][0]
            padded = self._forward(torch.tensor([ids + [_PADDING_ID] * 3]))["tokens"][0]
        if fft_detector.has_fft:  # in float16, cuFFT supports only power-of-two sizes
            self.run.half = False
        ignores_padding = (unpadded - padded[: len(ids)]).norm() < 1e-3 * unpadded.norm()
        self.min_fill = _MIN_FILL if ignores_padding else 1
        self.layouts = {"bert": Layout.dense(unpadded.shape[1], timed=False)}

    def compute(self, texts: Sequence[str]) -> dict[str, list[np.ndarray]]:
        """Return (tokens, width) rows for each text, including the start and end tokens."""
        if self.lowercase:
            texts = [text.lower() for text in texts]
        ids = self.tokenizer(list(texts), truncation=True, max_length=self.max_tokens)["input_ids"]
        rows = {}
        for batch in self._group_by_length(ids):
            length = len(ids[batch[0]])
            padded = [ids[index] + [_PADDING_ID] * (length - len(ids[index])) for index in batch]
            encoded = self.run(self._forward, torch.tensor(padded))["tokens"]
            for index, tokens in zip(batch, encoded, strict=True):
                rows[index] = tokens[: len(ids[index])]
        return {"bert": [rows[index] for index in range(len(texts))]}

    def _group_by_length(self, ids: Sequence[Sequence[int]]) -> Iterator[list[int]]:
        """Yield batches of indices of texts with similar lengths, longest first."""
        remaining = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        while remaining:
            max_length = len(ids[remaining[0]])
            candidates = remaining[: max(1, self.batch_tokens // max_length)]
            batch = [index for index in candidates if len(ids[index]) >= self.min_fill * max_length]
            del remaining[: len(batch)]
            yield batch

    def _forward(self, padded: torch.Tensor) -> dict[str, torch.Tensor]:
        padded = padded.to(self.device, non_blocking=True)
        mask = (padded != _PADDING_ID).long()
        return {"tokens": self.network(padded.clamp_min(0), attention_mask=mask).last_hidden_state}
