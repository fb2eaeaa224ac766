"""Inferring the columns that make one date together, such as year, month and day."""

import numpy as np

from seqmnist.data.formats.table_spec import DATETIME, NUMBER, STRING
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.column_profile import diff_within_sequences
from seqmnist.data.schema.table_schema import TIME, TableSchema
from seqmnist.data.schema.time_values import MAX_VALUE_BY_UNIT, get_date_part_values

_SUBUNITS = {
    "year": ("quarter", "month", "week", "day of the year"), "month": ("day",), "day": ("hour",),
    "day of the year": ("hour",), "hour": ("minute",), "minute": ("second",),
}  # fmt: skip
_TIME_OF_DAY_UNITS = ("hour", "minute", "second")
type DateParts = dict[int, str]  # column -> unit


def infer_date_parts(
    schema: TableSchema, sequence_codes: np.ndarray, date_column: int | None
) -> DateParts:
    """Return the columns that make a date, or that add a time of day to `date_column`."""
    time_columns = schema.get_columns(TIME)
    if len(time_columns) == 1:
        return {}
    if schema.reference and schema.reference_names.keys() & time_columns:
        units = schema.reference.date_parts
        names = schema.reference_names
        return {c: units[names[c]] for c in time_columns if names.get(c) in units}
    columns = [
        column
        for column in time_columns or schema.get_unassigned()
        if schema.types[column] in (NUMBER, STRING)
    ]
    column_by_unit = {unit: c for c in columns if (unit := _get_named_unit(schema, c))}
    if len(columns) < len(time_columns):
        return {column: unit for unit, column in column_by_unit.items()}
    if date_column is not None and not time_columns:
        return _find_time_of_day_parts(schema, date_column, column_by_unit)
    if schema.get_unassigned(DATETIME):
        return {}
    for subunits in (("month", "day", *_TIME_OF_DAY_UNITS), ("week",), ("quarter",)):
        if {"year", subunits[0]} <= column_by_unit.keys():
            return {column_by_unit[u]: u for u in ("year", *subunits) if u in column_by_unit}
    if schema.context.has_format_1_reference or (schema.reference_names and not time_columns):
        return {}  # the model reads any such columns as features
    return _infer_from_values(schema, columns[:12], sequence_codes)


def _get_named_unit(schema: TableSchema, column: int) -> str | None:
    """Return the unit that names `column`, if its values are in range: HR may be a heart rate."""
    unit = column_aliases.UNIT_BY_NAME.get(schema.normalized_names[column])
    if not unit or not schema.is_discrete(column):
        return None
    return unit if get_date_part_values(schema, column).max() <= MAX_VALUE_BY_UNIT[unit] else None


def _find_time_of_day_parts(
    schema: TableSchema, date_column: int, column_by_unit: dict[str, int]
) -> DateParts:
    """Return the hour, minute and second columns, if `date_column` has no time of day."""
    if "hour" not in column_by_unit or ":" in "".join(schema.table.sample[date_column]):
        return {}
    if schema.count_distinct(date_column, column_by_unit["hour"]) <= 2 * schema.count_distinct(
        date_column
    ):
        return {}  # one hour per day is a feature
    return {column_by_unit[unit]: unit for unit in _TIME_OF_DAY_UNITS if unit in column_by_unit}


def _infer_from_values(
    schema: TableSchema, columns: list[int], sequence_codes: np.ndarray
) -> DateParts:
    """Find a year column, then a column that counts within each year, and so on to seconds."""
    candidates = {column: get_date_part_values(schema, column) for column in columns}
    year_column = next((c for c in columns if are_years(candidates[c])), None)
    if year_column is None:
        return {}
    unit = "year"
    parts = {year_column: unit}
    is_tied = diff_within_sequences(candidates.pop(year_column), sequence_codes) == 0
    while 2 * is_tied.sum() > len(is_tied):
        counters = [
            (schema.count_runs(column), MAX_VALUE_BY_UNIT[subunit], column, subunit)
            for column, values in candidates.items()
            for subunit in _SUBUNITS.get(unit, ())
            if _counts_unit(values, subunit, diff_within_sequences(values, sequence_codes), is_tied)
        ]
        if not counters:
            break
        _, _, column, unit = min(counters)  # the largest unit changes least often
        parts[column] = unit
        is_tied &= diff_within_sequences(candidates.pop(column), sequence_codes) == 0
    # Several series may share each date, but tied rows within a single year are no evidence.
    spans_years = schema.count_distinct(year_column) > 1
    if len(parts) > 1 and (2 * is_tied.sum() <= len(is_tied) or spans_years):
        return parts
    return _find_unordered_months(schema, year_column, candidates)


def _find_unordered_months(
    schema: TableSchema, year_column: int, candidates: dict[int, np.ndarray]
) -> DateParts:
    """Find a column in which each year has each month once, as in a melted table."""
    if schema.row_count > 12 * (schema.count_distinct(year_column) - 2):
        for column, values in candidates.items():
            is_month = schema.count_distinct(column) == 12 and _is_in_range(values, 1, 12)
            if is_month and schema.is_unique(year_column, column):
                return {year_column: "year", column: "month"}
    return {}


def are_years(values: np.ndarray) -> bool:
    return _is_in_range(values, 1700, 2100)


def _is_in_range(values: np.ndarray, minimum: int, maximum: int) -> bool:
    """Return whether nearly all `values` are integers in range. Parsing reports the others."""
    is_valid = (minimum <= values) & (values <= maximum) & (values % 1 == 0)
    return bool((~is_valid).sum() <= (len(values) + 80) // 100)  # one in 20 rows, two in 120


def _counts_unit(values: np.ndarray, unit: str, diffs: np.ndarray, is_tied: np.ndarray) -> bool:
    """Return whether `values` could count `unit`: monotonic wherever the larger units are tied."""
    if not _is_in_range(values, 0 if unit in _TIME_OF_DAY_UNITS else 1, MAX_VALUE_BY_UNIT[unit]):
        return False
    if unit == "quarter" and (4 not in values or 5 in values or is_tied.all()):
        return False  # these may be the first months of a year
    if (diffs[~is_tied] == 0).sum() > 2 + (~is_tied).sum() / 4:
        return False  # it must restart when a larger unit changes
    minority, majority = sorted([(diffs[is_tied] > 0).sum(), (diffs[is_tied] < 0).sum()])
    if not majority:  # it changes only with the year, as from December to January
        return unit == "month" and set(np.abs(diffs)) == {0, 11}
    return bool(minority < 0.05 * majority)
