"""Inferring the sequence id and group columns of a table with one frame per row."""

import itertools

import numpy as np

from seqmnist.data.formats.string_array import factorize
from seqmnist.data.formats.table_spec import DATETIME, NUMBER, STRING
from seqmnist.data.preprocessing.tokenizers import normalize_text
from seqmnist.data.preprocessing.vocabulary import normalize_integer_label
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.column_profile import (
    MAX_IDS_PER_ROW,
    MIN_RUN_LENGTH,
    MIN_SERIES_LENGTH,
    diff_within_sequences,
)
from seqmnist.data.schema.table_schema import FEATURE, GROUP, ID, TARGET, TIME, UNUSED, TableSchema


def get_sequence_codes(schema: TableSchema) -> np.ndarray:
    """Return int32 [rows]: 0, 1, 2... for the distinct tuples of file, group and sequence id."""
    start_rows = [start for start, _ in schema.table.files] or [0]
    row_counts = np.diff([*start_rows, schema.row_count])
    file_codes = np.repeat(factorize(np.array(schema.series_names)), row_counts)
    return schema.combine_codes(schema.get_columns(GROUP, ID), file_codes)


def assign_ids_by_name(schema: TableSchema) -> None:
    """Assign the group, the sequence id, and any row index, by their names."""
    if not schema.get_columns(GROUP):
        groups = [c for c in schema.find_by_stem(column_aliases.GROUP) if _is_group(schema, c)]
        schema.assign_first(GROUP, groups, "it identifies a person")
    candidates = schema.find_by_stem(column_aliases.SEQUENCE) + schema.find_by_name(("id", "idx"))
    schema.assign_default(ID, (column for column in candidates if _is_sequence_id(schema, column)))
    id_names = [name for name in schema.normalized_names if name.endswith("_id")]
    row_ids = [
        column
        for column in schema.find_by_name(id_names) + schema.find_row_ids()
        if schema.types[column] != DATETIME
        and schema.count_distinct(column) > MAX_IDS_PER_ROW * schema.row_count
    ]
    schema.assign_role(UNUSED, row_ids)


def _is_sequence_id(schema: TableSchema, column: int) -> bool:
    """Return whether the values of a column named like `trial` or `store` identify sequences."""
    name = schema.normalized_names[column].removesuffix("_id")
    if name in ("sequence", "seq", "recording", "series"):
        return not schema.is_unique(column) or schema.row_count < 3
    if not schema.is_discrete(column):
        return False
    has_long_runs = schema.count_runs(column) <= schema.row_count / MIN_RUN_LENGTH
    return (has_long_runs and schema.count_distinct(column) != 2) or schema.is_contiguous(column)


def _is_group(schema: TableSchema, column: int) -> bool:
    """Return whether a column named like `person` identifies people, and is not a count of them."""
    return schema.is_discrete(column) and (
        schema.types[column] == STRING or schema.count_runs(column) <= schema.row_count / 2
    )


def _is_label_candidate(schema: TableSchema, column: int) -> bool:
    """Return whether a label is still needed, and `column` is the only column of strings."""
    needs_label = schema.config.task == "frames" and schema.lacks_target
    return needs_label and schema.get_unassigned(STRING) == [column]


def assign_ids_by_time(schema: TableSchema) -> None:
    """Where times repeat, assign the one or two columns that make the rows unique."""
    if not (time_columns := schema.get_columns(TIME)):
        return
    time_codes = schema.combine_codes(time_columns, get_sequence_codes(schema))
    duplicate_count = schema.row_count - time_codes.max() - 1
    if duplicate_count < min(3, 0.3 * schema.row_count):
        return
    max_series_count = 1.5 * np.bincount(time_codes).max()
    is_partial_overlap = duplicate_count < 0.3 * schema.row_count
    candidates = [
        column
        for column in schema.get_unassigned(STRING, NUMBER)[:12]
        if not _is_label_candidate(schema, column)
        and (
            not is_partial_overlap
            or (schema.types[column] == STRING and schema.is_contiguous(column))
        )
        and schema.is_discrete(column)
        and 1 < schema.count_distinct(column) <= max_series_count
    ]
    for columns in itertools.chain(zip(candidates), itertools.combinations(candidates, 2)):
        is_unique = schema.combine_codes(columns, time_codes).max() + 1 == schema.row_count
        if is_unique and schema.count_distinct(*columns) - 1 < max_series_count:
            schema.assign_role(ID, columns)
            return


def assign_id_by_runs(schema: TableSchema, reject_inner: bool = True) -> None:
    """Assign a first column whose values each fill one run. With `reject_inner`, others raise."""
    unassigned = schema.get_unassigned()
    has_id = any(schema.count_distinct(column) > 1 for column in schema.get_columns(ID))
    input_count = len(unassigned) + len(schema.get_columns(FEATURE, TARGET))
    if schema.config.id_column or has_id or input_count < 2:
        return
    for column in unassigned:
        if (
            schema.get_stem(column) in (*column_aliases.PERIOD, *column_aliases.UNIT_BY_NAME)
            or not schema.is_contiguous(column)
            or _is_label_candidate(schema, column)
            or is_constant_per_sequence(schema, column)
        ):
            continue
        if column == unassigned[0] and all(column < c for c in schema.get_columns(TIME)[:1]):
            schema.assign_role(ID, [column])
            return
        has_long_runs = 3 <= schema.count_distinct(column) <= schema.row_count / MIN_RUN_LENGTH
        is_last = column == unassigned[-1] and not schema.get_unassigned(STRING)
        may_be_label = is_last and schema.config.task == "frames" and schema.lacks_target
        if reject_inner and has_long_runs and not may_be_label and schema.reference is None:
            raise schema.make_error(
                f"column {schema.table.names[column]} has one run of each value, as an id "
                "does. Give it as --id-column, --group-column or --feature-column."
            )


def check_id_spellings(schema: TableSchema) -> None:
    """Raise InputError if a rare id or group differs from a frequent one as a typo does."""
    for column in schema.get_columns(ID, GROUP) if schema.reference is None else ():
        codes, ids = schema.get_fields(column).factorize()
        counts = np.bincount(codes)
        most_frequent: dict[str, int] = {}
        for code in np.argsort(-counts, kind="stable").tolist():
            key = normalize_integer_label(normalize_text(ids[code]).rstrip("."))
            other = most_frequent.setdefault(key, code)
            if counts[code] <= 0.1 * counts[other]:
                raise schema.table.make_error(
                    int((codes == code).argmax()),
                    f"{ids[code]!r} in column {schema.table.names[column]} seems to be a "
                    f"misspelling of {ids[other]!r}. Correct it, or give it a distinct name.",
                )


def _get_segment_codes(schema: TableSchema) -> np.ndarray:
    """Return the sequence codes, split where an id recurs or the time restarts, if that is rare."""
    codes = get_sequence_codes(schema)
    is_start = np.diff(codes, prepend=codes[0]) != 0
    time_columns = schema.get_columns(TIME)
    if [schema.types[column] for column in time_columns] == [NUMBER]:
        is_start[1:] |= np.diff(schema.get_values(time_columns[0])) < 0
    has_long_runs = is_start.sum() < len(codes) / MIN_RUN_LENGTH
    return np.cumsum(is_start, dtype=np.int32) if has_long_runs else codes


def is_constant_per_sequence(schema: TableSchema, column: int) -> bool:
    codes = _get_segment_codes(schema)
    return bool(codes.max() == schema.combine_codes([column], codes).max())


def assign_constant_columns(schema: TableSchema) -> None:
    """Make the columns that are constant within each sequence the group, or unused."""
    codes = _get_segment_codes(schema)
    step_count = len(codes) - codes.max() - 1
    if step_count < max(MIN_SERIES_LENGTH, 0.75 * len(codes)):  # the sequences are too short
        return
    unassigned = schema.get_unassigned()
    constants = [column for column in unassigned if _identifies_sequences(schema, column, codes)]
    if constants == unassigned and not schema.get_columns(FEATURE, TARGET):
        return
    min_group_count = 3 if schema.table.header else 1
    groups = [
        column
        for column in constants
        if schema.is_discrete(column) and schema.count_distinct(column) >= min_group_count
    ]
    schema.assign_default(GROUP, groups[:1])
    reason = "it is constant within each sequence; see --feature-column"
    schema.assign_role(
        UNUSED, [column for column in constants if column not in schema.roles], reason
    )


def _identifies_sequences(schema: TableSchema, column: int, codes: np.ndarray) -> bool:
    """Return whether `column` is constant for each of `codes`, and could identify them.

    A number that never changes cannot, unless it is first in the row, like an id.
    """
    is_number = schema.types[column] == NUMBER
    values = schema.get_values(column) if is_number else schema.get_codes(column)
    return not diff_within_sequences(values, codes).any() and bool(
        np.ptp(values)
        or schema.types[column] == STRING
        or (column == 0 and not schema.table.header and schema.is_discrete(0) and values[0])
    )
