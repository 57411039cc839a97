"""A query over a store of TVQA's size: its time and memory, and the index's recall.

    python -m benchmarks.search STORE CAPTIONS.csv [--rows 5000000]

STORE holds real image-text rows, from which the large store's are mixed: each shot blends two of
them, and each of its rows adds the difference of two more. The queries are the first cells of the
table's `caption` column, and a query's time includes its text encoder. The large store takes 7.7 GB
of the temporary directory.
"""

import argparse
import csv
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import reelqa
from reelqa.store import Feature, Layout, PartWriter, Source, open_store, write_feature

ROWS_PER_SHOT, SHOTS_PER_CLIP, FPS = 10, 23, 3
ROWS_PER_CLIP = ROWS_PER_SHOT * SHOTS_PER_CLIP


def write_large_store(real: Feature, store: Path, row_count: int) -> None:
    bank = torch.from_numpy(np.concatenate([real.values(clip) for clip in real.clips()])).float()
    generator = torch.Generator().manual_seed(0)

    def draw_rows(count: int) -> torch.Tensor:
        return bank.index_select(0, torch.randint(len(bank), (count,), generator=generator))

    times = np.arange(ROWS_PER_CLIP) / FPS
    with write_feature(store, "frames", real.settings) as writer:
        destination = writer.destination(Layout.dense(real.width), real.record["provenance"])
        with PartWriter(destination) as part:
            for index in range(-(-row_count // ROWS_PER_CLIP)):
                shots = draw_rows(SHOTS_PER_CLIP).lerp_(draw_rows(SHOTS_PER_CLIP), 0.3)
                noise = draw_rows(ROWS_PER_CLIP).sub_(draw_rows(ROWS_PER_CLIP))
                rows = shots.repeat_interleave(ROWS_PER_SHOT, 0).add_(noise, alpha=0.2)
                part.append({"values": rows.half().numpy(), "times": times})
                part.commit(f"clip{index}", Source(str(index)))


def measure_search(store: Path, queries: list[str]) -> None:
    start_time = time.perf_counter()
    index = reelqa.SearchIndex(store)
    index.search("a first query, which loads the text encoder")
    print(f"Loading: {time.perf_counter() - start_time:.1f} s", flush=True)

    seconds = []
    indexed_results = []
    for query in queries:
        start_time = time.perf_counter()
        indexed_results.append(index.search(query))
        seconds.append(time.perf_counter() - start_time)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"One query: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")
    print(f"Peak memory of the process: {peak_gigabytes:.2f} GB", flush=True)
    del index

    start_time = time.perf_counter()
    exact_results = reelqa.search(store, queries)
    print(f"Exact scan for {len(queries)} queries: {time.perf_counter() - start_time:.1f} s")
    is_found = [
        any(moment.overlaps(other) for other in indexed)
        for exact, indexed in zip(exact_results, indexed_results, strict=True)
        for moment in exact
    ]
    print(f"Recall of the exact scan's top 10: {statistics.fmean(is_found):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--queries", type=int, default=30)
    arguments = parser.parse_args()
    with arguments.captions.open(newline="") as file:
        queries = [row["caption"] for row in csv.DictReader(file)][: arguments.queries]
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "large.zarr")
        write_large_store(open_store(arguments.store)["frames"], store, arguments.rows)
        print(f"Wrote {arguments.rows:,} rows", flush=True)
        measure_search(store, queries)


if __name__ == "__main__":
    main()
