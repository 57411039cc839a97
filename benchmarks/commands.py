"""Each command that needs no video, on a small and a large job, as a process and from Python."""

import contextlib
import csv
import io
import random
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import reelqa.cli
from benchmarks.first_step import write_rows
from reelqa.store import Layout

SIZES = {"small": (20, 200), "large": (4_000, 40_000)}  # clips and questions
ROWS, WIDTH = 60, 512
WORDS = [f"w{number}" for number in range(5_000)]
DATA = "--dataset custom --annotations ../annotations"
TRAINING = f"{DATA} --store ../store --epochs 1"
COMMANDS = {
    "info": "info ../store",
    "verify": "verify ../store",
    "export npy": "export ../store --layout npy --out rows",
    "export hdf5": "export ../store --layout hdf5 --out rows.h5",
    "export legacy": "export ../store --layout tvqa-frames --out legacy.h5",
    "import": "import legacy.h5 --layout tvqa-frames --store imported",
    "compare": "compare ../store ../store",
    "embed": f"embed {DATA} --store words --text glove --glove-weights ../glove.txt",
    "train, one epoch": f"train {TRAINING} --model transformer --out runs/a",
    "train, finished": f"train {TRAINING} --model transformer --out runs/a",
    "sweep, two blind runs": f"sweep {DATA} --blind --epochs 1 --models transformer "
    "--fusions concat --seeds 0 1 --out runs/b",
    "evaluate": "evaluate runs/a --split test --answers answers.csv --predictions predictions.json",
    "score": f"score predictions.json {DATA} --split test",
    "report": "report runs --split test",
    "report --html": "report runs --split test --html report.html",
}


def write_job(directory: Path, clips: int, questions: int) -> None:
    rng = random.Random(0)
    (directory / "annotations").mkdir(parents=True)
    tenth = clips // 10
    splits = {
        "test": range(tenth),
        "val": range(tenth, 2 * tenth),
        "train": range(2 * tenth, clips),
    }
    for split, numbers in splits.items():
        with (directory / f"annotations/{split}.csv").open("w") as file:
            table = csv.writer(file)
            table.writerow(["clip", "question", "choice1", "choice2", "choice3", "answer"])
            for number in [*numbers] * (questions // clips):
                texts = [" ".join(rng.sample(WORDS, length)) for length in (12, 3, 3, 3)]
                table.writerow([f"clip{number}", *texts, texts[rng.randint(1, 3)]])
    values = {"values": np.random.default_rng(0).random((ROWS, WIDTH)).astype(np.float16)}
    names = [f"clip{number}" for number in range(clips)]
    write_rows(directory / "store", "frames", Layout.dense(WIDTH), dict.fromkeys(names, values))
    (directory / "glove.txt").write_text("".join(f"{word}{' 0.5' * 300}\n" for word in WORDS))


def run_as_process(arguments: list[str]) -> None:
    process = subprocess.run([sys.executable, "-m", "reelqa", *arguments], capture_output=True)
    assert process.returncode == 0, process.stderr.decode()


def run_in_python(arguments: list[str]) -> None:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = reelqa.cli.main(arguments)
    assert status == 0, output.getvalue()


def time_command(call: Callable[[list[str]], None], command: str, directory: Path) -> float:
    directory.mkdir(exist_ok=True)
    with contextlib.chdir(directory):
        start_time = time.perf_counter()
        call(shlex.split(command))
        return time.perf_counter() - start_time


def run(_video: Path, scratch: Path) -> None:
    for size, (clips, questions) in SIZES.items():
        directory = scratch / size
        write_job(directory, clips, questions)
        print(f"\n{f'{clips:,} clips, {questions:,} questions':<34}{'process':>10}{'Python':>10}")
        for name, command in COMMANDS.items():
            times = [
                time_command(runner, command, directory / runner.__name__)
                for runner in (run_as_process, run_in_python)
            ]
            print(f"  {name:<32}{times[0]:>8.2f} s{times[1]:>8.2f} s", flush=True)
