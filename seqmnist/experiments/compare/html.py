"""Renders a comparison as self-contained HTML: a full page, or a summary for a notebook."""

import base64
import dataclasses
import io
import string
from html import escape
from pathlib import Path
from typing import Any

from seqmnist.experiments.compare.curves import (
    Panel,
    add_length_panels,
    build_panels,
    describe_seeds,
    draw_curves,
    draw_single_panel,
)
from seqmnist.experiments.compare.pivot import Pivot
from seqmnist.experiments.compare.pivot_tables import build_pivot_tables, format_pivot_legend
from seqmnist.experiments.compare.ranking_tables import (
    RANKING_LEGEND,
    build_name_column,
    build_results_first_table,
)
from seqmnist.experiments.compare.rankings import Ranking
from seqmnist.experiments.compare.run_summary import RunSummary
from seqmnist.experiments.option_keys import format_value
from seqmnist.utils.plotting import COLORS, encode_figure
from seqmnist.utils.table_formats import Table, render_html

_MAX_SUMMARY_TABLES = 4
_MAX_SUMMARY_ROWS = 15
_PIVOT_LEGEND = escape(format_pivot_legend("Bold", "Underlined"))


def render_page(
    rankings: list[Ranking],
    pivot: Pivot | None,
    unreadable: dict[Path, str],
    x_axis: str,
    metric_name: str | None,
) -> str:
    """Render the page. Each ranking plots its primary metric beside `metric_name` or the loss."""
    parts: list[str] = []
    if pivot:
        first_table, *other_tables = build_pivot_tables(pivot)
        parts.append(_render_sortable_table(first_table))
        parts.append(f"<p><small>{_PIVOT_LEGEND}</small></p>")
        parts += [*map(_render_sortable_table, other_tables), "<hr>"]
    panels_by_title = {panel.ranking.title: panel for panel in build_panels(rankings, pivot, None)}
    for ranking in rankings:
        primary_panel = panels_by_title.get(ranking.title, Panel(ranking))
        secondary_panel = dataclasses.replace(primary_panel, metric_name=metric_name or "loss")
        parts.append(_render_section(ranking, [primary_panel, secondary_panel], x_axis))
    if unreadable:
        parts.append("<h2>Unreadable runs</h2>")
        parts.append(_render_list([f"{path}: {error}" for path, error in unreadable.items()]))
    directory = Path(__file__).parent
    template = string.Template((directory / "page.html").read_text("utf-8"))
    style = (directory / "page.css").read_text("utf-8")
    return template.substitute(style=style, body="\n".join(parts))


def render_notebook_summary(
    tables: list[Table], rankings: list[Ranking], pivot: Pivot | None
) -> str:
    """Render the first rows of the first `tables`, and the curves of `rankings` or `pivot`."""
    parts = []
    for table in tables[:_MAX_SUMMARY_TABLES]:
        omitted_row_count = len(table.rows) - _MAX_SUMMARY_ROWS
        if omitted_row_count > 0:
            notes = [f"print() shows {omitted_row_count:,} more rows.", *table.notes]
            table = dataclasses.replace(table, rows=table.rows[:_MAX_SUMMARY_ROWS], notes=notes)
        parts.append(f"<p><b>{escape(table.title)}</b></p>{render_html(table, sortable=False)}")
    if pivot:
        parts.append(f"<p><small>{_PIVOT_LEGEND}</small></p>")
    omitted_table_count = len(tables) - _MAX_SUMMARY_TABLES
    if omitted_table_count > 0:
        parts.append(f"<p>print() shows {omitted_table_count:,} more tables.</p>")
    panels = build_panels(rankings, pivot, None)[:_MAX_SUMMARY_TABLES]
    if non_empty_panels := [panel for panel in panels if panel.groups]:
        with draw_curves(non_empty_panels, "steps") as figure:
            uri = _encode_small_png_uri(figure)
        parts.append(f'<img alt="Learning curves" style="max-width: 100%" src="{uri}">')
    return "\n".join(parts)


def _render_sortable_table(table: Table) -> str:
    return f"<h2>{escape(table.title)}</h2>\n{render_html(table, sortable=True)}"


def _render_section(ranking: Ranking, panels: list[Panel], x_axis: str) -> str:
    excluded_runs = [
        f"{ranking.format_group_name(group)}: {line}"
        for group in ranking.groups
        for line in group.describe_excluded_runs()
    ]
    parts = [
        _render_sortable_table(build_results_first_table(ranking)),
        _render_list(excluded_runs),
        f"<p><small>{escape(RANKING_LEGEND)} Click a column header to sort.</small></p>",
        '<section class="figures">',
        *(_render_figure(panel, x_axis) for panel in add_length_panels(panels) if panel.groups),
        '</section><h3>Options of each run</h3><section class="run-options">',
        *(_render_run_options(run) for group in ranking.groups for run in group.runs),
        "</section>",
    ]
    return "\n".join(parts)


def _render_figure(panel: Panel, x_axis: str) -> str:
    """Render `panel` as an image with a text legend, which wraps instead of shrinking."""
    with draw_single_panel(panel, x_axis) as figure:
        uri = _encode_data_uri("image/svg+xml", encode_figure(figure, "svg"))
    name_column = build_name_column(panel.ranking)
    prefix = f"{name_column.name}=" if name_column.name in panel.ranking.varying_names else ""
    groups = panel.groups
    legend_items = []
    for group, color in zip(groups, COLORS, strict=False):
        name = name_column.entries[panel.ranking.groups.index(group)].text
        label = escape(f"{prefix}{name} ({describe_seeds(group)})")
        legend_items.append(f'<li style="--line-color: {color}">{label}</li>')
    if len(groups) > len(COLORS):
        legend_items.append(f"<li>{len(groups) - len(COLORS):,} more are not plotted</li>")
    description = "Test score by length" if panel.by_length else "Learning curves"
    return (
        f'<figure><img alt="{description}" src="{uri}">'
        f"<figcaption><ul>{''.join(legend_items)}</ul></figcaption></figure>"
    )


def _encode_small_png_uri(figure: Any) -> str:
    """Encode `figure` at low resolution with 128 colors, because a notebook stores its images."""
    from PIL import Image

    figure.set_dpi(90)
    image = Image.open(io.BytesIO(encode_figure(figure, "png")))
    output = io.BytesIO()
    image.quantize(128).save(output, "png")
    return _encode_data_uri("image/png", output.getvalue())


def _encode_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _render_list(lines: list[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f"<ul>{items}</ul>" if items else ""


def _render_run_options(run: RunSummary) -> str:
    options = "\n".join(f"{name} = {format_value(value)}" for name, value in run.settings.items())
    summary = escape(f"{run.path} ({run.status})")
    return f"<details><summary>{summary}</summary><pre>{escape(options)}</pre></details>"
