"""Builds the tables of a pivot, independently of the output format."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from seqmnist.experiments.compare.pivot import Pivot, PivotColumn
from seqmnist.experiments.compare.seed_groups import SeedGroup
from seqmnist.experiments.compare.table_entries import (
    BASELINE_LABEL,
    SOLVED_NOTE,
    ScoreFormat,
    describe_missing_length_seeds,
    describe_too_few_seeds,
    format_duration,
    format_option_entry,
    format_solved_entry,
    select_score_format,
)
from seqmnist.experiments.option_keys import format_value, get_sort_key
from seqmnist.utils.table_formats import Table, TableEntry


class _ScoreColumn(NamedTuple):
    name: str
    pivot_column: PivotColumn
    split: str


def format_pivot_legend(best_marker: str, undecided_marker: str) -> str:
    """Return the legend for an output format that marks verdicts with the given markers."""
    return (
        f"Mean ± standard deviation over seeds. {best_marker}: the best of its column on "
        f"validation. {undecided_marker}: not significantly worse, by Welch's test, corrected for "
        "the number of rows, and a permutation test. Nothing is ranked across columns."
    )


def build_pivot_tables(pivot: Pivot) -> list[Table]:
    """Return tables of validation scores, test scores and solved seeds if any, and costs."""
    val_columns = [_ScoreColumn(column.name, column, "val") for column in pivot.columns]
    notes = _build_seed_notes(pivot) + _build_precision_notes(pivot)
    val_table = _build_score_table(pivot, val_columns, "Validation")
    tables = [dataclasses.replace(val_table, notes=notes)]
    if any(group.get_scores("test") for group in _get_groups(pivot)):
        test_columns = [column._replace(split="test") for column in val_columns]
        tables.append(_build_score_table(pivot, test_columns, "Test (marked as on validation)"))
    length_columns = [
        _ScoreColumn(f"{column.name}, {split}", column, split)
        for column in pivot.columns
        for split in column.ranking.length_splits.values()
    ]
    if length_columns:
        tables.append(_build_score_table(pivot, length_columns, "Test by length"))
    header = tables[0].header
    if any(column.ranking.has_solved_counts for column in pivot.columns):
        solved_rows = _build_rows(pivot, format_solved_entry)
        tables.append(Table("Seeds that solved the task", header, solved_rows, notes=[SOLVED_NOTE]))
    cost_rows = _build_rows(pivot, _format_cost)
    tables.append(Table("Parameters / training time", header, cost_rows))
    return tables


def _get_groups(pivot: Pivot) -> list[SeedGroup]:
    return [group for column in pivot.columns for group in column.best_groups.values()]


def _build_rows(
    pivot: Pivot, format_entry: Callable[[SeedGroup | None], TableEntry]
) -> list[list[TableEntry]]:
    rows = []
    for value in pivot.option_values:
        entries = [format_entry(column.best_groups.get(value)) for column in pivot.columns]
        rows.append([format_option_entry(value), *entries])
    return rows


def _build_score_table(pivot: Pivot, columns: list[_ScoreColumn], title: str) -> Table:
    header = [pivot.option_name]
    units = [""]
    rows = [[format_option_entry(value)] for value in pivot.option_values]
    baselines = []
    for name, column, split in columns:
        score_format = select_score_format(column.ranking)
        header.append(name)
        units.append(score_format.unit)
        baselines.append(score_format.format_score(column.ranking.get_baseline(split)))
        for row, value in zip(rows, pivot.option_values, strict=True):
            row.append(_format_score(column.best_groups.get(value), split, score_format))
    has_baseline = any(entry.text for entry in baselines)
    footer = [[TableEntry(BASELINE_LABEL), *baselines]] if has_baseline else []
    return Table(title, header, rows, units, footer)


def _format_score(group: SeedGroup | None, split: str, score_format: ScoreFormat) -> TableEntry:
    if group is None:
        return TableEntry()
    if not group.finished_runs:
        return TableEntry(group.status)
    # A verdict at the training length says nothing about other lengths.
    return score_format.format_mean(group, split, group.verdict if split in ("val", "test") else "")


def _format_cost(group: SeedGroup | None) -> TableEntry:
    if group is None:
        return TableEntry()
    text = f"{group.first_run.parameter_count:,} / {format_duration(group.mean_seconds)}"
    return TableEntry(text, group.mean_seconds)


def _build_seed_notes(pivot: Pivot) -> list[str]:
    """Return the most common seed count, and the caveats of individual entries."""
    seed_counts = [len(group.finished_runs) for group in _get_groups(pivot) if group.finished_runs]
    common_seed_count = max(seed_counts, key=seed_counts.count, default=0)
    notes = [f"Seeds per entry: {common_seed_count}."]
    notes += describe_too_few_seeds(column.ranking for column in pivot.columns)
    for column in pivot.columns:
        row_names_by_caveat = defaultdict(list)
        for value in sorted(column.best_groups, key=get_sort_key):
            for caveat in _list_caveats(column, value, common_seed_count):
                row_names_by_caveat[caveat].append(format_value(value))
        for caveat, row_names in row_names_by_caveat.items():
            notes.append(f"{', '.join(row_names)} on {column.name}: {caveat}.")
        notes += (
            f"{column.name}, {note}" for note in describe_missing_length_seeds(column.ranking)
        )
    return notes


def _list_caveats(column: PivotColumn, value: Any, common_seed_count: int) -> list[str]:
    group = column.best_groups[value]
    caveats = []
    if column.group_counts[value] > 1:
        caveats.append(f"the best on validation of {column.group_counts[value]} settings")
    if group.finished_runs and len(group.finished_runs) != common_seed_count:
        caveats.append(f"n = {len(group.finished_runs)}")
    if group.finished_runs and group.status != "done":
        caveats.append(group.status)
    if column.ranking.fails_to_beat_baseline(group):
        caveats.append(f"no better than the {BASELINE_LABEL}")
    return caveats


def _build_precision_notes(pivot: Pivot) -> list[str]:
    """Name the rows that were not trained in the most common precision, if a column mixes two."""
    column_names = defaultdict(list)  # by option value and precision
    precision_counts = Counter[str]()
    for column in pivot.columns:
        for value, group in column.best_groups.items():
            if precision := group.distinguishing_options.get("precision"):
                column_names[value, precision].append(column.name)
                precision_counts[precision] += 1
    if pivot.option_name == "precision" or len(precision_counts) < 2:
        return []

    common_precision = max(precision_counts, key=precision_counts.__getitem__)
    notes = []
    for (value, precision), names in column_names.items():
        if precision == common_precision:
            continue
        subject = format_value(value)
        if len(names) < sum(value in column.best_groups for column in pivot.columns):
            subject += f" on {'; '.join(names)}"
        notes.append(f"{subject}: trained in {precision}, not {common_precision}.")
    return notes
