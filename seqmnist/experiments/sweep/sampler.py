"""An Optuna sampler for budgets of about a dozen trials: Gaussian-process Bayesian optimization.

It proposes the random candidate with the least lower confidence bound. Optuna's TPESampler finds
worse values at this budget (`python -m benchmarks.samplers`), and its GPSampler needs PyTorch.

Shapes: N trials, M candidates, D options. Objective values are standardized, and coordinates are
normalized so that each range is [0, 1].
"""

import math
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

type SearchSpace = dict[str, BaseDistribution]  # categorical choices must be 0, 1, 2, ...

_NOISE_VARIANCE = 0.03
_PRIOR_MEAN = 1.0  # pessimistic: one standard deviation above the mean of the observed values
_KAPPA = 1.5  # lower confidence bound = posterior mean - _KAPPA * posterior standard deviation
_LENGTH_SCALE_MEDIAN = 0.4  # of the log-normal prior
_LENGTH_SCALE_LOG_STD = 0.7
_LENGTH_SCALE_SAMPLE_COUNT = 24
_CATEGORICAL_DISTANCE = 0.5  # between any two different categories
_CANDIDATE_COUNT = 500
_MAX_OBSERVATIONS = 100  # more are subsampled, because a fit takes O(N³) time


class GaussianProcessSampler(BaseSampler):
    """Minimizes the objective. Proposals depend only on `seed` and the study's trials."""

    def __init__(self, search_space: SearchSpace, seed: int) -> None:
        self._search_space = search_space
        self._seed = seed
        self._distributions = list(search_space.values())
        self._is_categorical = np.array(
            [
                isinstance(distribution, CategoricalDistribution)
                for distribution in self._distributions
            ]
        )

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> SearchSpace:
        return self._search_space

    def sample_independent(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("sample_relative samples all parameters jointly")

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: SearchSpace
    ) -> dict[str, Any]:
        rng = np.random.default_rng([self._seed, trial.number])
        history = study.get_trials(deepcopy=False)[: trial.number]
        points = np.array([[past.params[name] for name in self._search_space] for past in history])
        values = np.array([past.value for past in history], float)  # NaN for a pending trial
        candidates = self._sample_candidates(points, rng)
        best_index = 0
        if np.isfinite(values).any():
            bounds = self._compute_lower_confidence_bounds(
                self._normalize_points(points), values, self._normalize_points(candidates), rng
            )
            best_index = int(np.argmin(bounds))
        best = zip(self._search_space.items(), candidates[best_index].tolist(), strict=True)
        return {
            name: value if isinstance(distribution, FloatDistribution) else int(value)
            for (name, distribution), value in best
        }

    def _sample_candidates(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return [M, D] random points, excluding `points` [N, D] unless that leaves none."""
        candidates = np.column_stack(
            [_sample_values(distribution, rng) for distribution in self._distributions]
        )
        evaluated = set(map(tuple, points.tolist()))
        new_candidates = [row for row in candidates.tolist() if tuple(row) not in evaluated]
        return np.array(new_candidates) if new_candidates else candidates

    def _compute_lower_confidence_bounds(
        self,
        points: np.ndarray,
        values: np.ndarray,
        candidates: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Fit `values` [N] at `points` [N, D], and return the bound [M] at `candidates` [M, D]."""
        pending_points = points[np.isnan(values)][-_MAX_OBSERVATIONS:]
        ranking = np.argsort(values, kind="stable")[: np.isfinite(values).sum()]
        indices = ranking[:: math.ceil(len(ranking) / _MAX_OBSERVATIONS)]
        observed_points = points[indices]
        observed = values[indices]
        targets = (observed - observed.mean()) / max(observed.std(), 1e-9) - _PRIOR_MEAN
        length_scales = self._fit_length_scales(observed_points, targets, rng)

        weights = np.linalg.solve(self._compute_covariance(observed_points, length_scales), targets)
        mean = self._compute_matern_kernel(candidates, observed_points, length_scales) @ weights

        # Pending trials reduce the variance near them, which spreads a batch over the space.
        all_points = np.concatenate([observed_points, pending_points])
        covariance = self._compute_covariance(all_points, length_scales)
        cross_covariance = self._compute_matern_kernel(all_points, candidates, length_scales)
        variance = 1 - (cross_covariance * np.linalg.solve(covariance, cross_covariance)).sum(0)
        return mean - _KAPPA * np.sqrt(np.maximum(variance, 0))

    def _fit_length_scales(
        self, points: np.ndarray, targets: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return [D] length scales: a likelihood-weighted geometric mean of prior samples."""
        log_scales = rng.normal(
            math.log(_LENGTH_SCALE_MEDIAN),
            _LENGTH_SCALE_LOG_STD,
            (_LENGTH_SCALE_SAMPLE_COUNT, points.shape[1]),
        )
        log_likelihoods = np.empty(len(log_scales))  # up to a constant, at the best signal variance
        for index, log_scale in enumerate(log_scales):
            covariance = self._compute_covariance(points, np.exp(log_scale))
            quadratic_form = targets @ np.linalg.solve(covariance, targets)
            log_determinant = np.linalg.slogdet(covariance).logabsdet
            log_likelihoods[index] = (
                -len(targets) * math.log(quadratic_form) - log_determinant
            ) / 2
        weights = np.exp(log_likelihoods - log_likelihoods.max())
        return np.exp(np.average(log_scales, axis=0, weights=weights))

    def _compute_covariance(self, points: np.ndarray, length_scales: np.ndarray) -> np.ndarray:
        kernel = self._compute_matern_kernel(points, points, length_scales)
        return kernel + _NOISE_VARIANCE * np.eye(len(points))

    def _compute_matern_kernel(
        self, left: np.ndarray, right: np.ndarray, length_scales: np.ndarray
    ) -> np.ndarray:
        """Return the [N, M] Matérn 5/2 kernel of `left` [N, D] and `right` [M, D]."""
        differences = left[:, None] - right  # [N, M, D]
        is_other_category = self._is_categorical & (differences != 0)
        differences = np.where(is_other_category, _CATEGORICAL_DISTANCE, differences)
        distance = math.sqrt(5) * np.linalg.norm(differences / length_scales, axis=2)
        return (1 + distance + distance**2 / 3) * np.exp(-distance)

    def _normalize_points(self, points: np.ndarray) -> np.ndarray:
        columns = map(_normalize_values, self._distributions, points.T, strict=True)
        return np.column_stack(list(columns))


def _sample_values(distribution: Any, rng: np.random.Generator) -> np.ndarray:
    if isinstance(distribution, CategoricalDistribution):
        return rng.integers(len(distribution.choices), size=_CANDIDATE_COUNT)
    low = distribution.low
    high = distribution.high
    fractions = rng.random(_CANDIDATE_COUNT)
    values = low * (high / low) ** fractions if distribution.log else low + (high - low) * fractions
    return values.round() if isinstance(distribution, IntDistribution) else values.clip(low, high)


def _normalize_values(distribution: Any, values: np.ndarray) -> np.ndarray:
    """Map a numeric distribution's range to [0, 1]. Category indices are unchanged."""
    if isinstance(distribution, CategoricalDistribution):
        return values
    low = distribution.low
    high = distribution.high
    if distribution.log:
        return np.log(values / low) / math.log(high / low)
    return (values - low) / (high - low or 1)
