"""A table read from a file of any format, backed by a `pyarrow.Table`."""

import bisect
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.data.formats import datetime_parsing, number_parsing
from seqmnist.data.formats.arrow import ArrowArray, ArrowTable, pa, pc
from seqmnist.data.formats.number_parsing import is_missing_value, is_number, parse_number
from seqmnist.data.formats.string_array import StringArray
from seqmnist.data.formats.table_spec import DATETIME, EMPTY, NUMBER, STRING, TableSpec
from seqmnist.errors import InputError

_SAMPLE_FIELD_COUNT = 50_000
_TYPE_SAMPLE_SIZE = 20  # fields that determine a column's type


def normalize_name(name: str) -> str:
    """Return the column name `name` without differences of case and punctuation."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def make_arrow_table(columns: Sequence[ArrowArray]) -> ArrowTable:
    """Return `columns` as a table. Their names, which may be absent, are in `Table.header`."""
    return pa.table(columns, names=list(map(str, range(len(columns)))))


def format_value(value: Any) -> str:
    """Return `value` as a CSV field. A list or an object becomes JSON text."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # JSON can hold a lone surrogate
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return "" if value is None else str(value)


def format_array(array: ArrowArray) -> ArrowArray:
    """Return the values of `array` as strings, as a CSV file would have them. A null is ""."""
    if array.type == pa.string() and not array.null_count:
        return array
    if pa.types.is_nested(array.type):
        return pa.array(map(format_value, array.to_pylist()), pa.string())
    strings = array.cast(pa.string())
    for zero_suffix in (r"\.0+$", " 00:00:00$") if pa.types.is_timestamp(array.type) else ():
        if pc.all(pc.match_substring_regex(strings, zero_suffix)).as_py():
            strings = pc.replace_substring_regex(strings, zero_suffix, "")
    return strings.fill_null("") if strings.null_count else strings


@dataclass
class Table:
    """Columns of text formats hold their fields as written, so labels and ids keep their spelling.

    Pixels may be uint8. Columns of Parquet files, DataFrames and JSON Lines keep their types.
    """

    path: Path
    data: ArrowTable
    line_numbers: np.ndarray  # of each row in its file
    spec: TableSpec
    header: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    files: list[tuple[int, Path]] = field(default_factory=list)  # (first row, path), if several
    default_decimal: str = ""  # the training data's separator, for numbers that fit both

    @staticmethod
    def from_rows(
        path: Path,
        rows: Iterable[Iterable[str]],
        line_numbers: Iterable[int],
        spec: TableSpec,
        **fields: Any,
    ) -> Table:
        """Return the table of `rows`, which must have equal lengths."""
        columns = [pc.utf8_trim_whitespace(pa.array(column)) for column in zip(*rows, strict=True)]
        data = make_arrow_table(columns)
        return Table(path, data, np.fromiter(line_numbers, np.int32), spec, **fields)

    @staticmethod
    def concatenate(
        tables: list[Table],
        column_orders: list[Sequence[int]],
        header: list[str] | None,
        notes: list[str],
    ) -> Table:
        """Return the rows of all `tables`, taking the columns `column_orders[i]` of table `i`."""
        pairs = zip(tables, column_orders, strict=True)
        parts = [[table.get_column(index).array for index in order] for table, order in pairs]
        data = make_arrow_table(list(map(pa.concat_arrays, zip(*parts, strict=True))))
        starts = itertools.accumulate(map(len, tables), initial=0)
        files = [(start, table.path) for start, table in zip(starts, tables, strict=False)]
        line_numbers = np.concatenate([table.line_numbers for table in tables])
        return Table(tables[0].path, data, line_numbers, tables[0].spec, header, notes, files)

    def __len__(self) -> int:
        return len(self.line_numbers)

    @property
    def width(self) -> int:
        return int(self.data.num_columns)

    @functools.cached_property
    def names(self) -> list[str]:
        """The unique column names. An unnamed column is named by its number, from 1."""
        names = []
        counts = Counter[str]()
        for number, name in enumerate(self.header or [""] * self.width, 1):
            name = name or (f"column {number}" if self.header else str(number))
            counts[name] += 1
            names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
        return names

    @functools.cached_property
    def sample(self) -> list[tuple[str, ...]]:
        """For each column, its fields in a fixed random subset of the rows."""
        row_count = min(len(self), max(30, min(1000, _SAMPLE_FIELD_COUNT // self.width)))
        rows = np.random.default_rng(0).choice(len(self), row_count, replace=False)
        return self.get_fields(np.sort(rows))

    @property
    def column_types(self) -> tuple[str, ...]:
        """NUMBER, DATETIME, STRING or EMPTY for each column: from `spec`, or else inferred."""
        if self.spec.column_types and len(self.spec.column_types) == self.width:
            return self.spec.column_types
        types = list(map(_infer_type, self.sample))
        for index in [index for index, name in enumerate(types) if name == EMPTY]:
            types[index] = _infer_type(self.get_column(index))
        if (date_format := self.spec.date_format) and DATETIME not in types:
            for index, fields in enumerate(self.sample):
                if datetime_parsing.matches_format(fields, date_format):
                    types[index] = DATETIME
                    break
        self.spec = self.spec.replace(column_types=tuple(types))
        return tuple(types)

    def get_fields(self, rows: Sequence[int] | np.ndarray) -> list[tuple[str, ...]]:
        """Return, for each column, its fields in `rows`."""
        columns = self.data.take(np.asarray(rows)).columns
        if set(self.data.schema.types) <= {pa.string(), pa.uint8()}:  # Arrow's cast is slow to call
            values = (column.to_pylist() for column in columns)
            return [tuple("" if v is None else str(v) for v in fields) for fields in values]
        return [tuple(format_array(column).to_pylist()) for column in columns]

    def get_row(self, row: int) -> list[str]:
        return [fields[0] for fields in self.get_fields([row % len(self)])]

    def get_column(self, index: int) -> StringArray:
        return StringArray(format_array(self.data.column(index).chunk(0)))

    def get_columns(self, indices: Iterable[int]) -> list[list[str]]:
        """Return the columns `indices` as lists, in which equal fields share one string."""
        factorized = (self.get_column(index).factorize() for index in indices)
        return [np.array(uniques, object)[codes].tolist() for codes, uniques in factorized]

    def set_data(self, data: ArrowTable) -> None:
        self.data = data
        for cached_name in ("names", "sample"):
            vars(self).pop(cached_name, None)

    def keep_rows(self, rows: slice | np.ndarray) -> None:
        """Drop the rows outside `rows`, a slice or a boolean mask."""
        self.line_numbers = self.line_numbers[rows]
        if not len(self):
            raise InputError(f"{self.path} has a header and no rows.")
        self.set_data(self.data[rows] if isinstance(rows, slice) else self.data.filter(rows))

    def get_file_index(self, row: int) -> int:
        return max(0, bisect.bisect_right(self.files, row, key=lambda file: file[0]) - 1)

    def get_file_path(self, row: int) -> Path:
        return self.files[self.get_file_index(row)][1] if self.files else self.path

    def get_row_label(self, row: int) -> str:
        return f"{'line' if self.spec.encoding else 'row'} {self.line_numbers[row]}"

    def get_location(self, row: int) -> str:
        return f"{self.get_file_path(row)}, {self.get_row_label(row)}"

    def make_error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.get_location(row)}: {cause}")

    def parse_datetimes(
        self, fields: Sequence[str], preferred_format: str, exact: bool
    ) -> datetime_parsing.Dates:
        """Parse `fields`, one per row, with `spec.date_format`, which is inferred if unset."""
        required_format = self.spec.date_format or ""
        times, date_format = datetime_parsing.parse_dates(
            fields, preferred_format, exact, self.make_error, required_format
        )
        self.spec = self.spec.replace(date_format=required_format or date_format or None)
        return times, date_format

    def parse_numbers(
        self, columns: Sequence[int], dtype: type = np.float64, allow_missing: bool = False
    ) -> np.ndarray:
        """Return finite values [rows, columns]. With `allow_missing`, a missing value is NaN."""
        self.infer_decimal(columns)
        decimal = self.spec.decimal or "."
        na_numbers = [parse_number(value, decimal) for value in self.spec.na_values]
        values: np.ndarray = np.empty((len(columns), len(self)), dtype)
        for index, column in enumerate(columns):
            array = self.data.column(column).chunk(0)
            if pa.types.is_integer(array.type) or array.type == pa.float64():
                numbers = np.asarray(array)
            else:  # a float32 becomes the shortest decimal that represents it, as in a CSV file
                is_text = array.type == pa.string()
                numbers = number_parsing.parse_array(
                    format_array(array), decimal if is_text else "."
                )
            for na_number in na_numbers:
                numbers = np.where(numbers == na_number, np.nan, numbers)
            if numbers.dtype.kind == "f":
                is_invalid = np.abs(numbers) >= number_parsing.MAX_FLOAT32
                is_invalid |= np.isnan(numbers) & (not allow_missing)
                if is_invalid.any():
                    raise self._make_number_error(int(is_invalid.argmax()), column)
            values[index] = numbers
        return values.T

    def infer_decimal(self, columns: Sequence[int]) -> None:
        """Set `spec.decimal`, if it is unset and the numeric `columns` determine it."""
        if self.spec.decimal:
            return
        samples = [self.sample[column] for column in columns]
        separators, ambiguous = number_parsing.find_decimal_separators(samples, self.spec.delimiter)
        if len(separators) == 1:
            decimal = separators.pop()
            self.spec = self.spec.replace(decimal=decimal)
            if ambiguous and decimal not in ambiguous:
                value = parse_number(ambiguous, decimal)
                self.notes.append(f"{ambiguous} was read as {value:g} (see --decimal)")
        elif (
            ambiguous and self.default_decimal and ("," in ambiguous or self.spec.delimiter != ",")
        ):
            self.spec = self.spec.replace(decimal=self.default_decimal)
        elif "," in ambiguous or (separators and ambiguous):
            column = next(column for column in columns if ambiguous in self.sample[column])
            raise self.make_error(
                self.get_column(column).index(ambiguous),
                f"{ambiguous!r} in column {self.names[column]} could be "
                f"{parse_number(ambiguous, '.'):g} or {parse_number(ambiguous, ','):g}. "
                "Give --decimal point or --decimal comma.",
            )

    def _make_number_error(self, row: int, column: int) -> InputError:
        value = self.get_column(column)[row]
        actual = f"holds {value[:40]!r}" if value else "is empty"
        remedy = "" if is_missing_value(value) else " If it marks missing data, give --na-value."
        if not value.isascii() and self.spec.encoding not in (None, "utf-8"):
            remedy = f" The file was read as {self.spec.encoding}. See --encoding."
        if sum(parse_number(other, ".") is None for other in self.sample[column]) > 1:
            remedy += " To leave the column out, give --ignore-column."
        cause = f"column {self.names[column]} {actual}; it needs a number.{remedy}"
        return self.make_error(row, cause)


def _infer_type(fields: Sequence[str]) -> str:
    """Return the type of most `fields`, so that a stray word among numbers is reported by line."""
    if "".join(fields).isdecimal():
        return DATETIME if datetime_parsing.are_compact_dates(fields) else NUMBER
    if not (values := list(itertools.filterfalse(is_missing_value, fields))):
        return EMPTY
    sample = values[:: max(1, len(values) // _TYPE_SAMPLE_SIZE)]
    number_count = sum(map(is_number, sample))
    if number_count < len(sample) < 2 * sum(map(datetime_parsing.is_date, sample)):
        return DATETIME
    is_categorical = len(set(values)) <= min(50, len(values) // 3)
    if is_categorical and number_count < 0.8 * len(sample):
        return STRING
    is_numeric = 2 * number_count > len(sample) or all(map(number_parsing.get_readings, values))
    return NUMBER if is_numeric else STRING
