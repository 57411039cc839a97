"""Find a store's image-text rows, and compare texts with them."""

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from reelqa import accel
from reelqa.features.joint_text import JointText
from reelqa.features.weights import Checkpoint, Weights, fetch_weights
from reelqa.store import Feature, Store, open_store
from reelqa.store.locking import is_store
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location
from reelqa.util.progress import show_progress

DEFAULT_FEATURE = "frames"
_TEXT_BATCH_SIZE = 256


def is_joint_record(record: Mapping[str, Any]) -> bool:
    """Whether the feature with this record has one image-text vector for each frame."""
    settings = record["settings"]
    return "sampling" in settings and bool(settings.get("options", {}).get("joint_space"))


def is_too_sparse(feature: Feature, frame_count: int) -> bool:
    """Whether each clip has at most `frame_count` rows, which leaves nothing to select."""
    return feature.settings["sampling"].get("count", math.inf) <= frame_count


def find_joint_feature(
    store: Store | None, preferred_name: str = DEFAULT_FEATURE, frame_count: int = 0
) -> Feature | None:
    """Return image-text rows: dense enough for `frame_count` if possible, and `preferred_name`."""
    features = [store[name] for name in store.features()] if store else []
    return min(
        (feature for feature in features if is_joint_record(feature.record)),
        key=lambda feature: (is_too_sparse(feature, frame_count), feature.name != preferred_name),
        default=None,
    )


def choose_joint_feature_name(store: Store | None) -> str:
    """A name for new image-text rows that does not replace other `frames`."""
    return "frames-siglip" if store and DEFAULT_FEATURE in store else DEFAULT_FEATURE


def describe_missing_rows(path: Location | None, clips: Sequence[object] = ()) -> str:
    """Say that the store at `path` has no image-text rows, with the command that makes them."""
    store = open_store(path) if path and is_store(path) else None
    words = ["reelqa", "extract", *(clips or ["CLIPS"]), "--store", path or "STORE"]
    words += ["--recipe", "modern", "--features", DEFAULT_FEATURE]
    if (name := choose_joint_feature_name(store)) != DEFAULT_FEATURE:
        words += ["--rename", f"{DEFAULT_FEATURE}={name}"]
    problem = f"{path} has no image-text rows" if path else "--store must name image-text rows"
    return f"{problem}; make them with `{shlex.join(map(str, words))}`"


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return float32 vectors of unit length."""
    vectors = vectors.astype(np.float32)
    norms = np.sqrt(np.einsum("...i,...i", vectors, vectors))
    vectors /= np.maximum(norms, 1e-12)[..., None]
    return vectors


class QueryEncoder:
    """The text encoder of the checkpoint that made a feature. It is loaded on first use."""

    def __init__(self, record: Mapping[str, Any], moved_weights: str | None = None) -> None:
        self._recorded = Weights(**record["provenance"]["weights"])
        self._moved_weights = moved_weights
        self._vectors: dict[str, np.ndarray] = {}

    @cached_property
    def _network(self) -> JointText:
        recorded = self._recorded
        source = recorded.path if Path(recorded.path).exists() else recorded.source
        checkpoint = Checkpoint(self._moved_weights or source, parts=("images", "tokenizer"))
        revision = "" if self._moved_weights else recorded.revision
        weights = fetch_weights(checkpoint, "--weights", revision)
        if weights.sha256 != recorded.sha256:
            raise ReelqaError(
                f"{weights.path} is not the checkpoint that made the image-text rows, which was "
                f"{recorded.source}; name that with --weights"
            )
        return JointText(Path(weights.path), joint_space=weights.sha256)

    @property
    def max_token_count(self) -> int:
        return self._network.max_tokens

    def count_tokens(self, text: str) -> int:
        network = self._network
        return len(network.tokenizer(network.normalize_text(text), verbose=False)["input_ids"])

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, width) unit vectors. A text over `max_token_count` is the mean of its chunks."""
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._vectors]
        chunks_by_text = {text: self._split_text(text) for text in new_texts}
        self._embed_chunks(chunk for chunks in chunks_by_text.values() for chunk in chunks)
        for text, chunks in chunks_by_text.items():
            mean = np.mean([self._vectors[chunk] for chunk in chunks], 0)
            self._vectors[text] = normalize_vectors(mean)
        return np.stack([self._vectors[text] for text in texts])

    def _split_text(self, text: str) -> list[str]:
        """Halve `text` until each chunk fits, at a space if it has one."""
        if len(text) < 2 or self.count_tokens(text) <= self.max_token_count:
            return [text]
        middle = len(text) // 2
        space_index = text.rfind(" ", 0, middle + 1)
        index = space_index if space_index > middle // 2 else middle
        return self._split_text(text[:index]) + self._split_text(text[index:])

    def _embed_chunks(self, chunks: Iterable[str]) -> None:
        pending = [chunk for chunk in dict.fromkeys(chunks) if chunk not in self._vectors]
        is_long = len(pending) > _TEXT_BATCH_SIZE
        with accel.tuned_process(), show_progress("Embedding", "texts", is_long) as update:
            for start in range(0, len(pending), _TEXT_BATCH_SIZE):
                batch = pending[start : start + _TEXT_BATCH_SIZE]
                vectors = normalize_vectors(self._network.compute(batch)["joint"][:, 0])
                self._vectors.update(zip(batch, vectors, strict=True))
                count = start + len(batch)
                update(count / len(pending), count, f"{count:,} of {len(pending):,}")
