import json
import math
import subprocess
from pathlib import Path
from statistics import fmean

import pytest

import seqmnist
from seqmnist.experiments.sweep.search_space import expand_grid, parse_axes
from seqmnist.experiments.sweep.tuning import FAILED_SCORE, Score, find_best_trial, run_search
from seqmnist.storage.run import Run
from tests.helpers import (
    CLI_COMMAND,
    format_cli_flags,
    make_task_options,
    read_weight_bytes,
    wait_until,
)


def parse_tune_axes(**specs):
    return parse_axes({}, specs)[1]


def search_learning_rate(compute_score, trial_count=12, seed=0):
    """Tune `lr` on `compute_score(rate, step_fraction)`. Return the trials and their cost."""
    step_fractions = {}

    def evaluate(batch, step_fraction):
        step_fractions.update({values["lr"]: step_fraction for values in batch})
        return [compute_score(values["lr"], step_fraction) for values in batch]

    trials = run_search(parse_tune_axes(lr="1e-5..1"), trial_count, seed, evaluate)
    return trials, sum(step_fractions.values())


def score_log_distance(rate, step_fraction):
    """A synthetic objective that is optimal at 3e-3, and diverges above 0.3."""
    if rate > 0.3:
        return FAILED_SCORE
    return Score(abs(math.log10(rate / 3e-3)) / step_fraction)


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_the_optimum_and_prunes_bad_trials(seed):
    trials, cost = search_learning_rate(score_log_distance, seed=seed)
    assert len(trials) == 12
    assert cost < 5
    assert 1.5e-3 < find_best_trial(trials).hyperparameters["lr"] < 6e-3


def test_no_trial_is_pruned_until_one_beats_the_baseline():
    def score_late_convergence(rate, step_fraction):
        if step_fraction < 1:
            return Score(rate, beats_baseline=False)
        return score_log_distance(rate / 10, step_fraction)

    trials, _ = search_learning_rate(score_late_convergence)
    assert all(trial.completed for trial in trials)


def test_next_best_trial_replaces_one_that_diverges_after_promotion():
    def score_late_divergence(rate, step_fraction):
        if step_fraction == 1 and rate > 1e-3:
            return FAILED_SCORE
        return score_log_distance(rate, step_fraction)

    trials, _ = search_learning_rate(score_late_divergence)
    rates = [trial.hyperparameters["lr"] for trial in trials]
    max_stable_rate = max(rate for rate in rates if rate <= 1e-3)
    assert find_best_trial(trials).hyperparameters["lr"] == max_stable_rate


def test_shorter_search_is_a_prefix_of_a_longer_one():
    short_trials, _ = search_learning_rate(score_log_distance, 12)
    long_trials, _ = search_learning_rate(score_log_distance, 20)
    for short, long in zip(short_trials, long_trials[:12], strict=True):
        assert long.hyperparameters == short.hyperparameters
        if short.completed:
            assert long.completed


def test_search_over_three_options_beats_random_search():
    axes = parse_tune_axes(lr="1e-4..1", clip="0.1..10", dropout="0..0.5")
    min_error = 0.05

    def compute_error(values):
        rate = math.log10(values["lr"] / 0.03)
        clip = math.log10(values["clip"] / 3)
        return min_error * (1 + rate**2) * (1 + clip**2 / 2) * (1 + values["dropout"] / 10)

    def evaluate(batch, step_fraction):
        return [Score(compute_error(values)) for values in batch]

    tuned_errors = []
    random_errors = []
    for seed in range(20):
        best_trial = find_best_trial(run_search(axes, 12, seed, evaluate))
        tuned_errors.append(compute_error(best_trial.hyperparameters))
        random_errors.append(min(map(compute_error, expand_grid(axes, 12, seed, 1))))
    assert fmean(tuned_errors) - min_error < (fmean(random_errors) - min_error) / 2


def test_discrete_combinations_are_each_tried_once():
    axes = parse_tune_axes(optimizer="adam,sgd,rmsprop", layers="1..2")
    assert len(run_search(axes[1:], 12, 0, lambda batch, _: [Score(1.0)] * len(batch))) == 2
    trials = run_search(axes, 12, 0, lambda batch, _: [Score(0.0)] * len(batch))
    assert len(trials) == 6
    assert len({repr(trial.hyperparameters) for trial in trials}) == 6


def test_tuned_sweep_compares_only_best_trials_on_unused_seeds(run_cli, data_directory):
    options = {
        "data": data_directory / "digits.csv",
        "test_data": data_directory / "digits.csv",
        "layers": 1,
    }
    options |= {"params": 1500, "steps": 40, "trials": 5, "seeds": 2, "jobs": 1, "name": "s"}
    tune = ["--tune", "lr=1e-3..0.3", "--tune", "cell.dt=1..2"]
    output = run_cli(
        "sweep", *format_cli_flags(options), "--grid", "cell=lstm,lem", *tune, "--json"
    ).stdout
    searches = json.loads(output)["searches"]
    assert [(len(search["trials"]), list(search["winner"])) for search in searches] == [
        (5, ["lr"]),
        (5, ["lr", "cell.dt"]),
    ]
    assert any(trial["options"]["cell.dt"] % 1 for trial in searches[1]["trials"])
    trials = [Run(file.parent) for file in Path("runs/s/.search").rglob("run.json")]
    assert min(trial.read_info()["steps"] for trial in trials) < 40
    assert not any(trial.read_info()["test"] for trial in trials)
    assert not any("test" in trial.read_info()["fingerprints"] for trial in trials)
    assert not {trial.read_config().seed for trial in trials} & {0, 1}

    groups_by_cell = {group["options"]["cell"]: group for group in seqmnist.compare("runs").groups}
    assert len(seqmnist.compare("runs", each=True).groups) == 4
    for search in searches:
        group = groups_by_cell[search["point"]["cell"]]
        best = max(trial["val"] for trial in search["trials"] if trial["status"] == "done")
        expected = {"options": search["winner"], "status": "done", "share": 1, "val": best}
        assert expected in search["trials"]
        assert [Run(Path(run)).read_config().lr for run in group["runs"]] == [
            search["winner"]["lr"]
        ] * 2
        assert group["n"] == 2
        assert group["test_mean"] is not None


def test_regression_search_minimizes_error_and_survives_divergence():
    options = {"data": "adding:4", "hidden": 8, "steps": 60, "optimizer": "sgd", "clip": 0}
    result = seqmnist.sweep(tune={"lr": (1e-3, 1e5)}, trials=6, seeds=1, jobs=1, **options)
    (search,) = result.searches
    done = {
        trial["val"]: trial["options"] for trial in search["trials"] if trial["status"] == "done"
    }
    assert "failed" in [trial["status"] for trial in search["trials"]]
    assert search["winner"] == done[min(done)]
    assert not result.failures


def test_killed_search_resumes_identically_with_another_worker_count(run_cli, data_directory):
    options = make_task_options("text", data_directory) | {"steps": 200, "trials": 6, "seeds": 1}
    command = ["sweep", *format_cli_flags(options), "--tune", "lr=1e-4..0.1", "--json"]
    process = subprocess.Popen([*CLI_COMMAND, *command, "--name", "killed", "--jobs", "1"])
    wait_until(lambda: len(list(Path("runs").glob("killed/.search/*/lr*"))) > 2)
    process.kill()
    process.wait()
    assert not list(Path("runs").glob("killed/lr*"))
    results = [
        run_cli(*command, "--name", name, "--jobs", 2) for name in ("killed", "uninterrupted")
    ]
    resumed, uninterrupted = (json.loads(result.stdout) for result in results)
    assert resumed["searches"][0]["trials"] == uninterrupted["searches"][0]["trials"]
    assert read_weight_bytes(resumed["groups"][0]["runs"][0]) == read_weight_bytes(
        uninterrupted["groups"][0]["runs"][0]
    )
    assert "trained" not in run_cli(*command, "--name", "killed").stderr
