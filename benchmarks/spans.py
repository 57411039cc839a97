"""Random 33-row spans of 2048 float16 values, from a warm page cache, against h5py."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchmarks.timing import time_side_by_side
from reelqa import open_store
from reelqa.store import Layout, PartWriter, write_feature

CLIPS, ROWS, SPAN, READS, BATCH = 1000, 230, 33, 20_000, 32


def write_store(path: Path, rows: np.ndarray, parts: int) -> None:
    with write_feature(path, "frames", {}) as writer:
        destination = writer.destination(replace(Layout.dense(2048), fps=3.0), {})
        for clips in np.array_split(range(CLIPS), parts):
            with PartWriter(destination) as part:
                for clip in clips:
                    part.append({"times": np.arange(ROWS) / 3, "values": np.roll(rows, clip, 0)})
                    part.commit(str(clip))
        if parts == CLIPS:
            writer.tidy = lambda: None  # leave the parts unmerged, as a killed run would


def run(video: Path, scratch: Path) -> None:
    rng = np.random.default_rng(0)
    rows = rng.random((ROWS, 2048)).astype(np.float16)
    with h5py.File(scratch / "frames.h5", "w") as file:
        for clip in range(CLIPS):
            file[str(clip)] = np.roll(rows, clip, 0)
    draws = zip(rng.integers(CLIPS, size=READS), rng.integers(ROWS - SPAN, size=READS), strict=True)
    spans = [(str(clip), int(start)) for clip, start in draws]
    batches = [spans[start : start + BATCH] for start in range(0, READS, BATCH)]

    def read_from_store(store):
        for batch in batches:
            arrays = store.read_many("frames", [(c, row / 3, (row + SPAN) / 3) for c, row in batch])
        return arrays

    def read_from_hdf5(datasets):
        for batch in batches:
            arrays = [datasets[clip][row : row + SPAN] for clip, row in batch]
        return arrays

    with h5py.File(scratch / "frames.h5") as file:
        for parts in (4, CLIPS):
            write_store(path := scratch / f"{parts}-parts.zarr", rows, parts)
            contenders = {
                "reelqa": partial(read_from_store, open_store(path)),
                "h5py": partial(read_from_hdf5, file),
                "h5py, every dataset held open": partial(read_from_hdf5, dict(file)),
            }
            assert np.array_equal(contenders["reelqa"](), contenders["h5py"]())
            title = f"Span reads across {len(open_store(path)['frames'].catalog.parts):,} parts"
            time_side_by_side(title, "spans/s", READS, contenders)
