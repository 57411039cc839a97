from dataclasses import replace

import numpy as np

from reelqa import open_store
from reelqa.store import Layout, PartWriter, write_feature

DENSE = replace(Layout.dense(2048), fps=3.0)


def generate_rows(seed, count=70):
    return np.random.default_rng(seed).random((count, 2048)).astype(np.float16)


def publish(destination, clips, note=""):
    with PartWriter(destination) as part:
        for clip, values in clips.items():
            part.append({"times": np.arange(len(values)) / 3, "values": values})
            part.commit(clip, note=note)


def write_seeds(store, *parts):
    """Each of `parts` maps clips to the seeds of their rows."""
    with write_feature(store, "frames", {}) as writer:
        for seeds in parts:
            clips = {clip: generate_rows(seed) for clip, seed in seeds.items()}
            publish(writer.destination(DENSE, {}), clips)
    return store


def read_seeds(store, feature="frames"):
    """For each stored clip, the seed from which `generate_rows` made it."""
    known = {generate_rows(seed).tobytes(): seed for seed in range(6)}
    opened = open_store(store)
    return {clip: known[opened.read(feature, clip).tobytes()] for clip in opened.clips(feature)}


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def get_only_part(store, feature="frames"):
    (part,) = (store / feature).glob("part-*")
    return part


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
