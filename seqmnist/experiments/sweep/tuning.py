"""The hyperparameter search algorithm: batched proposals, pruned by successive halving.

Every trial is trained for `EARLY_FRACTION` of its steps, and the best are then trained to
completion. The result does not depend on timing or on completion order. A search is therefore
identical for any number of workers, and resumes by replaying the recorded scores.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from seqmnist.config import Settings
from seqmnist.experiments.sweep.sampler import GaussianProcessSampler
from seqmnist.experiments.sweep.search_space import Axis, Range, combine_settings

# The fractions of its training steps at which a trial is scored. They are keys in scores.json.
EARLY_FRACTION = 0.15
FULL_FRACTION = 1.0

_PROMOTED_FRACTION = 1 / 4  # of the trials, trained to completion
_TRIALS_BEFORE_PROMOTION = 12  # after these, promotion follows every batch
_MIN_BATCH_SIZE = 4  # trials proposed together
_MAX_BATCH_COUNT = 8
_MAX_PROPOSALS_PER_TRIAL = 3  # a rounded proposal may duplicate an earlier trial


@dataclass(frozen=True, order=True)
class Score:
    """A trial's validation result. Lower is better, and `loss` breaks ties."""

    error: float  # the distance from the metric's perfect value
    loss: float = 0.0
    beats_baseline: bool = field(default=True, compare=False)


FAILED_SCORE = Score(math.inf, beats_baseline=False)

type Evaluator = Callable[[list[Settings], float], list[Score]]
"""Trains each set of hyperparameters up to a fraction of its steps, and returns the scores."""


@dataclass
class Trial:
    hyperparameters: Settings
    sampler_params: dict[str, float]  # as the sampler proposed them: unrounded, by axis index
    scores: dict[float, Score] = field(default_factory=dict)  # by step fraction

    @property
    def failed(self) -> bool:
        return FAILED_SCORE in self.scores.values()

    @property
    def completed(self) -> bool:
        return FULL_FRACTION in self.scores and not self.failed


def run_search(axes: list[Axis], trial_count: int, seed: int, evaluate: Evaluator) -> list[Trial]:
    """Run `trial_count` trials, or fewer if `axes` have fewer distinct combinations."""
    trials: list[Trial] = []
    requested_count = 0
    while requested_count < trial_count:
        batch_size = min(get_batch_size(trial_count), trial_count - requested_count)
        requested_count += batch_size
        batch = _propose_batch(axes, trials, batch_size, seed)
        trials += batch
        _evaluate_trials(batch, EARLY_FRACTION, evaluate)
        if _select_ranking_fraction(trials) == FULL_FRACTION:
            _promote_best_trials(trials, len(trials), evaluate)
        elif requested_count >= min(trial_count, _TRIALS_BEFORE_PROMOTION):
            _promote_best_trials(trials, math.ceil(_PROMOTED_FRACTION * requested_count), evaluate)
    return trials


def get_batch_size(trial_count: int) -> int:
    """Return how many trials a search of `trial_count` trials proposes at a time."""
    return min(trial_count, max(_MIN_BATCH_SIZE, math.ceil(trial_count / _MAX_BATCH_COUNT)))


def find_best_trial(trials: list[Trial]) -> Trial | None:
    """Return the completed trial with the best final score, or None if none completed."""
    completed = [trial for trial in trials if trial.completed]
    return min(completed, key=lambda trial: trial.scores[FULL_FRACTION], default=None)


def _select_ranking_fraction(trials: list[Trial]) -> float:
    """Early scores are uninformative until one of them beats the baseline."""
    if any(trial.scores[EARLY_FRACTION].beats_baseline for trial in trials):
        return EARLY_FRACTION
    return FULL_FRACTION


def _evaluate_trials(trials: list[Trial], step_fraction: float, evaluate: Evaluator) -> None:
    scores = evaluate([trial.hyperparameters for trial in trials], step_fraction)
    for trial, score in zip(trials, scores, strict=True):
        trial.scores[step_fraction] = score


def _promote_best_trials(trials: list[Trial], count: int, evaluate: Evaluator) -> None:
    """Train the best `count` trials to completion. The next best replaces one that diverges."""
    while True:
        ranking = sorted(
            (trial for trial in trials if not trial.failed),
            key=lambda trial: trial.scores[EARLY_FRACTION],
        )
        pending = [trial for trial in ranking[:count] if not trial.completed]
        if not pending:
            return
        _evaluate_trials(pending, FULL_FRACTION, evaluate)


def _propose_batch(axes: list[Axis], trials: list[Trial], size: int, seed: int) -> list[Trial]:
    """Return up to `size` new trials that duplicate none of `trials`.

    The Optuna study is rebuilt for each batch, because promotion can change earlier values.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    search_space = {str(index): _make_distribution(axis) for index, axis in enumerate(axes)}
    study = optuna.create_study(sampler=GaussianProcessSampler(search_space, seed))
    study.add_trials(
        optuna.trial.create_trial(
            params=trial.sampler_params, distributions=search_space, value=value
        )
        for trial, value in zip(trials, _compute_objective_values(trials), strict=True)
    )
    if not trials:
        for values in _sample_latin_hypercube(axes, size, seed):
            study.enqueue_trial(dict(zip(search_space, values, strict=True)))
    batch = []
    seen = {repr(trial.hyperparameters) for trial in trials}
    for _ in range(_MAX_PROPOSALS_PER_TRIAL * size):
        params = study.ask(search_space).params
        hyperparameters = combine_settings(
            _decode_param(axis, params[name]) for axis, name in zip(axes, search_space, strict=True)
        )
        if repr(hyperparameters) not in seen:
            seen.add(repr(hyperparameters))
            batch.append(Trial(hyperparameters, params))
        if len(batch) == size:
            break
    return batch


def _compute_objective_values(trials: list[Trial]) -> list[float]:
    """Return each trial's log error for the sampler, including the pruned trials'.

    A failed trial counts as twice the largest error, and a zero error as half the smallest.
    """
    step_fraction = _select_ranking_fraction(trials)
    errors = [math.inf if trial.failed else trial.scores[step_fraction].error for trial in trials]
    finite_errors = [error for error in errors if 0 < error < math.inf] or [1.0]
    min_error = min(finite_errors) / 2
    max_error = max(finite_errors) * 2
    return [math.log(min(max(error, min_error), max_error)) for error in errors]


def _sample_latin_hypercube(axes: list[Axis], count: int, seed: int) -> list[tuple[float, ...]]:
    """Return `count` points, with one in each of `count` equal strata of every axis."""
    rng = random.Random(seed)
    columns: list[list[float]] = []
    for axis in axes:
        strata = rng.sample(range(count), count)
        fractions = [(stratum + rng.random()) / count for stratum in strata]
        if isinstance(axis.values, Range):
            columns.append([axis.values.interpolate(fraction) for fraction in fractions])
        else:
            columns.append([int(fraction * len(axis.values)) for fraction in fractions])
    return list(zip(*columns, strict=True))


def _make_distribution(axis: Axis) -> BaseDistribution:
    values = axis.values
    if not isinstance(values, Range):
        return CategoricalDistribution(range(len(values)))
    if values.is_integer:
        return IntDistribution(int(values.low), int(values.high), log=values.is_logarithmic)
    return FloatDistribution(values.low, values.high, log=values.is_logarithmic)


def _decode_param(axis: Axis, param: float) -> Settings:
    """Convert a sampler's value, which is an index for a list, to the axis's settings."""
    if isinstance(axis.values, Range):
        return axis.make_settings((axis.values.round_value(param),))
    return axis.make_settings(axis.values[int(param)])
