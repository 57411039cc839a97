"""The `demo` command: render synthetic clips, then extract, train, evaluate and report."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import reelqa.train
from reelqa.experiments.report import build_report
from reelqa.experiments.report.formats import write_report_files
from reelqa.extract import ExtractOptions, TextOptions, embed, extract
from reelqa.train import TrainOptions
from reelqa.util.errors import AbortedError
from reelqa.util.files import check_output_directory
from reelqa.util.progress import suppress_logging
from reelqa.workflows.synthetic import FRAME_GROUP, SUBTITLE_GROUP, write_dataset

CLIP_COUNTS = {"train": 44, "val": 16, "test": 16}
_EPOCHS = 6  # a quarter of the default: validation stops improving by then
_STREAMS = {
    "both": ("subtitles", "frames"),
    "subtitles-only": ("subtitles",),
    "frames-only": ("frames",),
}
_NOTICE = "This data is synthetic: it shows that the pipeline works, not how well models do on TV."


def demo(directory: Path, workers: int | None = None) -> dict[str, dict[str, Any]]:
    """Train one run for each set of streams, and return their test scores."""
    annotations = directory / "annotations"
    store = directory / "features.zarr"
    marker = directory / "SYNTHETIC.txt"
    check_output_directory(directory, marker.name, "demo")
    extract_options = ExtractOptions(
        recipe="light",
        features=("frames",),
        frames_weights="timm/resnet18.a1_in1k",
        frames_resize="squash",  # a crop would cut off shapes near the edges
        fps=1,  # a shape stays for three seconds
        workers=workers,
    )
    extract_options.resolve()

    print(f"{_NOTICE}\n\nRendering {sum(CLIP_COUNTS.values())} clips into {directory}", flush=True)
    directory.mkdir(parents=True, exist_ok=True)
    marker.write_text(_NOTICE + "\n")
    write_dataset(directory, CLIP_COUNTS)

    print("Extracting ResNet-18 frame features and BERT token embeddings", flush=True)
    summaries = [extract(directory / "clips", store, extract_options)]
    summaries += embed("tvqa", annotations, store, TextOptions(), extract_options).values()
    for summary in summaries:
        if not summary.is_complete:
            raise AbortedError(f"some of the demo's clips or texts were not stored.\n{summary}")

    options = TrainOptions(
        dataset="tvqa", annotations=annotations, store=store, model="transformer", epochs=_EPOCHS
    )
    runs = {name: directory / "runs" / f"transformer-{name}" for name in _STREAMS}
    scores = {}
    for name, streams in _STREAMS.items():
        print(f"Training the transformer on {' and '.join(streams)}", flush=True)
        with suppress_logging():
            reelqa.train.train(replace(options, streams=streams), runs[name])
            scores[name] = reelqa.train.evaluate(runs[name], "test").scores

    page = directory / "report.html"
    run_directories = list(runs.values())
    write_report_files(build_report(run_directories, "test"), {"html": page})
    _print_scores(scores)
    print(f"\nOpen {page} to see the intervals and the errors. Then try these:")
    for command in _suggest_commands(directory, runs["frames-only"]):
        print(f"  {shlex.join(command)}")
    return scores


def _print_scores(scores: dict[str, dict[str, Any]]) -> None:
    print(f"\nAccuracy on {CLIP_COUNTS['test']} unseen synthetic clips (chance is 20%)")
    print(f"  {'streams':<16}{FRAME_GROUP:>20}{SUBTITLE_GROUP:>20}")
    for name, run_scores in scores.items():
        accuracies = [
            run_scores["groups"][group]["accuracy"] for group in (FRAME_GROUP, SUBTITLE_GROUP)
        ]
        cells = "".join(f"{accuracy:>20.1%}" for accuracy in accuracies)
        print(f"  {name:<16}{cells}")


def _suggest_commands(directory: Path, run: Path) -> list[list[str]]:
    store = str(directory / "features.zarr")
    clip = "test_clip_000"
    question = ["What colour is the shape?", "--span", "1", "2"]
    question += ["--choices", "red", "green", "blue"]
    data = ["--dataset", "tvqa", "--annotations", str(directory / "annotations"), "--store", store]
    grid = ["--models", "transformer", "--fusions", "concat", "mlb"]
    return [
        ["reelqa", "show", store, clip, "--out", str(directory / "sheet.png")],
        ["reelqa", "ask", str(run), str(directory / "clips" / f"{clip}.mp4"), *question],
        ["reelqa", "sweep", *data, *grid, "--out", str(directory / "sweep")],
    ]
