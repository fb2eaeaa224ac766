"""95% confidence intervals of scores whose targets are correlated within groups.

The frames of one recording, for example, are not independent trials. The variance is therefore
estimated by a jackknife that leaves out one group at a time. In each function, `group_ids` [N] has
the group of each target. The result is [lower, upper], or None if there are too few groups.
"""

import math
from typing import NamedTuple

import numpy as np

MIN_GROUP_COUNT = 8
_NORMAL_QUANTILE = 1.959964  # at 97.5%
# Rare large errors that a sample lacks can dominate these metrics, so no level can be guaranteed.
APPROXIMATE_INTERVAL_METRICS = ("mse", "scaled_mse")
ConfidenceInterval = list[float] | None


class _JackknifeEstimate(NamedTuple):
    variance: float  # of the weighted mean
    group_count: float  # the effective number of groups of equal weight

    @property
    def has_enough_groups(self) -> bool:
        return self.group_count >= MIN_GROUP_COUNT - 0.5


def compute_proportion_interval(
    is_correct: np.ndarray, group_ids: np.ndarray, weights: np.ndarray
) -> ConfidenceInterval:
    """Return the Wilson interval of the weighted mean of `is_correct` [N].

    Its number of trials is the effective sample size, given the groups and `weights` [N].
    """
    proportion = float(np.average(is_correct, weights=weights))
    trial_count = _compute_effective_sample_size(weights)
    if len(np.unique(group_ids)) == len(group_ids):
        return _compute_wilson_interval(proportion, trial_count, _NORMAL_QUANTILE)
    jackknife = _compute_jackknife(is_correct, group_ids, weights)
    if not jackknife.has_enough_groups:
        return None
    group_count = jackknife.group_count
    if jackknife.variance > 1e-15:
        trial_count = min(trial_count, proportion * (1 - proportion) / jackknife.variance)
    else:
        trial_count = group_count
    quantile = _compute_t_quantile(group_count - 1)
    lower, upper = _compute_wilson_interval(proportion, trial_count, quantile)
    # A small sample may miss a rare kind of group. Allow for one more, all wrong or all correct.
    return [
        min(lower, proportion * group_count / (group_count + 1)),
        max(upper, (proportion * group_count + 1) / (group_count + 1)),
    ]


def compute_mean_interval(errors: np.ndarray, group_ids: np.ndarray) -> ConfidenceInterval:
    """Return the interval of the mean of positive `errors` [N].

    It is symmetric on a log scale, because the distribution of errors is skewed.
    """
    jackknife = _compute_jackknife(errors, group_ids, np.ones(len(errors)))
    mean = float(errors.mean(dtype=np.float64))
    if not jackknife.has_enough_groups or not 0 < mean < math.inf:
        return None
    quantile = _compute_t_quantile(jackknife.group_count - 1)
    factor = math.exp(quantile * math.sqrt(jackknife.variance) / mean)
    return [mean / factor, mean * factor]


def compute_mse_interval(squared_errors: np.ndarray, group_ids: np.ndarray) -> ConfidenceInterval:
    """Return `compute_mean_interval`, with the upper bound raised for the group sums' skewness.

    The quantile gains twice the first Cornish-Fisher term, because samples understate the skewness
    of squared errors. docs/runs.md gives the simulated coverage.
    """
    interval = compute_mean_interval(squared_errors, group_ids)
    if interval is None:
        return None
    mean = float(squared_errors.mean(dtype=np.float64))
    group_indices = np.unique_inverse(group_ids).inverse_indices
    deviations = np.bincount(group_indices, squared_errors / mean - 1)
    if not deviations.any():
        return interval
    skewness = max(0.0, float((deviations**3).sum() / (deviations**2).sum() ** 1.5))
    quantile = _compute_t_quantile(len(deviations) - 1)
    widening_factor = 1 + skewness * (2 * quantile**2 + 1) / (3 * quantile)
    lower, upper = interval
    return [lower, mean * (upper / mean) ** widening_factor]


def _compute_jackknife(
    values: np.ndarray, group_ids: np.ndarray, weights: np.ndarray
) -> _JackknifeEstimate:
    group_indices = np.unique_inverse(group_ids).inverse_indices
    group_sums = np.bincount(group_indices, values * weights)
    group_weights = np.bincount(group_indices, weights)
    group_count = len(group_weights)
    if group_count < 2:
        return _JackknifeEstimate(math.inf, 1.0)
    leave_one_out_means = (group_sums.sum() - group_sums) / (group_weights.sum() - group_weights)
    variance = float((group_count - 1) * leave_one_out_means.var())
    return _JackknifeEstimate(variance, _compute_effective_sample_size(group_weights))


def _compute_effective_sample_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum())


def _compute_wilson_interval(proportion: float, trial_count: float, quantile: float) -> list[float]:
    squared_quantile = quantile * quantile
    center = proportion * trial_count + squared_quantile / 2
    count_variance = trial_count * proportion * (1 - proportion)
    half_width = quantile * math.sqrt(count_variance + squared_quantile / 4)
    denominator = trial_count + squared_quantile
    lower = max(0.0, center - half_width) / denominator
    upper = min(1.0, (center + half_width) / denominator)
    return [lower, upper]


def _compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the 97.5% quantile of Student's t, by its series around the normal quantile.

    The error is below 0.2% from 6 degrees of freedom.
    """
    z = _NORMAL_QUANTILE
    first_order = (z**3 + z) / (4 * degrees_of_freedom)
    second_order = (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees_of_freedom**2)
    return z + first_order + second_order
