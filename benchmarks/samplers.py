"""Compares the tuner with Optuna's sampler and pruners, on synthetic learning curves.

    python -m benchmarks.samplers [REPEATS]

Each search has 12 trials. Its regret is how far its best point's true error exceeds the minimum.
The curves are smooth and have one optimum, which suits a Gaussian process.
"""

import functools
import math
import random
import statistics
import sys
import warnings

import optuna

from benchmarks.common import print_header, print_row
from seqmnist.experiments.sweep.search_space import expand_grid, parse_axes
from seqmnist.experiments.sweep.tuning import EARLY_FRACTION, Score, find_best_trial, run_search

TRIAL_COUNT = 12
MIN_ERROR = 0.05
MAX_ERROR = 0.9
SEARCH_SPACES = [{"lr": "1e-4..1"}, {"lr": "1e-4..1", "clip": "0.1..10", "dropout": "0..0.5"}]


class SyntheticProblem:
    """An error surface with a random optimum, and noisy observations of it."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.seed = seed
        self._best_rate = 10 ** rng.uniform(-3, -1)
        self._best_clip = 10 ** rng.uniform(-0.7, 0.7)

    def compute_error(self, values):
        rate_offset = math.log10(values["lr"] / self._best_rate)
        clip_offset = math.log10(values.get("clip", self._best_clip) / self._best_clip)
        error = MIN_ERROR * (1 + rate_offset**2 * (3 if rate_offset > 0 else 1))
        error *= (1 + clip_offset**2 / 2) * (1 + values.get("dropout", 0) / 10)
        return min(error, MAX_ERROR)

    def observe_error(self, values, step_fraction):
        """An early observation is larger, noisier, and biased toward high learning rates."""
        rng = random.Random(repr((self.seed, values, step_fraction)))
        if step_fraction == 1:
            return self.compute_error(values) * rng.lognormvariate(0, 0.05)
        error = 3 * self.compute_error(values | {"lr": 0.7 * values["lr"]})
        return min(error, MAX_ERROR) * rng.lognormvariate(0, 0.1)


def search_with_tuner(problem, axes):
    def evaluate(batch, step_fraction):
        return [Score(problem.observe_error(values, step_fraction)) for values in batch]

    trials = run_search(axes, TRIAL_COUNT, problem.seed, evaluate)
    return find_best_trial(trials).hyperparameters, sum(max(trial.scores) for trial in trials)


def search_with_optuna(problem, axes, pruner):
    step_fractions = []

    def run_trial(trial):
        values = {}
        for axis in axes:
            name = axis.keys[0].name
            bounds = axis.values
            values[name] = trial.suggest_float(
                name, bounds.low, bounds.high, log=bounds.is_logarithmic
            )
        trial.report(problem.observe_error(values, EARLY_FRACTION), step=1)
        if trial.should_prune():
            step_fractions.append(EARLY_FRACTION)
            raise optuna.TrialPruned
        step_fractions.append(1.0)
        return problem.observe_error(values, 1.0)

    sampler = optuna.samplers.TPESampler(seed=problem.seed, n_startup_trials=4, multivariate=True)
    study = optuna.create_study(sampler=sampler, pruner=pruner)
    study.optimize(run_trial, TRIAL_COUNT)
    return study.best_params, sum(step_fractions)


def search_at_random(problem, axes):
    points = expand_grid(axes, TRIAL_COUNT, problem.seed, runs_per_point=1)
    return min(points, key=lambda values: problem.observe_error(values, 1.0)), TRIAL_COUNT


# Each returns the best point, and the cost in complete runs.
SEARCHES = {
    "seqmnist": search_with_tuner,
    "TPE, successive halving": functools.partial(
        search_with_optuna, pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1)
    ),
    "TPE, percentile pruner": functools.partial(
        search_with_optuna, pruner=optuna.pruners.PercentilePruner(25, n_startup_trials=1)
    ),
    "random": search_at_random,
}


def main(repeat_count):
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print_header("tuned options", "search", "regret, % ± standard error", "cost in complete runs")
    for search_space in SEARCH_SPACES:
        _, axes = parse_axes({}, search_space)
        for name, search in SEARCHES.items():
            regrets = []
            costs = []
            for seed in range(repeat_count):
                problem = SyntheticProblem(seed)
                best_point, cost = search(problem, axes)
                regrets.append(100 * (problem.compute_error(best_point) / MIN_ERROR - 1))
                costs.append(cost)
            standard_error = statistics.stdev(regrets) / math.sqrt(repeat_count)
            regret = f"{statistics.fmean(regrets):.1f} ± {standard_error:.1f}"
            print_row(", ".join(search_space), name, regret, f"{statistics.fmean(costs):.1f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
