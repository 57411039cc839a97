"""The share of a first epoch that goes into checking clips. Later epochs check nothing.

The check runs on the loading thread, beside the model, so its share is the most that it can cost.
"""

import csv
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from reelqa.cli import main
from reelqa.runs.run import Run
from reelqa.store import Column, Feature, Layout, PartWriter, Rows, write_feature

# TVQA's clips last 76 s, at 3 rows a second, and each has 7 questions about 9 s of it.
ROWS, WIDTH, REGIONS, SPAN_SECONDS = 230, 2048, 20, 9
QUESTIONS = 224
CASES = [("frames", 7), ("frames", 1), ("regions", 7)]


def write_one_clip(stream: str) -> tuple[Layout, Rows]:
    rng = np.random.default_rng(0)
    times = np.arange(ROWS) / 3
    if stream == "frames":
        return Layout.dense(WIDTH), {"times": times, "values": rng.random((ROWS, WIDTH))}
    columns = {"values": Column("float16", (WIDTH,)), "scores": Column("float32")}
    rows = {
        "times": times,
        "counts": np.full(ROWS, REGIONS),
        "values": rng.random((ROWS * REGIONS, WIDTH)).astype(np.float16),
        "scores": rng.random(ROWS * REGIONS),
    }
    return Layout("ragged", columns), rows


def write_store(path: Path, stream: str, clips: list[str]) -> None:
    layout, rows = write_one_clip(stream)
    with (
        write_feature(path, stream, {}) as writer,
        PartWriter(writer.destination(replace(layout, fps=3.0), {})) as part,
    ):
        for clip in clips:
            rows["values"][0, 0] += 1  # no two clips are alike
            part.append(rows)
            part.commit(clip)


def write_questions(path: Path, clips: list[str], per_clip: int) -> None:
    rng = np.random.default_rng(0)

    def draw_words(count: int) -> str:
        return " ".join(f"w{number}" for number in rng.integers(500, size=count))

    with path.open("w", newline="") as file:
        table = csv.writer(file)
        choices = [f"choice{number}" for number in range(5)]
        table.writerow(["clip", "question", *choices, "answer_index", "start", "end"])
        for clip in clips * per_clip:
            start = rng.uniform(0, ROWS / 3 - SPAN_SECONDS)
            answers = [draw_words(6) for _ in choices]
            table.writerow(
                [clip, draw_words(14), *answers, rng.integers(5), start, start + SPAN_SECONDS]
            )


@contextmanager
def time_checks() -> Iterator[list[float]]:
    """The processor time of each check."""
    seconds = []
    check = Feature.compute_checksum

    def compute_timed_checksum(feature, entry):
        start_time = time.thread_time()
        checksum = check(feature, entry)
        seconds.append(time.thread_time() - start_time)
        return checksum

    with patch.object(Feature, "compute_checksum", compute_timed_checksum):
        yield seconds


def measure_checksum_share(directory: Path, stream: str, per_clip: int) -> str:
    clips = [f"clip{number}" for number in range(QUESTIONS // per_clip)]
    write_store(directory / "store", stream, [*clips, "held-out"])
    write_questions(directory / "train.csv", clips, per_clip)
    write_questions(directory / "val.csv", ["held-out"], per_clip)
    flags = ["--annotations", directory, "--store", directory / "store", "--out", directory / "run"]
    flags += ["--dataset", "custom", "--model", "tvqa", "--streams", stream, "--epochs", 1]
    with time_checks() as seconds:
        assert main(["train", *map(str, flags)]) == 0
    assert len(seconds) == len(clips) + 1
    epoch = len(clips) * per_clip / Run.open(directory / "run").record.questions_per_second
    return (
        f"  {stream}, {per_clip} questions a clip: {sum(seconds):.3f} s of {epoch:.1f} s, "
        f"{sum(seconds) / epoch:.1%}"
    )


def run(video: Path, scratch: Path) -> None:
    lines = [
        measure_checksum_share(scratch / f"checksums-{stream}-{count}", stream, count)
        for stream, count in CASES
    ]
    print("\nChecksums in the first epoch of the TVQA model", *lines, sep="\n")
