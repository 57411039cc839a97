"""Convert the output of `Extractor.compute` to the rows that a store takes."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from reelqa.features import Extractor
from reelqa.store import Layout, Rows, string_rows
from reelqa.util.errors import ReelqaError


def compute_batch(network: Extractor, batch: Sequence[Any]) -> Mapping[str, Any]:
    """`network.compute`, without gradients if torch is in use."""
    torch = sys.modules.get("torch")
    with torch.no_grad() if torch else nullcontext():
        return network.compute(batch)


def to_array(value: Any) -> np.ndarray:
    """An array, nested lists, or a tensor on any device."""
    if hasattr(value, "detach"):
        value = value.float().cpu() if value.is_floating_point() else value.cpu()
    return np.asarray(value)


def to_rows(computed: Any, output: str, layout: Layout, times: Sequence[float]) -> Rows:
    """One output, with a row for each of `times` unless its rows bring their own."""
    if not (isinstance(computed, Mapping) and output in computed):
        raise ReelqaError(f"compute must return a dict with the key {output!r}")
    value = computed[output]
    if isinstance(value, Mapping):
        rows = {name: to_array(array) for name, array in value.items()}
    elif layout.kind == "strings":
        rows = string_rows(value)
    else:
        rows = {"values": to_array(value)}
    rows.setdefault("times", np.array(times, np.float64))
    for name, column in layout.arrays.items():
        if name not in rows:
            raise ReelqaError(f"the rows of {output} lack {name}")
        count = rows["counts"].sum() if layout.is_item_array(name) else len(rows["times"])
        expected = (int(count), *column.shape)
        if rows[name].shape != expected:
            raise ReelqaError(
                f"the {name} of {output} have shape {rows[name].shape}, and its layout needs "
                f"{expected} for this batch"
            )
    return rows


def slice_rows(rows: Rows, layout: Layout, start: int, stop: int) -> Rows:
    first_item = last_item = 0
    if layout.kind != "dense":
        first_item = int(rows["counts"][:start].sum())
        last_item = int(rows["counts"][:stop].sum())
    return {
        name: rows[name][first_item:last_item]
        if layout.is_item_array(name)
        else rows[name][start:stop]
        for name in layout.arrays
    }
