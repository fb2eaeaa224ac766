"""The result of `seqmnist.compare`, and its output formats."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seqmnist.errors import InputError
from seqmnist.experiments.compare import terminal
from seqmnist.experiments.compare.html import render_notebook_summary
from seqmnist.experiments.compare.pivot import Pivot, build_pivot
from seqmnist.experiments.compare.pivot_tables import build_pivot_tables, format_pivot_legend
from seqmnist.experiments.compare.ranking_tables import build_ranking_table
from seqmnist.experiments.compare.rankings import Ranking, build_rankings
from seqmnist.experiments.compare.run_summary import RunSummary, read_run_summary
from seqmnist.experiments.compare.selection import build_group_sort_key, build_run_filter
from seqmnist.experiments.option_keys import find_option_key, format_value
from seqmnist.storage.lookup import find_runs
from seqmnist.utils import table_formats
from seqmnist.utils.table_formats import Table

_MAX_REPR_LINES = 24
_PIVOT_CSV_FIELDS = (
    "mean", "std", "baseline", "test_mean", "test_std", "test_baseline", "verdict", "n", "failed",
    "parameters", "seconds", "solved",
)  # fmt: skip


@dataclass(frozen=True, repr=False)
class Comparison:
    rankings: list[Ranking]
    unreadable: dict[Path, str]  # error messages by run directory
    pivot: Pivot | None = None
    searches: list[dict[str, Any]] = field(default_factory=list)  # set by `sweep`
    failures: dict[str, str] = field(default_factory=dict)  # set by `sweep`: errors by run name

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The groups as `compare --json` lists them: ranking by ranking, best first."""
        return [
            {"table": ranking.title, "metric": ranking.metric.name, **group.as_json()}
            for ranking in self.rankings
            for group in ranking.groups
        ]

    def as_json(self) -> dict[str, Any]:
        unreadable = [{"run": str(path), "error": error} for path, error in self.unreadable.items()]
        result: dict[str, Any] = {"groups": self.groups, "unreadable": unreadable}
        if self.pivot:
            result["pivot"] = self.pivot.as_json()
        if self.searches:
            result["searches"] = self.searches
        return result

    def render(self, format_name: str = "text") -> str:
        """Return the tables in the format "text", "csv", "md" or "latex"."""
        renderers = {
            "text": self._render_text,
            "csv": self._render_csv,
            "md": self._render_markdown,
            "latex": self._render_latex,
        }
        if format_name not in renderers:
            raise InputError(
                f"there is no format {format_name!r}. Choose from {', '.join(renderers)}."
            )
        return renderers[format_name]()

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        lines = self.render().splitlines()
        omitted_count = len(lines) - _MAX_REPR_LINES
        if omitted_count > 0:
            lines[_MAX_REPR_LINES:] = [f"... print() shows {omitted_count:,} more lines"]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return render_notebook_summary(self._build_tables(), self.rankings, self.pivot)

    def _build_tables(self) -> list[Table]:
        if self.pivot:
            return build_pivot_tables(self.pivot)
        return list(map(build_ranking_table, self.rankings))

    def _describe_unreadable_runs(self) -> list[str]:
        return [f"{path.name}: unreadable: {error}" for path, error in self.unreadable.items()]

    def _render_text(self) -> str:
        if self.pivot:
            blocks = terminal.render_pivot(self.pivot)
        else:
            blocks = terminal.render_rankings(self.rankings)
        blocks.append(terminal.wrap_paragraphs(self._describe_unreadable_runs()))
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _render_markdown(self) -> str:
        blocks = list(map(table_formats.render_markdown, self._build_tables()))
        if self.pivot:
            blocks.append(format_pivot_legend("Bold", "Italic"))
        for line in self._describe_unreadable_runs():
            blocks.append(f"- {table_formats.escape_markdown(line)}")
        return "\n\n".join(blocks)

    def _render_latex(self) -> str:
        comments = self._describe_unreadable_runs()
        if self.pivot:
            comments.insert(0, format_pivot_legend("Bold", "Underlined"))
        tables = map(table_formats.render_latex, self._build_tables())
        return "\n\n".join([*tables, *map(table_formats.render_latex_comment, comments)])

    def _render_csv(self) -> str:
        """Render all tables under one header, at full precision."""
        if self.pivot:
            records = _build_pivot_records(self.pivot)
        else:
            records = list(map(_build_group_record, self.groups))
        records += [{"runs": str(path), "status": "unreadable"} for path in self.unreadable]
        header = list(dict.fromkeys(name for record in records for name in record))
        rows = [[record.get(name) for name in header] for record in records]
        return table_formats.render_csv([header, *rows])


def compare_paths(
    paths: list[Path],
    each: bool,
    where: list[tuple[str, Any]],
    sort_by: str | None,
    pivot: str | None = None,
) -> Comparison:
    """Compare the runs under `paths`. The other parameters are the flags of `seqmnist compare`."""
    if pivot and (each or sort_by):
        raise InputError(
            "--pivot has a row for each value of its option, in order, so it takes neither "
            "--each nor --sort-by."
        )
    filters = [build_run_filter(name, value) for name, value in where]
    sort_key = build_group_sort_key(sort_by) if sort_by else None
    pivot_key = find_option_key(pivot) if pivot else None

    runs, unreadable = _read_runs(paths)
    matching_runs = [run for run in runs if all(matches(run) for matches in filters)]
    if runs and not matching_runs:
        raise InputError(f"none of the {len(runs):,} runs matches --where.")
    rankings = build_rankings(matching_runs, group_seeds=not each)
    if sort_key:
        rankings = [
            dataclasses.replace(ranking, groups=sorted(ranking.groups, key=sort_key))
            for ranking in rankings
        ]
    return Comparison(rankings, unreadable, build_pivot(rankings, pivot_key) if pivot_key else None)


def _read_runs(paths: list[Path]) -> tuple[list[RunSummary], dict[Path, str]]:
    """Return the readable runs under `paths`, and an error message for each of the others."""
    unique_runs = {os.path.realpath(run.path): run for path in paths for run in find_runs(path)}
    if not unique_runs:
        raise InputError(f"no runs in {', '.join(map(str, paths))}. Make one with: seqmnist train")
    summaries = []
    unreadable = {}
    for run in unique_runs.values():
        try:
            summaries.append(read_run_summary(run))
        except InputError as error:
            unreadable[run.path] = str(error)
    return summaries, unreadable


def _build_group_record(group_json: dict[str, Any]) -> dict[str, Any]:
    """Flatten a group's JSON into a CSV record."""
    record = dict(group_json)
    record |= _flatten_length_scores(record.pop("test_by_length", {}))
    low, high = record.pop("interval") or (None, None)
    options = {name: format_value(value) for name, value in record.pop("options").items()}
    return record | {"runs": " ".join(record["runs"]), "low": low, "high": high} | options


def _flatten_length_scores(test_by_length: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return CSV fields such as `test_256_mean`."""
    return {
        f"test_{length}_{name}": value
        for length, scores in test_by_length.items()
        for name, value in scores.items()
    }


def _build_pivot_records(pivot: Pivot) -> list[dict[str, Any]]:
    records = []
    for value in pivot.option_values:
        record: dict[str, Any] = {pivot.option_name: format_value(value)}
        for column in pivot.columns:
            result = column.serialize_result(value) or {}
            record[f"{column.name}: metric"] = column.ranking.metric.name
            fields = {name: result.get(name) for name in _PIVOT_CSV_FIELDS}
            fields |= _flatten_length_scores(result.get("test_by_length", {}))
            record |= {f"{column.name}: {name}": entry for name, entry in fields.items()}
        records.append(record)
    return records
