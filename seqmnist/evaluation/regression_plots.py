"""Plots of regression predictions against their targets, and of forecasts."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.data.timeseries import frequency, temporal_split
from seqmnist.data.timeseries.windows import ForecastWindows
from seqmnist.evaluation.result import Evaluation
from seqmnist.tasks.forecast_metrics import get_baseline_period
from seqmnist.utils.plotting import COLORS, create_figure, save_figure
from seqmnist.utils.terminal import truncate_left

_MAX_PANELS = 8
_MAX_PANEL_COLUMNS = 4
_MAX_POINTS = 5000
_MODEL_COLOR = COLORS[0]
_BASELINE_COLOR = COLORS[1]
_TARGET_COLOR = "#222222"
_FORECAST_FIELDS = ("values", "low", "high", "baseline")  # each [horizon, targets]
_MODEL_STYLE = {"color": _MODEL_COLOR, "linewidth": 1.6, "label": "forecast"}
_BASELINE_STYLE = {"color": _BASELINE_COLOR, "linewidth": 1, "linestyle": "--", "label": "baseline"}


def plot_regression(evaluation: Evaluation, preprocessor: Preprocessor, path: Path) -> None:
    """Write the plot of `eval --plot` for a regression or forecasting model."""
    examples = evaluation.split.examples
    if isinstance(examples, ForecastWindows):
        _plot_forecast_errors(examples, preprocessor, evaluation.predicted, path)
    else:
        _plot_predictions_against_targets(evaluation, path)


def plot_forecast(records: Records, predictions: list[dict[str, Any]], path: Path) -> None:
    """Plot the recent history, forecast, prediction band and baseline of each series and target."""
    panels = list(itertools.product(range(len(predictions)), range(len(records.target_names))))
    visible_panels = panels[:_MAX_PANELS]
    series_times = temporal_split.get_times(records)
    target_columns, _ = temporal_split.get_column_indices(records)
    with create_figure(9, 0.8 + 2.2 * len(visible_panels)) as figure:
        panel_axes = figure.subplots(len(visible_panels), squeeze=False)[:, 0]
        for axes, (series_index, target_index) in zip(panel_axes, visible_panels, strict=True):
            prediction = predictions[series_index]
            times = series_times[series_index]
            horizon = len(prediction["times"])

            recent_rows = slice(-max(4 * horizon, 40), None)
            column = target_columns[target_index]
            history = records.items[series_index][recent_rows, column]
            if records.missing_masks:
                is_missing = records.missing_masks[series_index][recent_rows, column]
                history = np.where(is_missing, np.nan, history)
            axes.plot(times[recent_rows], history, color=_TARGET_COLOR, lw=1, label="history")

            forecast_times = frequency.get_next_times(times, horizon)
            forecast = {
                name: np.array(prediction[name])[:, target_index]
                for name in _FORECAST_FIELDS
                if name in prediction
            }
            _draw_forecast(axes, forecast_times, forecast)
            title = " · ".join(filter(None, [prediction["id"], records.target_names[target_index]]))
            axes.set_title(truncate_left(title, 60), loc="left")
            _format_time_axis(axes, forecast_times)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
        _add_truncation_title(figure, len(panels), "series")
        save_figure(figure, path)


def _plot_predictions_against_targets(evaluation: Evaluation, path: Path) -> None:
    """Draw a scatter plot with the identity line for each of the K targets."""
    target_names = evaluation.labels
    panel_count = min(len(target_names), _MAX_PANELS)
    column_count = min(panel_count, _MAX_PANEL_COLUMNS)
    row_count = math.ceil(panel_count / column_count)
    sample = np.random.default_rng(0).permutation(len(evaluation.targets))[:_MAX_POINTS]
    alpha = min(0.8, 12 / math.sqrt(len(sample)))
    with create_figure(0.6 + 3.4 * column_count, 3.7 * row_count) as figure:
        for index, name in enumerate(target_names[:panel_count]):
            targets = evaluation.targets[:, index]  # NaN where masked
            predicted = evaluation.predicted[:, index]
            axes = figure.add_subplot(
                row_count, column_count, index + 1, aspect="equal", adjustable="datalim"
            )
            axes.scatter(targets[sample], predicted[sample], 9, _MODEL_COLOR, alpha=alpha, lw=0)
            target_range = [np.fmin.reduce(targets), np.fmax.reduce(targets)]
            axes.plot(target_range, target_range, color=_TARGET_COLOR, linewidth=0.8)
            rmse = math.sqrt(np.nanmean(np.square(predicted - targets, dtype=float)))
            title = f"{truncate_left(name, 24)}: RMSE {rmse:.4g}"
            axes.set(title=title, xlabel="true", ylabel="predicted")
        _add_truncation_title(figure, len(target_names), "targets")
        save_figure(figure, path)


def _plot_forecast_errors(
    windows: ForecastWindows, preprocessor: Preprocessor, forecasts: np.ndarray, path: Path
) -> None:
    """Plot each target's last forecasts over the true values, and its RMSE by steps ahead."""
    target_count = windows.series.target_column_count
    horizon = windows.series.horizon
    panel_count = min(target_count, _MAX_PANELS)
    baseline = windows.predict_seasonal_naive(get_baseline_period(windows, preprocessor))
    window_indices = _select_last_disjoint_windows(windows.origins, horizon, max(4, 100 // horizon))
    all_targets = np.where(windows.observed_mask, windows.targets, np.nan)
    steps_ahead = np.arange(1, horizon + 1)
    with create_figure(10, 0.8 + 2.2 * panel_count) as figure:
        grid = figure.subplots(panel_count, 2, width_ratios=(2.6, 1), squeeze=False)
        for target_index, (series_axes, error_axes) in enumerate(grid):
            rows = slice(target_index, None, target_count)  # the windows of this target column
            std = preprocessor.target_std[target_index]
            targets = all_targets[rows]
            true_values = targets[window_indices].ravel() * std
            series_axes.plot(true_values, color=_TARGET_COLOR, linewidth=1, label="true")
            for all_predictions, style in ((baseline, _BASELINE_STYLE), (forecasts, _MODEL_STYLE)):
                predictions = all_predictions[rows]
                series_axes.plot(predictions[window_indices].ravel() * std, **style)
                rmse = np.sqrt(np.nanmean((predictions - targets) ** 2, axis=0)) * std
                error_axes.plot(steps_ahead, rmse, marker="o" if horizon == 1 else "", **style)
            if horizon > 3:
                for start in range(horizon, len(window_indices) * horizon, horizon):
                    series_axes.axvline(start - 0.5, color="#dddddd", linewidth=0.8, zorder=0)
            title = truncate_left(preprocessor.target_names[target_index], 60)
            series_axes.set_title(title, loc="left")
            error_axes.set(ylabel="RMSE", ylim=(0, None))
        series_axes.set_xlabel(
            f"rows, in the last {len(window_indices)} forecasts that do not overlap"
        )
        error_axes.set_xlabel("steps ahead")
        figure.legend(*series_axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        _add_truncation_title(figure, target_count, "targets")
        save_figure(figure, path)


def _draw_forecast(axes: Any, times: np.ndarray, forecast: dict[str, np.ndarray]) -> None:
    """`forecast` has one array [horizon] for each of `_FORECAST_FIELDS`. The band is optional."""
    marker = "o" if len(times) <= 3 else ""
    axes.plot(times, forecast["values"], marker=marker, zorder=3, **_MODEL_STYLE)
    if "low" in forecast:
        axes.fill_between(
            times,
            forecast["low"],
            forecast["high"],
            color=_MODEL_COLOR,
            alpha=0.2,
            linewidth=8 if len(times) == 1 else 0,  # a single step's band has no area
            label="80% band",
        )
    axes.plot(times, forecast["baseline"], marker=marker, **_BASELINE_STYLE)


def _select_last_disjoint_windows(origins: np.ndarray, horizon: int, max_count: int) -> list[int]:
    """Return ascending indices into the sorted `origins`, of forecasts that do not overlap."""
    indices = [len(origins) - 1]
    while len(indices) < max_count:
        max_origin = origins[indices[0]] - horizon
        previous_index = int(np.searchsorted(origins, max_origin, "right")) - 1
        if previous_index < 0:
            break
        indices.insert(0, previous_index)
    return indices


def _format_time_axis(axes: Any, times: np.ndarray) -> None:
    if np.issubdtype(times.dtype, np.datetime64):
        from matplotlib.dates import ConciseDateFormatter

        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))


def _add_truncation_title(figure: Any, panel_count: int, plural_noun: str) -> None:
    if panel_count > _MAX_PANELS:
        figure.suptitle(f"The first {_MAX_PANELS} of {panel_count:,} {plural_noun}")
