"""Whole-file invariants of a forecast table: time runs down its rows, from oldest to newest."""

import re

import numpy as np

from seqmnist.data.formats.datetime_parsing import is_date, is_month
from seqmnist.data.formats.table_spec import NUMBER, STRING
from seqmnist.data.schema.column_profile import MIN_SERIES_LENGTH
from seqmnist.data.schema.date_parts import are_years
from seqmnist.data.schema.id_columns import get_sequence_codes
from seqmnist.data.schema.table_schema import TARGET, TIME, TableSchema


def check_header_has_no_times(schema: TableSchema) -> None:
    """Reject a table whose column names are dates, months, years or numbered days."""
    names = [
        name
        for name in schema.table.header or ()
        if is_date(name) or is_month(name) or re.fullmatch(r"(19|20)\d\d|d(ay)?_\d+", name)
    ]
    if len(names) >= MIN_SERIES_LENGTH and not (
        schema.config.time_column or schema.get_columns(TARGET)
    ):
        raise schema.make_error(
            f"time runs along its rows (columns {names[0]} to {names[-1]}). To keep the dates, "
            "melt the table in pandas, to one row per time. Otherwise "
            "give --rows series if each row is a series, or "
            "--target-column if each of these columns is one."
        )


def check_years_ascend(schema: TableSchema) -> None:
    """Reject a table that has no time column, and a column of years that only descend."""
    for column in () if schema.get_columns(TIME) else schema.get_unassigned(NUMBER):
        values = schema.get_values(column)
        if are_years(values) and values[0] > values[-1] and (np.diff(values) <= 0).all():
            raise schema.make_error(
                f"column {schema.table.names[column]} seems to hold years, from {values[0]:g} "
                f"down to {values[-1]:g}. Give the columns of the date as --time-column, or sort "
                "the rows from oldest to newest. If it is no time, give it as --feature-column."
            )


def check_unparsed_times(schema: TableSchema, columns: list[int]) -> None:
    """Reject `columns` of strings such as "S1 2031", unless their numbers ascend down the rows."""
    types = {schema.types[column] for column in columns}
    if types != {STRING} or schema.date_parts or schema.config.date_format:
        return
    series_codes = get_sequence_codes(schema)
    for column in columns:
        fields = schema.get_fields(column)[np.flatnonzero(series_codes == series_codes[0])]
        keys = [tuple(map(int, re.findall(r"\d{1,18}", field))) for field in fields]
        is_time_like = all(keys) and 2 * len(set(fields)) > len(fields) > 1
        # The most significant number is the first, as in 2031 W7, or the last, as in W7 2031.
        if is_time_like and not (_is_ascending(keys) or _is_ascending([k[::-1] for k in keys])):
            raise schema.make_error(
                f"column {schema.table.names[column]} seems to hold times, from {fields[0][:40]!r} "
                f"to {fields[len(fields) - 1][:40]!r}, in an unknown format. Give --time-column "
                "and --date-format; or, if the rows run from oldest to newest, give it as "
                "--ignore-column."
            )


def _is_ascending(keys: list[tuple[int, ...]]) -> bool:
    return keys[0] < keys[-1] and keys == sorted(keys)
