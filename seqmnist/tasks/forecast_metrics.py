"""Forecast metrics, the seasonal naive baseline and the prediction band.

Forecasts are [N, horizon], in units of each target's standard deviation in the training data.
"""

import math
from typing import Any

import numpy as np

from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.timeseries.windows import ForecastWindows
from seqmnist.model.objectives.confidence_intervals import compute_mse_interval

_BAND_COVERAGE = 0.8
_MIN_BAND_SAMPLE_SIZE = 300  # errors from which to estimate the band's width at one step


def compute_forecast_scores(
    windows: ForecastWindows, preprocessor: Preprocessor, forecasts: np.ndarray
) -> dict[str, Any]:
    """Return the metrics of `forecasts` and of the baseline, over the observed targets."""
    errors = _compute_errors(windows, forecasts)
    observed_count = _count_observed_targets(windows)
    std = np.tile(preprocessor.target_std, len(windows.origins))
    scaled_squared_errors = _compute_window_squared_errors(windows, forecasts)
    squared_errors = scaled_squared_errors * std**2
    scaled_absolute_errors = np.abs(errors).sum(axis=1, dtype=float)
    period = get_baseline_period(windows, preprocessor)
    scores = {
        "loss": float(scaled_absolute_errors.sum()) / observed_count,
        "scaled_mse": float(scaled_squared_errors.mean()),
        "scaled_mse_interval": compute_mse_interval(scaled_squared_errors, windows.time_block_ids),
        "mse": float(squared_errors.mean()),
        "mse_interval": compute_mse_interval(squared_errors, windows.time_block_ids),
        "rmse": math.sqrt(squared_errors.mean()),
        "mae": float(scaled_absolute_errors @ std) / observed_count,
        "baseline": _compute_scaled_mse(windows, windows.predict_seasonal_naive(period)),
        "baseline_name": describe_baseline(period),
        "count": len(windows.origins),
    }
    if "band" in preprocessor.forecast:
        is_inside = np.abs(errors) <= _compute_half_widths(windows, preprocessor)
        scores["band_coverage"] = int((is_inside & windows.observed_mask).sum()) / observed_count
    return scores


def describe_baseline(period: int) -> str:
    return "repeating the last value" if period == 1 else f"repeating the last {period:,} rows"


def make_forecast_tables(
    windows: ForecastWindows, preprocessor: Preprocessor, forecasts: np.ndarray
) -> dict[str, np.ndarray]:
    """Return "values" and "baseline", and also "low" and "high" if the model is calibrated."""
    tables = {"values": forecasts}
    if "band" in preprocessor.forecast:
        half_widths = _compute_half_widths(windows, preprocessor)
        # The band of a column with no negative values, such as sales, stops at zero.
        is_signed = np.tile(windows.series.values.min(axis=0) < 0, len(windows.origins))[:, None]
        lower_bounds = np.where(is_signed, -np.inf, np.minimum(forecasts, 0))
        tables["low"] = np.maximum(forecasts - half_widths, lower_bounds)
        tables["high"] = forecasts + half_widths
    tables["baseline"] = windows.predict_seasonal_naive(preprocessor.forecast.get("season", 1))
    return tables


def select_baseline_period(windows: ForecastWindows, periods: list[int]) -> int:
    """Return whichever of 1 and `periods` gives the best seasonal naive forecast."""
    return min(
        [1, *periods],
        key=lambda period: _compute_scaled_mse(windows, windows.predict_seasonal_naive(period)),
    )


def get_baseline_period(windows: ForecastWindows, preprocessor: Preprocessor) -> int:
    """Return the calibrated period. Before calibration, select it on the validation `windows`."""
    state = preprocessor.forecast
    return state.get("season") or select_baseline_period(windows, state["seasons"])


def choose_level_step_count(windows: ForecastWindows) -> int:
    """Return how many of a window's last steps are averaged into the level of its forecast.

    It is the whole window, unless the last value predicts much better, as in a random walk.
    """
    indices = np.unique(np.linspace(0, len(windows) - 1, 500).astype(np.int64))
    batch = windows.make_batch(indices)
    history = batch.inputs[..., 0]
    last_value_errors = batch.targets - history[:, -1:]
    mean_errors = batch.targets - history.mean(axis=1, keepdims=True)
    return 1 if last_value_errors.var() < 0.7 * mean_errors.var() else windows.series.lookback


def choose_network_weight(
    windows: ForecastWindows, forecasts: np.ndarray, is_random_walk: bool
) -> float:
    """Return 1 if `forecasts` beat the last value by more than chance, and otherwise 0.

    Overlapping forecasts have correlated errors, so the threshold depends on the number of
    disjoint ones. It is higher if the training data `is_random_walk`.
    """
    naive_mse = _compute_scaled_mse(windows, windows.predict_seasonal_naive(1))
    improvement = 1 - _compute_scaled_mse(windows, forecasts) / max(naive_mse, 1e-30)
    threshold = (1.5 if is_random_walk else 0.4) / _count_disjoint_forecasts(windows) ** (2 / 3)
    return float(improvement > min(0.9, threshold))


def fit_prediction_band(windows: ForecastWindows, forecasts: np.ndarray) -> np.ndarray:
    """Return [columns, horizon]: the `_BAND_COVERAGE` quantile of |error| / window volatility.

    With few forecasts, neighboring steps pool their errors, and the quantile is slightly higher.
    """
    column_count = windows.series.target_column_count
    horizon = windows.series.horizon
    ratios = np.abs(forecasts - windows.targets) / _compute_volatility(windows)
    ratios = np.where(windows.observed_mask, ratios, np.nan).reshape(-1, column_count, horizon)
    max_radius = _MIN_BAND_SAMPLE_SIZE // len(ratios) // 2
    quantile = min(0.95, _BAND_COVERAGE * (1 + 0.2 / _count_disjoint_forecasts(windows)))
    widths = np.zeros((column_count, horizon))
    for column, step in np.ndindex(widths.shape):
        radius = min(max_radius, step // 2 + 1)
        pooled = ratios[:, column, max(0, step - radius) : step + radius + 1]
        pooled = pooled[~np.isnan(pooled)]
        widths[column, step] = np.quantile(pooled, quantile) if len(pooled) else 0
    return widths


def _count_disjoint_forecasts(windows: ForecastWindows) -> float:
    """Return the number of observed target rows, divided by the horizon."""
    series = windows.series
    has_origins = series.origin_counts > 0
    starts = series.first_origins[has_origins]
    ends = starts + series.origin_counts[has_origins] + series.horizon - 1
    return float(series.count_observed_rows(starts, ends).sum() / series.horizon)


def _compute_volatility(windows: ForecastWindows) -> np.ndarray:
    """Return [N, 1]: each window's mean absolute change per observed row. It is positive."""
    series = windows.series
    endpoints = series.get_past_indices(windows.origins, np.array([series.lookback, 1]))

    def sum_over_windows(table: np.ndarray) -> np.ndarray:
        return np.diff(windows.gather_windows(np.cumsum(table, axis=0, dtype=float), endpoints))

    changes = np.abs(np.diff(series.values, axis=0, prepend=series.values[:1]))
    mean_change = sum_over_windows(changes) / np.maximum(sum_over_windows(series.observed_mask), 1)
    level = np.abs(windows.gather_windows(series.values, endpoints[:, 1:]))
    return (mean_change + 1e-6 * level + 1e-9).astype(np.float32)


def _compute_half_widths(windows: ForecastWindows, preprocessor: Preprocessor) -> np.ndarray:
    relative_widths = np.array(preprocessor.forecast["band"], np.float32)
    return np.tile(relative_widths, (len(windows.origins), 1)) * _compute_volatility(windows)


def _count_observed_targets(windows: ForecastWindows) -> int:
    """Return at least 1, for use as a divisor."""
    return max(int(windows.observed_mask.sum()), 1)


def _compute_errors(windows: ForecastWindows, forecasts: np.ndarray) -> np.ndarray:
    return np.where(windows.observed_mask, forecasts - windows.targets, 0)


def _compute_window_squared_errors(windows: ForecastWindows, forecasts: np.ndarray) -> np.ndarray:
    """Return [N]: each window's summed squared error, normalized so that their mean is the MSE."""
    sums = np.square(_compute_errors(windows, forecasts)).sum(axis=1, dtype=float)
    return sums * (len(sums) / _count_observed_targets(windows))


def _compute_scaled_mse(windows: ForecastWindows, forecasts: np.ndarray) -> float:
    return float(_compute_window_squared_errors(windows, forecasts).mean())
