import numpy as np
import pytest
from scipy import stats

from seqmnist.experiments.compare.statistics import compare_means, compute_studentized_range_tail


def find_significant(samples, **metric):
    """Return, for each sample but the first, whether it differs from the first at the 5% level."""
    return [difference.p_value < 0.05 for difference in compare_means(samples, **metric)[1:]]


def measure_rejection_rate(draw_samples, table_count=600):
    """Return the fraction of simulated tables in which any group differs from the best."""
    rng = np.random.default_rng(0)
    tables = (sorted(draw_samples(rng), key=np.mean) for _ in range(table_count))
    return np.mean([any(find_significant(samples)) for samples in tables])


def draw_bimodal_errors(rng, seed_count, solve_probability=0.5):
    """Draw errors like those of the adding problem: about 0.001 if solved, and else 0.167."""
    is_solved = rng.random(seed_count) < solve_probability
    solved_errors = rng.lognormal(np.log(0.001), 0.5, seed_count)
    return np.where(is_solved, solved_errors, rng.normal(0.167, 0.002, seed_count))


def test_two_groups_match_scipy_welch_test():
    best = [0.99, 0.98, 0.985]
    other = [0.95, 0.97, 0.93]
    expected = stats.ttest_ind(other, best, equal_var=False)
    actual = compare_means([best, other])[1]
    assert actual.p_value == pytest.approx(expected.pvalue)
    interval = (actual.value - actual.margin, actual.value + actual.margin)
    assert interval == pytest.approx(expected.confidence_interval())


def test_significant_p_value_is_at_least_the_exact_permutation_p_value():
    best = [0.010, 0.011, 0.012, 0.013]
    other = [0.50, 0.51, 0.52, 0.53]
    # Of the 70 ways to choose 4 of these 8 values, 2 separate the groups.
    assert compare_means([best, other])[1].p_value == pytest.approx(2 / 70, abs=0.01)


@pytest.mark.parametrize("case", [(3, 2, 2), (100, 13, 2), (5, 13, 19), (30, 3000, 2), (4, 3, 999)])
def test_studentized_range_tail_matches_scipy(case):
    expected = stats.studentized_range.sf(*case)
    assert compute_studentized_range_tail(*case) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("seed_counts", "stds"),
    [
        ([2, 2], [1, 1]),
        ([2, 3, 5, 10, 20], [1] * 5),
        ([3] * 13, [1] * 13),
        ([3] * 13, [0.01] + [1] * 12),
        ([3] * 13, np.geomspace(0.1, 3, 13)),
    ],
)
def test_false_alarm_rate_for_normal_scores(seed_counts, stds):
    def draw_samples(rng):
        return [rng.normal(100, std, count) for count, std in zip(seed_counts, stds, strict=True)]

    assert measure_rejection_rate(draw_samples) <= 0.05


def test_false_alarm_rate_for_lognormal_scores():
    assert measure_rejection_rate(lambda rng: rng.lognormal(size=(4, 3))) <= 0.05


@pytest.mark.parametrize(
    "seed_counts", [[2, 2], [3, 3], [3, 10], [3] * 3, [3] * 5, [3] * 10, [3] * 13, [3, 10, 2, 5, 3]]
)
def test_false_alarm_rate_for_bimodal_scores(seed_counts):
    def draw_samples(rng):
        return [draw_bimodal_errors(rng, count) for count in seed_counts]

    # The bound is 5% plus two standard errors of a rate measured on 400 tables.
    assert measure_rejection_rate(draw_samples, table_count=400) <= 0.072


@pytest.mark.parametrize("group_count", [2, 3, 5, 13])
def test_group_that_never_solves_differs_from_groups_that_always_do(group_count):
    def draw_samples(rng):
        solved_samples = [draw_bimodal_errors(rng, 3, 1) for _ in range(group_count - 1)]
        return [*solved_samples, draw_bimodal_errors(rng, 3, 0)]

    assert measure_rejection_rate(draw_samples, table_count=40) >= 0.95


@pytest.mark.parametrize("outlier_count", [1, 40])
def test_outlier_groups_do_not_make_bimodal_groups_significant(outlier_count):
    is_solved = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 0, 0], [0, 0, 0]])
    jitter = np.array([1, 1.01, 1.02])
    bimodal_samples = np.where(is_solved, 0.001, 0.167) * jitter
    significant = find_significant([*bimodal_samples, *[1000 * jitter] * outlier_count])
    assert not any(significant[:4])
    assert sum(significant[4:]) >= 0.95 * outlier_count


def test_three_seeds_separate_most_of_thirteen_groups():
    means = np.array([97.5, 97.3, 97, 96.6, 96, 95, 94, 92, 90, 85, 75, 60, 30]) / 100
    samples = [mean + (1 - mean) * np.array([-0.08, 0, 0.08]) for mean in means]
    significant = find_significant(samples, resolution=1 / 5000, perfect_score=1)
    assert not any(significant[:2])
    assert all(significant[3:])


def test_errors_that_differ_by_large_factors_are_significant():
    best = [1.2e-4, 0.8e-4, 1.7e-4]
    tie = [1.8e-4, 0.9e-4, 1.4e-4]
    assert find_significant([best, tie, tie, [0.023, 0.031, 0.034]]) == [False, False, True]
    assert find_significant([[1e-5, 1e-4, 5e-4], [0.166, 0.167, 0.168]]) == [True]
    accuracies = [[1, 1, 0.9998], [0.3, 0.6, 0.85]]
    assert find_significant(accuracies, resolution=1 / 5000, perfect_score=1) == [True]


def test_single_seed_has_no_p_value():
    assert compare_means([[0.9], [0.1, 0.11, 0.12]])[1].p_value is None
    assert compare_means([[0.9, 0.91, 0.92], [0.1]])[1].p_value is None


def test_tied_seeds_vary_by_at_least_the_resolution():
    samples = [[1.0, 1.0, 1.0], [0.95, 0.95, 0.95]]
    assert find_significant(samples, resolution=0.1, perfect_score=1) == [False]
    assert find_significant(samples, resolution=0.001, perfect_score=1) == [True]
