"""Video to time on, when none is given."""

import itertools
from pathlib import Path

import av
import numpy as np
from PIL import Image

from reelqa.util.files import atomic_write


def write_synthetic_video(
    path: Path,
    seconds: float,
    size: tuple[int, int] = (1280, 720),
    fps: int = 30,
    seed: int = 0,
    key_frame_seconds: float | None = None,
) -> Path:
    """H.264 at x264's default settings: a slow pan over a texture, with a patch moving across."""
    rng = np.random.default_rng(seed)
    width, height = size
    coarse = Image.fromarray(rng.integers(0, 256, (height // 12, width // 12, 3), np.uint8))
    texture = np.asarray(coarse.resize((2 * width, 2 * height), Image.Resampling.BICUBIC))
    patch = height // 3
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=fps, width=width, height=height)
        if key_frame_seconds:
            stream.options = {"x264-params": f"keyint={round(key_frame_seconds * fps)}:scenecut=0"}
        for index in range(round(seconds * fps)):
            top, left = (int(side * (1 + np.sin(index / 200)) / 2) for side in (height, width))
            rgb = texture[top : top + height, left : left + width].copy()
            x = index * 5 % (width - patch)
            rgb[patch : 2 * patch, x : x + patch] = texture[:patch, :patch]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb)))
        container.mux(stream.encode())
    return path


def write_repeated(chunk: Path, path: Path, seconds: float) -> None:
    """Copy `chunk` end to end, up to the first key frame at or after `seconds`."""
    with atomic_write(path) as temporary, av.open(str(temporary), "w", format="mp4") as container:
        with av.open(str(chunk)) as source:
            stream = container.add_stream_from_template(source.streams.video[0])
        for repeat in itertools.count():
            with av.open(str(chunk)) as source:
                video = source.streams.video[0]
                for packet in source.demux(video):
                    if not packet.size:
                        continue
                    packet.pts += repeat * video.duration
                    packet.dts += repeat * video.duration
                    if packet.is_keyframe and packet.pts * float(video.time_base) >= seconds:
                        return
                    packet.stream = stream
                    container.mux(packet)
