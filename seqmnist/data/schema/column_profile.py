"""Lazily computed statistics of a table's columns."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from seqmnist.data.formats.number_parsing import is_missing_value, is_number
from seqmnist.data.formats.string_array import StringArray, factorize
from seqmnist.data.formats.table import Table
from seqmnist.data.formats.table_spec import NUMBER, STRING

MAX_CATEGORIES = 100
MAX_IDS_PER_ROW = 0.7  # a column with more distinct values identifies rows, and not sequences
MIN_RUN_LENGTH = 5  # the mean length of runs that are not due to chance
MIN_SERIES_LENGTH = 8  # fewer steps show no pattern in time
_MAX_CATEGORY_CODES = 12
_MAX_COLUMNS_CHECKED_FOR_CODES = 64  # wider tables hold pixels or time steps


class ColumnProfile:
    """Statistics of the columns of `table`, by column index."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.row_count = len(table)
        self._values: dict[int, np.ndarray] = {}
        self._codes: dict[int, np.ndarray] = {}
        self.get_fields = functools.cache(table.get_column)

    @functools.cached_property
    def types(self) -> list[str]:
        """The table's column types, except that codes such as 0, a and b are STRING."""
        types = list(self.table.column_types)
        for column, sample in enumerate(self.table.sample[:_MAX_COLUMNS_CHECKED_FOR_CODES]):
            has_few_values = types[column] == NUMBER and len(set(sample)) <= _MAX_CATEGORY_CODES
            if has_few_values and _has_letter_codes(self.get_fields(column)):
                types[column] = STRING
        return types

    def load_values(self, columns: Sequence[int]) -> None:
        """Parse `columns` together, so that they all help to infer the decimal separator."""
        if unparsed := [column for column in columns if column not in self._values]:
            values = self.table.parse_numbers(unparsed, allow_missing=True)
            self._values |= zip(unparsed, values.T, strict=True)

    def get_values(self, column: int) -> np.ndarray:
        """Return `column` as float64 [rows], with NaN for missing values."""
        self.load_values([column])
        return self._values[column]

    def release_values(self) -> None:
        """Free the cached values and codes, which are computed again if they are needed."""
        self._values.clear()
        self._codes.clear()

    def get_codes(self, column: int) -> np.ndarray:
        """Return int32 [rows]: 0, 1, 2... for the distinct fields of `column`, as written."""
        if column not in self._codes:
            self._codes[column] = factorize(self.get_fields(column).array)
        return self._codes[column]

    def combine_codes(self, columns: Sequence[int], codes: np.ndarray | None = None) -> np.ndarray:
        """Return int32 [rows]: 0, 1, 2... for the distinct tuples of `codes` and `columns`."""
        codes = np.zeros(self.row_count, np.int32) if codes is None else codes
        for column in columns:
            codes = factorize(
                codes * np.int64(self.count_distinct(column)) + self.get_codes(column)
            )
        return codes

    def count_distinct(self, *columns: int) -> int:
        """Return the number of distinct values of one column, or of distinct tuples of several."""
        codes = self.get_codes(*columns) if len(columns) == 1 else self.combine_codes(columns)
        return int(codes.max()) + 1

    def count_runs(self, column: int) -> int:
        """Return the number of runs of equal consecutive values in `column`."""
        return int(np.count_nonzero(np.diff(self.get_codes(column)))) + 1

    def is_discrete(self, column: int) -> bool:
        """Return whether `column` holds only integers, or only nonempty strings."""
        if self.types[column] == NUMBER:
            return bool((self.get_values(column) % 1 == 0).all())
        return self.types[column] == STRING and "" not in self.get_fields(column)

    def is_categorical(self, column: int) -> bool:
        """Return whether `column` has few values that repeat. Integers must also be dense."""
        if self.types[column] != STRING and not self.is_discrete(column):
            return False
        count = self.count_distinct(column)
        return count <= max(3, self.row_count // 2) and (
            self.types[column] == STRING
            or count <= 10
            or (count <= MAX_CATEGORIES and np.ptp(self.get_values(column)) < 2 * count)
        )

    def is_mostly_empty(self, column: int) -> bool:
        return 2 * self.get_fields(column).count("") >= self.row_count

    def is_contiguous(self, column: int) -> bool:
        """Return whether each value of `column` fills one run of rows, as a sequence id does."""
        return self.is_discrete(column) and (
            1
            < self.count_runs(column)
            == self.count_distinct(column)
            <= MAX_IDS_PER_ROW * self.row_count
        )

    def is_unique(self, *columns: int) -> bool:
        return self.count_distinct(*columns) == self.row_count

    def is_row_index(self, column: int) -> bool:
        """Return whether `column` is 0, 1, 2... or 1, 2, 3..."""
        return all(field.isdecimal() for field in self.table.sample[column]) and any(
            all(map(str.__eq__, self.get_fields(column), map(str, counter), strict=False))
            for counter in (itertools.count(0), itertools.count(1))
        )

    def are_equivalent(self, columns: Sequence[int]) -> bool:
        """Return whether `columns` map one-to-one, as a class's number and its name do."""
        return len(columns) < 2 or all(
            1 < self.count_distinct(column) == self.count_distinct(*columns)
            and self.count_distinct(column) <= self.row_count / 4
            for column in columns
        )


def diff_within_sequences(values: np.ndarray, sequence_codes: np.ndarray) -> np.ndarray:
    """Return the differences between consecutive `values` that have the same `sequence_codes`."""
    if (np.diff(sequence_codes) < 0).any():
        order = np.argsort(sequence_codes, kind="stable")
        values = values[order]
        sequence_codes = sequence_codes[order]
    return np.diff(values)[np.diff(sequence_codes) == 0]


def _has_letter_codes(fields: StringArray) -> bool:
    """Return whether `fields` are a few codes, with more than one that is not a number."""
    codes, uniques = fields.factorize()
    if len(uniques) > _MAX_CATEGORY_CODES:
        return False
    counts = dict(zip(uniques, np.bincount(codes), strict=True))
    present = [field for field in counts if not is_missing_value(field)]
    letter_count = sum(counts[field] for field in present if not is_number(field))
    return all(map(str.isalnum, present)) and bool(letter_count > 1)
