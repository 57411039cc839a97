"""Write the clips that a file format yields into a store."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from reelqa.store.catalog import Source
from reelqa.store.layout import Column, Layout, Rows
from reelqa.store.merge import MAX_PART_BYTES
from reelqa.store.part import Destination, PartWriter
from reelqa.store.writing import FeatureWriter, swap_in, write_feature
from reelqa.util.errors import AbortedError, ClipError, ReelqaError, get_by_name, require_local_path
from reelqa.util.object_storage import Location


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    feature: str | None = None
    """For npy and hdf5, the feature's name. Default: frames, or every feature of an export."""
    fps: float | None = None
    """For npy and hdf5, the rows per second. Without it, rows have an order but no times."""
    frame_counts: Path | None = None
    """TVQA's frm_cnt_cache.json. It gives the rows of clips thinned to 300 their times."""
    rename: tuple[str, ...] = ()
    """Store features under other names, such as frames=frames-old."""
    overwrite: bool = False
    """Replace stored clips whose rows differ. No other clip is touched."""
    replace_feature: tuple[str, ...] = ()
    """Build these features anew beside the old ones, and swap them when they are complete."""
    drop_missing: bool = False
    """With --replace-feature, swap even if the old feature has clips that the new one lacks."""

    @cached_property
    def frame_count_by_clip(self) -> Mapping[str, int]:
        try:
            return dict(json.loads(self.frame_counts.read_bytes())) if self.frame_counts else {}
        except (OSError, TypeError, ValueError) as error:
            raise ReelqaError(
                f"{self.frame_counts} does not map clips to counts: {error}"
            ) from error


class ImportedClip(NamedTuple):
    feature: str
    name: str
    blocks: Iterable[Rows]
    """At least one, each of bounded size."""
    export_metadata: Any = None
    """What export needs, beyond the rows, to restore the original."""
    note: str = ""
    duration_seconds: float = 0.0


def require_paths(paths: Sequence[Path]) -> None:
    if not paths:
        raise ReelqaError("name at least one file to import")
    for path in paths:
        require_local_path(path)
        if not path.exists():
            raise ReelqaError(f"{path} does not exist")


class ImportCounts(NamedTuple):
    stored: int
    unchanged: int


@dataclass
class _FeatureImport:
    """One feature being imported into, with its open part."""

    writer: FeatureWriter
    destination: Destination
    overwrite: bool
    stored: int = 0
    unchanged: int = 0
    _checksums: dict[str, int] = field(default_factory=dict)
    _part: PartWriter | None = None

    def add(self, clip: ImportedClip, location: str) -> None:
        """Store `clip`. After a ClipError, other clips can still be added."""
        with _abort_on_write_error():
            part = self._part = self._part or PartWriter(self.destination)
        try:
            for block in clip.blocks:
                with _abort_on_write_error():
                    part.append(block)
            self._commit(clip, part)
        except ClipError as error:
            part.roll_back()
            raise ClipError(f"{location}: in {clip.name}, {error}") from error
        if part.nbytes > MAX_PART_BYTES:
            self.publish()

    def _commit(self, clip: ImportedClip, part: PartWriter) -> None:
        checksum = part.checksum()
        if self._checksums.setdefault(clip.name, checksum) != checksum:
            raise ClipError("the clip occurs a second time, with other values")
        known = self.writer.entries.get(clip.name)
        if known and known.checksum == checksum:
            part.roll_back()
            self.unchanged += 1
            return
        if known and not self.overwrite:
            raise ReelqaError(
                f"{self.writer.directory} holds other rows for {clip.name}; "
                "--overwrite replaces them"
            )
        metadata = "" if clip.export_metadata is None else json.dumps(clip.export_metadata)
        part.commit(
            clip.name, Source(path=metadata), note=clip.note, duration_seconds=clip.duration_seconds
        )
        self.stored += 1

    def publish(self) -> None:
        part = self._part
        self._part = None
        if part:
            with _abort_on_write_error():
                part.close()


@dataclass
class Importer:
    stack: ExitStack
    """Holds the features. Closing it keeps every clip that was added."""
    store: Location
    layout_name: str
    names: Mapping[str, str]
    options: ImportOptions
    _writers: dict[str, FeatureWriter] = field(default_factory=dict)
    _imports: dict[str, _FeatureImport] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.options.replace_feature:
            get_by_name(dict.fromkeys(self.names.values()), name, "feature to replace")

    def add(self, clip: ImportedClip, path: Path) -> None:
        """Store `clip`, whose first block determines its layout."""
        blocks = iter(clip.blocks)
        first = next(blocks)
        clip = clip._replace(blocks=chain([first], blocks))
        self.add_with_layout(clip, str(path), _infer_layout(first), {"file": str(path.absolute())})

    def add_with_layout(
        self, clip: ImportedClip, location: str, layout: Layout, provenance: Mapping[str, Any]
    ) -> None:
        if clip.feature not in self._imports:
            writer = self._open_writer(clip.feature)
            with _abort_on_write_error():
                destination = writer.destination(layout, provenance)
            self._imports[clip.feature] = _FeatureImport(
                writer, destination, self.options.overwrite
            )
            self.stack.callback(self._imports[clip.feature].publish)
        feature_import = self._imports[clip.feature]
        expected = feature_import.destination.layout
        if layout != expected:
            raise ReelqaError(f"{location}: {clip.name} has {layout}; earlier clips, {expected}")
        feature_import.add(clip, location)

    def get_layout(self, feature: str) -> Layout | None:
        """The layout of the stored feature that this import extends, if there is one."""
        return self._open_writer(feature).layout

    def _open_writer(self, feature: str) -> FeatureWriter:
        if feature not in self._writers:
            name = self.names[feature]
            replace = name in self.options.replace_feature
            settings = {"imported": self.layout_name}
            with _abort_on_write_error():
                writer_context = write_feature(self.store, name, settings, replace=replace)
                self._writers[feature] = self.stack.enter_context(writer_context)
        return self._writers[feature]

    def finish(self) -> dict[str, ImportCounts]:
        imports = self._imports.values()
        for feature_import in imports:
            feature_import.publish()
        swap_in([item.writer for item in imports], drop_missing=self.options.drop_missing)
        return {item.writer.name: ImportCounts(item.stored, item.unchanged) for item in imports}


@contextmanager
def _abort_on_write_error() -> Iterator[None]:
    """Raise AbortedError, so that a failed write is not reported as an invalid input file."""
    try:
        yield
    except OSError as error:
        raise AbortedError(f"cannot write {error.filename}: {error.strerror}") from error


def _infer_layout(rows: Rows) -> Layout:
    data_arrays = {name: array for name, array in rows.items() if name not in ("times", "counts")}
    if any(array.dtype.kind not in "fiu" or 0 in array.shape[1:] for array in data_arrays.values()):
        raise ValueError("it holds something other than rows of numbers")
    columns = {
        name: Column(array.dtype.name, array.shape[1:]) for name, array in data_arrays.items()
    }
    timed = "times" in rows
    if "counts" not in rows:
        return Layout("dense", columns, timed)
    return Layout("ragged" if len(data_arrays) > 1 else "strings", columns, timed)
