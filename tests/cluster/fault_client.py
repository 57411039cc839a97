"""The client that the fault tests kill. It imports no torch, so that it starts quickly."""

import sys
from pathlib import Path

from reelqa.cli import run
from tests.extract.mark_reader import extract_marks, mark_stage


def run_client(
    clips: Path, store: Path, scheduler: str | None = None, seconds: float = 0.03, workers: int = 2
) -> bool:
    cluster_arguments = {"scheduler": scheduler} if scheduler else {"workers": workers}
    stages = [mark_stage(seconds=seconds), mark_stage("copy")]
    print(summary := extract_marks(clips, store, stages, timeout_seconds=2, **cluster_arguments))
    return bool(summary.failed)


if __name__ == "__main__":
    sys.exit(run(run_client))
