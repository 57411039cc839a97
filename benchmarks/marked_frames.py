"""How often 8 frames come within 2 s of a frame that LongVideoBench marks.

    python -m benchmarks.marked_frames lvb_val.json SCORES_DIRECTORY

The directory is `outscores/longvideobench/clip` of github.com/ncTimTang/AKS, whose frames.json and
scores.json give CLIP's score for about one frame a second. The selector's constants were chosen on
a third of the videos, so only the other two thirds are reported.
"""

import argparse
import json
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np

from reelqa.datasets.text_files import read_text
from reelqa.inference.frame_selection import select_relevant_rows
from reelqa.tasks.intervals import Clusters, Jackknife

FRAME_COUNT = 8
TOLERANCE_SECONDS = 2


def select_by_each_rule(
    times: np.ndarray, scores: np.ndarray, seconds: float
) -> dict[str, np.ndarray]:
    return {
        "query": times[select_relevant_rows(times, scores, FRAME_COUNT)],
        "top-k": times[np.sort(np.argsort(-scores, kind="stable")[:FRAME_COUNT])],
        "uniform": (np.arange(FRAME_COUNT) + 0.5) * seconds / FRAME_COUNT,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("scores", type=Path)
    arguments = parser.parse_args()
    paths = [
        arguments.questions,
        arguments.scores / "frames.json",
        arguments.scores / "scores.json",
    ]
    tables = [json.loads(read_text(path, "utf-8")) for path in paths]

    hits = defaultdict(list)
    largest_gaps = defaultdict(list)
    videos = []
    for question, frame_indices, scores in zip(*tables, strict=True):
        if zlib.crc32(question["video_id"].encode()) % 3 == 0:
            continue
        videos.append(f"clip {question['video_id']}")
        seconds = question["duration"]
        fps = (frame_indices[-1] + frame_indices[1]) / seconds  # the files give no frame rate
        marked_times = np.array(question["position"]) / fps
        selections = select_by_each_rule(np.array(frame_indices) / fps, np.array(scores), seconds)
        for rule, times in selections.items():
            hits[rule].append(np.abs(times[:, None] - marked_times).min() <= TOLERANCE_SECONDS)
            largest_gaps[rule].append(np.diff([0, *times, seconds]).max() / seconds)

    clusters = Clusters.from_keys(videos)
    print(f"{len(videos)} questions about {clusters.count} videos")
    jackknives = {rule: Jackknife.from_marks([marks], clusters) for rule, marks in hits.items()}
    for rule, jackknife in jackknives.items():
        offset = jackknives["query"].estimate_offset(jackknife).scale(100)
        print(
            f"{rule:<8} hits {np.mean(hits[rule]):.1%}; query leads by {offset.value:.1f} ± "
            f"{offset.margin:.1f}; largest gap {np.mean(largest_gaps[rule]):.0%} of the video"
        )


if __name__ == "__main__":
    main()
