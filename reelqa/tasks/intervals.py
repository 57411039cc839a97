"""95% sampling intervals, from a jackknife that omits one cluster of questions at a time.

A cluster is a group or, for questions without one, a clip. Errors within a cluster are
correlated, so an interval that resampled single questions would be too narrow.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_ZERO_VARIANCE = 1e-20  # anything smaller is rounding error


class Estimate(NamedTuple):
    value: float
    bounds: tuple[float, float] | None = None
    """The 95% interval, or None if there is only one cluster."""

    @property
    def margin(self) -> float | None:
        """Half the interval's width."""
        return None if self.bounds is None else (self.bounds[1] - self.bounds[0]) / 2

    @property
    def excludes_zero(self) -> bool:
        return self.bounds is not None and not self.bounds[0] <= 0 <= self.bounds[1]

    def scale(self, factor: float) -> "Estimate":
        bounds = self.bounds and (factor * self.bounds[0], factor * self.bounds[1])
        return Estimate(factor * self.value, bounds)


@dataclass(frozen=True)
class Clusters:
    indices: np.ndarray
    """The cluster of each question, from 0 to `count` - 1."""
    count: int
    unit: str
    """Either "group" or "clip"."""

    @classmethod
    def from_keys(cls, keys: Sequence[str]) -> "Clusters":
        """`keys` has each question's "group NAME" or "clip NAME", as from `compute_group_keys`."""
        index_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        indices = np.array([index_by_key[key] for key in keys])
        has_groups = any(key.startswith("group ") for key in index_by_key)
        return cls(indices, len(index_by_key), "group" if has_groups else "clip")

    def sum_values(self, values: ArrayLike) -> np.ndarray:
        """(questions,) -> (clusters,)"""
        return np.bincount(self.indices, np.asarray(values, float), self.count)

    def count_degrees_of_freedom(self, weights: np.ndarray) -> float:
        """Bell and McCaffrey's degrees of freedom for a mean with these question `weights`.

        They are `count` - 1 for equal clusters, and fewer if a few clusters dominate. The formula
        is trace(C)^2 / trace(C @ C), where C is the covariance of the clusters' residuals, each
        divided by sqrt(1 - share). Off its diagonal, C is outer(left, right) + outer(right, left).
        """
        weights = weights / weights.sum()
        shares = self.sum_values(weights)
        variances = self.sum_values(weights**2)
        total = variances.sum()
        diagonal = (variances * (1 - 2 * shares) + total * shares**2) / (1 - shares)
        left = shares / np.sqrt(1 - shares)
        right = (total * shares / 2 - variances) / np.sqrt(1 - shares)
        outer_squares = 2 * (left @ left) * (right @ right) + 2 * (left @ right) ** 2
        off_diagonal_squares = outer_squares - np.sum((2 * left * right) ** 2)
        return float(diagonal.sum() ** 2 / (diagonal @ diagonal + off_diagonal_squares))


@dataclass(frozen=True)
class Jackknife:
    """One metric of several runs that differ only in their seed."""

    values: np.ndarray
    """(seeds,) The metric on all questions."""
    replicates: np.ndarray
    """(seeds, clusters) The metric without each cluster."""
    clusters: Clusters
    weights: np.ndarray
    """(questions,) The relative weight of each question in the metric."""

    @classmethod
    def from_sums(
        cls,
        sums: np.ndarray,
        compute_metric: Callable[[np.ndarray], np.ndarray],
        clusters: Clusters,
        weights: np.ndarray,
    ) -> "Jackknife":
        """`sums` is (seeds, clusters, ...), and `compute_metric` reduces its trailing axes."""
        totals = sums.sum(1, keepdims=True)
        remainders = totals - sums if clusters.count > 1 else totals
        return cls(compute_metric(totals)[:, 0], compute_metric(remainders), clusters, weights)

    @classmethod
    def from_marks(cls, marks: ArrayLike, clusters: Clusters) -> "Jackknife":
        """The mean of (seeds, questions) `marks`."""
        weights = np.ones(len(clusters.indices))
        sizes = clusters.sum_values(weights)
        sums = np.array([np.c_[clusters.sum_values(row), sizes] for row in np.asarray(marks)])
        return cls.from_sums(sums, lambda total: total[..., 0] / total[..., 1], clusters, weights)

    @classmethod
    def from_partial_marks(cls, marks: np.ndarray, clusters: Clusters) -> "Jackknife":
        """`from_marks` without the questions for which a seed's mark is NaN."""
        is_counted = ~np.isnan(marks).any(0)
        remaining, indices = np.unique(clusters.indices[is_counted], return_inverse=True)
        return cls.from_marks(
            marks[:, is_counted], Clusters(indices, len(remaining), clusters.unit)
        )

    def estimate_proportion(self) -> Estimate:
        """An interval on the logit scale, which stays within 0 to 1 and leans away from both."""
        value = float(self.values.mean())
        if self.clusters.count < 2:
            return Estimate(value)
        variance, quantile = _estimate_spread(self)
        if variance and 0 < value < 1:
            logit = math.log(value / (1 - value))
            margin = quantile * math.sqrt(variance) / (value * (1 - value))
            return Estimate(value, (_to_proportion(logit - margin), _to_proportion(logit + margin)))
        # Equal clusters, as with a perfect score, hide their correlation. Assume the highest.
        shares = self.clusters.sum_values(self.weights / self.weights.sum())
        return Estimate(value, _compute_wilson_bounds(value, 1 / float(shares @ shares), quantile))

    def estimate_error(self) -> Estimate:
        """An interval on the logarithmic scale, because squared errors are positive and skewed."""
        value = float(self.values.mean())
        if self.clusters.count < 2 or value <= 0:
            return Estimate(value)
        variance, quantile = _estimate_spread(self)
        factor = math.exp(quantile * math.sqrt(variance) / value)
        return Estimate(value, (value / factor, value * factor))

    def estimate_offset(self, baseline: "Jackknife") -> Estimate:
        """The paired difference from `baseline`, which must be on the same questions."""
        offset = float(self.values.mean() - baseline.values.mean())
        if self.clusters.count < 2:
            return Estimate(offset)
        variance, quantile = _estimate_spread(self, baseline)
        margin = quantile * math.sqrt(variance)
        return Estimate(offset, (offset - margin, offset + margin))


def compute_t_quantile(degrees_of_freedom: float) -> float:
    """The multiple of a standard error that gives a 95% interval."""
    from scipy import special  # slow to import, and --help loads this module

    return float(special.stdtrit(degrees_of_freedom, 0.975))


def _to_proportion(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2  # unlike exp, tanh cannot overflow


def _compute_wilson_bounds(
    value: float, sample_size: float, quantile: float
) -> tuple[float, float]:
    ratio = quantile**2 / sample_size
    centre = (value + ratio / 2) / (1 + ratio)
    margin = math.sqrt(ratio * max(0, value * (1 - value)) + ratio**2 / 4) / (1 + ratio)
    return min(value, max(0.0, centre - margin)), max(value, min(1.0, centre + margin))


def _estimate_spread(runs: Jackknife, baseline: Jackknife | None = None) -> tuple[float, float]:
    """Return the variance and the t quantile of the mean of `runs`, less that of `baseline`.

    Resampling covers each seed's noise on single clusters, but not a seed that is better
    throughout, so the variance between seeds that resampling leaves unexplained is added.
    """
    replicates = runs.replicates.mean(0) - (baseline.replicates.mean(0) if baseline else 0)
    cluster_variance = _sum_jackknife_variances(replicates)
    cluster_freedom = runs.clusters.count_degrees_of_freedom(runs.weights)

    observed = explained = satterthwaite_sum = 0.0
    for term in filter(None, (runs, baseline)):
        seed_count = len(term.values)
        if seed_count < 2:
            continue
        mean_variance = float(term.values.var(ddof=1)) / seed_count
        observed += mean_variance
        satterthwaite_sum += mean_variance**2 / (seed_count - 1)
        residuals = term.replicates - term.replicates.mean(0)
        explained += _sum_jackknife_variances(residuals) / (seed_count * (seed_count - 1))
    seed_variance = max(0.0, observed - explained)
    variance = cluster_variance + seed_variance
    if variance < _ZERO_VARIANCE:
        return 0.0, compute_t_quantile(cluster_freedom)
    # Satterthwaite's degrees of freedom are few if the variance of a few seeds dominates.
    denominator = cluster_variance**2 / cluster_freedom
    if seed_variance:
        denominator += satterthwaite_sum * (seed_variance / observed) ** 2
    return variance, compute_t_quantile(variance**2 / denominator)


def _sum_jackknife_variances(replicates: np.ndarray) -> float:
    """`replicates` is (..., clusters)."""
    return float((replicates.shape[-1] - 1) * replicates.var(-1).sum())
