"""Inserting a row for each missing date, so that the steps of a series are equally spaced."""

import dataclasses
import json
from typing import Any

import numpy as np

from seqmnist.data.records import SeriesRecords
from seqmnist.data.timeseries.frequency import (
    STEP_TOLERANCE,
    Frequency,
    are_near_integers,
    format_times,
    has_packed_digits,
    infer_frequency,
)
from seqmnist.errors import InputError
from seqmnist.utils.serialization import deserialize_fields, serialize_fields

INSERTED_ROW = -1  # in `Records.row_indices`, a row that is not in the source
_MAX_INSERTED_PER_ROW = 10


def insert_missing_dates(records: SeriesRecords) -> SeriesRecords:
    """Return `records` with a forward-filled row, marked as missing, for each missing date.

    A series with no regular frequency is unchanged.
    """
    if not records.times or not records.row_indices:
        return records
    stored = records.file_spec.resolve("frequencies", _infer_frequencies, records)
    if len(stored["indices"]) != len(records):
        raise InputError(
            f"{records.source}: expected {len(stored['indices']):,} series, got {len(records):,}."
        )
    distinct = [Frequency(**deserialize_fields(Frequency, fields)) for fields in stored["distinct"]]
    frequencies = [distinct[index] for index in stored["indices"]]
    repeat_counts = []  # per series and source row: 1 + the number of rows inserted after it
    irregular_count = 0
    for frequency, times, is_regular in zip(
        frequencies, records.times, stored["is_regular"], strict=True
    ):
        step_counts = np.append(frequency.count_steps_between(times), 1)
        if is_regular:
            rounded_counts = np.maximum(np.round(step_counts), 1)
        else:
            rounded_counts = np.ones(len(step_counts))
        irregular_count += int((np.abs(step_counts - rounded_counts) >= STEP_TOLERANCE).sum())
        repeat_counts.append(np.minimum(rounded_counts, 1e12).astype(np.int64))
    if irregular_count:
        records = records.add_warnings(
            f"{irregular_count:,} steps in time are longer or shorter than usual, "
            "and count as one each"
        )
    inserted_count = sum(int(counts.sum()) - len(counts) for counts in repeat_counts)
    if not inserted_count:
        return records
    if inserted_count > _MAX_INSERTED_PER_ROW * sum(map(len, repeat_counts)):
        raise _make_sparse_series_error(records, repeat_counts, inserted_count)
    return _repeat_rows(records, frequencies, repeat_counts).add_warnings(
        f"{inserted_count:,} missing dates are filled with the values before them, "
        "and are never scored"
    )


def _infer_frequencies(records: SeriesRecords) -> dict[str, list[Any]]:
    """Return the distinct frequencies, each series' index among them, and whether it is regular."""
    pairs = [(infer_frequency(times), times) for times in records.times or ()]
    packed = [t for freq, t in pairs if not freq.unit and has_packed_digits(t, freq.step)]
    if 2 * len(packed) > len(pairs):
        first, last = format_times(packed[0][[0, -1]], "")
        raise InputError(
            f"{records.source}: the times from {first} to {last} skip numbers as the digits of a "
            "date do. Give their --date-format, such as %y%m%d, %Y%j or %Y.%m; or, to take each "
            "row as one step, give the time column as --ignore-column."
        )
    index_by_json: dict[str, int] = {}
    indices = []
    is_regular = []
    for frequency, times in pairs:
        key = json.dumps(serialize_fields(frequency))
        indices.append(index_by_json.setdefault(key, len(index_by_json)))
        is_regular.append(are_near_integers(np.append(frequency.count_steps_between(times), 1)))
    distinct = list(map(json.loads, index_by_json))
    return {"distinct": distinct, "indices": indices, "is_regular": is_regular}


def _repeat_rows(
    records: SeriesRecords, frequencies: list[Frequency], repeat_counts: list[np.ndarray]
) -> SeriesRecords:
    assert records.times
    assert records.row_indices
    items = []
    times = []
    row_indices = []
    missing_masks = []
    for index, (frequency, counts) in enumerate(zip(frequencies, repeat_counts, strict=True)):
        source_rows = np.repeat(np.arange(len(counts)), counts)
        step_offsets = np.arange(len(source_rows)) - (np.cumsum(counts) - counts)[source_rows]
        is_inserted = step_offsets > 0
        if records.missing_masks:
            missing_mask = records.missing_masks[index]
        else:
            missing_mask = np.zeros(records.items[index].shape, bool)
        items.append(records.items[index][source_rows])
        times.append(frequency.advance_times(records.times[index][source_rows], step_offsets))
        row_indices.append(
            np.where(is_inserted, INSERTED_ROW, records.row_indices[index][source_rows])
        )
        missing_masks.append(missing_mask[source_rows] | is_inserted[:, None])
    return dataclasses.replace(
        records,
        items=items,
        times=times,
        row_indices=row_indices,
        missing_masks=missing_masks,
        row_ids=None,
    )


def _make_sparse_series_error(
    records: SeriesRecords, repeat_counts: list[np.ndarray], inserted_count: int
) -> InputError:
    assert records.times
    series_index = int(np.argmax([counts.max() for counts in repeat_counts]))
    row_index = repeat_counts[series_index].argmax()
    gap_bounds = records.times[series_index][row_index : row_index + 2]
    start, end = format_times(gap_bounds, records.time_format)
    return InputError(
        f"{records.source}: {inserted_count:,} dates are missing, which is over "
        f"{_MAX_INSERTED_PER_ROW} for each row. The longest gap is from {start} to {end}. "
        "Correct or remove stray rows; or, to take each row as one step, name the time column in "
        "--ignore-column."
    )
