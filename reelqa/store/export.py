"""Write a store's features as plain files, or in a layout that an older loader reads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from reelqa.store import array_export
from reelqa.store.feature import Feature
from reelqa.store.legacy import FORMATS, PlannedExport, plan_export
from reelqa.store.store import Store, find_missing_features
from reelqa.store.zarr_format import CorruptStoreError
from reelqa.util.errors import AbortedError, ReelqaError, format_truncated_list, get_by_name
from reelqa.util.outputs import write_output_directory, write_output_file

_ARRAY_WRITERS = {"npy": array_export.write_npy, "hdf5": array_export.write_hdf5}
_DIRECTORY_LAYOUTS = ("npy", "egovqa")


def export_features(
    store: Store,
    out: Path,
    layout: str,
    rename: Sequence[str] = (),
    keys: Mapping[str, str] | None = None,
    *,
    features: Sequence[str] = (),
) -> list[str]:
    """Write `out`, which must be new. Return a message for each thing that it omits.

    Args:
        rename: For a legacy layout, pairs such as frames=vit that say which features to read.
        keys: For the tgif layouts, each GIF's key.
        features: For npy and hdf5, the features to write. The default is all of them.
    """
    get_by_name(dict.fromkeys([*_ARRAY_WRITERS, *FORMATS]), layout, "layout")
    if layout in _ARRAY_WRITERS:
        if rename or keys:
            raise ReelqaError(f"{layout} takes --features, but not --rename or --annotations")
        selected = _select_features(store, features)
        plan = PlannedExport(selected, partial(_ARRAY_WRITERS[layout], features=selected), notes=[])
    else:
        if features:
            raise ReelqaError(f"{layout} has fixed features; choose others with --rename")
        plan = plan_export(store, layout, rename, keys)
    with _create_output(out, is_directory=layout in _DIRECTORY_LAYOUTS) as temporary:
        plan.write(temporary)
    return plan.notes + _summarize_notes(plan.features)


def _summarize_notes(features: Sequence[Feature]) -> list[str]:
    noted = set()
    for feature in features:
        noted |= {clip for clip in feature.clips() if feature.entry(clip).note}
    if not noted:
        return []
    return [
        f"{len(noted):,} clips have a note, which `reelqa info` shows: "
        f"{format_truncated_list(sorted(noted))}"
    ]


def _select_features(store: Store, names: Sequence[str]) -> list[Feature]:
    if not names:
        for name in find_missing_features(store.path):
            raise CorruptStoreError(store.path / name, "is missing")
        names = store.features()
    if not names:
        raise ReelqaError(f"{store.path} holds no features")
    return [store[name] for name in dict.fromkeys(names)]


@contextmanager
def _create_output(out: Path, *, is_directory: bool) -> Iterator[Path]:
    """An export can be the only copy of some features, so not even an earlier one is replaced."""
    if out.is_file() and out.stat().st_size:
        raise ReelqaError(f"{out} exists; name a new {'directory' if is_directory else 'file'}")
    try:
        with write_output_directory(out) if is_directory else write_output_file(out) as temporary:
            yield temporary
    except OSError as error:
        raise AbortedError(f"cannot write {out}: {error.strerror or error}") from error
