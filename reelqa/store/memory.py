"""A feature whose rows are in memory, for a clip or texts that belong to no store."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from reelqa.store.catalog import Catalog, Entry, Source, combine_checksums
from reelqa.store.feature import Feature, hash_settings
from reelqa.store.layout import Layout, Rows, cast_rows
from reelqa.store.part import NO_SOURCE


class MemoryFeature(Feature):
    """A feature in memory, which reads as a stored one does and rounds to the same types."""

    def __init__(self, name: str, layout: Layout, record: Mapping[str, Any] | None = None) -> None:
        """`record` supplies the settings and provenance of the stored feature that it mirrors."""
        record = {"settings": {}, "provenance": {}, **(record or {}), "layout": layout.to_json()}
        super().__init__(Path(name), {**record, "settings_hash": hash_settings(record)})
        self.catalog = Catalog(self.directory, self.settings_hash)
        self._rows: dict[str, Rows] = {}

    def add_clip(
        self, clip: str, rows: Rows, source: Source = NO_SOURCE, duration_seconds: float = 0.0
    ) -> None:
        rows = cast_rows(rows, self.layout, self.name)
        is_dense = self.layout.kind == "dense"
        row_count = len(rows["values" if is_dense else "counts"])
        item_count = 0 if is_dense else len(rows["values"])
        checksum = combine_checksums(zlib_ng.crc32(array.tobytes()) for array in rows.values())
        self._rows[clip] = rows
        self.catalog.entries[clip] = Entry(
            "", 0, row_count, 0, item_count, checksum, 1, *source, "", duration_seconds
        )

    def check(self, clip: str) -> None:
        self.stored_name(clip)

    def absent(self, entries: Mapping[str, Entry]) -> dict[str, str]:
        return {}

    def _read(self, clip: str, array: str, start: int, stop: int) -> np.ndarray:
        return self._rows[self.stored_name(clip)][array][start:stop].copy()
