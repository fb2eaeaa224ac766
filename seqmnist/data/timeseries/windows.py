"""Forecast windows. They are indices into the series, so only a batch's rows are ever copied.

An origin is the row index of a forecast's first target. K is the number of target columns.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from seqmnist.config import Config
from seqmnist.data.examples import Batch
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records, SeriesRecords
from seqmnist.data.timeseries.temporal_split import get_column_indices

MAX_EVALUATED_WINDOWS = 100_000
_MAX_EVALUATED_VALUES = 1 << 24  # windows times horizon
_MIN_STEPS_PER_EPOCH = 25  # limits how often a short series is validated and checkpointed


@dataclass(frozen=True)
class SampledRecords(Records[list[np.ndarray], int]):
    """Series of which only an evenly spaced `fraction` of the forecasts is scored."""

    fraction: float = 1.0


@dataclass(frozen=True)
class ConcatenatedSeries:
    """The concatenated rows of several series, and each series' range of origins."""

    values: np.ndarray  # [rows, K]: the targets, divided by their training standard deviation
    observed_mask: np.ndarray  # [rows, K]: False where a missing value was filled
    covariates: np.ndarray  # [rows, I - K]
    start_offsets: np.ndarray  # [series]: the index of each series' first row
    first_origins: np.ndarray  # [series]
    origin_counts: np.ndarray  # [series]
    lookback: int
    horizon: int

    @property
    def target_column_count(self) -> int:
        return self.values.shape[1]

    def get_origins(self, origin_ids: np.ndarray) -> np.ndarray:
        """Map `origin_ids`, which are in `range(origin_counts.sum())`, to row indices."""
        end_ids = np.cumsum(self.origin_counts)
        start_ids = end_ids - self.origin_counts
        series_indices = np.searchsorted(end_ids, origin_ids, "right")
        return self.first_origins[series_indices] + origin_ids - start_ids[series_indices]

    def count_observed_rows(self, start_rows: np.ndarray, end_rows: np.ndarray) -> np.ndarray:
        """Count the rows with an observed target in each range [`start_rows`, `end_rows`)."""
        cumulative_counts = np.cumsum(self.observed_mask.any(axis=1), dtype=np.int32)
        prefix_counts = np.append(np.int32(0), cumulative_counts)
        return prefix_counts[end_rows] - prefix_counts[start_rows]

    def can_be_scored(self, origins: np.ndarray) -> np.ndarray:
        """Return whether each origin has an observed target within `horizon` rows on both sides."""
        past_starts = self.get_past_indices(origins, np.array([self.horizon]))[:, 0]
        has_past = self.count_observed_rows(past_starts, origins) > 0
        has_future = self.count_observed_rows(origins, origins + self.horizon) > 0
        return has_past & has_future

    def get_past_indices(self, origins: np.ndarray, lags: np.ndarray) -> np.ndarray:
        """Return the row indices [origins, lags], clamped to the first row of each series."""
        series_indices = np.searchsorted(self.start_offsets, origins - 1, "right") - 1
        return np.maximum(origins[:, None] - lags, self.start_offsets[series_indices][:, None])

    def get_future_indices(self, origins: np.ndarray) -> np.ndarray:
        """Return the row indices [origins, horizon] of the targets, clamped to the last row."""
        return np.minimum(origins[:, None] + np.arange(self.horizon), len(self.values) - 1)

    def make_batch(self, origins: np.ndarray, column_indices: np.ndarray) -> Batch:
        """Return the windows at `origins` [B] of the target columns `column_indices` [B].

        The inputs [B, lookback, 1 + I - K] are the target column, then the covariates. Until the
        task preprocesses the batch, `loss_weights` is [B, horizon], with 0 at missing targets.
        """
        columns = column_indices[:, None]
        past_rows = self.get_past_indices(origins, np.arange(self.lookback, 0, -1))
        inputs = self.values[past_rows, columns][..., None]
        if self.covariates.shape[1]:
            inputs = np.concatenate([inputs, self.covariates.take(past_rows, axis=0)], axis=2)
        future_rows = self.get_future_indices(origins)
        return Batch(
            inputs=inputs,
            lengths=np.full(len(origins), self.lookback, np.int32),
            targets=self.values[future_rows, columns],
            loss_weights=self.observed_mask[future_rows, columns].astype(np.float32),
        )


@dataclass(frozen=True)
class ForecastWindows:
    """The forecast counterpart of `Examples`: N = origins * K windows, in origin-major order."""

    series: ConcatenatedSeries
    origins: np.ndarray
    transformed_lookback: int  # the window length after patching

    per_step = False
    mask = None

    def __len__(self) -> int:
        return len(self.origins) * self.series.target_column_count

    @property
    def target_count(self) -> int:
        return len(self)

    @property
    def lengths(self) -> np.ndarray:
        return np.full(len(self), self.series.lookback)

    @functools.cached_property
    def transformed_lengths(self) -> np.ndarray:
        return np.full(len(self), self.transformed_lookback)

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """The target values [N, horizon]."""
        return self.gather_windows(self.series.values, self.series.get_future_indices(self.origins))

    @functools.cached_property
    def observed_mask(self) -> np.ndarray:
        """A mask [N, horizon] that is False at missing targets."""
        future_rows = self.series.get_future_indices(self.origins)
        return self.gather_windows(self.series.observed_mask, future_rows)

    @property
    def time_block_ids(self) -> np.ndarray:
        """Each window's block of time. Errors in different blocks are mostly independent."""
        block_length = 2 * self.series.horizon + 8
        return np.repeat(self.origins // block_length, self.series.target_column_count)

    def gather_windows(self, table: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Gather `row_indices` [origins, length] from `table` [rows, K], as [N, length]."""
        return table[row_indices].swapaxes(1, 2).reshape(len(self), -1)

    def predict_seasonal_naive(self, period: int) -> np.ndarray:
        """Return the forecasts [N, horizon] that repeat the last `period` values."""
        lags = period - np.arange(self.series.horizon) % period
        past_rows = self.series.get_past_indices(self.origins, lags)
        return self.gather_windows(self.series.values, past_rows)

    def make_batch(self, sequence_indices: np.ndarray, skip: np.ndarray | None = None) -> Batch:
        """Return the windows at `sequence_indices`. `skip`, which is for images, is ignored."""
        origin_indices, columns = np.divmod(sequence_indices, self.series.target_column_count)
        return self.series.make_batch(self.origins[origin_indices], columns)

    def take(self, sequence_indices: np.ndarray) -> ForecastWindows:
        """Return the windows of all target columns at the origins of `sequence_indices`."""
        origins = self.origins[np.unique(sequence_indices // self.series.target_column_count)]
        return ForecastWindows(self.series, origins, self.transformed_lookback)

    def count_leading_zero_steps(self) -> np.ndarray:
        return np.zeros(len(self), np.int64)

    def get_target_indices(self, sequence_indices: np.ndarray) -> np.ndarray:
        return sequence_indices

    def expand_to_targets(self, values: np.ndarray) -> np.ndarray:
        return values


def make_windows(
    records: SeriesRecords,
    config: Config,
    preprocessor: Preprocessor,
    from_series_end: bool = False,
) -> ForecastWindows:
    """Return the windows that can be scored, or if `from_series_end`, the one after each series."""
    series = _concatenate_series(records, config, preprocessor, from_series_end)
    # To bound memory, only an evenly spaced sample of very many origins is scored.
    origin_count = int(series.origin_counts.sum())
    max_window_count = min(MAX_EVALUATED_WINDOWS, _MAX_EVALUATED_VALUES // config.horizon)
    max_origin_count = max(max_window_count // series.target_column_count, len(records))
    origins = series.get_origins(_sample_evenly(origin_count, min(origin_count, max_origin_count)))
    if not from_series_end:
        origins = origins[series.can_be_scored(origins)]
    if isinstance(records, SampledRecords):
        origins = origins[_sample_evenly(len(origins), math.ceil(records.fraction * len(origins)))]
    return ForecastWindows(series, origins, -(-config.lookback // config.patch))


def _concatenate_series(
    records: SeriesRecords, config: Config, preprocessor: Preprocessor, from_series_end: bool
) -> ConcatenatedSeries:
    target_indices, covariate_indices = get_column_indices(records)
    rows = np.concatenate(records.items)
    values = rows[:, target_indices]
    observed_mask = ~np.isnan(values)
    if records.missing_masks:
        observed_mask &= ~np.concatenate(records.missing_masks)[:, target_indices]
    if preprocessor.target_std:
        mean = np.array(preprocessor.target_mean, np.float32)
        std = np.array(preprocessor.target_std, np.float32)
        values = np.where(np.isnan(values), mean, values) / std
    lengths = np.fromiter(map(len, records.items), np.int64)
    start_offsets = np.cumsum(lengths) - lengths
    if from_series_end:
        first_origins = lengths
    else:
        first_origins = np.array(
            records.labels or get_first_origins(records, config.lookback, config.horizon)
        )
    origin_counts = np.maximum(lengths - first_origins - config.horizon + 1, int(from_series_end))
    return ConcatenatedSeries(
        values=values,
        observed_mask=observed_mask,
        covariates=rows[:, covariate_indices],
        start_offsets=start_offsets,
        first_origins=start_offsets + first_origins,
        origin_counts=origin_counts,
        lookback=config.lookback,
        horizon=config.horizon,
    )


def _sample_evenly(population_size: int, sample_size: int) -> np.ndarray:
    return np.arange(sample_size) * population_size // max(sample_size, 1)


def get_first_origins(records: SeriesRecords, lookback: int, horizon: int) -> list[int]:
    """Return each series' first origin: row `lookback`, or the midpoint of a short series."""
    return [max(1, min(lookback, (len(rows) - horizon + 1) // 2)) for rows in records.items]


class RandomWindowSampler:
    """Samples each training batch uniformly from all windows, without replacement."""

    def __init__(self, windows: ForecastWindows, config: Config) -> None:
        self._series = windows.series
        self._seed = config.seed
        origin_count = int(self._series.origin_counts.sum())
        self._window_count = origin_count * self._series.target_column_count
        self._batch_size = min(config.batch_size, self._window_count)
        batch_count = -(-self._window_count // config.batch_size)
        self.steps_per_epoch = max(batch_count, _MIN_STEPS_PER_EPOCH)
        self.max_batch_shape = (self._batch_size, windows.transformed_lookback)

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self._seed, 1, step])
        window_ids = rng.choice(self._window_count, self._batch_size, replace=False)
        origin_ids, column_indices = np.divmod(window_ids, self._series.target_column_count)
        return self._series.make_batch(self._series.get_origins(origin_ids), column_indices)

    def carries_state(self, step: int) -> bool:
        return False
