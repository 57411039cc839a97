"""A custom table with a store of one row for each clip."""

import csv

from reelqa.store import Layout
from reelqa.train import TrainOptions
from tests.support import store_rows


def write_labelled_clips(directory, vectors, **columns):
    """Write a clip for each of `vectors`, and return the options that train on them.

    Each of `columns` has one cell for each clip.
    """
    clips = [f"c{index}" for index in range(len(vectors))]
    columns = {"clip": clips, "question": ["What is it?"] * len(clips), **columns}
    annotations = directory / "annotations"
    annotations.mkdir()
    with (annotations / "questions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    rows = {clip: {"values": vector[None]} for clip, vector in zip(clips, vectors, strict=True)}
    store = directory / "store.zarr"
    store_rows(store, "frames", Layout.dense(vectors.shape[1]), rows, content="")
    return TrainOptions(dataset="custom", annotations=annotations, store=store, trackers=())
