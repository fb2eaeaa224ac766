"""Significance tests of each group's mean against the best group's.

docs/comparing.md describes the method. SciPy is imported inside functions, because it is slow to
import and groups of one seed do not need it.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ALPHA = 0.05
_MIN_LOG_SCALE_RATIO = 2  # mean errors that differ by this factor are also tested in log scale
_PERMUTATION_COUNT = 1999
_MAX_PERMUTATION_TESTS = 16  # per table, which keeps the time linear in the number of runs
_RANGE_BIN_EDGES = np.linspace(0, 12, 241)  # for the range of standard normal values

type Sample = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class MeanDifference:
    """A group's mean score relative to the reference group's."""

    value: float  # group mean minus reference mean
    margin: float | None = None  # half-width of Welch's 95% confidence interval
    p_value: float | None = None  # adjusted for multiple comparisons


@dataclass(frozen=True)
class _WelchTest:
    """Welch's t-test of two samples."""

    absolute_difference: float
    standard_error: float
    degrees_of_freedom: float
    min_degrees_of_freedom: int  # of the smaller sample alone

    def compute_margin(self) -> float:
        from scipy import special

        critical_value = special.stdtrit(self.degrees_of_freedom, 1 - ALPHA / 2)
        return float(critical_value * self.standard_error)

    def compute_p_value(self, group_count: int) -> float:
        """Return the p-value, adjusted for all pairs of `group_count` groups.

        It is the smaller of two conservative adjustments. Bonferroni's is tighter for similar
        variances, and Dunnett's C is much tighter when one variance dominates.
        """
        from scipy import special

        t_statistic = self.absolute_difference / self.standard_error
        unadjusted = 2 * float(special.stdtr(self.degrees_of_freedom, -t_statistic))
        bonferroni = math.comb(group_count, 2) * unadjusted
        dunnett_c = compute_studentized_range_tail(
            math.sqrt(2) * t_statistic, group_count, self.min_degrees_of_freedom
        )
        return min(1, bonferroni, dunnett_c)


def compare_means(
    samples: Sequence[Sample], resolution: float = 0.0, perfect_score: float = 0.0
) -> list[MeanDifference]:
    """Return the difference of each sample's mean from that of `samples[0]`, the reference.

    `resolution` is the metric's smallest increment, and `perfect_score` its value at zero error.
    The reference itself has no margin or p-value, nor has a pair that includes a single seed.
    A p-value is below `ALPHA` only if both Welch's test and the permutation test reject.
    """
    reference_mean = np.mean(samples[0])
    differences = [MeanDifference(float(np.mean(sample) - reference_mean)) for sample in samples]
    if len(samples[0]) < 2:
        return differences

    errors = {
        index: np.abs(np.subtract(sample, perfect_score)) + resolution
        for index, sample in enumerate(samples)
        if len(sample) > 1
    }
    welch_tests = {
        index: [
            _build_welch_test(samples[0], samples[index], resolution, resolution),
            *_build_log_scale_tests(errors[0], errors[index], resolution),
        ]
        for index in errors
        if index > 0
    }
    p_values = _compute_step_down_p_values(welch_tests)
    rejected_indices = [index for index, p_value in p_values.items() if p_value < ALPHA]
    permutation_p_values = _run_permutation_gate(errors, rejected_indices)
    for index, tests in welch_tests.items():
        differences[index] = dataclasses.replace(
            differences[index],
            margin=tests[0].compute_margin(),
            p_value=max(p_values[index], permutation_p_values.get(index, 0)),
        )
    return differences


def _build_welch_test(
    reference: Sample, sample: Sample, reference_resolution: float, sample_resolution: float
) -> _WelchTest:
    """Each variance is at least that of rounding to its resolution, so ties are not exact."""
    counts = np.array([len(reference), len(sample)])
    rounding_variances = np.square([reference_resolution, sample_resolution]) / 12
    variances = np.maximum([np.var(reference, ddof=1), np.var(sample, ddof=1)], rounding_variances)
    mean_variances = np.maximum(variances, 1e-24) / counts
    degrees_of_freedom = mean_variances.sum() ** 2 / (mean_variances**2 / (counts - 1)).sum()
    min_degrees_of_freedom = int(counts.min()) - 1
    return _WelchTest(
        absolute_difference=abs(float(np.mean(reference) - np.mean(sample))),
        standard_error=math.sqrt(mean_variances.sum()),
        # Without the cap, a small sample with a low variance is significant too often.
        degrees_of_freedom=min(degrees_of_freedom, 2 * min_degrees_of_freedom),
        min_degrees_of_freedom=min_degrees_of_freedom,
    )


def _build_log_scale_tests(
    reference_errors: np.ndarray, errors: np.ndarray, resolution: float
) -> list[_WelchTest]:
    """Return a test of the log errors if the mean errors differ by a large factor, else none.

    Variance grows with the error, so 3% ± 0.3 against 40% ± 8 is more significant in log scale.
    """
    means = [reference_errors.mean(), errors.mean()]
    all_positive = min(reference_errors.min(), errors.min()) > 0
    if all_positive and max(means) >= _MIN_LOG_SCALE_RATIO * min(means):
        log_resolutions = [resolution / mean for mean in means]
        return [_build_welch_test(np.log(reference_errors), np.log(errors), *log_resolutions)]
    return []


def _compute_step_down_p_values(welch_tests: dict[int, list[_WelchTest]]) -> dict[int, float]:
    """Return the adjusted p-value of each sample index in `welch_tests`.

    The reference was selected from the data, so the adjustment covers all pairs of groups. The
    most significant group is tested first and then removed, which leaves fewer pairs.
    """

    def compute_p_value(index: int, group_count: int) -> float:
        tests = welch_tests[index]  # one per scale, with a Bonferroni correction across scales
        return min(1, len(tests) * min(test.compute_p_value(group_count) for test in tests))

    total_count = len(welch_tests) + 1
    test_order = sorted(welch_tests, key=lambda index: compute_p_value(index, total_count))
    p_values = {}
    running_maximum = 0.0
    for removed_count, index in enumerate(test_order):
        running_maximum = max(running_maximum, compute_p_value(index, total_count - removed_count))
        p_values[index] = running_maximum
    return p_values


def _run_permutation_gate(
    errors: dict[int, np.ndarray], rejected_indices: list[int]
) -> dict[int, float]:
    """Return a permutation p-value for each of `rejected_indices`, which are keys of `errors`.

    Welch's test assumes normal scores. With bimodal scores, seeds that share a mode by chance look
    precise. So, in order of decreasing error, each rejected group is tested with all groups that
    remain and then removed. After the first p-value of `ALPHA` or more, the rest inherit it.

    With many rejected groups, a batch shares the test of its last member: if the groups that
    remain for that one differ, so does every superset.
    """
    if not rejected_indices:
        return {}
    log_errors = {index: np.log(values.clip(1e-24, 1e300)) for index, values in errors.items()}
    worst_first = sorted(rejected_indices, key=lambda index: -errors[index].mean())
    batches = [worst_first[:1]]
    batches += [part.tolist() for part in np.array_split(worst_first[1:], _MAX_PERMUTATION_TESTS)]

    p_values: dict[int, float] = {}
    running_maximum = 0.0
    for batch in filter(None, batches):
        for index in batch[:-1]:
            del log_errors[index]
        remaining = list(log_errors.values())
        # Two groups of three have no permutation p-value below 0.1. Welch's test suffices there:
        # bimodal seeds separate by chance with probability at most 2 / 2**6, or 3.1%.
        is_exempt = [len(sample) for sample in remaining] == [3, 3]
        if running_maximum < ALPHA and not is_exempt:
            running_maximum = max(running_maximum, _compute_permutation_p_value(remaining))
        p_values |= dict.fromkeys(batch, running_maximum)
        del log_errors[batch[-1]]
    return p_values


def _compute_permutation_p_value(samples: list[np.ndarray]) -> float:
    """Test that all `samples` have one distribution, by their between-group sum of squares."""
    sizes = np.array([len(sample) for sample in samples])
    start_indices = np.cumsum(sizes) - sizes
    pooled = np.concatenate(samples)
    pooled -= pooled.mean()
    assignments = np.tile(pooled, (1 + _PERMUTATION_COUNT, 1))  # row 0 stays as observed
    np.random.default_rng(0).permuted(assignments[1:], axis=1, out=assignments[1:])
    group_totals = np.add.reduceat(assignments, start_indices, axis=1)
    sums_of_squares = (group_totals**2 / sizes).sum(axis=1)
    # The tolerance counts permutations that equal the observed one up to rounding.
    return float(np.mean(sums_of_squares >= sums_of_squares[0] * (1 - 1e-9)))


def compute_studentized_range_tail(q: float, group_count: int, degrees_of_freedom: int) -> float:
    """Return `scipy.stats.studentized_range.sf`, which is too slow to call for every group."""
    from scipy import special

    if q == 0:
        return 1.0
    bin_centers = (_RANGE_BIN_EDGES[1:] + _RANGE_BIN_EDGES[:-1]) / 2
    tail_given_range = special.chdtr(
        degrees_of_freedom, degrees_of_freedom * (bin_centers / q) ** 2
    )
    return float(_compute_range_probabilities(group_count) @ tail_given_range)


@functools.cache
def _compute_range_probabilities(count: int) -> np.ndarray:
    """Return, for each bin, the probability that the range of `count` normal values is in it."""
    from scipy import special

    minimum, step = np.linspace(-7, 7, 141, retstep=True)
    density = np.exp(-(minimum**2) / 2) / math.sqrt(2 * math.pi)
    within_range = special.ndtr(minimum + _RANGE_BIN_EDGES[:, None]) - special.ndtr(minimum)
    return np.diff(count * step * within_range ** (count - 1) @ density)
