"""The transformer's default size and training settings, chosen from the size of the data."""

import math
from typing import Any, NamedTuple

from reelqa.models.config import DataSummary

_WARMUP_SHARE = 0.08
_MAX_ROW_COUNT = 64
_MAX_GRID_VECTOR_COUNT = 784  # self-attention's cost grows with the square of their number
_MAX_ROW_ELEMENTS = 2**16  # reading and projecting wide rows dominates a step
_WORD_VECTORS = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_QUESTIONS_WITHOUT_WORD_VECTORS = 2_000  # so that a small job downloads nothing
_MAX_QUESTIONS_WITH_PROBE = 2_000
_PROBE_WEIGHT = 0.6


class Recipe(NamedTuple):
    batch_size: int
    epochs: int
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    label_smoothing: float = 0.1
    width: int = 128
    pair_buckets: int = 8192
    keep: str = "last"
    """On a small validation set, the best of many checkpoints is only the luckiest."""


# Each table is keyed by the maximum number of training questions.
_RECIPES = {
    150: Recipe(batch_size=8, epochs=30),
    500: Recipe(batch_size=16, epochs=24),
    2_000: Recipe(batch_size=32, epochs=24),
    15_000: Recipe(batch_size=64, epochs=12),
    50_000: Recipe(batch_size=128, epochs=5, learning_rate=6e-3),
    math.inf: Recipe(128, 8, learning_rate=2e-3, width=256, pair_buckets=32_768, keep="best"),
}
_OPEN_ANSWER_RECIPES = {
    50_000: Recipe(batch_size=128, epochs=5, weight_decay=0.3, width=256),
}
_MATCHING_RECIPES = {
    50_000: Recipe(batch_size=128, epochs=5, label_smoothing=0.05),
    math.inf: Recipe(batch_size=128, epochs=4, label_smoothing=0.05, pair_buckets=32_768),
}


def select_recipe(data: DataSummary) -> Recipe:
    recipes = _RECIPES
    if data.task == "word":
        recipes = recipes | _OPEN_ANSWER_RECIPES
    elif _has_text_to_match(data):
        recipes = recipes | _MATCHING_RECIPES
    return recipes[min(limit for limit in recipes if data.questions <= limit)]


def get_probe_weight(data: DataSummary) -> float:
    """Where choices are matched against text, the probe is slow and dilutes the matching reader."""
    is_small = data.questions <= _MAX_QUESTIONS_WITH_PROBE
    return _PROBE_WEIGHT if is_small and not _has_text_to_match(data) else 0.0


def get_training_defaults(data: DataSummary) -> dict[str, Any]:
    recipe = select_recipe(data)
    return {
        "optimizer": "adamw",
        "learning_rate": recipe.learning_rate,
        "weight_decay": recipe.weight_decay,
        "schedule": "cosine",
        "warmup_epochs": round(_WARMUP_SHARE * recipe.epochs, 2),
        "label_smoothing": recipe.label_smoothing,
        "batch_size": recipe.batch_size,
        "epochs": recipe.epochs,
        "patience": recipe.epochs,
        "keep": recipe.keep,
        "validate_every": max(data.questions, 25_600),
        "max_rows": _get_max_row_count(data),
        "unit_rows": False,
        "word_vectors": _WORD_VECTORS if _needs_word_vectors(data) else "none",
    }


def _get_max_row_count(data: DataSummary) -> int:
    limits = [_MAX_ROW_COUNT]
    for stream in data.streams.values():
        limits.append(_MAX_GRID_VECTOR_COUNT // stream.cells)
        if stream.kind == "rows":
            limits.append(_MAX_ROW_ELEMENTS // stream.width)
    return max(min(limits), 1)


def _has_text_to_match(data: DataSummary) -> bool:
    return data.task == "choice" and any(stream.is_text for stream in data.streams.values())


def _needs_word_vectors(data: DataSummary) -> bool:
    is_large = data.questions > _MAX_QUESTIONS_WITHOUT_WORD_VECTORS
    return is_large and (data.task == "word" or _has_text_to_match(data))
