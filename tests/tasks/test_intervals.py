import numpy as np
import pytest
from scipy import stats

from benchmarks.interval_coverage import Scenario, measure_coverage
from reelqa.tasks.intervals import Clusters, Jackknife


def create_clusters(sizes):
    return Clusters(np.arange(len(sizes)).repeat(sizes), len(sizes), "group")


@pytest.mark.parametrize(
    "scenario", [Scenario(46, 6.5, 1, 0.62, 0.2), Scenario(10, 20, 1, 0.62, 0.2)]
)
def test_intervals_cover_the_true_value_with_grouped_errors(scenario):
    coverage = measure_coverage(scenario, trial_count=1500)
    assert coverage == pytest.approx(dict.fromkeys(coverage, 0.95), abs=0.02)


@pytest.mark.parametrize("seed_effect", [0, 0.3])
def test_offsets_between_seeds_exclude_a_true_zero_one_time_in_twenty(seed_effect):
    rng = np.random.default_rng(0)
    clusters = create_clusters([5] * 100)

    def draw_runs(difficulty):
        model_effect = 0.7 * rng.normal(size=100)[clusters.indices]
        noise = seed_effect * rng.normal(size=(3, 1)) + rng.normal(size=(3, 500))
        return Jackknife.from_marks(difficulty + model_effect + noise > 0, clusters)

    difficulties = rng.normal(size=(1000, 100))[:, clusters.indices]
    offsets = [draw_runs(each).estimate_offset(draw_runs(each)) for each in difficulties]
    assert np.mean([offset.excludes_zero for offset in offsets]) == pytest.approx(0.05, abs=0.02)


def test_an_offset_over_equal_groups_is_the_paired_t_interval():
    marks = np.random.default_rng(0).integers(2, size=(2, 1, 8 * 5))
    first, second = (Jackknife.from_marks(each, create_clusters([5] * 8)) for each in marks)
    expected = stats.ttest_rel(*marks.reshape(2, 8, 5).mean(2)).confidence_interval()
    assert first.estimate_offset(second).bounds == pytest.approx(expected)


def test_degrees_of_freedom_equal_the_matrix_formula():
    clusters = create_clusters([1, 2, 3, 30])
    indicators = np.eye(4)[clusters.indices]
    residual_maker = np.eye(36) - 1 / 36
    adjusted = residual_maker @ indicators / np.sqrt(1 - indicators.mean(0))
    eigenvalues = np.linalg.eigvalsh(adjusted.T @ adjusted)
    expected = eigenvalues.sum() ** 2 / (eigenvalues**2).sum()
    assert clusters.count_degrees_of_freedom(np.ones(36)) == pytest.approx(expected)


def test_a_perfect_score_has_the_interval_of_its_group_count():
    estimate = Jackknife.from_marks(np.ones((1, 3000)), create_clusters([10] * 300))
    expected = stats.binomtest(300, 300).proportion_ci(method="wilson")
    assert estimate.estimate_proportion().bounds == pytest.approx(expected, abs=1e-3)


def test_one_cluster_gives_no_interval():
    assert Jackknife.from_marks([[0, 1]], create_clusters([2])).estimate_proportion() == (0.5, None)
