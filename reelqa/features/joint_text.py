"""`joint`: one vector for each answer, in an image-text model's joint space."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from reelqa.features.deferred import pretrained, torch, transformers
from reelqa.features.extractor import Resolved, TorchExtractor
from reelqa.features.hub import read_config
from reelqa.features.image_encoder import SIGLIP
from reelqa.features.weights import Checkpoint, Weights, fetch_weights, is_joint
from reelqa.store import Layout
from reelqa.util.errors import ReelqaError

_KIND = "an image-text model such as SigLIP or CLIP"


def needs_lowercase(weights: Path) -> bool:
    """Whether the checkpoint was trained on lowercase text, but has a case-sensitive tokenizer.

    This is true of SigLIP 2, whose fixed-resolution configs differ from SigLIP only in tokenizer.
    """
    if not read_config(weights / "config.json").get("model_type", "").startswith("siglip"):
        return False
    tokenizer_file = weights / "tokenizer_config.json"
    tokenizer_config = read_config(tokenizer_file) if tokenizer_file.exists() else {}
    return tokenizer_config.get("tokenizer_class") != "SiglipTokenizer"


def resolve_text_encoder(weights: Weights, settings: Mapping[str, Any]) -> Resolved:
    """Add `lowercase` to `settings` if the checkpoint needs it."""
    if not needs_lowercase(Path(weights.path)):
        return Resolved(weights, settings)
    return Resolved(weights, {**settings, "lowercase": True}, legacy_settings=settings)


class JointText(TorchExtractor):
    source = "text"
    reads = "phrases"
    implied: ClassVar = {"lowercase": False}
    outputs = ("joint",)
    checkpoint = Checkpoint(SIGLIP, licence="Apache-2.0", parts=("tokenizer",))

    @classmethod
    def resolve(cls, *, weights: str | None = None) -> Resolved:
        fetched = fetch_weights(cls.checkpoint_named(weights), "--joint-weights")
        if not is_joint(fetched.read_config()):
            raise ReelqaError(f"{fetched.source} is not {_KIND}; see --joint-weights")
        return resolve_text_encoder(fetched, {"joint_space": fetched.sha256})

    def __init__(self, weights: Path, *, joint_space: str, lowercase: bool | None = None) -> None:
        """`lowercase` defaults to what the checkpoint needs."""
        self.lowercase = needs_lowercase(weights) if lowercase is None else lowercase
        super().__init__()
        self.run.max_batch_size = 1024 if self.device.type == "cuda" else 16
        self.tokenizer = pretrained.load_tokenizer(weights)
        network = pretrained.load_model(transformers.AutoModel, weights)
        if not pretrained.has_joint_space(network):
            raise pretrained.create_model_kind_error(weights, network.config, _KIND)
        network.vision_model = None
        self.network = network.to(self.device)
        self.details = pretrained.describe_joint_space(network, joint_space)
        self.max_tokens = pretrained.get_max_token_count(self.tokenizer, network.config.text_config)

        # SigLIP was trained on texts padded to the maximum length, and pools the last position.
        with pretrained.wrap_model_kind_errors(weights, network, _KIND):
            unpadded = self._encode(["a short text"], "longest")
            padded = self._encode(["a short text"], "max_length")
        ignores_padding = (unpadded - padded).norm() < 1e-3 * padded.norm()
        self.padding = "longest" if ignores_padding else "max_length"
        self.layouts = {"joint": Layout.dense(padded.shape[1], timed=False)}

    def normalize_text(self, text: str) -> str:
        """Return `text` as the tokenizer receives it."""
        # Answers such as tape_dispenser would otherwise be read as one unknown word.
        spaced = text.replace("_", " ")
        return spaced.lower() if self.lowercase else spaced

    def _forward(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        """Return unnormalised (texts, 1, width) embeddings."""
        return {"joint": self._encode(texts, self.padding)[:, None]}

    def _encode(self, texts: Sequence[str], padding: str) -> torch.Tensor:
        tokens = self.tokenizer(
            [self.normalize_text(text) for text in texts],
            padding=padding,
            truncation=True,
            max_length=self.max_tokens,
            return_tensors="pt",
        )
        tokens = tokens.to(self.device, non_blocking=True)
        return self.network.get_text_features(**tokens).pooler_output
