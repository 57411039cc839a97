"""Pickles: TVQA's visual concepts, and EgoVQA's features. Each is read whole."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reelqa.store.feature import Feature
from reelqa.store.importer import ImportedClip, ImportOptions
from reelqa.store.layout import string_rows
from reelqa.store.legacy.common import (
    LegacyFormat,
    compute_tvqa_times,
    get_export_metadata,
    select_tvqa_rows,
    to_export_dtype,
)
from reelqa.util.errors import ReelqaError
from reelqa.util.pickles import load_restricted_pickle

_FEATURE_BY_NETWORK = {"vgg": "frames", "c3d": "motion"}


class _Python2Pickler(pickle._Pickler):
    """Writes what Python 2 and NumPy 1, and so the original loaders, can read."""

    def save_global(self, obj: Any, name: str | None = None) -> None:
        if getattr(obj, "__name__", "") == "_reconstruct":  # NumPy 2 moved it to numpy._core
            self.write(pickle.GLOBAL + b"numpy.core.multiarray\n_reconstruct\n")  # type: ignore[attr-defined]
        else:
            super().save_global(obj, name)  # type: ignore[misc]


def _read_concepts(path: Path, options: ImportOptions) -> Iterator[ImportedClip]:
    for name, frames in load_restricted_pickle(path).items():
        if isinstance(frames, str):
            raise ValueError(f"{name} has one string, not one for each frame")
        times = compute_tvqa_times(name, len(frames), options)
        yield ImportedClip("concepts", name, [{"times": times, **string_rows(frames)}])


def _write_concepts(path: Path, feature: Feature) -> None:
    concepts = {}
    for clip in feature.clips():
        frames = feature.values(clip)
        concepts[clip] = [frames[row] for row in select_tvqa_rows(feature, clip)]
    with path.open("wb") as file:
        pickle.dump(concepts, file, protocol=2)


def _read_egovqa(path: Path, options: ImportOptions) -> Iterator[ImportedClip]:
    for file in sorted(path.glob("[!.]*.pkl")) if path.is_dir() else [path]:
        network, _, name = file.stem.partition("_")
        if network not in _FEATURE_BY_NETWORK:
            raise ReelqaError(f"{file} is not named vgg_<recording>.pkl or c3d_<recording>.pkl")
        content = dict(load_restricted_pickle(file))
        values = np.asarray(content.pop("feat"))
        metadata = {key: _to_json(value) for key, value in content.items()}
        yield ImportedClip(
            _FEATURE_BY_NETWORK[network], name, [{"values": values}], metadata or None
        )


def _to_json(value: Any) -> list:
    return [value.tolist(), value.dtype.str] if isinstance(value, np.ndarray) else [value, None]


def _write_egovqa(directory: Path, *features: Feature) -> None:
    for network, feature in zip(_FEATURE_BY_NETWORK, features, strict=True):
        for clip in feature.clips():
            if "/" in clip:
                raise ReelqaError(f"the clip {clip!r} cannot be part of a file's name")
            metadata = (get_export_metadata(feature, clip) or {}).items()
            content = {
                key: np.array(value, dtype) if dtype else value for key, (value, dtype) in metadata
            }
            content["feat"] = to_export_dtype(feature, feature.values(clip))
            with (directory / f"{network}_{clip}.pkl").open("wb") as file:
                _Python2Pickler(file, protocol=2).dump(content)


CONCEPTS = LegacyFormat(
    ("concepts",), "strings", _read_concepts, _write_concepts, is_subsampled=True
)
EGOVQA = LegacyFormat(("frames", "motion"), "dense", _read_egovqa, _write_egovqa)
