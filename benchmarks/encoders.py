"""Clips to stored SigLIP rows against the bare network, and the memory of a `modern` worker."""

import shutil
import subprocess
import sys
from pathlib import Path

import av
import torch
import transformers

from benchmarks.memory import measure
from benchmarks.timing import time_side_by_side
from reelqa.extract import ExtractOptions, extract, sample_frames

COPY_COUNT = 2
SENTENCE = "Maria opened the window and looked outside. "


def time_rows(video: Path, scratch: Path) -> None:
    """Both have their network loaded already, and run in this process on all its cores."""
    (clips := scratch / "encoder-clips").mkdir()
    for copy in range(COPY_COUNT):
        shutil.copy(video, clips / f"{copy}{video.suffix}")
    options = ExtractOptions(recipe="modern", features=("frames",), workers=0)
    stages = options.resolve()

    def extract_clips():
        shutil.rmtree(store := scratch / "siglip.zarr", ignore_errors=True)
        assert extract(clips, store, options, stages=stages).stored == COPY_COUNT

    device = "cuda" if torch.cuda.is_available() else "cpu"
    directory = stages[0].weights.path
    network = transformers.AutoModel.from_pretrained(directory).vision_model.to(device)
    frames = COPY_COUNT * [sample.rgb for sample in sample_frames(video, fps=1)]
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    pixels = processor(frames, return_tensors="pt")["pixel_values"]

    @torch.inference_mode()
    def encode_frames():
        for batch in pixels.split(8):
            network(batch.to(device)).pooler_output.cpu()

    contenders = {
        "reelqa, from clips to a store": extract_clips,
        "the network on ready frames": encode_frames,
    }
    time_side_by_side("SigLIP base at 1 FPS", "rows/s", len(frames), contenders, repeats=1)


def add_speech(video: Path, scratch: Path) -> Path:
    subprocess.run(["espeak-ng", "-w", speech := scratch / "speech.wav", 6 * SENTENCE], check=True)
    with av.open(str(clip := scratch / "speech.mkv"), "w") as output:
        sources = [av.open(str(video)).streams.video[0], av.open(str(speech)).streams.audio[0]]
        copies = [output.add_stream_from_template(source) for source in sources]
        for source, copy in zip(sources, copies, strict=True):
            for packet in source.container.demux(source):
                if packet.size:
                    packet.stream = copy
                    output.mux(packet)
    return clip


def measure_worker(video: Path, scratch: Path) -> None:
    flags = ["--store", scratch / "modern.zarr", "--recipe", "modern", "--workers", "1"]
    command = [sys.executable, "-m", "reelqa", "extract", add_speech(video, scratch), *flags]
    _, client, worker = measure(command)
    print(
        f"The modern recipe peaks at {worker / 1e9:.2f} GB a worker; client {client / 1e9:.2f} GB"
    )


def run(video: Path, scratch: Path) -> None:
    time_rows(video, scratch)
    if shutil.which("espeak-ng"):
        measure_worker(video, scratch)
    else:
        print("Memory is skipped: it needs the espeak-ng program, to give Whisper work")
