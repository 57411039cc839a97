"""Decode videos, animations and frame directories into timed RGB frames, audio and subtitles."""

from reelqa.decode.frames import Frame
from reelqa.decode.sampling import Sample, Sampling, sample_frames

__all__ = ["Frame", "Sample", "Sampling", "sample_frames"]
