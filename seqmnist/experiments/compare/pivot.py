"""A pivot of rankings: a row for each value of one option, and a column for each problem."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from seqmnist.errors import InputError
from seqmnist.experiments.compare.rankings import Ranking, partition_by, rank_groups
from seqmnist.experiments.compare.seed_groups import SeedGroup
from seqmnist.experiments.option_keys import (
    CELL_OPTION_PREFIX,
    OptionKey,
    format_options,
    get_sort_key,
)


@dataclass(frozen=True)
class PivotColumn:
    """One problem. Its verdicts are independent of the other columns."""

    name: str
    ranking: Ranking
    best_groups: dict[Any, SeedGroup]  # by option value: its best group on validation
    group_counts: dict[Any, int]  # by option value: the number of groups that have it

    def serialize_result(self, value: Any) -> dict[str, Any] | None:
        """Return the JSON result for the option value `value`, or None if no run has it."""
        if value not in self.best_groups:
            return None
        return self.best_groups[value].as_json() | {"settings_tried": self.group_counts[value]}


@dataclass(frozen=True)
class Pivot:
    option_name: str
    option_values: list[Any]
    columns: list[PivotColumn]

    def as_json(self) -> dict[str, Any]:
        columns = [
            {
                "name": column.name,
                "table": column.ranking.title,
                "metric": column.ranking.metric.name,
            }
            for column in self.columns
        ]
        rows = [
            {"value": value, "results": [column.serialize_result(value) for column in self.columns]}
            for value in self.option_values
        ]
        return {"key": self.option_name, "columns": columns, "rows": rows}


def build_pivot(rankings: list[Ranking], key: OptionKey) -> Pivot:
    """Pivot `rankings` on the option `key`. Runs that do not have that option are omitted."""
    if key.role != "setting":
        raise InputError(
            f"--pivot takes an option of the model or its training, such as cell, and not "
            f"{key.name}. Data sets are its columns already, and seeds are averaged."
        )
    short_names = [
        ranking.groups[0].first_run.format_problem_name(detailed=False) for ranking in rankings
    ]
    columns = []
    for short_name, ranking in zip(short_names, rankings, strict=True):
        if any(key.name in group.first_run.settings for group in ranking.groups):
            name = short_name if short_names.count(short_name) == 1 else ranking.title
            columns.append(_build_column(name, ranking, key.name))
    if not columns:
        raise InputError(f"none of these runs has the option {key.name}.")
    values = {value for column in columns for value in column.best_groups}
    return Pivot(key.name, sorted(values, key=get_sort_key), columns)


def get_pivot_value(group: SeedGroup, option_name: str) -> Any:
    """Return the value of `option_name` that names the row of `group`.

    A cell's name is followed by its non-default boolean options, which select other equations.
    """
    run = group.first_run
    if option_name != "cell":
        return run.settings[option_name]
    boolean_options = {
        name.removeprefix(CELL_OPTION_PREFIX): run.settings[name]
        for name in sorted(run.non_default_names)
        if name.startswith(CELL_OPTION_PREFIX) and isinstance(run.settings[name], bool)
    }
    return " ".join([run.settings["cell"], *format_options(boolean_options)])


def _build_column(name: str, ranking: Ranking, option_name: str) -> PivotColumn:
    get_value = functools.partial(get_pivot_value, option_name=option_name)
    candidates = [group for group in ranking.groups if option_name in group.first_run.settings]
    partitions = partition_by(candidates, get_value)  # each is sorted best first, like the ranking
    best_groups = rank_groups([groups[0] for groups in partitions], ranking.metric)
    return PivotColumn(
        name,
        dataclasses.replace(ranking, groups=best_groups),
        best_groups={get_value(group): group for group in best_groups},
        group_counts={get_value(groups[0]): len(groups) for groups in partitions},
    )
