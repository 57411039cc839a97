"""What many clips cost, apart from any network."""

import io
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.memory import measure
from reelqa import open_store
from reelqa.extract import ExtractOptions, extract
from reelqa.features import Extractor
from reelqa.store import Layout


class Trivial(Extractor):
    outputs = ("frames",)
    batch_rows = 64

    def __init__(self, weights):
        self.layouts = {"frames": Layout.dense(8)}

    def prepare(self, rgb):
        return rgb.ravel()[:8]

    def compute(self, batch):
        return {"frames": np.array(batch)}


def extract_trivially(directory):
    options = ExtractOptions(features=("benchmarks.scale:Trivial",), workers=2)
    print(extract(f"{directory}/clips", f"{directory}/store", options))


def write_many_clips(directory: Path, count: int = 200_000) -> None:
    Image.new("RGB", (16, 16)).save(gif := io.BytesIO(), "GIF")
    for number in range(count):
        (parent := directory / f"clips/{number // 1000}").mkdir(parents=True, exist_ok=True)
        (parent / f"{number}.gif").write_bytes(gif.getvalue())
    command = [
        sys.executable,
        "-c",
        f"import benchmarks.scale as s; s.extract_trivially('{directory}')",
    ]
    seconds, client, _ = measure(command)
    print(f"{count:,} clips on 2 workers: {2000 * seconds / count:.2f} ms of a worker for each")
    print(f"client peak {client / 1e9:.2f} GB; a rerun takes {measure(command)[0]:.1f} s")
    start_time = time.perf_counter()
    open_store(directory / "store").read("frames", "7")
    files = sum(path.is_file() for path in (directory / "store").rglob("*"))
    print(f"open and first read {time.perf_counter() - start_time:.2f} s; {files:,} files")


def run(_video: Path, scratch: Path) -> None:
    write_many_clips(scratch / "many-clips")
