"""Time `zero_shot` calls for benchmarks.zero_shot, which also runs this under earlier versions."""

import json
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

from reelqa.experiments.zero_shot import ZeroShotOptions, zero_shot


def time_calls(weights: str, frame_count: int, scratch: Path, name: str) -> None:
    """Write the seconds of each call to scratch/name/seconds.json, beside the calls' runs.

    The first caller stores the visual tokens and deletes the clips, so that none is decoded again.
    """
    options = ZeroShotOptions(
        dataset="custom",
        annotations=scratch / "all",
        store=scratch / "store",
        frame_count=frame_count,
    )
    clip_directory = scratch / "clips"
    calls = {}
    if clip_directory.exists():
        calls["encoding"] = replace(options, annotations=scratch / "first", clips=(clip_directory,))
    else:
        calls["warm_up"] = replace(options, sample=1)
    calls["one"] = replace(options, sample=1)
    calls["all"] = options
    seconds = {}
    for call_name, call_options in calls.items():
        start_time = time.perf_counter()
        zero_shot(weights, call_options, scratch / name / call_name)
        seconds[call_name] = time.perf_counter() - start_time
        if call_options.clips:
            shutil.rmtree(clip_directory)
    (scratch / name / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    time_calls(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
