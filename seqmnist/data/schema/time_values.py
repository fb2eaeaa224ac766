"""Parsing each row's time from the columns that have the time role."""

import re

import numpy as np

from seqmnist.data.formats import datetime_parsing
from seqmnist.data.formats.month_names import translate_month_names
from seqmnist.data.formats.table_spec import DATETIME, NUMBER, STRING
from seqmnist.data.schema.column_profile import MAX_CATEGORIES
from seqmnist.data.schema.table_schema import TIME, TableSchema

MAX_VALUE_BY_UNIT = {
    "year": 9999, "quarter": 4, "month": 12, "week": 53, "day of the year": 366, "day": 31,
    "hour": 24, "minute": 60, "second": 60,
}  # fmt: skip
_NUMBERED_PERIOD = re.compile(r"Q[1-4]|[MW][0-5][0-9]")


def get_date_part_values(schema: TableSchema, column: int) -> np.ndarray:
    """Return `column` as numbers. A month's name, Q4, M12 or W52 is one; other strings are NaN."""
    if schema.types[column] != STRING:
        return schema.get_values(column)
    if schema.count_distinct(column) > MAX_CATEGORIES:
        return np.full(schema.row_count, np.nan)
    codes, fields = schema.get_fields(column).factorize()
    values = datetime_parsing.parse_month_names(list(map(translate_month_names, fields)))
    numbers = [field[1:] if _NUMBERED_PERIOD.fullmatch(field) else np.nan for field in fields]
    return np.fmax(values, np.array(numbers, float))[codes]


def read_times(schema: TableSchema, exact: bool) -> tuple[np.ndarray | None, str]:
    """Return each row's time, or None, and the date format. Unless `exact`, only order matters."""
    table = schema.table
    columns = schema.get_columns(TIME)
    types = [schema.types[c] for c in columns if c not in schema.date_parts]
    has_date = types or "year" in schema.date_parts.values()
    if schema.date_parts and has_date and set(types) <= {DATETIME}:
        return _combine_date_parts(schema, exact)
    if DATETIME in types or (columns and schema.config.date_format):
        fields = schema.join_fields(columns)
        preferred_format = schema.reference.date_format if schema.reference else ""
        if re.fullmatch(r"\d{4}Q[1-4]", fields[0]):  # as pandas writes it; strptime has no %q
            return table.parse_datetimes(fields, "", exact)[0], "%YQ%q"
        preferred_format = "" if "%q" in preferred_format else preferred_format
        times, date_format = table.parse_datetimes(fields, preferred_format, exact)
        if date_format and "%d" not in date_format and datetime_parsing.is_time_of_day(fields[0]):
            passes_midnight = np.diff(times, prepend=times[:1]) < np.timedelta64(-22, "h")
            times = times + np.cumsum(passes_midnight).astype("timedelta64[D]")
        return times, date_format
    if types == [NUMBER]:
        return table.parse_numbers(columns)[:, 0], ""
    if columns:
        names = schema.format_names(columns)
        table.notes.append(f"column {names} holds no dates, so rows keep their order")
    return None, ""


def _combine_date_parts(schema: TableSchema, exact: bool) -> tuple[np.ndarray, str]:
    parts = {unit: get_date_part_values(schema, c) for c, unit in schema.date_parts.items()}
    time_columns = schema.get_columns(TIME)
    time_format = " %H:%M" if "hour" in parts else ""
    date_format = "%Y-%m-%d"
    days = None
    if date_columns := [column for column in time_columns if column not in schema.date_parts]:
        reference_format = schema.reference.date_format if schema.reference else ""
        days, date_format = schema.table.parse_datetimes(
            schema.join_fields(date_columns), reference_format.removesuffix(time_format), exact
        )
    is_invalid = np.any(
        [(values % 1 != 0) | (values > MAX_VALUE_BY_UNIT[unit]) for unit, values in parts.items()],
        axis=0,
    )
    if not is_invalid.any():
        times = datetime_parsing.combine_date_parts(parts, days)
        if not (is_invalid := np.isnat(times)).any():
            return times, date_format and date_format + time_format
    cause = f"columns {schema.format_names(time_columns)} make no date."
    raise schema.table.make_error(int(is_invalid.argmax()), cause)
