"""Plots the test scores of a pivot as a heatmap, for pivots with too many rows for curves."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.data.datasets.synthetic import parse_sequence_length
from seqmnist.evaluation.formatting import format_length_label
from seqmnist.experiments.compare.pivot import Pivot, PivotColumn
from seqmnist.experiments.compare.rankings import Ranking
from seqmnist.experiments.compare.table_entries import BASELINE_LABEL, select_score_format
from seqmnist.experiments.option_keys import format_value
from seqmnist.utils.plotting import create_figure, save_figure
from seqmnist.utils.terminal import truncate_left

# Sizes in inches.
_ROW_HEIGHT = 0.22
_COLUMN_WIDTH = 0.58
_CHARACTER_WIDTH = 0.07
_TITLE_CHARACTERS_PER_COLUMN = 8
_MIN_WHITE_TEXT_SHADE = 0.6


def plot_heatmap(pivot: Pivot, path: Path) -> None:
    """Save to `path` a row for each option value, and a block of columns for each problem."""
    option_values = pivot.option_values
    row_title = pivot.option_name
    if pivot.option_name == "cell":
        option_values = sorted(option_values, key=lambda value: _get_state_size(pivot, value))
        row_title = "cell, by increasing state size"
    row_labels = [truncate_left(format_value(value), 60) for value in option_values]
    row_labels.append(BASELINE_LABEL)
    splits_by_column = [_select_splits(column.ranking) for column in pivot.columns]
    split_counts = list(map(len, splits_by_column))
    width = _CHARACTER_WIDTH * max(map(len, row_labels)) + _COLUMN_WIDTH * sum(split_counts) + 1
    with create_figure(max(width, 4.5), _ROW_HEIGHT * len(row_labels) + 1.4) as figure:
        (all_axes,) = figure.subplots(
            1, len(pivot.columns), sharey=True, squeeze=False, width_ratios=split_counts
        )
        for axes, column, splits in zip(all_axes, pivot.columns, splits_by_column, strict=True):
            mesh = _draw_problem(axes, column, splits, option_values)
        all_axes[0].set_yticks(np.arange(len(row_labels)) + 0.5, row_labels)
        all_axes[0].invert_yaxis()
        all_axes[0].set_ylabel(row_title)
        colorbar = figure.colorbar(mesh, ax=all_axes, location="bottom", shrink=0.5, aspect=30)
        colorbar.set_ticks([0, 1], labels=[BASELINE_LABEL, "no error"])
        colorbar.outline.set_visible(False)
        save_figure(figure, path)


def _get_state_size(pivot: Pivot, value: Any) -> int:
    """Return the state size of the row `value` in its first column, or 0 if it is not recorded."""
    groups = (column.best_groups.get(value) for column in pivot.columns)
    return next(filter(None, groups)).first_run.state_size or 0


def _select_splits(ranking: Ranking) -> dict[str, str]:
    """Return the splits to show, by column label. Validation replaces a missing test split."""
    if not any(group.get_scores("test") for group in ranking.groups):
        return {"validation": "val"}
    settings = ranking.groups[0].first_run.settings
    splits = {split: split for split in ranking.length_splits.values()}
    if splits and not settings["test_data"]:  # with --test-data, the length may be another
        training_label = format_length_label(parse_sequence_length(settings["data"]))
        splits.pop(training_label, None)
        return {training_label: "test"} | splits
    return {"test": "test"} | splits


def _draw_problem(
    axes: Any, column: PivotColumn, splits: dict[str, str], option_values: list[Any]
) -> Any:
    """Draw the mean scores of `column` above its baselines. Return the mesh, for a colorbar.

    A score's shade is the fraction of the baseline's error that it removes.
    """
    ranking = column.ranking
    groups = list(map(column.best_groups.get, option_values))
    rows = [[group and group.compute_mean(split) for split in splits.values()] for group in groups]
    rows.append(list(map(ranking.get_baseline, splits.values())))
    scores = np.array(rows, float)  # [rows + 1, splits], with NaN for a missing score
    errors = scores - ranking.metric.perfect_score
    with np.errstate(divide="ignore", invalid="ignore"):
        shades = 1 - errors / errors[-1]
    mesh = axes.pcolormesh(shades, cmap="Blues", vmin=0, vmax=1, edgecolor="white", linewidth=0.5)

    score_format = select_score_format(ranking)
    for row_index, split_index in np.argwhere(~np.isnan(scores)):
        is_dark = shades[row_index, split_index] >= _MIN_WHITE_TEXT_SHADE
        axes.text(
            split_index + 0.5,
            row_index + 0.55,
            score_format.format_score(scores[row_index, split_index]).text,
            color="white" if is_dark else "black",
            horizontalalignment="center",
            verticalalignment="center",
        )
    line_width = _TITLE_CHARACTERS_PER_COLUMN * len(splits) + 2  # a title may enter the gaps
    axes.set_title(textwrap.fill(truncate_left(column.name, 50), line_width), fontsize=9)
    axes.set_xlabel(textwrap.fill(score_format.unit, line_width + 2), fontsize=8)
    axes.set_xticks(np.arange(len(splits)) + 0.5, list(splits))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    return mesh
