"""ResNet-101, the detector, C3D and BERT in one process, against the plain modules."""

import json
import random
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers

from benchmarks import formula_weights
from benchmarks.models import DEVICE
from benchmarks.timing import time_side_by_side
from reelqa import ReelqaError, accel
from reelqa.decode import Sampling
from reelqa.extract import TextOptions, sample_frames
from reelqa.extract.streaming import read_extractor_inputs
from reelqa.extract.text import split_text_batches
from reelqa.features import c3d
from reelqa.features.appearance import Appearance
from reelqa.features.bert import TokenEncoder
from reelqa.features.frcnn import VisualGenomeRegions


def time_appearance(video: Path, scratch: Path) -> None:
    """Both start from frames that are already 224 by 224, on the host, and end on the host."""
    plain = formula_weights.create_resnet("resnet101")
    torch.save(plain.state_dict(), path := scratch / "resnet101.pth")
    plain.fc = torch.nn.Identity()
    plain.to(DEVICE)
    settings = Appearance.resolve(weights=str(path), recipe_model="resnet101").settings
    tuned = Appearance(path, **settings)
    tuned.tune()
    tuned.requested_outputs = ("frames",)
    distinct_frames = [tuned.prepare(sample.rgb) for sample in islice(sample_frames(video), 32)]
    frames = list(islice(cycle(distinct_frames), tuned.batch_rows))

    @torch.inference_mode()
    def encode_with_torchvision():
        pixels = (torch.stack(frames).to(DEVICE) - tuned.mean) / tuned.std
        plain(pixels.permute(0, 3, 1, 2).contiguous()).cpu()

    contenders = {"reelqa": lambda: tuned.compute(frames), "torchvision": encode_with_torchvision}
    time_side_by_side("ResNet-101 on ready frames", "frames/s", len(frames), contenders, repeats=2)


def create_detector(scratch: Path):
    torch.save(formula_weights.create_frcnn_state(), path := scratch / "frcnn.bin")
    labels = {"objects": ["object"] * 1600, "attributes": ["attribute"] * 400}
    settings = {"count": 36, "short_side": 600, "selection": "ranked"}
    return VisualGenomeRegions(path, **VisualGenomeRegions.implied, **settings, **labels)


def time_detector(video: Path, scratch: Path) -> None:
    tuned = create_detector(scratch)
    with accel.no_fast_paths():
        plain = create_detector(scratch)
    rgb = next(sample_frames(video)).rgb[:720, :1200]
    frames = tuned.batch_rows
    contenders = {
        name: lambda network=network: network.compute([network.prepare(rgb) for _ in range(frames)])
        for name, network in (("reelqa", tuned), ("the same layers, untuned", plain))
    }
    time_side_by_side("Faster R-CNN, 600x1000, 300 proposals", "frames/s", frames, contenders, 2)


def time_motion(video: Path, scratch: Path) -> None:
    torch.save(state := formula_weights.create_c3d_state(), path := scratch / "c3d.pth")
    motion, plain = (
        c3d.Motion(path, layer="fc6", squashed=False),
        c3d.build_layers()[:-2].to(DEVICE),
    )
    plain.load_state_dict(state, strict=False)
    step = motion.batch_rows
    windows = [
        chunk.prepared
        for chunk in islice(read_extractor_inputs(video, Sampling(), {0: motion}), 3 * step)
    ]
    groups = [windows[start : start + step] for start in range(0, len(windows), step)]

    @accel.no_fast_paths()
    @torch.inference_mode()
    def encode_each_window():
        for window in (window for group in groups for window in group):
            pixels = torch.stack(window).to(DEVICE) - motion.mean
            plain(pixels.permute(3, 0, 1, 2).contiguous()[None]).cpu()

    contenders = {"reelqa": lambda: list(map(motion.compute, groups)), "plain": encode_each_window}
    time_side_by_side("C3D fc6", "rows/s", sum(map(len, groups)), contenders, repeats=2)


def make_texts(questions: int = 300) -> list[str]:
    """A question and five choices in turn, with TVQA's mean lengths."""
    rng, words = random.Random(0), json.__doc__.lower().split()
    words = [word for word in words if word.isalpha()]
    means = [13, 5, 5, 5, 5, 5] * questions
    return [" ".join(rng.choices(words, k=1 + int(rng.expovariate(1 / (n - 1))))) for n in means]


def time_bert(texts: list[str]) -> None:
    directory = Path(TextOptions().resolve()[0].weights.path)
    encoder = TokenEncoder(directory, max_tokens=300)
    plain = transformers.AutoModel.from_pretrained(directory).to(DEVICE)

    @torch.inference_mode()
    def encode_in_file_order():
        for start in range(0, len(texts), 32):
            tokens = encoder.tokenizer(texts[start : start + 32], padding=True, return_tensors="pt")
            plain(**tokens.to(DEVICE)).last_hidden_state.cpu()

    contenders = {
        "reelqa": lambda: [
            encoder.compute(list(batch)) for batch in split_text_batches({t: t for t in texts})
        ],
        "transformers, batches of 32": encode_in_file_order,
    }
    time_side_by_side(
        "BERT token embeddings", "texts/s", len(texts), contenders, 1, DEVICE.type == "cuda"
    )


@accel.tuned_process()
def run(video: Path, scratch: Path) -> None:
    time_appearance(video, scratch)
    time_detector(video, scratch)
    time_motion(video, scratch)
    try:
        time_bert(make_texts())
    except ReelqaError as error:
        print(f"BERT is skipped: {error}")
