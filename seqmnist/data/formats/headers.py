"""Separating a table's header, row of units and row of totals from its data."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from seqmnist.data.formats.arrow import pa, pc
from seqmnist.data.formats.datetime_parsing import is_date
from seqmnist.data.formats.list_parsing import is_number_list
from seqmnist.data.formats.number_parsing import is_missing_value, is_number, parse_number
from seqmnist.data.formats.table import Table, format_array, make_arrow_table, normalize_name

_TOTAL = re.compile(r"(grand )?(total|sum)s?:?|summe|gesamt|合计|总计", re.IGNORECASE)
_YEAR = re.compile(r"(19|20)\d\d")
_SHORT_NAME = re.compile(r"([\w#./()-]{0,30} ?){1,3}")
type _Columns = list[tuple[str, ...]]


def read_number_header(table: Table, known_names: Collection[str]) -> None:
    """Remove the header and totals of a mostly numeric table, and apply its `na_values`."""
    if table.header is None:
        row_count = table.spec.header_row_count
        if row_count is None:
            row_count = _count_number_header_rows(table, known_names)
        _remove_header(table, row_count)
    if table.spec.header_row_count is not None:  # a format with named columns has no totals
        if table.spec.totals_row_count is None:
            table.spec = table.spec.replace(totals_row_count=int(_has_totals_row(table)))
        if table.spec.totals_row_count:
            table.notes.append(f"line {table.line_numbers[-1]} holds totals, and was not read")
            table.keep_rows(slice(-1))
    _apply_na_values(table)


def read_text_header(table: Table, known_names: Collection[str]) -> None:
    """Remove the header of a table of texts, and apply its `na_values`."""
    if table.header is None:
        row_count = table.spec.header_row_count
        if row_count is None:
            row_count = _count_text_header_rows(table, known_names)
        _remove_header(table, row_count)
    _apply_na_values(table)


def _count_number_header_rows(table: Table, known_names: Collection[str]) -> int:
    """A header has words above numbers. So do up to three rows of units or names below it."""
    top_rows = list(zip(*table.get_fields(range(min(4, len(table)))), strict=True))
    first_row = top_rows[0]
    columns = table.get_fields(range(max(1, len(table) - 10), len(table)) or [0])
    numeric_indices = [index for index, fields in enumerate(columns) if _is_numeric_column(fields)]

    def find_words(row: Sequence[str]) -> list[bool]:
        fields = (row[index] for index in numeric_indices)
        return [not _is_numeric(field) for field in fields if not is_missing_value(field)]

    is_word = find_words(first_row)
    if not (
        2 * sum(is_word) > len(is_word)
        or _is_range_header(first_row, columns)
        or _is_step_header(first_row, columns)
        or _has_known_name(table, known_names)
        or (len(table) == 1 and not any(map(is_number, first_row)))
    ):
        return 0
    values = set().union(*columns)
    row_count = 1
    for row in top_rows[1 : len(table) - 1]:
        has_names = any(normalize_name(field) in known_names for field in set(row) - values)
        is_header = any(find_words(row)) or has_names or set(row) <= {"", "-"}  # "-" is no unit
        if not is_header or any(is_number(field) or is_date(field) for field in row):
            break
        row_count += 1
    return row_count


def _count_text_header_rows(table: Table, known_names: Collection[str]) -> int:
    """A header has known names; or short names, one of which is above a column of classes."""
    first_row = table.get_row(0)
    if not all(first_row) and len(table) > 2:  # it may hold the names of column groups
        first_count, second_count = (
            sum(normalize_name(field) in known_names for field in table.get_row(row))
            for row in (0, 1)
        )
        if second_count > max(1, first_count):
            return 2
    if _has_known_name(table, known_names):
        return 1
    if not all(_SHORT_NAME.fullmatch(field[:100]) for field in first_row):
        return 0
    is_header = first_row in (["0", "1"], ["", "0", "1"])
    for index, field in enumerate(first_row):
        values = table.get_column(index)[1:].factorize()[1]
        has_classes = bool(values) and (2 * len(values) < len(table) or all(map(is_number, values)))
        is_header |= has_classes and not is_number(field) and field not in values
    if is_header:
        table.notes.append(f"line {table.line_numbers[0]} was read as a header")
    return int(is_header)


def _is_numeric(field: str) -> bool:
    return is_number(field) or is_number_list(field)


def _is_numeric_column(fields: tuple[str, ...]) -> bool:
    values = [field for field in fields if not is_missing_value(field)]
    return 2 * sum(map(_is_numeric, values)) > len(values)


def _is_range_header(row: Sequence[str], columns: _Columns) -> bool:
    """Return whether `row` holds pandas' default column names 0, 1, 2 and so on."""
    indices = [index for index, field in enumerate(row) if field.isdecimal()]
    names = [row[index] for index in indices]
    is_range = any(names == list(map(str, range(start, start + len(names)))) for start in (0, 1))
    fraction_count = sum(all("." in f or "," in f for f in columns[index]) for index in indices)
    has_index = not row[0] and (
        len(names) > 1 or all(is_date(field) or field.isdecimal() for field in columns[0])
    )
    has_evidence = len(names) >= 8 or fraction_count >= 2 or (has_index and bool(names))
    return is_range and has_evidence and len(names) >= len(row) - 2


def _is_step_header(row: Sequence[str], columns: _Columns) -> bool:
    """Return whether `row` holds evenly spaced numbers, such as years, and a column name."""

    def is_evenly_spaced(fields: Sequence[str]) -> bool:
        steps = np.diff([parse_number(field, ".") or 0 for field in fields if is_number(field)])
        return len(steps) >= 7 and bool(np.ptp(steps) < 0.25 * abs(steps.mean()))

    def is_year_range(fields: Sequence[str]) -> bool:
        numbers = list(filter(is_number, fields))
        if len(numbers) < 3 or not all(map(_YEAR.fullmatch, numbers)):
            return False
        return set(np.diff(list(map(int, numbers)))) in ({1}, {-1})

    pairs = zip(row, columns, strict=True)
    has_name = any(not is_number(field) and field not in column for field, column in pairs)
    last_row = [column[-1] for column in columns]
    return has_name and any(
        is_steps(row) and not is_steps(last_row) for is_steps in (is_evenly_spaced, is_year_range)
    )


def _has_known_name(table: Table, known_names: Collection[str]) -> bool:
    """Return whether the first row has a known name that is not also a value of its column."""
    return any(
        table.get_column(index).count(field) - _match_first_row(table).sum() <= len(table) // 500
        for index, field in enumerate(table.get_row(0))
        if not is_number(field) and normalize_name(field) in known_names
    )


def _has_totals_row(table: Table) -> bool:
    if not any(map(_TOTAL.fullmatch, set(table.get_row(-1)) - set(table.get_row(0)))):
        return False
    earlier_fields = set().union(*table.get_fields(range(len(table) - 1)[-500:]))
    return not any(map(_TOTAL.fullmatch, earlier_fields))


def _match_first_row(table: Table) -> np.ndarray:
    """Return a mask of the rows that equal the first row."""
    mask = np.ones(len(table), bool)
    for column in table.data.itercolumns():
        mask &= np.asarray(pc.equal(column, column[0]))
        if not mask[1:].any():
            break
    return mask


def _remove_header(table: Table, row_count: int) -> None:
    """Move the first `row_count` rows to `table.header`, and drop repeats of the first row."""
    table.spec = table.spec.replace(header_row_count=row_count)
    if not row_count:
        return
    header = table.get_row(0)
    is_header = _match_first_row(table)
    if repeat_count := is_header.sum() - 1:  # from concatenated files
        table.notes.append(f"{repeat_count:,} repeats of the header were not read")
    extra_rows = np.flatnonzero(~is_header[:row_count]).tolist()
    for row in extra_rows:  # names below group names, or units below names
        names = table.get_row(row)
        if len(set(filter(None, names))) > len(set(filter(None, header))):
            header = [name or group for group, name in zip(header, names, strict=True)]
        table.notes.append(f"line {table.line_numbers[row]} was read as part of the header")
    is_header[extra_rows] = True
    table.header = header
    table.keep_rows(~is_header if repeat_count else slice(row_count, None))


def _apply_na_values(table: Table) -> None:
    if table.spec.na_values:
        na_values = pa.array(table.spec.na_values)
        columns = [
            pc.if_else(pc.is_in(format_array(column), na_values), None, column)
            for column in table.data.columns
        ]
        table.set_data(make_arrow_table(columns))
