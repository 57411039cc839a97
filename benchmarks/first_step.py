"""How long training takes to reach its first step on 150,000 questions."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pysubs2

from benchmarks.memory import measure
from reelqa import open_store
from reelqa.datasets import DatasetOptions
from reelqa.extract import TextOptions
from reelqa.extract.text import read_corpus
from reelqa.store import Layout, PartWriter, Source, string_rows, text_key, write_feature
from reelqa.streams.text_coverage import write_covered_keys


def write_rows(store: Path, name: str, layout: Layout, clips: dict) -> None:
    """Write {clip: rows} at 3 FPS."""
    with (
        write_feature(store, name, {}) as writer,
        PartWriter(writer.destination(replace(layout, fps=3.0), {})) as part,
    ):
        for clip, rows in clips.items():
            count = len(rows.get("counts", rows["values"]))
            part.append({"times": np.arange(count) / 3, **rows})
            part.commit(clip, Source("synthetic", clip))


def write_many_questions(
    directory: Path, clips: int, questions: int, rows: int = 60, width: int = 64
) -> None:
    """TVQA's layout and lengths of text, with synthetic words."""
    rng, words = random.Random(0), [f"w{n}" for n in range(20_000)]
    zipf = np.cumsum(1 / np.arange(1, 20_001)).tolist()

    def draw_text(length):
        return " ".join(rng.choices(words, cum_weights=zipf, k=rng.randint(1, 2 * length - 1)))

    directory.mkdir(parents=True, exist_ok=True)
    names, seconds = [f"clip{n}" for n in range(clips)], rows / 3
    for split, numbers in (
        ("train", range(questions // 10, questions)),
        ("val", range(questions // 10)),
    ):
        lines = []
        for number in numbers:
            start, choices = rng.uniform(0, seconds - 9), {f"a{i}": draw_text(6) for i in range(5)}
            row = {
                "qid": number,
                "vid_name": names[number * clips // questions],
                "q": draw_text(14),
            }
            lines.append(
                json.dumps(
                    {**row, **choices, "answer_idx": 0, "ts": f"{start:.2f}-{start + 9:.2f}"}
                )
            )
        (directory / f"tvqa_{split}.jsonl").write_text("\n".join(lines))
    starts = np.arange(0, seconds, 2.5).tolist()
    cues = (
        {"vid_name": n, "sub": [{"text": draw_text(12), "start": s, "end": s + 2} for s in starts]}
        for n in names
    )
    (directory / "tvqa_preprocessed_subtitles.jsonl").write_text("\n".join(map(json.dumps, cues)))
    phrases = [f"{rng.choice(words)} {rng.choice(words)}" for _ in range(40)]
    concepts = string_rows([" , ".join(rng.sample(phrases, 6)) for _ in range(rows)])
    values = {"values": np.random.default_rng(0).random((rows, width)).astype(np.float16)}
    write_rows(directory / "store", "frames", Layout.dense(width), dict.fromkeys(names, values))
    write_rows(directory / "store", "concepts", Layout.strings(), dict.fromkeys(names, concepts))


_TO_FIRST_STEP = """
import os, sys, reelqa.cli, reelqa.models as models
models.Model.losses = lambda *_: os._exit(0)
reelqa.cli.main(sys.argv[1:])
"""


def write_srt_files(source: Path, directory: Path) -> None:
    """The same annotations, with a subtitle file for each clip."""
    (directory / "tvqa_subtitles").mkdir(parents=True)
    for name in ("tvqa_train.jsonl", "tvqa_val.jsonl"):
        shutil.copy(source / name, directory)
    for line in (source / "tvqa_preprocessed_subtitles.jsonl").read_text().splitlines():
        clip, file = json.loads(line), pysubs2.SSAFile()
        for cue in clip["sub"]:
            times = (round(1000 * cue[edge]) for edge in ("start", "end"))
            file.append(pysubs2.SSAEvent(*times, text=cue["text"]))
        file.save(directory / f"tvqa_subtitles/{clip['vid_name']}.srt")


def write_token_rows(directory: Path) -> None:
    """A `bert` feature with every text, at one short row each."""
    dataset = DatasetOptions(dataset="tvqa", annotations=directory)
    corpus = read_corpus([dataset], directory / "store", TextOptions())
    with (
        write_feature(directory / "store", "bert", {}) as writer,
        PartWriter(writer.destination(Layout.dense(8, timed=False), {})) as part,
    ):
        for text in corpus.passages:
            part.append({"values": np.ones((1, 8))})
            part.commit(text_key(text))
    write_covered_keys(open_store(directory / "store")["bert"], corpus.text_set_hashes)


def time_first_steps(directory: Path) -> None:
    write_many_questions(directory, clips=22_000, questions=150_000, rows=230)
    write_srt_files(directory, srt := directory.with_name("srt"))
    write_token_rows(directory)
    for (kind, annotations), text in product(
        {"JSONL": directory, "SRT": srt}.items(), ("learned", "bert")
    ):
        flags = ["--dataset", "tvqa", "--annotations", annotations, "--store", directory / "store"]
        flags += ["--text", text, "--out", directory / f"run-{kind}-{text}"]
        command = [sys.executable, "-c", _TO_FIRST_STEP, "train", *flags]
        seconds, peak, _ = measure(command, stderr=subprocess.DEVNULL)
        print(
            f"150,000 questions, {kind} subtitles, {text} text: "
            f"first step after {seconds:.1f} s, peak {peak / 1e9:.2f} GB"
        )


def run(_video: Path, scratch: Path) -> None:
    time_first_steps(scratch / "many-questions")
