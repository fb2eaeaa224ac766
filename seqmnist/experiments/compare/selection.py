"""The run filters of --where and the sort keys of --sort-by."""

from collections.abc import Callable
from typing import Any

from seqmnist.experiments.compare.run_summary import RunSummary
from seqmnist.experiments.compare.seed_groups import SeedGroup
from seqmnist.experiments.option_keys import find_option_key, get_sort_key


def build_run_filter(name: str, value: Any) -> Callable[[RunSummary], bool]:
    """Return the predicate for `name`=`value`. `name` is an option, "status" or "version"."""
    if name.lower() == "status":
        return lambda run: run.status == str(value).lower()
    if name.lower() == "version":
        return lambda run: run.cell_version.startswith(str(value).lower())
    key = find_option_key(name)
    requested = key.parse(value)
    return lambda run: key.name in run.settings and key.matches(run.settings[key.name], requested)


def build_group_sort_key(name: str) -> Callable[[SeedGroup], Any]:
    """Return the sort key for `name`, which is a result column or an option."""
    column_keys: dict[str, Callable[[SeedGroup], Any]] = {
        "val": lambda group: 0,  # a stable sort keeps the ranking's order
        "test": _get_test_sort_key,
        "time": lambda group: group.mean_seconds,
        "parameters": lambda group: group.first_run.parameter_count,
        "state": lambda group: group.first_run.state_size or 0,
        "n": lambda group: -len(group.finished_runs),
        "name": lambda group: group.first_run.path.name,
    }
    if name.lower() in column_keys:
        return column_keys[name.lower()]
    key = find_option_key(name)
    return lambda group: get_sort_key(group.first_run.settings.get(key.name, ""))


def _get_test_sort_key(group: SeedGroup) -> tuple[bool, float]:
    mean = group.compute_mean("test")
    return mean is None, -group.first_run.primary_metric.direction * (mean or 0)
