"""One epoch of `reelqa train` on as many synthetic questions as TVQA has. It is meant for a GPU."""

import subprocess
import sys
from pathlib import Path

from benchmarks.first_step import write_many_questions
from benchmarks.memory import measure
from reelqa.runs.run import Run

QUESTIONS = 135_600  # nine tenths of them train, and TVQA's training split has 122,039
CLIPS = 2_000


def time_epoch(directory: Path, model: str, batch_size: int) -> None:
    out = directory / f"run-{model}-{batch_size}"
    flags = ["--dataset", "tvqa", "--annotations", directory, "--store", directory / "store"]
    flags += ["--model", model, "--batch-size", batch_size, "--epochs", 1, "--out", out]
    command = [sys.executable, "-m", "reelqa", "train", *flags]
    seconds, _, _ = measure(command, stdout=subprocess.DEVNULL)
    record = Run.open(out).record.to_json()
    print(
        f"  {model:<12} batch {batch_size:>3}: {record['questions_per_second']:,.0f} questions/s, "
        f"{seconds:.0f} s for the whole command, peak {record['peak_bytes'] / 1e9:.1f} GB",
        flush=True,
    )


def run(_video: Path, scratch: Path) -> None:
    write_many_questions(directory := scratch / "epoch", CLIPS, QUESTIONS, rows=230, width=2048)
    print("\nOne epoch of TVQA's size")
    for model in ("tvqa", "transformer"):
        time_epoch(directory, model, batch_size=128)
