"""Cross-validate the default transformer and the linear probe on subsets of a dataset's clips.

    python -m benchmarks.small_datasets ANNOTATIONS STORE --clip-counts 100 300 1000 --out DIRECTORY

Prints each model's pooled accuracy, and their paired difference with its 95% interval over clips.
"""

import csv
import random
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import tyro
from scipy import stats

from reelqa.datasets import DatasetOptions, Question, open_dataset
from reelqa.train import TrainOptions, evaluate, train
from reelqa.util.progress import suppress_logging


def write_subset(
    questions: list[Question], clip_count: int, max_clip_questions: int, seed: int, directory: Path
) -> None:
    rng = random.Random(seed)
    by_clip = defaultdict(list)
    for question in questions:
        by_clip[question.clip].append(question)
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "questions.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["clip", "question", "choices", "answer"])
        for clip in rng.sample(sorted(by_clip), min(clip_count, len(by_clip))):
            for question in rng.sample(by_clip[clip], min(max_clip_questions, len(by_clip[clip]))):
                choices = question.choices
                answer = choices[question.answer] if choices else question.answer
                writer.writerow([clip, question.text, "|".join(choices), answer])


def cross_validate(
    model: str, annotations: Path, store: Path, fold_count: int
) -> tuple[np.ndarray, list[str]]:
    """Return each question's mark and clip."""
    marks = []
    clips = []
    for fold in range(fold_count):
        options = TrainOptions(
            dataset="custom",
            annotations=annotations,
            store=store,
            model=model,
            joint_text=False,  # the probe does not read it
            folds=fold_count,
            fold=fold,
            trackers=(),
        )
        run = train(options, annotations.with_name(f"{annotations.name}-{model}-{fold}"))
        columns = evaluate(run.path, "test").columns
        marks += columns["marks"][""]
        clips += columns["clip"]
    return np.array(marks), clips


def compute_half_width(differences: np.ndarray, clips: list[str]) -> float:
    """The 95% interval of the mean, from the cluster-robust standard error."""
    _, indices = np.unique(clips, return_inverse=True)
    residuals = np.bincount(indices, differences - differences.mean())
    variance = (residuals**2).sum() * len(residuals) / (len(residuals) - 1)
    return stats.t.ppf(0.975, len(residuals) - 1) * np.sqrt(variance) / len(differences)


def main(
    annotations: Path,
    store: Path,
    /,
    out: Path,
    dataset: str = "custom",
    clip_counts: tuple[int, ...] = (100, 300, 1000),
    max_clip_questions: int = 1,
    folds: int = 5,
    seed: int = 0,
) -> None:
    source = open_dataset(DatasetOptions(dataset=dataset, annotations=annotations))
    questions = [question for split in source.splits() for question in source.load(split)]
    for clip_count in clip_counts:
        directory = out / f"{annotations.name}-{clip_count}x{max_clip_questions}-seed{seed}"
        write_subset(questions, clip_count, max_clip_questions, seed, directory)
        marks = {}
        clauses = []
        for model in ("linear", "transformer"):
            start = time.process_time()
            with suppress_logging():
                marks[model], clips = cross_validate(model, directory, store, folds)
            seconds = (time.process_time() - start) / folds
            clauses.append(f"{model} {100 * marks[model].mean():.1f} ({seconds:.1f} s a fold)")
        differences = 100 * (marks["transformer"] - marks["linear"])
        offset = f"{differences.mean():+.1f} ± {compute_half_width(differences, clips):.1f}"
        print(f"{directory.name}: {', '.join(clauses)}, offset {offset}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
