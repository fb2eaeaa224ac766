"""Plots learning curves: the mean over seeds, with a band of one standard deviation."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.data.datasets.synthetic import parse_sequence_length
from seqmnist.errors import InputError
from seqmnist.experiments.compare.pivot import Pivot, get_pivot_value
from seqmnist.experiments.compare.rankings import Ranking
from seqmnist.experiments.compare.run_summary import NamedMetric
from seqmnist.experiments.compare.seed_groups import SeedGroup
from seqmnist.experiments.compare.table_entries import BASELINE_LABEL, format_solved_entry
from seqmnist.experiments.option_keys import format_options
from seqmnist.utils.plotting import COLORS, create_figure, save_figure
from seqmnist.utils.terminal import truncate_left

_X_AXIS_COLUMNS = {"steps": "step", "epochs": "epoch", "seconds": "seconds"}
_LINE_STYLES = {"val_": "-", "train_": (0, (3, 1.5)), "": "-"}  # by column prefix
PIVOT_COLORS = (*COLORS, "#882255", "#999933", "#332288", "#44AA99", "#AA4499", "#8C510A")
_BASELINE_STYLE = {"color": "0.45", "linestyle": ":", "linewidth": 1.1}
_MAX_PANELS = 12
_SINGLE_PANEL_SIZE = (4.0, 3.2)  # inches; at this width, the text is legible on a phone
_MAX_LABEL_PARTS = 3
_MIN_LOG_SCALE_RATIO = 30

type Legend = dict[str, Any]  # Matplotlib handles by label


@dataclass(frozen=True)
class Panel:
    """The content of one subplot."""

    ranking: Ranking
    metric_name: str | None = None  # None for the primary metric on validation
    label_option: str | None = None  # the option that labels the lines; None for all that vary
    by_length: bool = False  # plot the test score against the sequence length, not a learning curve

    @property
    def metric(self) -> NamedMetric | None:
        """The plotted metric, or None for a column that is not one, such as the learning rate."""
        if not self.metric_name:
            return self.ranking.metric
        metrics = (group.first_run.metrics.get(self.metric_name) for group in self.ranking.groups)
        return next(filter(None, metrics), None)

    @property
    def columns(self) -> dict[str, str]:
        """The columns of metrics.csv to plot, by prefix."""
        if not self.metric_name:
            return {"val_": f"val_{self.ranking.metric.name}"}
        return {
            prefix: prefix + self.metric_name
            for prefix in _LINE_STYLES
            if any(group.get_curves(prefix + self.metric_name) for group in self.ranking.groups)
        }

    @property
    def groups(self) -> list[SeedGroup]:
        """The groups that logged at least one of `columns`, or that have test lengths."""
        if self.by_length:
            return [group for group in self.ranking.groups if group.test_lengths]
        columns = self.columns.values()
        return [group for group in self.ranking.groups if any(map(group.get_curves, columns))]

    def format_line_label(self, group: SeedGroup) -> str:
        if self.label_option:
            parts = format_options({self.label_option: get_pivot_value(group, self.label_option)})
        elif 0 < len(group.distinguishing_options) <= _MAX_LABEL_PARTS:
            parts = format_options(group.distinguishing_options)
        else:
            parts = self.ranking.get_label_parts(group)
        if len(parts) > _MAX_LABEL_PARTS:
            parts = [*parts[:_MAX_LABEL_PARTS], "…"]
        return truncate_left(" ".join(parts), 60)


def build_panels(
    rankings: list[Ranking], pivot: Pivot | None, metric_name: str | None
) -> list[Panel]:
    """Return a panel of `metric_name` for each column of `pivot`, or else for each ranking."""
    if metric_name and metric_name not in (logged_names := _list_logged_names(rankings)):
        raise InputError(
            f"these runs log no {metric_name}. --metric may be {', '.join(logged_names)}."
        )
    if pivot:
        return [Panel(column.ranking, metric_name, pivot.option_name) for column in pivot.columns]
    return [Panel(ranking, metric_name) for ranking in rankings]


def add_length_panels(panels: list[Panel]) -> list[Panel]:
    """Return `panels`, with a panel by length after each one of a primary metric that has any."""
    extended_panels = []
    for panel in panels:
        extended_panels.append(panel)
        if panel.ranking.length_splits and not panel.metric_name:
            extended_panels.append(dataclasses.replace(panel, by_length=True))
    return extended_panels


def plot_curves(panels: list[Panel], x_axis: str, path: Path) -> None:
    """Save the non-empty `panels` to `path`. `x_axis` is "steps", "epochs" or "seconds"."""
    non_empty_panels = [panel for panel in panels if panel.groups]
    if not 0 < len(non_empty_panels) <= _MAX_PANELS:
        raise InputError(
            f"--plot draws from 1 to {_MAX_PANELS} tables of logged runs, and these make "
            f"{len(non_empty_panels)}. Choose among them with --where."
        )
    with draw_curves(non_empty_panels, x_axis) as figure:
        save_figure(figure, path)


@contextlib.contextmanager
def draw_curves(panels: list[Panel], x_axis: str) -> Iterator[Any]:
    """Yield a figure of `panels` in two columns.

    The panels share colors and one legend if the palette has a color for every distinct label.
    """
    panels = add_length_panels(panels)
    column_count = min(2, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    palette = PIVOT_COLORS if panels[0].label_option else COLORS
    labels_by_panel = [
        list(map(panel.format_line_label, panel.groups[: len(palette)])) for panel in panels
    ]
    all_labels = list(dict.fromkeys(label for labels in labels_by_panel for label in labels))
    labels_are_unique = all(len(set(labels)) == len(labels) for labels in labels_by_panel)
    shares_colors = labels_are_unique and len(all_labels) <= len(palette)

    width = 6.4 if column_count == 1 else 10.4
    with create_figure(width, 3.5 * row_count + 0.7) as figure:
        shared_legend: Legend = {}
        style_legend: Legend = {}
        for index, panel in enumerate(panels):
            axes = figure.add_subplot(row_count, column_count, index + 1)
            if shares_colors:
                colors = [palette[all_labels.index(label)] for label in labels_by_panel[index]]
                shared_legend |= _draw_panel(axes, panel, colors, x_axis, style_legend)
            else:
                legend = _draw_panel(axes, panel, list(palette), x_axis, style_legend)
                axes.legend(legend.values(), legend.keys(), fontsize=7, loc="best")
        if legend := shared_legend | style_legend:
            _add_figure_legend(figure, legend, font_size=8)
        yield figure


@contextlib.contextmanager
def draw_single_panel(panel: Panel, x_axis: str) -> Iterator[Any]:
    """Yield a narrow figure of `panel`, titled by its metric. Its legend has only line styles.

    The first groups of `panel` have the colors in `COLORS`. The caller supplies their legend.
    """
    with create_figure(*_SINGLE_PANEL_SIZE) as figure:
        axes = figure.subplots()
        style_legend: Legend = {}
        _draw_panel(axes, panel, list(COLORS), x_axis, style_legend)
        axes.set_title(axes.get_ylabel(), loc="left", fontsize=9, wrap=True)
        axes.set_ylabel("")
        if style_legend:
            _add_figure_legend(figure, style_legend, font_size=9)
        yield figure


def _list_logged_names(rankings: list[Ranking]) -> list[str]:
    columns = {
        column
        for ranking in rankings
        for group in ranking.groups
        for row in group.first_run.log_rows[:1]
        for column in row
    }
    names = {column.removeprefix("val_").removeprefix("train_") for column in columns}
    return sorted(names - {*_X_AXIS_COLUMNS.values(), "count"})


def _add_figure_legend(figure: Any, legend: Legend, font_size: int) -> None:
    column_width = font_size * (0.075 + 0.00775 * max(map(len, legend)))  # inches
    column_count = max(1, min(int(figure.get_figwidth() / column_width), len(legend)))
    figure.legend(
        legend.values(),
        legend.keys(),
        fontsize=font_size,
        ncols=column_count,
        loc="outside lower center",
    )


def _draw_panel(
    axes: Any, panel: Panel, colors: list[str], x_axis: str, style_legend: Legend
) -> Legend:
    """Draw one group per color. Return the colors' legend; add line styles to `style_legend`."""
    if panel.by_length:
        _draw_length_scores(axes, panel, colors, style_legend)
    else:
        _draw_learning_curves(axes, panel, colors, x_axis, style_legend)
    legend: Legend = {}
    for group, color in zip(panel.groups, colors, strict=False):
        label = f"{panel.format_line_label(group)} ({describe_seeds(group)})"
        if label in legend:
            label += f", {group.first_run.path.name}"
        legend[label] = _create_legend_handle(color)
    title = truncate_left(panel.ranking.title, 50)
    if len(panel.groups) > len(legend):
        title += f" (the first {len(legend)} of {len(panel.groups)})"
    axes.set_title(title, loc="left")
    axes.set_ylabel(_format_y_label(panel))
    axes.set_axisbelow(True)
    axes.grid(color="0.92")
    return legend


def _draw_length_scores(axes: Any, panel: Panel, colors: list[str], style_legend: Legend) -> None:
    """Draw each group's mean test score at the training length and at its test lengths."""
    ranking = panel.ranking
    multiplier = 100 if ranking.metric.is_percentage else 1
    settings = panel.groups[0].first_run.settings
    training_length = parse_sequence_length(settings["data"])
    # With --test-data, the test split may have another length.
    splits = {} if settings["test_data"] else {training_length: "test"}
    splits = dict(sorted((splits | ranking.length_splits).items()))
    for group, color in zip(panel.groups, colors, strict=False):
        scores = {length: group.get_scores(split) for length, split in splits.items()}
        lengths = [length for length in splits if scores[length]]
        points = [multiplier * np.array(scores[length]) for length in lengths]
        means = [seed_scores.mean() for seed_scores in points]
        axes.plot(lengths, means, color=color, linewidth=1.4, marker="s", markersize=3)
        seed_lengths = np.repeat(lengths, list(map(len, points)))
        axes.plot(seed_lengths, np.concatenate(points), "_", color=color, alpha=0.6)
    baselines = np.array([ranking.get_baseline(split) for split in splits.values()], float)
    (style_legend[BASELINE_LABEL],) = axes.plot(
        list(splits), multiplier * baselines, **_BASELINE_STYLE
    )
    style_legend["training length"] = axes.axvline(
        training_length, color="0.45", linestyle="--", linewidth=1.1
    )
    if any(len(group.finished_runs) > 1 for group in panel.groups):
        style_legend["one seed"] = _create_legend_handle(linestyle="", marker="_")
    axes.set(xscale="log", xlabel="test length T")
    ticks = sorted({training_length, *splits})
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set_xticks([], minor=True)


def _draw_learning_curves(
    axes: Any, panel: Panel, colors: list[str], x_axis: str, style_legend: Legend
) -> None:
    metric = panel.metric
    columns = panel.columns
    groups = panel.groups
    multiplier = 100 if metric and metric.is_percentage else 1
    if len(columns) > 1:
        style_legend["validation"] = _create_legend_handle()
        style_legend["training"] = _create_legend_handle(linestyle=_LINE_STYLES["train_"])

    mean_curves = []
    for group, color in zip(groups, colors, strict=False):
        x = np.mean(group.get_curves(_X_AXIS_COLUMNS[x_axis]), axis=0)
        for prefix, column in columns.items():
            curves = multiplier * np.array(group.get_curves(column))  # [seeds, points]
            if not curves.size:
                continue
            mean_curves.append(curves.mean(axis=0))
            mask = group.get_comparable_mask() if prefix == "val_" else slice(None)
            _draw_mean_curve(axes, x[mask], curves[:, mask], color, _LINE_STYLES[prefix])
            if prefix == "val_":
                _draw_full_validation_points(axes, group, x, mean_curves[-1], color, style_legend)

    _set_y_range(axes, mean_curves, metric)
    baseline = panel.ranking.get_baseline("val")
    if metric == panel.ranking.metric and baseline is not None:
        _draw_baseline(axes, multiplier * baseline, style_legend)
    axes.set(xlim=(0, None), xlabel=f"training {x_axis}")


def describe_seeds(group: SeedGroup) -> str:
    solved = format_solved_entry(group).text
    description = f"solved {solved}" if solved else f"n={len(group.finished_runs)}"
    return description if group.status == "done" else f"{description}, {group.status}"


def _draw_mean_curve(axes: Any, x: np.ndarray, curves: np.ndarray, color: str, style: Any) -> None:
    """The band is clipped to the seeds' range, so that it never covers impossible scores."""
    mean = curves.mean(axis=0)
    if len(curves) > 1:
        std = curves.std(axis=0, ddof=1)
        lower_bound = np.maximum(mean - std, curves.min(axis=0))
        upper_bound = np.minimum(mean + std, curves.max(axis=0))
        axes.fill_between(x, lower_bound, upper_bound, color=color, alpha=0.15, linewidth=0)
    axes.plot(x, mean, color=color, linewidth=1.4, linestyle=style)


def _draw_full_validation_points(
    axes: Any, group: SeedGroup, x: np.ndarray, y: np.ndarray, color: str, style_legend: Legend
) -> None:
    """Mark the scores on all validation data, if other points used a sample or there are none."""
    is_full = group.get_full_validation_mask()
    if not is_full.all() or len(x) == 1:
        axes.plot(x[is_full], y[is_full], "o", color=color, markersize=3.5)
        handle = _create_legend_handle(linestyle="", marker="o", markersize=3.5)
        style_legend["all validation data (lines: a sample)"] = handle


def _draw_baseline(axes: Any, y: float, style_legend: Legend) -> None:
    bottom, top = axes.get_ylim()
    if bottom < y < top:
        style_legend[BASELINE_LABEL] = axes.axhline(y, **_BASELINE_STYLE)


def _set_y_range(axes: Any, mean_curves: list[np.ndarray], metric: NamedMetric | None) -> None:
    """Use a log scale or clip the y-axis, so that early points do not flatten the later ones."""
    all_points = np.concatenate(mean_curves)
    later_points = np.concatenate([curve[len(curve) // 5 :] for curve in mean_curves])
    higher_is_better = metric is not None and metric.direction > 0
    if not higher_is_better and 0 < _MIN_LOG_SCALE_RATIO * all_points.min() < all_points.max():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    elif metric and 0 < (span := np.ptp(later_points)) < math.inf:
        bottom, top = axes.get_ylim()
        if higher_is_better:
            axes.set_ylim(bottom=max(bottom, later_points.min() - span / 2))
        else:
            axes.set_ylim(top=min(top, later_points.max() + span / 2))


def _create_legend_handle(color: str = "0.3", **style: Any) -> Any:
    from matplotlib.lines import Line2D

    return Line2D([], [], color=color, linewidth=1.6, **style)


def _format_y_label(panel: Panel) -> str:
    metric = panel.metric
    label = metric.label if metric else str(panel.metric_name).replace("_", " ")
    if list(panel.columns) == ["val_"]:
        label = f"{'test' if panel.by_length else 'validation'} {label}"
    if metric and metric.is_percentage:
        label += " (%)"
    if any(len(group.finished_runs) > 1 for group in panel.groups):
        label += ", mean over seeds" if panel.by_length else ", mean ± s.d. over seeds"
    return label
