"""Inferring the columns that hold times or row counters. Neither is a feature."""

import numpy as np

from seqmnist.data.formats.datetime_parsing import is_time_of_day
from seqmnist.data.formats.table_spec import DATETIME, NUMBER, STRING
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.column_profile import MIN_SERIES_LENGTH, diff_within_sequences
from seqmnist.data.schema.date_parts import infer_date_parts
from seqmnist.data.schema.id_columns import get_sequence_codes
from seqmnist.data.schema.table_schema import TIME, UNUSED, TableSchema

_MIN_REGULARITY = 0.95  # the fraction of a counter's steps that are equal
_MIN_UNIX_TIME = 1e9
_TIME_NAMES = (*column_aliases.TIME, *column_aliases.LIKELY_TIME, *column_aliases.PERIOD)


def assign_time_columns(schema: TableSchema) -> None:
    """Assign dates, date parts, or numbers named like a time. Further time columns are unused."""
    sequence_codes = get_sequence_codes(schema)
    datetimes = schema.get_unassigned(DATETIME)
    datetimes.sort(key=lambda column: schema.get_stem(column) not in column_aliases.TIME)
    sample = schema.table.sample
    times_of_day = [c for c in datetimes if all(map(is_time_of_day, filter(None, sample[c])))]
    dates = [column for column in datetimes if column not in times_of_day]
    named_times = [
        column
        for column in schema.find_by_stem(_TIME_NAMES)
        if column not in datetimes and _is_time_column(schema, column, sequence_codes)
    ]
    named_times.sort(key=lambda column: -schema.count_distinct(column))
    date_column = dates[0] if dates and not times_of_day else None
    schema.date_parts = infer_date_parts(schema, sequence_codes, date_column)
    columns = [*dates[:1], *times_of_day[:1], *schema.date_parts]
    schema.assign_default(TIME, columns or named_times[:1])
    redundant = [column for column in (*datetimes, *named_times) if column not in schema.roles]
    schema.assign_role(UNUSED, redundant, "a redundant time column")


def _is_time_column(schema: TableSchema, column: int, sequence_codes: np.ndarray) -> bool:
    """Return whether the values of `column`, which is named like a time, are times."""
    name = schema.get_stem(column)
    if schema.types[column] == STRING:  # such as "Week 7"; the rows keep their order
        return name not in column_aliases.LIKELY_TIME and not schema.is_categorical(column)
    values = schema.get_values(column)
    diffs = diff_within_sequences(values, sequence_codes)
    minority, majority = sorted([int((diffs > 0).sum()), int((diffs < 0).sum())])
    if name in column_aliases.PERIOD:  # hours and months that restart are features
        return minority == 0 and 2 * majority > len(diffs)
    if majority > 4 * minority:
        return True
    if name in column_aliases.LIKELY_TIME:
        return False
    are_shuffled_times = _are_uniform(np.diff(np.unique(values))) or values.min() > _MIN_UNIX_TIME
    if are_shuffled_times or len(diffs) < MIN_SERIES_LENGTH:
        return True
    raise schema.make_error(
        f"column {schema.table.names[column]} is named like a time, but is not monotonic. "
        "Give it as --time-column to sort the rows by it, or as --feature-column."
    )


def assign_counter_columns(schema: TableSchema) -> None:
    """Assign numbers that count within each sequence. A forecast's must have constant steps."""
    is_forecast = schema.config.task == "forecast"
    sequence_codes = get_sequence_codes(schema)
    rows = np.argsort(sequence_codes, kind="stable")[:20_000].copy()
    is_within_sequence = np.diff(sequence_codes[rows]) == 0
    if is_within_sequence.sum() < MIN_SERIES_LENGTH:
        return
    for column in schema.get_unassigned(NUMBER):
        values = schema.get_values(column)
        diffs = np.diff(values[rows])[is_within_sequence]
        if max((diffs > 0).mean(), (diffs < 0).mean()) < 0.75 or len(schema.get_unassigned()) == 1:
            continue
        step = np.median(diffs)
        regularity = np.isclose(diffs, step, rtol=0.02, atol=0).mean()
        has_time = bool(schema.get_columns(TIME))
        if step < 0:
            if (diffs <= 0).all() and values.min() > _MIN_UNIX_TIME and not has_time:
                schema.assign_role(TIME, [column])
            elif is_forecast and regularity > _MIN_REGULARITY and not has_time:
                raise schema.make_error(
                    f"column {schema.table.names[column]} counts down, so the rows may run from "
                    "newest to oldest. If so, give it as --time-column; if not, as --ignore-column."
                )
            elif regularity == 1:
                schema.assign_role(UNUSED, [column], "it counts down; see --feature-column")
        elif has_time:
            if regularity > _MIN_REGULARITY and (diffs >= 0).all():
                schema.assign_role(UNUSED, [column], "it counts up; see --feature-column")
        elif (diffs >= 0).all():
            are_timestamps = _are_uniform(diffs) or (len(diffs) >= 20 and (diffs > 0).all())
            if regularity > _MIN_REGULARITY or (are_timestamps and not is_forecast):
                schema.assign_role(TIME, [column])
        elif step > 0 and not is_forecast and _are_uniform(diffs[diffs > 0]):
            _assign_restarting_counter(schema, column, has_ids=bool(np.ptp(sequence_codes)))


def _assign_restarting_counter(schema: TableSchema, column: int, has_ids: bool) -> None:
    """Assign a counter that restarts. Without ids it would split the sequence, which is a guess."""
    if schema.get_stem(column) in column_aliases.PERIOD:
        return
    if not has_ids and schema.get_values(column).max() < _MIN_UNIX_TIME:
        raise schema.make_error(
            f"column {schema.table.names[column]} counts up and restarts. Give it as "
            "--time-column if each restart begins a sequence, or else as --feature-column."
        )
    schema.assign_role(TIME, [column])


def _are_uniform(diffs: np.ndarray) -> bool:
    """Return whether 85% of `diffs` are within 25% of their positive median."""
    step = np.median(diffs) if len(diffs) else 0
    return bool(step > 0 and (np.abs(diffs - step) <= 0.25 * step).mean() > 0.85)
