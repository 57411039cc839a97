"""One clip of three seconds to stored ResNet-101 rows, where starting up is most of the time."""

from pathlib import Path

from benchmarks.footage import write_synthetic_video
from benchmarks.frames import compare_commands


def run(_video: Path, scratch: Path) -> None:
    compare_commands(
        write_synthetic_video(scratch / "short.mp4", 3), scratch, copy_count=1, repeats=3
    )
