"""32 frames of a 20-minute and a 2-hour 720p video, and short GIFs, against torchcodec and decord.

    python -m benchmarks.sparse --directory /tmp/sparse

The long videos repeat one short encode by stream copy. Files that are in the directory are reused.
"""

import argparse
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from benchmarks.footage import write_repeated, write_synthetic_video
from benchmarks.timing import time_side_by_side
from reelqa.decode import Sampling, sample_frames
from reelqa.util.process_resources import get_core_count

COUNT = 32
KEY_FRAME_SECONDS = 5
SEGMENT_SECONDS = 20
Contenders = dict[str, Callable[[], object]]


def write_long_video(directory: Path, minutes: float, height: int) -> Path:
    path = directory / f"{minutes:g}-minutes-{height}p.mp4"
    chunk = directory / f"chunk-{height}p.mp4"
    if not path.exists():
        if not chunk.exists():
            size = (height * 16 // 9, height)
            write_synthetic_video(chunk, SEGMENT_SECONDS, size, key_frame_seconds=KEY_FRAME_SECONDS)
        # With one more key frame than a round length has, the frames do not all lie on key frames.
        write_repeated(chunk, path, minutes * 60 + KEY_FRAME_SECONDS)
    return path


def create_peers(path: Path, indices: list[int]) -> Contenders:
    """Each opens the file and is told which frames to take, as RGB."""
    import decord
    from torchcodec.decoders import VideoDecoder

    def decode_with_torchcodec(seek_mode: str, threads: int) -> np.ndarray:
        options = {"seek_mode": seek_mode, "num_ffmpeg_threads": threads}
        decoder = VideoDecoder(path, dimension_order="NHWC", **options)
        return decoder.get_frames_at(indices).data.numpy()

    contenders: Contenders = {"torchcodec, exact": lambda: decode_with_torchcodec("exact", 0)}
    if path.suffix == ".gif":
        contenders["torchcodec, exact, one thread"] = lambda: decode_with_torchcodec("exact", 1)
    else:
        contenders["torchcodec, approximate"] = lambda: decode_with_torchcodec("approximate", 0)
        contenders["decord"] = lambda: decord.VideoReader(str(path)).get_batch(indices).asnumpy()
    return contenders


def compare(title: str, contenders: Contenders, frames: int, rounds: int) -> None:
    """The check that all give the same pixels also serves to warm each up."""
    reelqa_entry, *others = contenders
    reference = np.stack(contenders[reelqa_entry]())
    for name in others:
        pairs = zip(reference, contenders[name](), strict=True)
        difference = max(np.abs(a.astype(np.int16) - b).max() for a, b in pairs)
        print(f"largest pixel difference from {name}: {difference}")
    time_side_by_side(title, "frames/s", frames, contenders, rounds, warm_up=False)


def time_video(path: Path, rounds: int) -> None:
    with av.open(str(path)) as container:
        total = container.streams.video[0].frames
    indices = [(2 * part + 1) * total // (2 * COUNT) for part in range(COUNT)]
    contenders = {"reelqa": lambda: [sample.rgb for sample in sample_frames(path, count=COUNT)]}
    compare(
        f"{COUNT} frames of {path.name}", contenders | create_peers(path, indices), COUNT, rounds
    )

    def decode_by_frame_number() -> list[np.ndarray]:
        timeline = Sampling("inner", count=COUNT).read_timed_frames(path, threads=get_core_count())
        return [frame.rgb() for frame, times in timeline if times]

    title = f"The same by frame number, as --frame-count {COUNT} stores them"
    time_side_by_side(
        title, "frames/s", COUNT, {"reelqa": decode_by_frame_number}, rounds, warm_up=False
    )


def write_short_gif(directory: Path, frames: int = 30) -> Path:
    """As in TGIF-QA: three seconds at 10 frames a second."""
    path = directory / "short.gif"
    if not path.exists():
        video = write_synthetic_video(directory / "short.mp4", frames / 10, (480, 270), fps=10)
        first, *rest = (Image.fromarray(sample.rgb) for sample in sample_frames(video, fps=10))
        first.save(path, save_all=True, append_images=rest, duration=100)
    return path


def time_gif(path: Path, rounds: int) -> None:
    starts = [frame.start for frame, _ in Sampling("every").read_timed_frames(path)]
    for label, options in (("at 3 FPS", {"fps": 3}), ("8 frames", {"count": 8})):
        times = [sample.time_seconds for sample in sample_frames(path, **options)]
        exact = (Fraction(time).limit_denominator(10**6) for time in times)
        indices = [sum(start <= time for start in starts) - 1 for time in exact]
        reelqa_entry = {
            "reelqa": lambda o=options: [sample.rgb for sample in sample_frames(path, **o)]
        }
        compare(
            f"{path.name}, {label}",
            reelqa_entry | create_peers(path, indices),
            len(indices),
            10 * rounds,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", type=Path, required=True, help="where the videos are kept")
    parser.add_argument("--minutes", type=float, nargs="*", default=[20, 120])
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--gif", type=Path, help="a GIF to time, in place of a synthetic one")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for minutes in arguments.minutes:
        time_video(
            write_long_video(arguments.directory, minutes, arguments.height), arguments.rounds
        )
    time_gif(arguments.gif or write_short_gif(arguments.directory), arguments.rounds)


if __name__ == "__main__":
    main()
