"""Import one array for each clip from .npy files or HDF5, written by another tool or an export."""

import json
import logging
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from tokenize import TokenError
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from reelqa.store.array_export import get_group_name, list_exported_arrays
from reelqa.store.feature import BLOCK_BYTES, hash_settings
from reelqa.store.importer import ImportCounts, ImportedClip, Importer, ImportOptions, require_paths
from reelqa.store.layout import Column, Layout, Rows, string_rows
from reelqa.store.store import renamed
from reelqa.util.errors import ClipError, ReelqaError, get_by_name, require_positive
from reelqa.util.file_names import CLIP_EXTENSION
from reelqa.util.object_storage import Location
from reelqa.util.progress import show_progress

logger = logging.getLogger(__name__)

_DEFAULT_FEATURE = "frames"
Array: TypeAlias = np.ndarray | h5py.Dataset

_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, OverflowError, SyntaxError, TokenError)
"""What NumPy and h5py raise for a corrupt array. NumPy parses a header as Python source."""


class ArrayReference(NamedTuple):
    location: str
    """The file, or the file and dataset, for error messages."""
    opener: Callable[[], Array]

    def open(self) -> Array:
        """Open the array without reading its values."""
        try:
            return self.opener()
        except _READ_ERRORS as error:
            raise ClipError(f"{self.location} cannot be read as an array: {error}") from error


class ArrayCollection(NamedTuple):
    arrays: Mapping[str, ArrayReference]
    """By relative path, without `.npy`."""
    export_records: Mapping[str, Mapping[str, Any]]
    """The metadata of each feature, if `reelqa export` wrote the collection."""


@contextmanager
def open_npy(path: Path) -> Iterator[ArrayCollection]:
    """`path` is a directory, one feature's directory in an export, or a single file."""
    if not path.is_dir():
        yield ArrayCollection({path.stem: _create_npy_reference(path)}, {})
    elif records := _load_records([Path(f"{path.resolve()}.json")]):
        root = path.resolve().parent
        (name,) = records
        directories = [root / name, *root.glob(f"{name}.*")]
        yield ArrayCollection(_list_npy(directories, root), records)
    else:
        yield ArrayCollection(_list_npy([path], path), _load_records(sorted(path.glob("*.json"))))


@contextmanager
def open_hdf5(path: Path) -> Iterator[ArrayCollection]:
    try:
        file = h5py.File(path)
    except OSError as error:
        raise ReelqaError(f"{path} cannot be read as hdf5: {error}") from error
    with file:
        try:
            collection = _list_hdf5(file, path)
        except (*_READ_ERRORS, RuntimeError) as error:
            raise ReelqaError(f"{path} cannot be read as hdf5: {error}") from error
        yield collection


def _list_npy(directories: list[Path], root: Path) -> dict[str, ArrayReference]:
    files = (file for directory in directories for file in directory.rglob("*.[nN][pP][yY]"))
    return {
        file.relative_to(root).as_posix()[: -len(".npy")]: _create_npy_reference(file)
        for file in sorted(files)
        if not file.is_dir() and not file.name.startswith("._")  # macOS resource forks
    }


def _create_npy_reference(file: Path) -> ArrayReference:
    # A memory map never unpickles, so an object array cannot run code.
    return ArrayReference(str(file), partial(np.lib.format.open_memmap, file, mode="r"))


def _load_records(files: list[Path]) -> dict[str, Mapping[str, Any]]:
    records = {}
    for file in files:
        with suppress(OSError):
            if file.with_suffix("").is_dir() and (record := _parse_record(file.read_bytes(), file)):
                records[file.stem] = record
    return records


def _parse_record(content: str | bytes, location: object) -> Mapping[str, Any] | None:
    """Return None for another tool's JSON."""
    try:
        record = json.loads(content)
    except ValueError as error:
        if "settings_hash" in str(content):
            raise ReelqaError(f"{location} is not valid JSON: {error}") from error
        return None
    return record if isinstance(record, dict) and "settings_hash" in record else None


def _list_hdf5(file: h5py.File, path: Path) -> ArrayCollection:
    keys: list[str] = []
    file.visit_links(keys.append)
    arrays = {}
    records = {}
    for key in keys:
        node = file.get(key)
        location = f"{path}:/{key}"
        if node is None or isinstance(node, h5py.Dataset):  # None is a dangling link
            arrays[key] = ArrayReference(location, partial(file.__getitem__, key))
        elif record := _parse_record(node.attrs.get("reelqa", "{}"), location):
            records[key] = record
    return ArrayCollection(arrays, records)


ARRAY_LAYOUTS = {"npy": open_npy, "hdf5": open_hdf5}


class ClipArrays(NamedTuple):
    name: str
    arrays: Mapping[str, ArrayReference]
    """By their names in `Layout.arrays`."""
    note: str = ""
    duration_seconds: float = 0.0


@dataclass
class FeatureArrays:
    clips: list[ClipArrays]
    exported_layout: Layout | None = None
    provenance: dict[str, Any] = field(default_factory=dict)


class ArrayImportSummary(NamedTuple):
    counts: dict[str, ImportCounts]
    refusals: list[str]
    """The file and cause for each clip that was not imported."""


def import_arrays(
    paths: Sequence[Path], store: Location, layout: str, options: ImportOptions | None = None
) -> ArrayImportSummary:
    """Import every valid clip under `paths`. `layout` is npy or hdf5."""
    open_collection = get_by_name(ARRAY_LAYOUTS, layout, "layout")
    options = options or ImportOptions()
    require_positive(fps=options.fps)
    if options.frame_counts:
        raise ReelqaError(f"--frame-counts does not apply to the layout {layout}; use --fps")
    require_paths(paths)
    refusals = []

    def reject_clip(error: ClipError) -> None:
        refusals.append(str(error))
        logger.warning("Refused: %s", error)

    with ExitStack() as stack:
        collections = {path: stack.enter_context(open_collection(path)) for path in paths}
        features = _find_features(collections, options.feature)
        names = renamed(features, options.rename)
        importer = Importer(stack, store, layout, names, options)
        for name, feature in features.items():
            _import_feature(importer, name, feature, reject_clip)
        return ArrayImportSummary(importer.finish(), refusals)


def _find_features(
    collections: Mapping[Path, ArrayCollection], feature_name: str | None
) -> dict[str, FeatureArrays]:
    for path, collection in collections.items():
        if not collection.arrays:
            raise ReelqaError(f"{path} holds no .npy files or HDF5 datasets")
        if collection.export_records and len(collections) > 1:
            raise ReelqaError(f"{path} is an export; import it with a command of its own")
        if collection.export_records:
            return _find_exported_features(path, collection, feature_name)
    keyed = [pair for collection in collections.values() for pair in collection.arrays.items()]
    names = _name_clips([key for key, _ in keyed])
    clips = [ClipArrays(names[key], {"values": reference}) for key, reference in keyed]
    provenance = {"file": str(next(iter(collections)).absolute())}
    return {feature_name or _DEFAULT_FEATURE: FeatureArrays(clips, provenance=provenance)}


def _name_clips(keys: Sequence[str]) -> dict[str, str]:
    """Drop the directories and the media extension, as extraction does, where that is unique."""
    paths = {key: unicodedata.normalize("NFC", key) for key in keys}
    base_names = {key: PurePosixPath(path).name for key, path in paths.items()}
    names = base_names if len(set(base_names.values())) == len(paths) else paths
    stems = {key: CLIP_EXTENSION.sub("", name) for key, name in names.items()}
    stem_counts = Counter(stems.values())
    return {key: stem if stem_counts[stem] == 1 else names[key] for key, stem in stems.items()}


def _find_exported_features(
    path: Path, collection: ArrayCollection, feature_name: str | None
) -> dict[str, FeatureArrays]:
    """`feature_name` selects one of several features, or renames the only one."""
    exported_names = {name: name for name in collection.export_records}
    if feature_name and len(exported_names) == 1:
        exported_names = {feature_name: next(iter(exported_names))}
    elif feature_name:
        exported_names = {
            feature_name: get_by_name(exported_names, feature_name, f"feature of {path}")
        }
    try:
        return {
            name: _find_exported_clips(path, collection, exported_name)
            for name, exported_name in exported_names.items()
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ReelqaError(f"{path} has invalid export metadata: {error!r}") from error


def _find_exported_clips(path: Path, collection: ArrayCollection, name: str) -> FeatureArrays:
    record = collection.export_records[name]
    if hash_settings(dict(record)) != record["settings_hash"]:
        raise ReelqaError(f"{path} has altered settings or layout for the feature {name}")
    layout = Layout.from_json(record["layout"])
    clips_by_key = {key: clip for clip, key in record["renamed"].items()}
    groups = {array: get_group_name(name, array) for array in list_exported_arrays(layout)}
    clips = []
    for relative_path in collection.arrays:
        group, _, key = relative_path.partition("/")
        if group != name:
            continue
        paths = {array: f"{array_group}/{key}" for array, array_group in groups.items()}
        arrays = {a: collection.arrays[p] for a, p in paths.items() if p in collection.arrays}
        clip = clips_by_key.get(key, key)
        duration_seconds = record.get("durations", {}).get(clip, 0.0)
        clips.append(ClipArrays(clip, arrays, record["notes"].get(clip, ""), duration_seconds))
    # The arrays may have been edited, so the original settings are provenance and not identity.
    provenance = {"file": str(path.absolute()), "exported_settings": record["settings"]}
    if joint_space := record["provenance"].get("joint_space"):
        provenance["joint_space"] = joint_space
    return FeatureArrays(clips, layout, provenance)


def _import_feature(
    importer: Importer, name: str, feature: FeatureArrays, reject_clip: Callable[[ClipError], None]
) -> None:
    source_layout = feature.exported_layout or _infer_layout(feature, importer.get_layout(name))
    layout = _apply_fps(source_layout, importer.options.fps, name)
    is_export = feature.exported_layout is not None
    with show_progress(name, "clips") as update_progress:
        for count, clip in enumerate(feature.clips, 1):
            location = clip.arrays["values"].location
            try:
                arrays = _open_export(clip, source_layout) if is_export else _open_rows(clip)
                _require_columns(arrays, source_layout, location)
                if layout.fps and not source_layout.timed:
                    row_count = len(arrays.get("counts", arrays["values"]))
                    arrays["times"] = np.arange(row_count) / layout.fps
                blocks = _read_blocks(arrays, layout)
                rows = ImportedClip(
                    name, clip.name, blocks, note=clip.note, duration_seconds=clip.duration_seconds
                )
                importer.add_with_layout(rows, location, layout, feature.provenance)
            except ClipError as error:
                reject_clip(error)
            total = len(feature.clips)
            update_progress(count / total, count, f"{count:,} of {total:,} clips")


def _infer_layout(feature: FeatureArrays, stored_layout: Layout | None) -> Layout:
    """The stored feature's row shape, or else the most common one, since any file may be wrong."""
    if stored_layout and stored_layout.kind == "dense":
        return Layout("dense", stored_layout.columns, timed=False)
    columns = []
    for clip in feature.clips:
        with suppress(ClipError):  # reported when the clip is imported
            values = _open_rows(clip)["values"]
            columns.append(Column(values.dtype.name, _get_row_shape(values)))
    if not columns:
        return Layout.dense(timed=False)
    ((shape, _),) = Counter(column.shape for column in columns).most_common(1)
    dtype = np.result_type(*{column.dtype for column in columns if column.shape == shape})
    return Layout.dense(*shape, dtype=dtype.name, timed=False)


def _apply_fps(layout: Layout, fps: float | None, name: str) -> Layout:
    if fps is None or fps == layout.fps:
        return layout
    if layout.timed:
        raise ReelqaError(f"the exported {name} has its own times, so --fps {fps:g} does not apply")
    return replace(layout, timed=True, fps=float(fps))


def _open_rows(clip: ClipArrays) -> dict[str, Array]:
    """Open another tool's array. A vector is a single row."""
    reference = clip.arrays["values"]
    values = reference.open()
    if values.dtype.kind not in "fiu" or values.dtype.itemsize > 8:
        raise ClipError(f"{reference.location} has dtype {values.dtype}; expected real numbers")
    if not values.shape or 0 in values.shape:
        raise ClipError(f"{reference.location} has shape {values.shape}; expected (rows, width)")
    return {"values": _read_array(reference)[None] if values.ndim == 1 else values}


def _open_export(clip: ClipArrays, layout: Layout) -> dict[str, Array]:
    location = clip.arrays["values"].location
    if missing := [name for name in list_exported_arrays(layout) if name not in clip.arrays]:
        raise ClipError(f"{location} lacks its {' and '.join(missing)}")
    arrays = {
        name: reference.open() if name in layout.columns else _read_array(reference)
        for name, reference in clip.arrays.items()
    }
    if any(not array.shape for array in arrays.values()):
        raise ClipError(f"{location} has a scalar where an array is expected")
    if layout.kind == "strings":
        strings = _read_array(clip.arrays["values"])
        if strings.dtype.kind != "U" or strings.ndim != 1:
            raise ClipError(f"{location} has dtype {strings.dtype}; expected a list of strings")
        arrays |= string_rows(strings.tolist())
    return arrays


def _read_array(reference: ArrayReference) -> np.ndarray:
    array = reference.open()
    try:
        if isinstance(array, h5py.Dataset) and h5py.check_string_dtype(array.dtype):
            return np.array(array.asstr()[()], np.str_)
        return np.array(array)
    except _READ_ERRORS as error:
        raise ClipError(f"{reference.location} cannot be read: {error}") from error


def _get_row_shape(array: Array) -> tuple[int, ...]:
    """Without axes of length 1, which pooling leaves behind as in (rows, 2048, 1, 1)."""
    return tuple(length for length in array.shape[1:] if length != 1) or array.shape[1:2]


def _require_columns(arrays: Mapping[str, Array], layout: Layout, location: str) -> None:
    for name, column in layout.arrays.items():
        array = arrays[name]
        if column.shape not in (array.shape[1:], _get_row_shape(array)):
            raise ClipError(
                f"{location} has {name} of shape {array.shape}; the feature's rows have shape "
                f"{column.shape}"
            )
        if not np.can_cast(array.dtype, column.dtype):
            raise ClipError(
                f"{location} has {name} of dtype {array.dtype}; the feature's is {column.dtype}"
            )
    if layout.timed and (np.diff(arrays["times"]) < 0).any():
        raise ClipError(f"{location} has times that decrease")
    if layout.kind != "dense":
        counts = np.asarray(arrays["counts"])
        if (counts < 0).any() or counts.sum() != len(arrays["values"]):
            raise ClipError(f"{location} has counts that do not add up to its number of values")


def _read_blocks(arrays: Mapping[str, Array], layout: Layout) -> Iterator[Rows]:
    """Yield slices of bounded size. Each array advances by the same number of elements."""
    columns = layout.arrays
    step = max(1, BLOCK_BYTES // max(column.nbytes for column in columns.values()))
    block_count = math.ceil(max(map(len, arrays.values())) / step)
    for index in range(block_count):
        window = slice(index * step, (index + 1) * step)
        try:
            yield {n: np.reshape(arrays[n][window], (-1, *c.shape)) for n, c in columns.items()}
        except _READ_ERRORS as error:
            raise ClipError(f"the values cannot be read: {error}") from error
