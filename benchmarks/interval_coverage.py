"""How often the 95% intervals cover the true value, on simulated data with grouped errors.

Each group draws its own accuracy from a beta distribution, and its size from a log-normal one.

    python -m benchmarks.interval_coverage --trials 4000
"""

import argparse
from collections import Counter
from typing import NamedTuple

import numpy as np

from reelqa.tasks.classes import ClassLabels
from reelqa.tasks.intervals import Clusters, Estimate, Jackknife

POSITIVE_SHARE = 0.3
BASELINE_ACCURACY = 0.55


class Scenario(NamedTuple):
    group_count: int
    mean_size: float
    size_sigma: float
    """Of the logarithm of a group's size. At 1, one group in six is 7 times another in six."""
    accuracy: float
    correlation: float
    """Between the marks of two questions of one group."""


SCENARIOS = [
    Scenario(300, 1, 0, 0.62, 0.2),
    Scenario(200, 1, 0, 0.95, 0.2),
    Scenario(150, 24, 0.3, 0.3, 0.1),
    Scenario(46, 6.5, 1, 0.62, 0.2),
    Scenario(46, 6.5, 1.5, 0.62, 0.5),
    Scenario(46, 6.5, 1, 0.9, 0.1),
    Scenario(20, 15, 1, 0.62, 0.2),
    Scenario(10, 20, 1, 0.62, 0.2),
    Scenario(10, 20, 1, 0.62, 0.02),
    Scenario(5, 20, 0, 0.62, 0.2),
    Scenario(5, 20, 0.8, 0.62, 0.2),
    Scenario(46, 6.5, 1, 0.9, 0.4),
    Scenario(10, 20, 1, 0.9, 0.4),
]


def draw_clusters(scenario: Scenario, rng: np.random.Generator) -> Clusters:
    sigma = scenario.size_sigma
    sizes = scenario.mean_size * rng.lognormal(-(sigma**2) / 2, sigma, scenario.group_count)
    indices = np.arange(scenario.group_count).repeat(sizes.round().clip(1).astype(int))
    return Clusters(indices, scenario.group_count, "group")


def draw_marks(
    accuracy: float, correlation: float, clusters: Clusters, rng: np.random.Generator
) -> np.ndarray:
    """(1, questions)"""
    concentration = 1 / correlation - 1
    accuracies = rng.beta(accuracy * concentration, (1 - accuracy) * concentration, clusters.count)
    return rng.random((1, len(clusters.indices))) < accuracies[clusters.indices]


def compute_true_macro_f1(accuracy: float) -> float:
    """Of two classes, whose errors are the same share of each."""
    shares = np.array([POSITIVE_SHARE, 1 - POSITIVE_SHARE])
    return float(np.mean(2 * shares * accuracy / (2 * shares * accuracy + 1 - accuracy)))


def simulate_trial(
    scenario: Scenario, rng: np.random.Generator
) -> dict[str, tuple[Estimate, float]]:
    """Return each estimate with its true value."""
    accuracy = scenario.accuracy
    clusters = draw_clusters(scenario, rng)
    marks = draw_marks(accuracy, scenario.correlation, clusters, rng)
    baseline_marks = draw_marks(BASELINE_ACCURACY, scenario.correlation, clusters, rng)
    jackknife = Jackknife.from_marks(marks, clusters)
    offset = jackknife.estimate_offset(Jackknife.from_marks(baseline_marks, clusters))
    actual = np.where(rng.random(marks.shape[1]) < POSITIVE_SHARE, 1, 0)
    labels = ClassLabels(["no", "yes"], actual, np.where(marks, actual, 1 - actual))
    by_metric = labels.resample_metrics(clusters)
    return {
        "accuracy": (jackknife.estimate_proportion(), accuracy),
        "offset": (offset, accuracy - BASELINE_ACCURACY),
        "balanced accuracy": (by_metric["balanced_accuracy"].estimate_proportion(), accuracy),
        "macro F1": (by_metric["macro_f1"].estimate_proportion(), compute_true_macro_f1(accuracy)),
    }


def measure_coverage(scenario: Scenario, trial_count: int, seed: int = 0) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    covered_counts = Counter[str]()
    for _ in range(trial_count):
        for name, (estimate, true_value) in simulate_trial(scenario, rng).items():
            assert estimate.bounds
            covered_counts[name] += estimate.bounds[0] <= true_value <= estimate.bounds[1]
    return {name: count / trial_count for name, count in covered_counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    trial_count = parser.parse_args().trials
    for scenario in SCENARIOS:
        coverage = measure_coverage(scenario, trial_count)
        print(scenario, *(f"{name} {share:.1%}" for name, share in coverage.items()), sep="; ")


if __name__ == "__main__":
    main()
