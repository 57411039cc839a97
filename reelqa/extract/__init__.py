"""Clips and text into a store. The client imports no torch; networks load on the workers."""

from reelqa.decode import sample_frames
from reelqa.extract.clip_extraction import extract
from reelqa.extract.contract import check_extractor
from reelqa.extract.in_process import Extracted, compute_features
from reelqa.extract.options import ExtractOptions, TextOptions
from reelqa.extract.summary import Summary
from reelqa.extract.text import embed

__all__ = [
    "ExtractOptions",
    "Extracted",
    "Summary",
    "TextOptions",
    "check_extractor",
    "compute_features",
    "embed",
    "extract",
    "sample_frames",
]
