"""What each fast path gains on a whole step of real work, measured by turning it alone off."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks import formula_weights
from benchmarks.models import (
    DEVICE,
    create_hme_workload,
    create_image_workload,
    create_steps,
    create_tvqa_workload,
)
from reelqa import accel
from reelqa.extract import sample_frames
from reelqa.features import c3d

ROUND_COUNT = 3
Step = Callable[[], object]
_ALL_ON = "all on"
_CONVOLUTION_PATHS = ("folding", "fused_convolutions", "winograd", "products", "allocator")


def create_step_factory(workload) -> Callable[[], Step]:
    """A model consults the switch at each step, so one serves for every setting."""
    train, _ = create_steps(*workload)
    return lambda: train


def make_resnet_workload(video: Path, frames: int = 32) -> Step:
    network = accel.tune(formula_weights.create_resnet("resnet101"), DEVICE)

    @torch.inference_mode()
    def decode_and_encode():
        images = []
        for frame in islice(sample_frames(video), frames):
            image = torch.from_numpy(frame.rgb)[None].permute(0, 3, 1, 2)
            images.append(functional.interpolate(image, 224, mode="bilinear", antialias=True))
        return [network(batch.to(DEVICE) / 255).cpu() for batch in torch.cat(images).split(4)]

    return decode_and_encode


def make_c3d_workload(windows: int = 4) -> Step:
    network = accel.tune(c3d.build_layers(), DEVICE)
    accel.speed_up(network)
    pixels = torch.rand(windows, 3, 16, 112, 112, device=DEVICE)
    return torch.inference_mode()(lambda: [network(window).cpu() for window in pixels.split(1)])


def iter_workloads(video: Path):
    """Yield a title, a function that makes the step under the switch, and the paths it uses."""
    yield (
        "TVQA, training, batch 16",
        create_step_factory(create_tvqa_workload(batch_size=16)),
        ("products", "lstm", "dropout", "allocator"),
    )
    yield (
        "TVQA with MLB, training, batch 16",
        create_step_factory(create_tvqa_workload("mlb", batch_size=16)),
        ("dropout", "signed_root", "cache_pieces", "allocator"),
    )
    yield (
        "TVQA with BlockTucker, training, batch 2",
        create_step_factory(create_tvqa_workload("blocktucker", batch_size=2)),
        ("cache_pieces",),
    )
    yield (
        "HME, training, batch 8",
        create_step_factory(create_hme_workload(batch_size=8)),
        ("products", "lstm"),
    )
    yield (
        "The image attention model, training, batch 16",
        create_step_factory(create_image_workload(batch_size=16)),
        ("signed_root", "dropout", "cache_pieces"),
    )
    yield "Video to ResNet-101 rows", partial(make_resnet_workload, video), _CONVOLUTION_PATHS
    yield "C3D rows", make_c3d_workload, _CONVOLUTION_PATHS


def _time_step(step: Step) -> float:
    start_time = time.perf_counter()
    step()
    return time.perf_counter() - start_time


def measure_gains(make_step: Callable[[], Step], paths: list[str]) -> dict[str, float]:
    """How much quicker the step is with each path than without. The settings take turns."""
    default_step = make_step()
    contenders = {_ALL_ON: default_step}
    for path in set(paths) - {"allocator"}:
        with accel.no_fast_paths(path):
            step = make_step()
            if step is not default_step:
                step()  # a tuned network lays out its weights at its first call
        contenders[path] = accel.no_fast_paths(path)(step)
    seconds = defaultdict(list)
    for _ in range(ROUND_COUNT):
        with accel.tuned_process():
            default_step()  # takes the pages that later steps reuse
            for name, step in contenders.items():
                seconds[name].append(_time_step(step))
        if "allocator" in paths:
            with accel.no_fast_paths("allocator"), accel.tuned_process():
                default_step()
                seconds["allocator"].append(_time_step(default_step))
    with_all = statistics.median(seconds[_ALL_ON])
    return {path: statistics.median(seconds[path]) / with_all - 1 for path in paths}


def run(video: Path, scratch: Path) -> None:
    best: dict[str, float] = {}
    for title, make_step, paths in iter_workloads(video):
        print(f"\n{title}", flush=True)
        for path, gain in measure_gains(make_step, list(filter(accel.is_on, paths))).items():
            print(f"  {path:<20}{gain:>+7.0%}", flush=True)
            best[path] = max(gain, best.get(path, gain))
    print("\nEach path's largest gain")
    for path, state in accel.status().items():
        print(f"  {path:<20}{best[path]:>+7.0%}" if path in best else f"  {path:<20}{state}")
