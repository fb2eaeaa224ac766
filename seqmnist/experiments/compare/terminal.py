"""Renders a comparison's tables as text that fits the terminal's width."""

import dataclasses
import itertools
import sys
import textwrap
from collections.abc import Iterable

import numpy as np
from rich.cells import cell_len, chop_cells

from seqmnist.experiments.compare.pivot import Pivot
from seqmnist.experiments.compare.pivot_tables import build_pivot_tables, format_pivot_legend
from seqmnist.experiments.compare.ranking_tables import (
    RANKING_LEGEND,
    TableColumn,
    assemble_table,
    build_option_columns,
    build_result_columns,
)
from seqmnist.experiments.compare.rankings import Ranking, partition_by
from seqmnist.experiments.compare.seed_groups import SeedGroup
from seqmnist.experiments.option_keys import format_options
from seqmnist.utils.table_formats import Table, TableEntry
from seqmnist.utils.terminal import (
    escape_to_single_line,
    format_columns,
    get_terminal_width,
    quote_for_shell,
    truncate_left,
)

_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_LENGTH = 6
_VERDICT_MARKERS = {"best": " *", "undecided": " ~"}
_LINE_CONTINUATION = "^" if sys.platform == "win32" else "\\"
_COLUMN_GAP = 2
_MIN_LABEL_WIDTH = 8
_RECOMMENDED_SEED_COUNT = 5
_MAX_SUGGESTED_COMMANDS = 3

type TextBlock = list[str]  # consecutive lines; blocks are separated by an empty line


def render_rankings(rankings: list[Ranking]) -> list[TextBlock]:
    blocks = []
    for ranking in rankings:
        blocks.append(_render_ranking(ranking))
        if ranking.length_splits:
            blocks += _render_aligned_tables([_build_length_table(ranking)])
        blocks.append(_suggest_sweep_commands(ranking))
    if any(len(group.finished_runs) > 1 for ranking in rankings for group in ranking.groups):
        blocks.append(wrap_paragraphs([RANKING_LEGEND]))
    return blocks


def render_pivot(pivot: Pivot) -> list[TextBlock]:
    """Render the pivot's tables one below another. Those with equal headers share column widths."""
    tables = build_pivot_tables(pivot)
    blocks = []
    for aligned_tables in partition_by(tables, lambda table: tuple(table.header)):
        blocks += _render_aligned_tables(aligned_tables)
    notes = [note for table in tables for note in table.notes]
    return [*blocks, wrap_paragraphs([format_pivot_legend("*", "~"), *notes])]


def _render_aligned_tables(tables: list[Table]) -> list[TextBlock]:
    rows_by_table = [_format_pivot_rows(table) for table in tables]
    all_rows = [row for rows in rows_by_table for row in rows]
    blocks = []
    for column_indices in _paginate_columns(all_rows):
        page_rows = [[row[index] for index in column_indices] for row in all_rows]
        lines = iter(format_columns(page_rows, range(1, len(column_indices))))
        for table, rows in zip(tables, rows_by_table, strict=True):
            blocks.append([table.title, *itertools.islice(lines, len(rows))])
    return blocks


def wrap_paragraphs(paragraphs: Iterable[str], indent: str = "") -> TextBlock:
    """Wrap each paragraph to the terminal's width, allowing for double-width characters."""
    width = get_terminal_width() - len(indent)
    lines = []
    for paragraph in paragraphs:
        for line in textwrap.wrap(escape_to_single_line(paragraph), width, break_on_hyphens=False):
            lines += [indent + part for part in chop_cells(line, width)]
    return lines


def _render_ranking(ranking: Ranking) -> TextBlock:
    table, label_overflows = _fit_ranking_table(ranking)
    header, *rows = _align_table(table)
    lines = [*wrap_paragraphs([table.title]), header]
    for row, group, overflow in zip(rows, ranking.groups, label_overflows, strict=False):
        lines.append(row)
        lines += wrap_paragraphs([overflow, *group.describe_excluded_runs()], indent="    ")
    if table.footer:
        lines.append(rows[-1])
    return lines + wrap_paragraphs(table.notes)


def _fit_ranking_table(ranking: Ranking) -> tuple[Table, list[str]]:
    """Return a table that fits the terminal, and per group the label text that did not fit.

    Each option has a column if there is room. Otherwise one column holds KEY=VALUE labels.
    """

    def measure_width(table_columns: list[TableColumn]) -> int:
        return max(map(cell_len, _align_table(assemble_table(ranking, table_columns))))

    option_columns = build_option_columns(ranking)
    result_columns = [
        column
        for column in build_result_columns(ranking)
        if column.name not in ranking.length_splits.values()
    ]
    # The sparklines are omitted only if that alone makes the option columns fit.
    spare_width = get_terminal_width() - measure_width(option_columns + result_columns)
    if not 0 <= spare_width < _SPARKLINE_LENGTH + _COLUMN_GAP:
        sparklines = list(map(TableEntry, _render_sparklines(ranking)))
        result_columns.append(TableColumn("curve", sparklines))
    if spare_width >= 0:
        return assemble_table(ranking, option_columns + result_columns), [""] * len(ranking.groups)

    available_width = get_terminal_width() - _COLUMN_GAP - measure_width(result_columns)
    label_entries = []
    overflows = []
    for group in ranking.groups:
        label, overflow = _split_label(ranking, group, max(_MIN_LABEL_WIDTH, available_width))
        label_entries.append(TableEntry(label))
        overflows.append(overflow)
    table = assemble_table(ranking, [TableColumn("setting", label_entries), *result_columns])
    if ranking.majority_options:
        note = f"Unless shown: {' '.join(format_options(ranking.majority_options))}"
        table = dataclasses.replace(table, notes=[note, *table.notes])
    return table, overflows


def _build_length_table(ranking: Ranking) -> Table:
    """Return the columns of the test lengths, which rarely fit beside the other results."""
    label_width = get_terminal_width() // 2
    labels = [TableEntry(_split_label(ranking, group, label_width)[0]) for group in ranking.groups]
    length_columns = [
        column
        for column in build_result_columns(ranking)
        if column.name in ranking.length_splits.values()
    ]
    table = assemble_table(ranking, [TableColumn("setting", labels), *length_columns])
    return dataclasses.replace(table, title="Test by length")


def _split_label(ranking: Ranking, group: SeedGroup, width: int) -> tuple[str, str]:
    """Split the label of `group` into the part that fits in `width` and the remainder."""
    parts = [escape_to_single_line(part) for part in ranking.get_label_parts(group)]
    if len(group.runs) == 1 and cell_len(" ".join(parts[:2])) > width:
        parts = [*parts[1:], parts[0]]  # options take precedence over a long run name
    fitting_count = sum(
        cell_len(" ".join(parts[:count])) <= width for count in range(1, len(parts) + 1)
    )
    label = " ".join(parts[:fitting_count]) or truncate_left(parts[0], width)
    return label, " ".join(parts[fitting_count:])


def _align_table(table: Table) -> list[str]:
    """Return aligned lines. The footer's label may extend over empty columns, and widens none."""
    rows = [*table.rows, *([TableEntry(), *row[1:]] for row in table.footer)]
    row_texts = [list(map(_format_compact_entry, row)) for row in rows]
    lines = format_columns([table.header, *row_texts], table.numeric_columns)
    for row in table.footer:
        label = f"{row[0].text} "
        lines[-1] = label + lines[-1].removeprefix(" " * len(label))
    return lines


def _format_compact_entry(entry: TableEntry) -> str:
    return entry.text if entry.sort_value is None else entry.text.replace(" ± ", "±")


def _format_pivot_rows(table: Table) -> list[list[str]]:
    """Return the header and body as text. Unmarked scores are padded to align with marked ones."""
    padding = "  " if table.units else ""
    rows = [row for row in (table.header, table.units) if row]
    for label, *entries in table.rows + table.footer:
        texts = [
            _format_compact_entry(entry) + _VERDICT_MARKERS.get(entry.verdict, padding)
            for entry in entries
        ]
        rows.append([label.text, *texts])
    return rows


def _paginate_columns(rows: list[list[str]]) -> list[list[int]]:
    """Split the column indices into pages that fit the terminal. Each starts with column 0."""
    widths = [max(map(cell_len, column)) + _COLUMN_GAP for column in zip(*rows, strict=True)]
    pages = [[0, 1]]
    for column_index in range(2, len(widths)):
        page_width = sum(widths[index] for index in (*pages[-1], column_index)) - _COLUMN_GAP
        if page_width > get_terminal_width():
            pages.append([0])
        pages[-1].append(column_index)
    return pages


def _render_sparklines(ranking: Ranking) -> list[str]:
    """Return each group's mean validation curve, on one scale that clips the worst 5%."""
    mean_curves = []
    for group in ranking.groups:
        if curves := group.get_curves(f"val_{ranking.metric.name}"):
            mean_curves.append(np.mean(curves, axis=0)[group.get_comparable_mask()])
        else:
            mean_curves.append(np.zeros(0))
    all_points = np.concatenate(mean_curves)
    percentiles = (5, 100) if ranking.metric.direction > 0 else (0, 95)
    low, high = np.percentile(all_points, percentiles) if all_points.size else (0, 0)

    top_level = len(_SPARKLINE_BARS) - 1
    sparklines = []
    for curve in mean_curves:
        point_count = min(_SPARKLINE_LENGTH, len(curve))
        indices = np.linspace(0, len(curve) - 1, point_count).round().astype(int)
        heights = np.nan_to_num((curve[indices] - low) / (high - low or 1)).clip(0, 1)
        sparklines.append("".join(_SPARKLINE_BARS[round(height * top_level)] for height in heights))
    return sparklines


def _suggest_sweep_commands(ranking: Ranking) -> TextBlock:
    """Return the commands that add seeds to the groups that have only one."""
    scored_groups = [group for group in ranking.groups if group.finished_runs]
    single_seed_groups = [
        group
        for group in scored_groups
        if len(group.finished_runs) == 1
        and not {"seed", "imported"} & group.distinguishing_options.keys()
    ]
    if len(scored_groups) < 2 or not single_seed_groups:
        return []
    lines = ["To add seeds:"]
    for group in single_seed_groups[:_MAX_SUGGESTED_COMMANDS]:
        lines += _format_sweep_command(group)
    omitted_count = len(single_seed_groups) - _MAX_SUGGESTED_COMMANDS
    if omitted_count > 0:
        lines.append(f"  and the same for {omitted_count} more")
    return lines


def _format_sweep_command(group: SeedGroup) -> list[str]:
    run = group.finished_runs[0]
    next_seed = group.seed_runs[-1].settings["seed"] + 1
    # A run without a cell version is not grouped with new runs, so it does not count.
    seed_count = _RECOMMENDED_SEED_COUNT - 1 if run.cell_version else _RECOMMENDED_SEED_COUNT
    parts = [f"  seqmnist sweep --seed {next_seed} --seeds {seed_count}"]
    if str(run.path.parent) != "runs":
        parts.append(f"--runs-dir {quote_for_shell(run.path.parent)}")
    parts.append(f"--config {quote_for_shell(run.path / 'config.toml')}")
    parts = list(map(escape_to_single_line, parts))
    fits_one_line = cell_len(" ".join(parts)) <= get_terminal_width()
    separator = " " if fits_one_line else f" {_LINE_CONTINUATION}\n    "
    return separator.join(parts).split("\n")
