"""Partitions runs by problem, groups them by hyperparameters, and ranks the groups."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from seqmnist.config import Settings
from seqmnist.evaluation.formatting import format_length_label
from seqmnist.experiments.compare.run_summary import NamedMetric, Problem, RunSummary
from seqmnist.experiments.compare.seed_groups import SeedGroup
from seqmnist.experiments.compare.statistics import ALPHA, compare_means
from seqmnist.experiments.option_keys import CELL_OPTION_PREFIX, format_options

_MAX_LISTED_OPTIONS = 5


@dataclass(frozen=True)
class Ranking:
    """Groups that share a task, data, splits and metric."""

    title: str
    metric: NamedMetric
    groups: list[SeedGroup]

    @functools.cached_property
    def varying_names(self) -> list[str]:
        """The names of the options that differ between the groups."""
        names = (name for group in self.groups for name in group.distinguishing_options)
        return list(dict.fromkeys(names))

    @functools.cached_property
    def majority_options(self) -> Settings:
        """The values that most groups share. Empty if few enough options vary to list them all."""
        if len(self.varying_names) <= _MAX_LISTED_OPTIONS:
            return {}
        counts = Counter(
            item for group in self.groups for item in group.distinguishing_options.items()
        )
        return dict(item for item, count in counts.items() if 2 * count > len(self.groups))

    @property
    def has_solved_counts(self) -> bool:
        return any(group.solved_count is not None for group in self.groups)

    @functools.cached_property
    def length_splits(self) -> dict[int, str]:
        """The split name of each test length of any group, in ascending order of length."""
        lengths = {length for group in self.groups for length in group.test_lengths}
        return {length: format_length_label(length) for length in sorted(lengths)}

    def get_baseline(self, split: str) -> float | None:
        baselines = (group.get_baseline(split) for group in self.groups)
        return next((baseline for baseline in baselines if baseline is not None), None)

    def fails_to_beat_baseline(self, group: SeedGroup) -> bool:
        """Return whether the validation mean of `group` is no better than the baseline's score."""
        mean = group.compute_mean("val")
        baseline = group.get_baseline("val")
        if mean is None or baseline is None:
            return False
        return self.metric.direction * (mean - baseline) <= 1e-9 * abs(baseline)

    def format_group_name(self, group: SeedGroup) -> str:
        """Return a short name of `group`, for use in a note."""
        part_count = 1 if len(group.runs) == 1 else 3
        return " ".join(self.get_label_parts(group)[:part_count])

    def get_label_parts(self, group: SeedGroup) -> list[str]:
        """Return the run's name if `group` has one run, then its non-majority options."""
        parts = [group.first_run.path.name] if len(group.runs) == 1 else []
        parts += format_options(
            {
                name: value
                for name, value in group.distinguishing_options.items()
                if (name, value) not in self.majority_options.items()
            }
        )
        return parts or ["(as below)" if self.majority_options else "(all runs)"]


def build_rankings(runs: list[RunSummary], group_seeds: bool) -> list[Ranking]:
    """Return one ranking per problem. Without `group_seeds`, each run is its own group."""
    rankings = []
    title_counts = Counter[str]()
    for problem_runs in _partition_by_problem(runs):
        title = problem_runs[0].format_problem_name(detailed=True)
        train_sizes = {run.settings["train_size"] for run in problem_runs}
        if len(train_sizes) == 1 and any(train_sizes):
            title += f", train_size={max(train_sizes)}"
        title_counts[title] += 1
        if title_counts[title] > 1:
            title += f" (other data or split, {title_counts[title]})"

        groups = _build_groups(problem_runs, group_seeds)
        if any(group.is_bimodal for group in groups):
            groups = [
                dataclasses.replace(group, solved_count=group.count_solved_seeds())
                for group in groups
            ]
        metric = problem_runs[0].primary_metric
        rankings.append(Ranking(title, metric, rank_groups(groups, metric)))
    return rankings


def rank_groups(groups: list[SeedGroup], metric: NamedMetric) -> list[SeedGroup]:
    """Return `groups` sorted best first on validation, with their differences and verdicts."""

    def get_rank_key(group: SeedGroup) -> tuple[bool, float, float]:
        # A mean that omits failed seeds has survivorship bias, so failures take precedence.
        failure_rate = group.failed_count / len(group.seed_runs)
        mean = group.compute_mean("val") or 0
        return not group.finished_runs, failure_rate, -metric.direction * mean

    sorted_groups = sorted(groups, key=get_rank_key)
    scored_groups = [group for group in sorted_groups if group.finished_runs]
    if not scored_groups:
        return sorted_groups
    best_group = scored_groups[0]
    resolution = 1 / best_group.finished_runs[0].validation_count if metric.is_percentage else 0
    samples = [group.get_scores("val") for group in scored_groups]
    differences = compare_means(samples, resolution, metric.perfect_score)

    ranked_groups = [dataclasses.replace(best_group, difference=None, verdict="best")]
    for group, difference in zip(scored_groups[1:], differences[1:], strict=True):
        is_significant = difference.p_value is not None and difference.p_value < ALPHA
        is_worse = is_significant and metric.direction * difference.value < 0
        verdict = "worse" if is_worse else "undecided"
        ranked_groups.append(dataclasses.replace(group, difference=difference, verdict=verdict))
    return ranked_groups + sorted_groups[len(scored_groups) :]


def partition_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Split `items` into lists of equal `key`, preserving order."""
    partitions = defaultdict(list)
    for item in items:
        partitions[key(item)].append(item)
    return list(partitions.values())


def _partition_by_problem(runs: list[RunSummary]) -> list[list[RunSummary]]:
    """Runs with --train-size join the runs on the full training data if the score is a percentage.

    Other metrics may be scaled by statistics of the training data, and so are not comparable.
    """

    def get_source_problem(run: RunSummary) -> Problem:
        return dataclasses.replace(run.problem, train_fingerprint=run.settings["data"])

    full_data_problems = {
        get_source_problem(run): run.problem for run in runs if not run.settings["train_size"]
    }

    def get_problem(run: RunSummary) -> Problem:
        if run.settings["train_size"] and run.primary_metric.is_percentage:
            source_problem = get_source_problem(run)
            return full_data_problems.get(source_problem, source_problem)
        return run.problem

    return partition_by(runs, get_problem)


def _build_groups(runs: list[RunSummary], group_seeds: bool) -> list[SeedGroup]:
    def get_group_key(run: RunSummary) -> Hashable:
        if not group_seeds:
            return run.path
        return frozenset(run.hyperparameters.items()), run.cell_version, run.problem

    partitions = partition_by(runs, get_group_key)
    first_runs = [group_runs[0] for group_runs in partitions]
    varying_names = _find_varying_names(first_runs)
    if not group_seeds and len({run.settings["seed"] for run in first_runs}) > 1:
        varying_names.append("seed")
    edited_cell_paths = _find_runs_of_edited_cells(first_runs)

    groups = []
    for group_runs, run in zip(partitions, first_runs, strict=True):
        options = {name: run.settings[name] for name in varying_names if name in run.settings}
        if run.path in edited_cell_paths:
            options["version"] = run.cell_version[:6] or "unknown"
        groups.append(SeedGroup(group_runs, options))
    return groups


def _find_runs_of_edited_cells(runs: list[RunSummary]) -> set[Path]:
    """Return the paths of runs whose cell, with equal cell options, occurs in several versions."""

    def get_cell_key(run: RunSummary) -> Hashable:
        return frozenset(
            (name, value) for name, value in run.hyperparameters.items() if name.startswith("cell")
        )

    paths: set[Path] = set()
    for cell_runs in partition_by(runs, get_cell_key):
        if len({run.cell_version for run in cell_runs}) > 1:
            paths.update(run.path for run in cell_runs)
    return paths


def _find_varying_names(runs: list[RunSummary]) -> list[str]:
    """Return the hyperparameters that differ between `runs`, with `cell` first.

    One that only some runs have counts as differing if a run sets it to a non-default value.
    """
    values_by_option = defaultdict(list)
    for run in runs:
        for name, value in run.hyperparameters.items():
            # Options of the same name in two cells are distinct.
            cell_name = run.settings["cell"] if name.startswith(CELL_OPTION_PREFIX) else None
            values_by_option[name, cell_name].append(value)
    non_default_names = {name for run in runs for name in run.non_default_names}
    varying_names = dict.fromkeys(
        name
        for (name, _), values in values_by_option.items()
        if len(set(values)) > 1 or (len(values) < len(runs) and name in non_default_names)
    )
    return sorted(varying_names, key=lambda name: name != "cell")
