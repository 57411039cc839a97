"""Extraction, a first epoch and random spans on an S3 server, with 20 ms added to each request.

    python -m benchmarks.object_storage [extraction] [epoch] [spans] [--clips DIRECTORY]

The server and its proxy share this machine's cores with the work. Every remote run starts with an
empty cache. It needs SeaweedFS, as `s3_server.py` describes.
"""

import argparse
import asyncio
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tensorstore
import zarr
from obstore.store import from_url

from benchmarks import spans
from benchmarks.first_step import write_many_questions
from benchmarks.footage import write_synthetic_video
from benchmarks.s3_server import BUCKET, Proxy, SeaweedServer, set_endpoint
from reelqa import open_store
from reelqa.runs.run import Run
from reelqa.util.object_storage import Location, ObjectPath, map_concurrently

DELAY_SECONDS = 0.02
CLIP_COUNT = 100
EPOCH_CLIP_COUNT = 300
QUESTIONS_PER_CLIP = 7  # as in TVQA
PEER_SECONDS = 6
WEIGHTS = "timm/resnet18.a1_in1k"

Batch = Sequence[tuple[str, int]]
"""The clip and first row of each span."""


def upload_directory(directory: Path, prefix: ObjectPath) -> ObjectPath:
    files = [path for path in directory.rglob("*") if path.is_file()]
    map_concurrently(lambda path: (prefix / path.relative_to(directory)).upload_file(path), files)
    return prefix


def time_command(*arguments: object) -> float:
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "reelqa", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not result.returncode, result.stderr
    return time.perf_counter() - start_time


def print_ratio(label: str, local_rate: float, remote_rate: float, unit: str) -> None:
    rates = f"local {local_rate:,.1f}, remote {remote_rate:,.1f} {unit}"
    print(f"  {label:<16}{rates}: {remote_rate / local_rate:.0%} of the local speed", flush=True)


def time_extraction(scratch: Path, source: Path | None, scale: float) -> None:
    clip_count = round(CLIP_COUNT * scale)
    clips = scratch / "clips"
    clips.mkdir()
    if source:
        for path in sorted(source.iterdir())[:clip_count]:
            shutil.copy(path, clips)
    else:
        video = write_synthetic_video(scratch / "video.mp4", 15, size=(320, 240))
        for index in range(clip_count):
            shutil.copy(video, clips / f"{index}.mp4")
    flags = ["--features", "frames", "--frames-weights", WEIGHTS]
    time_command("extract", min(clips.iterdir()), "--store", scratch / "warm-up", *flags)
    remote_clips = upload_directory(clips, BUCKET / "clips")
    remote_seconds = time_command("extract", remote_clips, "--store", BUCKET / "rows", *flags)
    local_seconds = time_command("extract", clips, "--store", scratch / "rows", *flags)
    feature = open_store(BUCKET / "rows")["frames"]
    assert len(feature.clips()) == clip_count
    row_count = sum(map(feature.get_row_count, feature.clips()))
    print(f"\n{clip_count} clips to ResNet-18 rows; both clips and store are remote")
    print_ratio("whole command", row_count / local_seconds, row_count / remote_seconds, "frames/s")


def time_first_epoch(scratch: Path, scale: float) -> None:
    directory = scratch / "epoch"
    clip_count = round(EPOCH_CLIP_COUNT * scale)
    question_count = clip_count * QUESTIONS_PER_CLIP
    write_many_questions(directory, clip_count, question_count, rows=230, width=2048)

    def train_epoch(store: Location, out: Path) -> tuple[float, float]:
        flags = ["--dataset", "tvqa", "--annotations", directory, "--store", store, "--out", out]
        seconds = time_command("train", *flags, "--model", "transformer", "--epochs", 1)
        return Run.open(out).record.questions_per_second, question_count / seconds

    remote_store = upload_directory(directory / "store", BUCKET / "epoch")
    remote_rates = train_epoch(remote_store, scratch / "remote-run")
    local_rates = train_epoch(directory / "store", scratch / "local-run")
    print(f"\nThe transformer's first epoch, {question_count:,} questions on {clip_count} clips")
    labels = ("training steps", "whole command")
    for label, *rates in zip(labels, local_rates, remote_rates, strict=True):
        print_ratio(label, *rates, "questions/s")


def create_span_readers(store: ObjectPath) -> dict[str, Callable[[Batch], list[np.ndarray]]]:
    """Each reader requests all spans of a batch at once, from the same objects."""
    opened = open_store(store)
    entries = opened["frames"].catalog.entries
    keys = {part: f"{store.key}/frames/{part}/values/" for part in opened["frames"].catalog.parts}

    def locate_rows(clip: str, row: int) -> tuple[str, slice]:
        start = entries[clip].start + row
        return entries[clip].part, slice(start, start + spans.SPAN)

    def read_with_reelqa(batch: Batch) -> list[np.ndarray]:
        return opened.read_many("frames", [(c, r / 3, (r + spans.SPAN) / 3) for c, r in batch])

    def create_tensorstore_reader(cache_bytes: int) -> Callable[[Batch], list[np.ndarray]]:
        resources = {"cache_pool": {"total_bytes_limit": cache_bytes}}
        context = tensorstore.Context({**resources, "s3_request_concurrency": {"limit": 64}})
        kvstore = {
            "driver": "s3",
            "bucket": store.bucket,
            "endpoint": os.environ["AWS_ENDPOINT_URL"],
            "aws_region": os.environ["AWS_REGION"],
            "aws_credentials": {"type": "environment"},
        }
        arrays = {}
        for part, key in keys.items():
            spec = {"driver": "zarr3", "kvstore": {**kvstore, "path": key}}
            spec["recheck_cached_data"] = not cache_bytes
            arrays[part] = tensorstore.open(spec, context=context).result()

        def read_batch(batch: Batch) -> list[np.ndarray]:
            located = (locate_rows(*span) for span in batch)
            futures = [arrays[part][rows].read() for part, rows in located]
            return [future.result() for future in futures]

        return read_batch

    client = from_url(str(store.with_key("")), client_options={"allow_http": True})
    zarr_store = zarr.storage.ObjectStore(client, read_only=True)
    zarr_arrays = {part: zarr.open_array(zarr_store, path=keys[part], mode="r") for part in keys}

    async def gather_with_zarr(batch: Batch) -> list[np.ndarray]:
        located = (locate_rows(*span) for span in batch)
        reads = [zarr_arrays[part].async_array.getitem(rows) for part, rows in located]
        return await asyncio.gather(*reads)

    return {
        "reelqa": read_with_reelqa,
        "zarr": lambda batch: asyncio.run(gather_with_zarr(batch)),
        "tensorstore": create_tensorstore_reader(0),
        "tensorstore with a 2 GB cache": create_tensorstore_reader(2 * 10**9),
    }


def time_spans(scratch: Path, scale: float) -> None:
    """The workload of `spans.py`. A reader with no cache has a steady rate, so it stops early."""
    rng = np.random.default_rng(0)
    rows = rng.random((spans.ROWS, 2048)).astype(np.float16)
    spans.CLIPS = round(spans.CLIPS * scale)
    spans.write_store(scratch / "spans", rows, parts=4)
    readers = create_span_readers(upload_directory(scratch / "spans", BUCKET / "spans"))
    shape = (round(spans.READS * scale) // spans.BATCH, spans.BATCH, 2)
    draws = rng.integers([spans.CLIPS, spans.ROWS - spans.SPAN], size=shape).tolist()
    batches = [[(str(clip), row) for clip, row in batch] for batch in draws]
    print(f"\n{shape[0] * shape[1]:,} random spans of {spans.CLIPS:,} clips, in batches of 32")
    rates = {}
    for name, read_batch in readers.items():
        has_cache = name == "reelqa" or "cache" in name
        elapsed_seconds = []
        start_time = time.perf_counter()
        for batch in batches:
            arrays = read_batch(batch)
            elapsed_seconds.append(time.perf_counter() - start_time)
            if not has_cache and elapsed_seconds[-1] > PEER_SECONDS:
                break
        for (clip, row), array in zip(batch, arrays, strict=True):
            assert np.array_equal(array, np.roll(rows, int(clip), 0)[row : row + spans.SPAN])
        rates[name] = len(elapsed_seconds) * spans.BATCH / elapsed_seconds[-1]
        first_batches = elapsed_seconds[:10]
        first_rate = len(first_batches) * spans.BATCH / first_batches[-1]
        print(
            f"  {name:<31}{rates[name]:>7,.0f} spans/s, {first_rate:,.0f} in the first 10 batches; "
            f"reelqa is {rates['reelqa'] / rates[name]:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["extraction", "epoch", "spans"])
    parser.add_argument("--clips", type=Path, help="a directory of videos; default: synthetic ones")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each workload's size")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch_name,
        SeaweedServer(Path(scratch_name, "server")) as server,
        Proxy(server.port, DELAY_SECONDS) as proxy,
    ):
        multiprocessing.get_context("fork").Process(target=proxy.serve_forever, daemon=True).start()
        set_endpoint(proxy.port)
        scratch_directory = Path(scratch_name)
        os.environ["REELQA_CACHE_DIR"] = str(scratch_directory / "cache")
        benchmarks = {
            "extraction": lambda: time_extraction(scratch_directory, options.clips, options.scale),
            "epoch": lambda: time_first_epoch(scratch_directory, options.scale),
            "spans": lambda: time_spans(scratch_directory, options.scale),
        }
        for benchmark_name in options.names:
            benchmarks[benchmark_name]()
