"""The target columns of a table of time series, and its chronological split."""

import dataclasses
import re

import numpy as np

from seqmnist.data.records import SeriesRecords
from seqmnist.data.timeseries.reindexing import INSERTED_ROW
from seqmnist.errors import InputError

_MATCHED_SUFFIX_LENGTH = 32  # rows that locate the end of one series within another


def get_column_indices(records: SeriesRecords) -> tuple[list[int], list[int]]:
    """Return the indices of the target columns and of the covariate columns."""
    target_indices = [records.feature_names.index(name) for name in records.target_names]
    covariate_indices = [
        index for index in range(len(records.feature_names)) if index not in target_indices
    ]
    return target_indices, covariate_indices


def get_observed_targets(records: SeriesRecords) -> list[np.ndarray]:
    """Return the targets [T, K] of each series, with NaN where the source had no value."""
    target_indices, _ = get_column_indices(records)
    targets = [rows[:, target_indices] for rows in records.items]
    for values, missing_mask in zip(targets, records.missing_masks or (), strict=False):
        values[missing_mask[:, target_indices]] = np.nan
    return targets


def get_times(records: SeriesRecords) -> list[np.ndarray]:
    """Return the times of each series, or its one-based row numbers if it has no time column."""
    return records.times or [np.arange(1.0, len(rows) + 1) for rows in records.items]


def trim_missing_tail(records: SeriesRecords) -> SeriesRecords:
    """Drop the rows after the last observed target of each series: they are yet to be forecast."""
    if not records.missing_masks:
        return records
    target_indices, _ = get_column_indices(records)
    tail_lengths = [
        int(missing_mask[::-1, target_indices].all(axis=1).argmin())
        for missing_mask in records.missing_masks
    ]
    if not any(tail_lengths):
        return records
    slices = [
        slice(len(rows) - tail_length)
        for rows, tail_length in zip(records.items, tail_lengths, strict=True)
    ]
    return records.slice_steps(slices).add_warnings(
        f"the last {sum(tail_lengths):,} rows have no value to forecast, and are left out"
    )


def split_by_time(
    records: SeriesRecords, horizon: int, split_rows: str, external_splits: set[str]
) -> dict[str, SeriesRecords]:
    """Split every series at the same times into train, val and test.

    A split holds each series from its first row to the end of the split. In val and test, `labels`
    holds the row index at which the split begins in each series.

    `split_rows` is the value of --split-rows. `external_splits` names the splits that have files
    of their own, and so are not taken from `records`.
    """
    time_ranks = _compute_time_ranks(records)
    time_count = max(ranks[-1] for ranks in time_ranks) + 1
    split_sizes = _get_split_sizes(records.source, time_count, horizon, split_rows, external_splits)
    splits: dict[str, SeriesRecords] = {}
    start_rank = 0
    for name, size in split_sizes.items():
        rank_bounds = [start_rank, start_rank + size]
        start_rows, end_rows = np.array(
            [np.searchsorted(ranks, rank_bounds) for ranks in time_ranks]
        ).T
        first_origins = np.maximum(start_rows, 1)
        series_indices = np.flatnonzero(end_rows - first_origins >= horizon)
        if not len(series_indices):
            raise InputError(
                f"{records.source}: no series has {horizon:,} rows to forecast in its {name} "
                "split. Lower --horizon, or give --split-rows."
            )
        slices = [slice(end_row) for end_row in end_rows[series_indices]]
        split = records.take(series_indices).slice_steps(slices)
        if name != "train":
            labels = first_origins[series_indices].tolist()
            split = dataclasses.replace(split, labels=labels, warnings=())
        if dropped_count := int((end_rows > start_rows).sum()) - len(series_indices):
            split = split.add_warnings(
                f"{dropped_count:,} series have too few rows in the {name} split to count"
            )
        splits[name] = split
        start_rank += size
    return splits


def count_series_and_rows(splits: dict[str, SeriesRecords]) -> tuple[int, int]:
    """Count the distinct series and source rows of `splits`, which repeat each other's rows."""
    row_counts = {}
    for records in splits.values():
        for index, source_mask in enumerate(_get_source_row_masks(records)):
            series_id = records.ids[index] if records.ids else index
            row_counts[records.source, series_id] = int(source_mask.sum())
    return len({series_id for _, series_id in row_counts}), sum(row_counts.values())


def _get_split_sizes(
    source: str, row_count: int, horizon: int, split_rows: str, external_splits: set[str]
) -> dict[str, int]:
    """Return the row count of each split that is taken from `source`, in chronological order."""
    if horizon < 1:
        raise InputError("give --horizon, the number of rows to forecast.")
    held_out_names = [name for name in ("val", "test") if name not in external_splits]
    if external_splits == {"val"}:  # test rows would have to follow the external validation rows
        held_out_names = []
    if split_rows:
        return _parse_split_rows(split_rows, ["train", *held_out_names], source, row_count)
    min_horizon_count = len(held_out_names) + 2
    if row_count < min_horizon_count * horizon + 2:
        raise InputError(
            f"{source}: {row_count:,} rows are too few to learn and test a forecast of "
            f"{horizon:,}. Give more rows, or a --horizon of at most "
            f"{(row_count - 2) // min_horizon_count:,}."
        )
    held_out_size = max(horizon, min(max(round(0.15 * row_count), 2 * horizon), row_count // 5))
    train_size = row_count - held_out_size * len(held_out_names)
    return {"train": train_size, **dict.fromkeys(held_out_names, held_out_size)}


def _parse_split_rows(
    split_rows: str, split_names: list[str], source: str, row_count: int
) -> dict[str, int]:
    text = split_rows.replace(" ", "")
    if not re.fullmatch(",".join([r"\d+"] * len(split_names)), text):
        expected = ",".join(split_names).upper()
        raise InputError(f"--split-rows must be integers as {expected}, not {split_rows!r}.")
    sizes = dict(zip(split_names, map(int, text.split(",")), strict=True))
    if sum(sizes.values()) > row_count:
        raise InputError(
            f"--split-rows asks for {sum(sizes.values()):,} rows; {source} has {row_count:,}."
        )
    return {name: size for name, size in sizes.items() if size or name != "test"}


def count_overlapping_rows(train: SeriesRecords, records: SeriesRecords) -> np.ndarray:
    """Count the leading rows of each series in `records` that are no later than a `train` row."""
    train_rows_by_id = dict(zip(train.ids or [""] * len(train), train.items, strict=True))
    overlap_counts = np.zeros(len(records), np.int64)
    for index, rows in enumerate(records.items):
        train_rows = train_rows_by_id.get(records.ids[index] if records.ids else "")
        if train_rows is None:
            continue
        if end_index := _find_end_index(train_rows, rows):
            overlap_counts[index] = end_index
        elif _find_end_index(rows, train_rows):
            overlap_counts[index] = len(rows)
    return overlap_counts


def _find_end_index(query: np.ndarray, series: np.ndarray) -> int:
    """Return the index in `series` at which the last rows of `query` end; 0 unless it is unique."""
    if np.array_equal(query, series[: len(query)], equal_nan=True):
        return len(query)
    suffix = query[-_MATCHED_SUFFIX_LENGTH:]
    end_indices = np.arange(len(suffix), len(series) + 1)
    for offset, row in enumerate(suffix[::-1], 1):
        end_indices = end_indices[(series[end_indices - offset] == row).all(axis=1)]
    return int(end_indices[0]) if len(end_indices) == 1 else 0


def _get_source_row_masks(records: SeriesRecords) -> list[np.ndarray]:
    """Return a mask [T] per series that is False at the rows inserted for missing dates."""
    if records.row_indices is None:
        return [np.ones(len(rows), bool) for rows in records.items]
    return [indices != INSERTED_ROW for indices in records.row_indices]


def _compute_time_ranks(records: SeriesRecords) -> list[np.ndarray]:
    """Return, per series, the rank of each row's time among the distinct times of all series.

    Inserted rows add no rank, so split sizes count source rows. Series without times are aligned
    at their ends.
    """
    if records.times is None:
        max_length = max(map(len, records.items))
        return [np.arange(max_length - len(rows), max_length) for rows in records.items]
    source_masks = _get_source_row_masks(records)
    if len(records) == 1:
        return [np.cumsum(source_masks[0]) - 1]
    distinct_times = np.unique(np.concatenate(records.times)[np.concatenate(source_masks)])
    return [np.searchsorted(distinct_times, times, "right") - 1 for times in records.times]
