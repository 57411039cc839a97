"""`reelqa extract` as a whole command, beside a DataLoader with one decoding process a core.

It is sized for a GPU, and reports the utilisation of the card and of the cores.
"""

import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import models, transforms

from benchmarks.decoding import decode_every_frame, select_indices
from benchmarks.feed import create_tvqa_options
from benchmarks.frames import prepare_inputs
from reelqa.extract import sample_frames
from reelqa.util.process_resources import get_core_count

CLIP_COUNT = 160
DIRECTORY_COUNT = 600
RECIPE_CLIP_COUNT = 10
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


def load_clip(clips: list[Path]) -> tuple[str, torch.Tensor]:
    (clip,) = clips
    if clip.is_dir():
        images = [Image.open(file) for file in sorted(clip.iterdir())]
    else:
        images = map(Image.fromarray, decode_every_frame(clip, select_indices(clip), "NONE"))
    resize = transforms.Compose([transforms.Resize((224, 224)), transforms.PILToTensor()])
    return clip.stem, torch.stack([resize(image) for image in images])


@torch.inference_mode()
def run_loader_script(clips: Path, weights: Path) -> None:
    network = models.resnet101().eval()
    network.load_state_dict(torch.load(weights))
    network.fc = torch.nn.Identity()
    network.cuda()
    normalize = transforms.Normalize(MEAN, STD)
    paths = sorted(clips.iterdir())
    loader = DataLoader(paths, num_workers=get_core_count(), collate_fn=load_clip, pin_memory=True)
    for name, frames in loader:
        with torch.autocast("cuda", torch.float16):
            rows = network(normalize(frames.cuda(non_blocking=True) / 255))
        np.save(clips.parent / f"{name}.npy", rows.cpu().numpy())


def time_command(title: str, command: list, frame_count: int) -> None:
    card_percentages = []
    psutil.cpu_percent()
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        card_percentages.append(torch.cuda.utilization())
        time.sleep(0.1)
    seconds = time.perf_counter() - start_time
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    print(
        f"  {title:<32}{frame_count / seconds:>8,.0f} frames/s in {seconds:.0f} s; "
        f"card {statistics.mean(card_percentages):.0f}%, cores {psutil.cpu_percent():.0f}%",
        flush=True,
    )


def compare_commands(title: str, clips: Path, weights: Path, frame_count: int) -> None:
    print(f"\n{title}")
    store = clips.with_suffix(".zarr")
    flags = ["--features", "frames", "--frames-weights", weights, "--store", store]
    time_command("reelqa extract", ["-m", "reelqa", "extract", clips, *flags], frame_count)
    time_command("DataLoader script", ["-m", __name__, clips, weights], frame_count)


def write_frame_directories(video: Path, directory: Path) -> int:
    """Return the total frame count."""
    first_clip = directory / "0"
    first_clip.mkdir(parents=True)
    for index, sample in enumerate(sample_frames(video), 1):
        image = Image.fromarray(sample.rgb).resize((640, 360))
        image.save(first_clip / f"{index:05}.jpg", quality=90)
    for index in range(1, DIRECTORY_COUNT):
        shutil.copytree(first_clip, directory / str(index))
    return DIRECTORY_COUNT * len(list(first_clip.iterdir()))


def run(video: Path, scratch: Path) -> None:
    clips, weights, frame_count = prepare_inputs(video, scratch, CLIP_COUNT)
    compare_commands(f"{CLIP_COUNT} videos to ResNet-101 rows", clips, weights, frame_count)

    directories = scratch / "frame-directories"
    frame_count = write_frame_directories(video, directories)
    title = f"{DIRECTORY_COUNT} directories of JPEGs to ResNet-101 rows"
    compare_commands(title, directories, weights, frame_count)

    clips, _, frame_count = prepare_inputs(video, scratch, RECIPE_CLIP_COUNT)
    options = create_tvqa_options(scratch)
    command = ["-m", "reelqa", "extract", clips, "--store", scratch / "tvqa.zarr"]
    for name in ("frames_weights", "motion_weights", "regions_weights", "regions_labels"):
        command += [f"--{name.replace('_', '-')}", getattr(options, name)]
    print(f"\n{RECIPE_CLIP_COUNT} videos through the tvqa recipe")
    time_command("reelqa extract", command, frame_count)


if __name__ == "__main__":
    run_loader_script(*map(Path, sys.argv[1:]))
