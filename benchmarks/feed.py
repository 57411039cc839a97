"""How many rows one worker can decode and prepare for each recipe, if its networks take no time."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import formula_weights
from reelqa.extract import ExtractOptions, extract
from reelqa.extract.extractor_spec import load_networks, release_networks
from reelqa.util.process_resources import THREADS_VARIABLE, override_environment

COPY_COUNT = 8


def create_null_compute(network):
    """A replacement for `compute` that returns zero rows in the correct layout."""

    def create_rows(layout, count):
        arrays = {}
        for name, column in layout.arrays.items():
            length = 0 if layout.is_item_array(name) else count
            arrays[name] = np.zeros((length, *column.shape), column.dtype)
        del arrays["times"]
        return arrays

    return lambda batch: {
        name: create_rows(network.layouts[name], len(batch)) for name in network.requested_outputs
    }


def create_tvqa_options(scratch: Path) -> ExtractOptions:
    states = {
        "frames_weights": formula_weights.create_resnet("resnet101").state_dict(),
        "motion_weights": formula_weights.create_c3d_state("mmaction2"),
        "regions_weights": formula_weights.create_frcnn_state(),
    }
    files = {flag: str(scratch / f"{flag}.pth") for flag in states}
    for flag, state in states.items():
        torch.save(state, files[flag])
    labels = formula_weights.write_labels(scratch / "labels")
    return ExtractOptions(workers=0, regions_labels=str(labels), **files)


def time_feed(clips: Path, options: ExtractOptions, scratch: Path) -> None:
    stages = options.resolve()
    for network in load_networks(stages):
        network.compute = create_null_compute(network)
    core_ids = sorted(os.sched_getaffinity(0))
    rates = []
    for core_count in range(1, min(2, len(core_ids)) + 1):
        shutil.rmtree(store := scratch / "feed.zarr", ignore_errors=True)
        os.sched_setaffinity(0, core_ids[:core_count])
        with override_environment({THREADS_VARIABLE: str(core_count)}):
            start_time = time.perf_counter()
            summary = extract(clips, store, options, stages=stages)
            rates.append(summary.rows / (time.perf_counter() - start_time))
        os.sched_setaffinity(0, core_ids)
        assert summary.stored == COPY_COUNT
        gain = rates[-1] / rates[0]
        print(f"  {options.recipe:<8}{core_count} cores{rates[-1]:>9.1f} rows/s{gain:>7.2f}x")
    release_networks()


def run(video: Path, scratch: Path) -> None:
    (clips := scratch / "feed-clips").mkdir()
    for copy in range(COPY_COUNT):
        shutil.copy(video, clips / f"{copy}{video.suffix}")
    print(f"\nOne worker's feed from {video.name}")
    time_feed(clips, create_tvqa_options(scratch), scratch)
    time_feed(clips, ExtractOptions(recipe="light", workers=0), scratch)
    time_feed(clips, ExtractOptions(recipe="modern", features=("frames",), workers=0), scratch)
