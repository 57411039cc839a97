"""Clips to stored ResNet-101 rows as whole commands, start-up included, against a plain script."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks import formula_weights
from benchmarks.decoding import decode_every_frame, select_indices
from benchmarks.timing import time_side_by_side

COPY_COUNT = 12


def prepare_inputs(video: Path, scratch: Path, copy_count: int = COPY_COUNT):
    """Return a directory of clips, a checkpoint and the number of rows."""
    (clips := scratch / f"clips-{copy_count}").mkdir(exist_ok=True)
    for copy in range(copy_count):
        shutil.copy(video, clips / f"{copy}{video.suffix}")
    torch.save(
        formula_weights.create_resnet("resnet101").state_dict(), weights := scratch / "r101.pth"
    )
    return clips, weights, copy_count * len(select_indices(video))


def run_extract(clips: Path, weights: Path, scratch: Path):
    shutil.rmtree(store := scratch / "frames.zarr", ignore_errors=True)
    flags = ["--features", "frames", "--frames-weights", weights, "--store", store]
    command = [sys.executable, "-m", "reelqa", "extract", clips, *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def run_plain_script(clips: Path, weights: Path):
    """PyAV, Pillow and torchvision in one process, in batches of 8."""
    from torchvision import models, transforms

    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = models.resnet101().eval().to(device)
    network.load_state_dict(torch.load(weights))
    network.fc = torch.nn.Identity()
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = transforms.ToPILImage(), transforms.Resize((224, 224)), transforms.ToTensor(), normalize
    for clip in clips.iterdir():
        frames = torch.stack(
            list(map(transforms.Compose(steps), decode_every_frame(clip, select_indices(clip))))
        )
        with torch.inference_mode():
            rows = torch.cat([network(batch.to(device)).cpu() for batch in frames.split(8)])
        np.save(clips.parent / f"{clip.stem}.npy", rows.numpy())


def compare_commands(video: Path, scratch: Path, copy_count: int, repeats: int) -> None:
    clips, weights, rows = prepare_inputs(video, scratch, copy_count)
    baseline = [sys.executable, "-m", "benchmarks.frames", clips, weights]
    contenders = {
        "reelqa extract": lambda: run_extract(clips, weights, scratch),
        "plain script": lambda: subprocess.run(baseline, check=True),
    }
    title = f"{copy_count} copies of {video.name} to ResNet-101 rows"
    time_side_by_side(title, "frames/s", rows, contenders, repeats, warm_up=False)


def run(video: Path, scratch: Path) -> None:
    compare_commands(video, scratch, COPY_COUNT, repeats=1)


if __name__ == "__main__":
    run_plain_script(*map(Path, sys.argv[1:]))
