"""A table of questions about eight clips, as a user would write it, and its store."""

import numpy as np

from reelqa.store import Layout
from reelqa.train import TrainOptions
from tests.support import store_rows

HEADER = "clip,question,choice1,choice2,answer"
COLOURS = ("red", "blue")


def format_row(clip, number):
    return f"{clip},Which colour?,red,blue,{COLOURS[number % 2]}"


def write_table(path, rows, header=HEADER):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([header, *rows]))


def store_colours(store, name="frames", count=12, flipped=False):
    """Clip n lasts three seconds, and its rows show the colour n % 2."""
    rows_by_clip = {
        f"c{n}": {"values": np.tile(np.eye(4)[(n + flipped) % 2], (9, 1))} for n in range(count)
    }
    store_rows(store, name, Layout.dense(4), rows_by_clip)
    return store


def create_custom_options(directory):
    for split, numbers in {"train": range(6), "val": (6, 7), "test": range(8, 12)}.items():
        write_table(
            directory / f"annotations/{split}.csv", [format_row(f"c{n}", n) for n in numbers]
        )
    store = store_colours(directory / "store.zarr")
    return TrainOptions(
        model="tvqa",
        dataset="custom",
        annotations=directory / "annotations",
        store=store,
        width=4,
        epochs=1,
    )
