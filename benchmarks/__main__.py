"""Run benchmarks: python -m benchmarks [NAME...] [--video FILE]. Nothing else should be running."""

import argparse
import importlib
import re
import tempfile
from pathlib import Path

from benchmarks.footage import write_synthetic_video

DEFAULT_BENCHMARKS = ("decoding", "frames", "spans")


def list_benchmarks() -> list[str]:
    """The modules here that define `run(video, scratch)`, found without importing any."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return [file.stem for file in files if re.search(r"\ndef run\(_?video", file.read_text())]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "names",
    nargs="*",
    help=f"{' '.join(list_benchmarks())}; default: {' '.join(DEFAULT_BENCHMARKS)}",
)
parser.add_argument("--video", type=Path, help="default: 20 s of synthetic 720p H.264")
arguments = parser.parse_args()
for name in set(arguments.names) - set(list_benchmarks()):
    parser.error(f"unknown benchmark {name}; choose from {', '.join(list_benchmarks())}")
with tempfile.TemporaryDirectory() as scratch:
    video = arguments.video or write_synthetic_video(Path(scratch, "synthetic.mp4"), 20)
    for name in arguments.names or DEFAULT_BENCHMARKS:
        importlib.import_module(f"benchmarks.{name}").run(video, Path(scratch))
