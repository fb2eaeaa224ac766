"""Tests for seasonality and for random walks. Periods and lags are measured in rows."""

import numpy as np

from seqmnist.data.records import SeriesRecords
from seqmnist.data.timeseries.frequency import infer_frequency
from seqmnist.data.timeseries.temporal_split import get_column_indices

_MAX_ANALYZED_ROWS = 20_000


def find_seasonal_periods(records: SeriesRecords) -> list[int]:
    """Return the candidate periods, ascending: the calendar's, and one from the autocorrelation."""
    longest_index = int(np.argmax(list(map(len, records.items))))
    periods = set()
    if records.times:
        periods = infer_frequency(records.times[longest_index]).get_seasonal_periods()
    detected = _detect_period(_get_analyzed_targets(records))
    is_distinct = all(
        detected % period and abs(detected - period) > 0.05 * period for period in periods - {0, 1}
    )
    if is_distinct:
        periods.add(detected)
    max_period = min(len(records.items[longest_index]), _MAX_ANALYZED_ROWS) // 2
    return sorted(period for period in periods if 2 <= period <= max_period)


def find_main_period(records: SeriesRecords) -> int:
    """Return the shortest period whose differences vary less than those at half its lag, or 0."""
    values = _get_analyzed_targets(records)
    for period in find_seasonal_periods(records):
        if _compute_variance_ratio(values, period, period // 2) < 0.95:
            return period
    return 0


def is_random_walk(records: SeriesRecords) -> bool:
    """Apply a variance-ratio test: a random walk's lag-4 differences have 4 times the variance."""
    values = _get_analyzed_targets(records)
    if len(values) < 10 or find_main_period(records):
        return False
    return 2 < _compute_variance_ratio(values, 4, 1) < 7


def _get_analyzed_targets(records: SeriesRecords) -> np.ndarray:
    """Return the most recent targets [T, K] of the longest series."""
    target_indices, _ = get_column_indices(records)
    return max(records.items, key=len)[-_MAX_ANALYZED_ROWS:, target_indices].astype(float)


def _compute_variance_ratio(values: np.ndarray, lag: int, reference_lag: int) -> float:
    """Return the variance of differences at `lag` over that at `reference_lag`; median over K."""
    variance = _compute_difference_variance(values, lag)
    return float(np.median(variance / _compute_difference_variance(values, reference_lag)))


def _compute_difference_variance(values: np.ndarray, lag: int) -> np.ndarray:
    return np.nan_to_num(values[lag:] - values[:-lag]).var(axis=0) + 1e-300


def _detect_period(values: np.ndarray) -> int:
    """Return the lag of the autocorrelation peak of the differences of `values` [T, K], or 0."""
    differences = np.nan_to_num(np.diff(values, axis=0))
    row_count = len(differences)
    if row_count < 12:
        return 0
    spectrum = np.fft.rfft(differences - differences.mean(axis=0), 2 * row_count, axis=0)
    autocovariance = np.fft.irfft(np.abs(spectrum) ** 2, axis=0)[: row_count // 2]
    autocorrelation = (autocovariance / (autocovariance[0] + 1e-300)).mean(axis=1)
    autocorrelation /= 1 - np.arange(len(autocorrelation)) / row_count  # long lags have fewer pairs

    # Short lags correlate in any smooth series, so the search starts at the first zero crossing.
    # The multiples of a period are peaks too, so a lag's score is the mean over its multiples.
    min_lag = max(2, int(np.argmax(autocorrelation <= 0)))
    scores = np.zeros(len(autocorrelation))
    for lag in range(min_lag, len(autocorrelation)):
        scores[lag] = autocorrelation[lag::lag][:10].mean()
    if scores.max() < max(0.1, 5 / np.sqrt(row_count)):
        return 0
    peak_start = int(np.argmax(scores >= 0.75 * scores.max()))
    return peak_start + int(np.argmax(scores[peak_start : peak_start * 3 // 2]))
