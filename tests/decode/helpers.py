"""Create test videos with the FFmpeg CLI, and read their frame indices with it or with reelqa."""

import subprocess

import numpy as np

from reelqa.decode import Sampling, sample_frames
from tests.inputs import marks
from tests.support import INPUTS

SOURCE = INPUTS / "good/h264_long_gop.mp4"


def run_ffmpeg(ffmpeg, *arguments, level="error"):
    """Run FFmpeg and return its stdout. String arguments are split on spaces; paths are not."""
    command = [ffmpeg, "-nostdin", "-y", "-v", level]
    for argument in arguments:
        command += argument.split() if isinstance(argument, str) else [argument]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def convert(ffmpeg, out, options, source=SOURCE):
    run_ffmpeg(ffmpeg, "-i", source, options, out)
    return out


def read_indices(path, **options):
    return [marks.read_marks(sample.rgb).index for sample in sample_frames(path, **options)]


def read_row_indices(path, sampling=None, **options):
    """Return the frame index of each row; by default, of every frame."""
    timed_frames = (sampling or Sampling("every")).read_timed_frames(path, **options)
    return [marks.read_marks(frame.rgb()).index for frame, times in timed_frames for _ in times]


def read_ffmpeg_indices(ffmpeg, path):
    """Return the index of every frame that the FFmpeg CLI outputs."""
    output = "-fps_mode passthrough -s 80x48 -f rawvideo -pix_fmt rgb24 -"
    raw = run_ffmpeg(ffmpeg, "-i", path, output, level="quiet")
    frames = np.frombuffer(raw, np.uint8).reshape(-1, 48, 80, 3)
    return [marks.read_marks(frame).index for frame in frames]
