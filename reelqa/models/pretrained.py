"""The options and defaults of a pretrained image-text-to-text model that LoRA fine-tunes."""

import math
from dataclasses import dataclass
from typing import Any

from reelqa.models.base import Model
from reelqa.models.config import DataSummary
from reelqa.util.errors import ReelqaError, require_positive

_REFERENCE_HIDDEN_SIZE = 576
_REFERENCE_LEARNING_RATE = 6e-4
"""For SmolVLM2-256M. Scaled by the root of the width, it is the usual 2e-4 for a 7B model."""
_MIN_STEP_COUNT = 300
_MAX_EPOCHS = 10
_LARGE_QUESTION_COUNT = 100_000


@dataclass(frozen=True, kw_only=True)
class FineTuningSummary(DataSummary):
    hidden_size: int
    """The width of the language model."""
    input_defaults: dict[str, Any]
    """The defaults of the options that define the prompt, such as `frame_count` and `speech`."""


class PretrainedModel(Model):
    """What `MODELS` gives for a hub name or a directory. transformers builds the network."""

    @dataclass(frozen=True, kw_only=True)
    class Options(Model.Options):
        lora_rank: int = 16
        lora_alpha: int = 32
        """An update is scaled by lora_alpha / lora_rank, so one learning rate suits every rank."""
        lora_dropout: float = 0.0
        shuffle_choices: bool = True
        """Draw a new order for a question's choices in every epoch."""
        pack_tokens: int = 1024
        """The maximum number of question and answer tokens that share one prefix."""

        def __post_init__(self) -> None:
            require_positive(
                lora_rank=self.lora_rank, lora_alpha=self.lora_alpha, pack_tokens=self.pack_tokens
            )
            if not 0 <= self.lora_dropout < 1:
                raise ReelqaError(f"lora_dropout must be in [0, 1), got {self.lora_dropout}")

    tasks = ("choice", "word", "count")
    takes_operators = False

    @classmethod
    def default_training(cls, data: DataSummary) -> dict[str, Any]:
        assert isinstance(data, FineTuningSummary)
        is_large = data.questions >= _LARGE_QUESTION_COUNT
        batch_size = 128 if is_large else 64 if data.questions >= 8000 else 32
        epochs = math.ceil(_MIN_STEP_COUNT * batch_size / data.questions)
        epochs = 1 if is_large else min(max(epochs, 2), _MAX_EPOCHS)
        width_ratio = min(1, _REFERENCE_HIDDEN_SIZE / data.hidden_size)
        stream_options = ("max_rows", "max_regions", "max_tokens", "thinning", "unit_rows")
        return {
            **dict.fromkeys((*stream_options, "word_vectors")),
            **data.input_defaults,
            "batch_size": batch_size,
            "epochs": epochs,
            "patience": _MAX_EPOCHS,  # the learning rate decays, so the last epochs matter most
            "learning_rate": round(_REFERENCE_LEARNING_RATE * math.sqrt(width_ratio), 5),
            "schedule": "cosine",
            "warmup_epochs": epochs / 10,
            "weight_decay": 0.0,
            "clip_norm": 1.0,
        }
