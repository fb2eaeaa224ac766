"""Builds the table of a ranking, independently of the output format."""

from dataclasses import dataclass

from seqmnist.experiments.compare.rankings import Ranking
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
from seqmnist.experiments.option_keys import format_options
from seqmnist.utils.table_formats import Table, TableEntry

RANKING_LEGEND = (
    "Mean ± standard deviation over n seeds, ranked on validation. vs best: the difference ± its "
    "95% confidence interval. worse: significant by Welch's test, corrected for the number of "
    "groups, and by a permutation test. undecided: not significant."
)
_MAX_NAMES_IN_NOTE = 5


@dataclass(frozen=True)
class TableColumn:
    name: str
    entries: list[TableEntry]  # one per group
    baseline: TableEntry = TableEntry()


def build_ranking_table(ranking: Ranking) -> Table:
    option_columns = build_option_columns(ranking)
    result_columns = build_result_columns(ranking)
    if not ranking.majority_options:
        return assemble_table(ranking, option_columns + result_columns)
    # With many options, only one column precedes the results: the first option if it identifies
    # every group, as `cell` may, and otherwise the run names.
    is_unique = len({entry.text for entry in option_columns[1].entries}) == len(ranking.groups)
    leading_column = option_columns.pop(1 if is_unique else 0)
    return assemble_table(ranking, [leading_column, *result_columns, *option_columns])


def build_results_first_table(ranking: Ranking) -> Table:
    """Return a table for narrow screens: names, verdicts and scores precede costs and options."""
    name_column = build_name_column(ranking)
    leading_names = ["verdict", "val", "test", *ranking.length_splits.values(), "vs best", "n"]
    results = {column.name: column for column in build_result_columns(ranking)}
    leading_columns = [results.pop(name) for name in leading_names if name in results]
    option_columns = [column for column in build_option_columns(ranking) if column != name_column]
    option_columns.sort(key=lambda column: column.name == "run")  # the widest column is last
    columns = [name_column, *leading_columns, *results.values(), *option_columns]
    return assemble_table(ranking, columns)


def build_name_column(ranking: Ranking) -> TableColumn:
    """Return a column that identifies each group by a few options, or else by its runs."""

    def format_labels(option_names: list[str]) -> list[str]:
        labels = []
        for group in ranking.groups:
            options = group.distinguishing_options
            selected = {name: options[name] for name in option_names if name in options}
            labels.append(" ".join(format_options(selected)))
        return labels

    selected_names: list[str] = []
    labels = format_labels(selected_names)
    for name in ranking.varying_names:
        extended_labels = format_labels([*selected_names, name])
        if len(set(extended_labels)) > len(set(labels)):
            selected_names.append(name)
            labels = extended_labels
    if not all(labels) or len(set(labels)) < len(labels):
        return _build_run_column(ranking)
    if len(selected_names) == 1:
        return _build_option_column(ranking, selected_names[0])
    return TableColumn("setting", list(map(TableEntry, labels)))


def build_option_columns(ranking: Ranking) -> list[TableColumn]:
    """Return a column per varying option, preceded by the run names where those are needed."""
    columns = [_build_option_column(ranking, name) for name in ranking.varying_names]
    has_single_run = any(len(group.runs) == 1 for group in ranking.groups)
    if not columns or ranking.majority_options or has_single_run:
        columns.insert(0, _build_run_column(ranking))
    return columns


def _build_run_column(ranking: Ranking) -> TableColumn:
    return TableColumn("run", list(map(_format_run_names, ranking.groups)))


def _build_option_column(ranking: Ranking, name: str) -> TableColumn:
    values = [group.distinguishing_options.get(name, "") for group in ranking.groups]
    if name == "params":  # renamed to distinguish it from the result column "parameters"
        entries = [TableEntry(f"{value:,}" if value else "none", value or None) for value in values]
        return TableColumn("parameter budget", entries)
    return TableColumn(name, list(map(format_option_entry, values)))


def build_result_columns(ranking: Ranking) -> list[TableColumn]:
    """Return the non-empty columns of scores, verdicts and costs."""
    score_format = select_score_format(ranking)
    rows = [_format_results(ranking, group, score_format) for group in ranking.groups]
    names = [name for name in rows[0] if any(row[name].text for row in rows)]
    if all(group.status == "done" for group in ranking.groups):
        names.remove("status")
    baselines = {
        split: score_format.format_score(ranking.get_baseline(split))
        for split in ("val", "test", *ranking.length_splits.values())
    }
    return [
        TableColumn(name, [row[name] for row in rows], baselines.get(name, TableEntry()))
        for name in names
    ]


def assemble_table(ranking: Ranking, columns: list[TableColumn]) -> Table:
    """Return a table of `columns`, with the title, baseline row and notes of `ranking`."""
    title = f"{ranking.title}: {select_score_format(ranking).unit}"
    if ranking.metric.direction < 0:
        title += " (lower is better)"
    footer = []
    if ranking.get_baseline("val") is not None:
        footer.append([TableEntry(BASELINE_LABEL), *(column.baseline for column in columns[1:])])
    return Table(
        title,
        header=[column.name for column in columns],
        rows=[list(row) for row in zip(*(column.entries for column in columns), strict=True)],
        footer=footer,
        notes=_build_notes(ranking),
    )


def _format_results(
    ranking: Ranking, group: SeedGroup, score_format: ScoreFormat
) -> dict[str, TableEntry]:
    seed_count = len(group.finished_runs)
    parameter_count = group.first_run.parameter_count
    difference_entry = TableEntry()
    if difference := group.difference:
        difference_entry = score_format.format_score(
            difference.value, difference.margin, signed=True
        )
    has_verdict = seed_count > 0 and len(ranking.groups) > 1
    return {
        "parameters": TableEntry(f"{parameter_count:,}", parameter_count),
        "state": _format_state_size(ranking, group),
        "n": TableEntry(str(seed_count), seed_count),
        "solved": format_solved_entry(group),
        "val": score_format.format_mean(group, "val"),
        "test": score_format.format_mean(group, "test"),
        **{
            split: score_format.format_mean(group, split)
            for split in ranking.length_splits.values()
        },
        "vs best": difference_entry,
        "verdict": TableEntry(group.verdict if has_verdict else ""),
        "time": TableEntry(format_duration(group.mean_seconds), group.mean_seconds),
        "status": TableEntry(group.status),
    }


def _format_state_size(ranking: Ranking, group: SeedGroup) -> TableEntry:
    """Return the state size if the ranking compares cells or cell options, else an empty entry."""
    state_size = group.first_run.state_size
    compares_cells = any(name.partition(".")[0] == "cell" for name in ranking.varying_names)
    if state_size is None or not compares_cells:
        return TableEntry()
    return TableEntry(f"{state_size:,}", state_size)


def _format_run_names(group: SeedGroup) -> TableEntry:
    name = group.first_run.path.name
    other_count = len(group.runs) - 1
    return TableEntry(f"{name} and {other_count} more" if other_count else name)


def _build_notes(ranking: Ranking) -> list[str]:
    notes = [SOLVED_NOTE] if ranking.has_solved_counts else []
    notes += describe_too_few_seeds([ranking])
    notes += describe_missing_length_seeds(ranking)
    groups_at_baseline = list(filter(ranking.fails_to_beat_baseline, ranking.groups))
    if groups_at_baseline:
        names = list(map(ranking.format_group_name, groups_at_baseline[:_MAX_NAMES_IN_NOTE]))
        if omitted_count := len(groups_at_baseline) - len(names):
            names.append(f"and {omitted_count} more")
        suffix = f": {'; '.join(names)}" if len(ranking.groups) > 1 else ""
        notes.append(f"No better than the {BASELINE_LABEL}{suffix}.")
    return notes
