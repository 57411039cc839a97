"""An extractor that needs no network, so that whole extractions run quickly."""

import ctypes
import os
import time

import numpy as np

from reelqa.extract import ExtractOptions, extract
from reelqa.extract.extractor_spec import ExtractorSpec
from reelqa.features import Extractor, Window
from reelqa.features.weights import Weights
from reelqa.store import Layout
from tests.inputs import marks

HANG, CRASH = 1001, 1002
"""Frames with these indices make `MarkReader` hang inside native code, or kill its process."""


class MarkReader(Extractor):
    """An extractor whose rows are the indices drawn in the frames."""

    outputs = ("marks",)
    batch_rows = 5

    def __init__(self, weights, *, seconds=0):
        self.seconds = seconds
        self.layouts = {"marks": Layout.dense(1)}

    def prepare(self, rgb):
        return marks.read_marks(rgb).index

    def compute(self, batch):
        if HANG in batch:
            ctypes.PyDLL(None).sleep(3600)  # holds the GIL, as a stuck decoder may
        if CRASH in batch:
            os._exit(1)
        time.sleep(self.seconds)
        return {"marks": np.array(batch, float).reshape(len(batch), -1)}


class WindowReader(MarkReader):
    source = "windows"

    def __init__(self, weights, *, window=(8, 8)):
        super().__init__(weights)
        self.window = Window(*window)
        length = self.window.before + self.window.after
        self.layouts = {"marks": Layout.dense(length // self.window.stride)}


def mark_stage(feature="frames", **options):
    weights = Weights("none", __file__, "0", "")
    reader = "WindowReader" if "window" in options else "MarkReader"
    return ExtractorSpec(f"{__name__}:{reader}", weights, options, {"marks": feature})


def extract_marks(inputs, store, stages=None, **options):
    options = ExtractOptions(**{"workers": None if "scheduler" in options else 0, **options})
    return extract(inputs, store, options, stages=stages or [mark_stage()])
