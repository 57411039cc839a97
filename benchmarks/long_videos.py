"""Query selection against uniform sampling, on short clips and on 10-minute videos made of them.

    python -m benchmarks.long_videos QUESTIONS.csv CLIPS_DIRECTORY WORK_DIRECTORY

The table has the columns `clip`, `question` and `answer`. Its clips are shuffled and joined, and
each question is asked about one video that holds its clip. The figures come from `reelqa extract`
and `reelqa zero-shot`, and the work directory keeps their results, so a second call with more
questions reuses them. `--model benchmarks.long_videos:FrameReader` measures only the hit rates.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import av

from reelqa.datasets import Question
from reelqa.inference import FeatureSource, Prediction, ZeroShotPredictor
from reelqa.runs.results import SplitResult, load_result
from reelqa.runs.run import Run
from reelqa.tasks.intervals import Clusters, Jackknife

FPS, WIDTH, HEIGHT = 3, 298, 224  # those of the compressed MSR-VTT clips
Row = dict[str, str]


class FrameReader(ZeroShotPredictor):
    """Reads the frames, so that their times are recorded, and gives no answer."""

    def predict(self, questions: Sequence[Question], source: FeatureSource) -> list[Prediction]:
        source.read_frames(questions[0])
        return [Prediction() for _ in questions]


def count_frames(path: Path) -> int:
    with av.open(path) as container:
        return container.streams.video[0].frames


def plan_videos(frame_counts: dict[str, int], seconds: int, seed: int) -> list[list[str]]:
    """Shuffle the clips into videos of at least `seconds`. The last is filled from the first."""
    clips = sorted(frame_counts)
    random.Random(seed).shuffle(clips)
    videos: list[list[str]] = [[]]
    for index, clip in enumerate(clips * 2):
        if sum(map(frame_counts.__getitem__, videos[-1])) >= seconds * FPS:
            if index >= len(clips):
                break
            videos.append([])
        if clip not in videos[-1]:
            videos[-1].append(clip)
    return videos


def join_clips(paths: Sequence[Path], output: Path) -> None:
    if output.exists():
        return
    partial = output.parent.with_name(output.name)
    with av.open(partial, "w") as container:
        options = {"crf": "18", "preset": "veryfast", "g": "15", "threads": "1"}
        stream = container.add_stream("libx264", FPS, options, width=WIDTH, height=HEIGHT)
        for path in paths:
            with av.open(path) as clip:
                for frame in clip.decode(video=0):
                    pixels = frame.to_ndarray(width=WIDTH, height=HEIGHT, format="yuv420p")
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "yuv420p")))
        container.mux(stream.encode())
    partial.rename(output)


def write_long_videos(
    paths: dict[str, Path], directory: Path, seconds: int, shuffle_count: int
) -> dict[str, list[Row]]:
    """Return, for each clip and shuffle, the `clip`, `start` and `end` of its first occurrence."""
    frame_counts = {clip: count_frames(path) for clip, path in paths.items()}
    occurrences: dict[str, list[Row]] = defaultdict(list)
    paths_by_output = {}
    for seed in range(shuffle_count):
        for index, clips in enumerate(plan_videos(frame_counts, seconds, seed)):
            name = f"joined{seed}-{index}"
            paths_by_output[directory / f"{name}.mp4"] = [paths[clip] for clip in clips]
            start = 0
            for clip in clips:
                stop = start + frame_counts[clip]
                if len(occurrences[clip]) == seed:
                    span = {"start": str(start / FPS), "end": str(stop / FPS - 0.001)}
                    occurrences[clip].append({"clip": name, **span})
                start = stop
    directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as processes:
        list(processes.map(join_clips, paths_by_output.values(), paths_by_output))
    return occurrences


def write_table(rows: Sequence[Row], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "test.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_data(arguments: argparse.Namespace) -> None:
    """Write the directories `long` and `short`, each with its questions and its list of clips."""
    questions_by_clip = defaultdict(list)
    with arguments.questions.open(newline="") as file:
        for row in csv.DictReader(file):
            questions_by_clip[row["clip"]].append(row)
    clips = sorted(questions_by_clip)[: arguments.clip_count]
    paths = {clip: arguments.clips.absolute() / f"{clip}.mp4" for clip in clips}
    video_directory = arguments.work.absolute() / "long/videos"
    occurrences = write_long_videos(paths, video_directory, arguments.seconds, arguments.shuffles)

    short_rows, long_rows = [], []
    for clip_index, clip in enumerate(clips):
        questions = questions_by_clip[clip]
        random.Random(clip).shuffle(questions)
        for index, question in enumerate(questions[: arguments.questions_per_clip]):
            row = {name: question[name] for name in ("clip", "question", "answer")}
            short_rows.append({"id": f"{clip}-{index}", **row})
            shuffle = (clip_index + index) % arguments.shuffles
            long_rows.append(short_rows[-1] | occurrences[clip][shuffle])
    for name, rows, files in (
        ("short", short_rows, paths.values()),
        ("long", long_rows, sorted(video_directory.iterdir())),
    ):
        write_table(rows, arguments.work / name / "questions")
        (arguments.work / name / "clips.txt").write_text("".join(f"{file}\n" for file in files))


def run_reelqa(*arguments: object) -> None:
    command = [sys.executable, "-m", "reelqa", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def answer_questions(arguments: argparse.Namespace, length: str, selection: str) -> SplitResult:
    directory = arguments.work / length
    clips = f"@{directory}/clips.txt"
    flags = ["--dataset", "custom", "--annotations", directory / "questions", "--split", "test"]
    flags += ["--clips", clips, "--no-timestamps", "--frame-count", arguments.frame_count]
    flags += ["--frame-selection", selection, "--out", directory / selection]
    threads = ["--threads", arguments.threads] if arguments.threads else []
    if selection == "query":
        store = ["--store", directory / "store"]
        recipe = ["--recipe", "modern", "--features", "frames", "--workers", 0]
        run_reelqa("extract", clips, *store, *recipe, *threads)
        flags += store
    run_reelqa("zero-shot", arguments.model, *flags, *threads, *arguments.flags.split())
    result = load_result(Run.open(directory / selection), "test")
    assert result
    return result


def print_comparison(length: str, uniform: SplitResult, query: SplitResult) -> None:
    figures: dict[str, object] = {"videos": length, "questions": len(query.columns["id"])}
    for name, result in (("uniform", uniform), ("query", query)):
        for key in result.scores.keys() & {"accuracy", "frame_hit_rate"}:
            figures[f"{name} {key}"] = round(100 * result.scores[key], 2)
    source_clips = [question_id.rpartition("-")[0] for question_id in query.columns["id"]]
    for unit, keys in (("source clip", source_clips), ("video", query.columns["clip"])):
        clusters = Clusters.from_keys(keys)
        baseline, selected = (
            Jackknife.from_marks([result.columns["marks"][""]], clusters)
            for result in (uniform, query)
        )
        bounds = selected.estimate_offset(baseline).scale(100).bounds or ()
        figures[f"95% interval of the gain, by {unit}"] = [round(bound, 2) for bound in bounds]
    print(json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("clips", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--flags", default="", help="more flags for zero-shot, in one string")
    parser.add_argument("--lengths", nargs="+", default=["long", "short"])
    parser.add_argument("--clip-count", type=int, help="default: all")
    parser.add_argument("--questions-per-clip", type=int, help="default: all")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--shuffles", type=int, default=3)
    parser.add_argument("--frame-count", type=int, default=4)
    parser.add_argument("--jobs", type=int, default=1, help="how many of the runs work at once")
    parser.add_argument("--threads", type=int, help="for each run")
    arguments = parser.parse_args()
    write_data(arguments)
    with ThreadPoolExecutor(arguments.jobs) as threads:
        futures = {
            length: [
                threads.submit(answer_questions, arguments, length, selection)
                for selection in ("uniform", "query")
            ]
            for length in arguments.lengths
        }
        for length, (uniform, query) in futures.items():
            print_comparison(length, uniform.result(), query.result())


if __name__ == "__main__":
    main()
