"""Measures how many training steps `sweep --tune` needs to match a random search.

    python -m benchmarks.tuning [REPEATS]

In each repeat, a random search trains 12 points to completion. The tuner then runs with the same
training seed, until a completed trial matches the random search's best validation score. If 32
trials do not, the repeat is a miss, and enters the median as infinity. Finally, the best points
of both searches after 12 trials are retrained with an unused seed.
"""

import math
import random
import statistics
import sys
import tempfile
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import format_mean_and_std, print_header, print_row
from seqmnist.experiments.sweep.executors import Job, run_job
from seqmnist.experiments.sweep.grid import PointResolver, format_directory_name
from seqmnist.experiments.sweep.search_space import combine_settings, parse_axes
from seqmnist.experiments.sweep.study import Study
from seqmnist.storage.run import Run

TRIAL_COUNT = 12
MAX_TRIAL_COUNT = 32
MODEL_OPTIONS = {"layers": 1, "hidden": 24, "steps": 400, "threads": 1}  # on MNIST rows
SEARCH_SPACES = {
    "lstm": {"lr": "1e-4..1"},
    "lem": {"lr": "1e-4..1", "cell.dt": "0.02..2", "dropout": "0..0.5"},
}


class RepeatResult(NamedTuple):
    steps_to_match: float  # divided by all of the random search's steps
    steps_to_match_best: float  # divided by the random search's steps up to its best point
    tuner_steps: float  # of TRIAL_COUNT trials, divided by all of the random search's steps
    random_accuracy: float  # of its best point, on an unused seed
    tuner_accuracy: float


class StepCountingExecutor:
    """Runs jobs synchronously, and counts their training steps."""

    def __init__(self):
        self.step_count = 0
        self._history = []  # per completed run: its accuracy, and `step_count` at that time

    def submit(self, job, dataset):
        previous_steps = job.run.read_info()["steps"] if job.run.exists() else 0
        result = run_job(job, dataset)
        if result.error and not result.diverged:
            raise RuntimeError(result.error)
        self.step_count += job.run.read_info()["steps"] - previous_steps
        if job.step_fraction == 1 and not result.error:
            self._history.append((result.validation_metrics["accuracy"], self.step_count))
        future = Future()
        future.set_result(result)
        return future

    def count_steps_to_reach(self, target):
        return next((steps for accuracy, steps in self._history if accuracy >= target), math.inf)


def run_repeat(resolver, axes, seed, directory):
    def train_point(executor, hyperparameters, training_seed):
        """Return the validation accuracy, which is 0 for a run that diverges."""
        point = resolver.resolve_point(hyperparameters | {"seed": training_seed})
        job = Job(point.settings, Run(directory / format_directory_name(point.hyperparameters)))
        result = executor.submit(job, resolver.drop_test_split(point.dataset)).result()
        return result.validation_metrics.get("accuracy", 0)

    tuner_executor = StepCountingExecutor()
    base_point = resolver.resolve_point({"seed": seed})
    study = Study(base_point, axes, resolver, directory, tuner_executor, 1, lambda line: None)

    random_executor = StepCountingExecutor()
    rng = random.Random(seed)
    samples = [combine_settings(axis.sample(rng) for axis in axes) for _ in range(TRIAL_COUNT)]
    accuracies = [train_point(random_executor, sample, study.seed) for sample in samples]
    target = max(accuracies)
    random_best = samples[accuracies.index(target)]

    tuner_best = study.optimize(TRIAL_COUNT).hyperparameters
    tuner_steps = tuner_executor.step_count
    for trial_count in range(TRIAL_COUNT, MAX_TRIAL_COUNT + 1, 4):
        study.optimize(trial_count)  # reuses the earlier trials
        steps_to_match = tuner_executor.count_steps_to_reach(target)
        if steps_to_match < math.inf:
            break
    return RepeatResult(
        steps_to_match=steps_to_match / random_executor.step_count,
        steps_to_match_best=steps_to_match / random_executor.count_steps_to_reach(target),
        tuner_steps=tuner_steps / random_executor.step_count,
        random_accuracy=train_point(StepCountingExecutor(), random_best, seed),
        tuner_accuracy=train_point(StepCountingExecutor(), tuner_best, seed),
    )


def main(repeat_count):
    print_header(
        "Cell and tuned options",
        "Steps to reach random search's best, of all its steps: median",
        "Repeats within half; misses",
        "Of its steps until it found that best: median",
        "Steps of 12 trials",
        "Best point on an unused seed: random, ours (%)",
    )
    for cell, search_space in SEARCH_SPACES.items():
        resolver = PointResolver(MODEL_OPTIONS | {"cell": cell}, check_memory=True)
        _, axes = parse_axes({}, search_space)
        results = []
        for seed in range(repeat_count):
            with tempfile.TemporaryDirectory() as directory:
                results.append(run_repeat(resolver, axes, seed, Path(directory)))
            print(cell, seed, *(f"{value:.3f}" for value in results[-1]), file=sys.stderr)
        ratios = [result.steps_to_match for result in results]
        within_half = sum(ratio <= 0.5 for ratio in ratios)
        random_accuracies = [100 * result.random_accuracy for result in results]
        tuner_accuracies = [100 * result.tuner_accuracy for result in results]
        print_row(
            f"{cell}: {', '.join(search_space)}",
            f"{statistics.median(ratios):.0%}",
            f"{within_half} of {repeat_count}; {ratios.count(math.inf)}",
            f"{statistics.median(result.steps_to_match_best for result in results):.0%}",
            f"{statistics.fmean(result.tuner_steps for result in results):.0%}",
            ", ".join(
                format_mean_and_std(values, 1) for values in (random_accuracies, tuner_accuracies)
            ),
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 15)
