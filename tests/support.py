"""Small datasets, stores and process helpers that the tests share."""

import itertools
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from reelqa import open_store
from reelqa.inference.trained.inputs import Inputs, Sources
from reelqa.store import Column, Layout, PartWriter, Source, ragged_rows, string_rows, write_feature
from reelqa.train import TrainOptions
from reelqa.train.config import resolve_config
from tests.inputs import marks

ROOT = Path(__file__).parents[1]
INPUTS = ROOT / "tests/inputs"
EXPECTED = json.loads((INPUTS / "expected.json").read_text())
requires_real_weights = pytest.mark.skipif(
    not os.environ.get("REELQA_REAL_WEIGHTS"), reason="needs REELQA_REAL_WEIGHTS"
)


def write_clip(directory, indices):
    """Write a directory of frames that encode `indices`."""
    from PIL import Image

    directory.mkdir(parents=True, exist_ok=True)
    for number, index in enumerate(indices, 1):
        Image.fromarray(marks.draw(index, 40, 24)).save(directory / f"{number}.png")
    return directory


def read_store_contents(store, feature="frames"):
    reader = open_store(store)
    return {clip: reader.read(feature, clip).squeeze(1).tolist() for clip in reader.clips(feature)}


def store_rows(store, name, layout, clips, settings=None, content="c", fps=3.0):
    """Write {clip: rows} as one part."""
    with write_feature(store, name, settings or {}) as writer:
        destination = writer.destination(replace(layout, fps=fps), {})
        with PartWriter(destination) as part:
            for clip, rows in clips.items():
                count = len(rows.get("counts", rows["values"]))
                part.append({"times": np.arange(count) / fps, **rows})
                part.commit(clip, Source(content, clip))


def write_tiny_dataset(directory, clips=(6, 3, 2)):
    """Write annotations in TVQA's layout, and a store in which `frames` has the answers."""
    rng = np.random.default_rng(0)
    store = directory / "store.zarr"
    words = ["cat", "dog", "hat", "mug", "pen"]
    rows = {name: {} for name in ("frames", "motion", "regions", "concepts")}
    subtitles = []
    question_ids = itertools.count(1)
    for split, count in zip(("train", "val", "test_public"), clips, strict=True):
        lines = []
        for clip in (f"{split}{number}" for number in range(count)):
            order = rng.permutation(5)
            word_indices = order.repeat(9)
            rows["frames"][clip] = {"values": np.eye(8)[word_indices] + 0.05 * rng.random((45, 8))}
            rows["motion"][clip] = {"values": rng.random((45, 6))}
            sizes = rng.integers(3, size=45)
            regions = [{"values": rng.random((n, 7)), "scores": rng.random(n)} for n in sizes]
            rows["regions"][clip] = ragged_rows(regions)
            rows["concepts"][clip] = string_rows([f"red {words[i]} , man" for i in word_indices])
            cues = [
                {"text": f"Line {i}.", "start": 3 * i + 1.5, "end": 3 * i + 2} for i in range(5)
            ]
            subtitles.append(json.dumps({"vid_name": clip, "sub": cues}))
            for segment, answer in enumerate(order.tolist()):
                question = {
                    "qid": next(question_ids),
                    "vid_name": clip,
                    "q": "What is it?",
                    "answer_idx": answer,
                }
                choices = {f"a{position}": word for position, word in enumerate(words)}
                span = f"{3 * segment + 1.1}-{3 * segment + 1.5 + segment / 10}"
                lines.append(json.dumps({**question, **choices, "ts": span, "show_name": "Show"}))
        (directory / f"tvqa_{split}.jsonl").write_text("\n".join(lines))
    (directory / "tvqa_preprocessed_subtitles.jsonl").write_text("\n".join(subtitles))
    ragged = Layout("ragged", {"values": Column("float16", (7,)), "scores": Column("float32")})
    layouts = Layout.dense(8), Layout.dense(6), ragged, Layout.strings()
    for (name, clip_rows), layout in zip(rows.items(), layouts, strict=True):
        store_rows(store, name, layout, clip_rows)
    return store


def create_resolved_inputs(options):
    sources = Sources(options)
    return Inputs(resolve_config(options, sources)[0], sources)


def start_python(*arguments, **options):
    """Start Python in the repository, in its own process group."""
    defaults = {"cwd": ROOT, "text": True, "start_new_session": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, *map(str, arguments)], **defaults | pipes | options)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def build_arguments(options, out, command="train"):
    words = [command, "--out", str(out)]
    for name, value in vars(options).items():
        if value != getattr(TrainOptions, name, None):
            values = value if isinstance(value, tuple) else [value]
            words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return words


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(load_file(first), load_file(second), atol=tolerance, rtol=0)
