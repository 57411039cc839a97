"""720p H.264 to RGB at 3 FPS, against torchcodec, decord and a plain PyAV loop; then JPEGs."""

import math
from pathlib import Path

import av
import numpy as np
from PIL import Image
from torchvision.io import decode_image

from benchmarks.timing import time_side_by_side
from reelqa.extract import sample_frames


def select_indices(video: Path) -> list[int]:
    with av.open(str(video)) as container:
        stream = container.streams.video[0]
        rate, count = stream.average_rate, stream.frames
    return [int(row * rate / 3) for row in range(math.ceil(count * 3 / rate))]


def decode_every_frame(video: Path, indices: list[int], thread_type: str = "AUTO"):
    with av.open(str(video)) as container:
        container.streams.video[0].thread_type = thread_type
        frames = enumerate(container.decode(video=0))
        return [frame.to_ndarray(format="rgb24") for index, frame in frames if index in indices]


def time_frame_directory(video: Path, directory: Path) -> None:
    directory.mkdir()
    for number, sample in enumerate(sample_frames(video), 1):
        Image.fromarray(sample.rgb).resize((640, 360)).save(directory / f"{number}.jpg", quality=90)
    files = list(directory.iterdir())
    contenders = {
        "reelqa": lambda: [sample.rgb.shape for sample in sample_frames(directory)],
        "torchvision, one thread": lambda: [decode_image(str(file)).shape for file in files],
    }
    time_side_by_side("Reading a directory of 640x360 JPEGs", "frames/s", len(files), contenders)


def run(video: Path, scratch: Path) -> None:
    indices = select_indices(video)
    contenders = {
        "reelqa": lambda: [sample.rgb for sample in sample_frames(video)],
        "PyAV, every frame": lambda: decode_every_frame(video, indices),
    }
    try:
        from torchcodec.decoders import VideoDecoder

        def decode_with_torchcodec(threads):
            decoder = VideoDecoder(video, dimension_order="NHWC", num_ffmpeg_threads=threads)
            return decoder.get_frames_at(indices).data.numpy()

        contenders["torchcodec, automatic threads"] = lambda: decode_with_torchcodec(0)
        contenders["torchcodec, 8 threads"] = lambda: decode_with_torchcodec(8)
        decode_with_torchcodec(0)
    except (ImportError, OSError, RuntimeError) as error:
        contenders = dict(list(contenders.items())[:2])
        print(f"torchcodec is skipped; it needs FFmpeg's libraries: {str(error)[:80]}")
    import decord

    contenders["decord"] = lambda: decord.VideoReader(str(video)).get_batch(indices).asnumpy()

    actual = contenders["reelqa"]()
    for name, decode in list(contenders.items())[1:]:
        difference = max(
            np.abs(a.astype(int) - b).max() for a, b in zip(actual, decode(), strict=True)
        )
        print(f"largest pixel difference from {name}: {difference}")
    time_side_by_side(f"Decoding {video.name} at 3 FPS", "frames/s", len(indices), contenders)
    time_frame_directory(video, scratch / "frames")
