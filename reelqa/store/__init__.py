"""Zarr feature stores. This package knows no model and imports no torch."""

from reelqa.store.catalog import Source
from reelqa.store.feature import Feature
from reelqa.store.layout import Column, Layout, Rows, cue_rows, ragged_rows, string_rows, text_key
from reelqa.store.memory import MemoryFeature
from reelqa.store.part import Destination, PartWriter
from reelqa.store.store import Store, log_run, open_store, renamed
from reelqa.store.writing import FeatureWriter, IncompleteError, swap_in, write_feature

__all__ = [
    "Column",
    "Destination",
    "Feature",
    "FeatureWriter",
    "IncompleteError",
    "Layout",
    "MemoryFeature",
    "PartWriter",
    "Rows",
    "Source",
    "Store",
    "cue_rows",
    "log_run",
    "open_store",
    "ragged_rows",
    "renamed",
    "string_rows",
    "swap_in",
    "text_key",
    "write_feature",
]
