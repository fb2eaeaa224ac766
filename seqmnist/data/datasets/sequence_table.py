"""Splitting a table with one frame per row into sequences, in time order and forward-filled."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqmnist.data.datasets.in_memory import as_text
from seqmnist.data.formats.file_io import format_name_list
from seqmnist.data.formats.table import Table, normalize_name
from seqmnist.data.formats.table_spec import STRING
from seqmnist.data.preprocessing.tokenizers import normalize_text
from seqmnist.data.records import Records
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.column_profile import MIN_RUN_LENGTH
from seqmnist.data.schema.id_columns import get_sequence_codes
from seqmnist.data.schema.table_schema import GROUP, ID, TIME, UNUSED, TableSchema
from seqmnist.errors import InputError

type SequenceRows = list[np.ndarray]  # the row indices of each sequence, in time order


def concatenate_tables(tables: list[Table], optional_names: set[str] | None) -> Table:
    """Concatenate `tables`, so that their roles are inferred together.

    Columns are matched by name. A file may lack those in `optional_names`, or any if that is None.
    """
    first = tables[0]
    if len(tables) == 1:
        return first
    by_name = all(table.header for table in tables)
    names = [list(map(normalize_name, table.names)) if by_name else [] for table in tables]
    if len(set(names[0])) < len(names[0]):  # such as x and X
        names = [table.names for table in tables]
    common_names = set(names[0]).intersection(*names)
    header = next((table.header for table in tables if table.header), None)
    if by_name and header:
        header = [header[index] for index, name in enumerate(names[0]) if name in common_names]
    column_orders: list[Sequence[int]] = []
    notes = [note for table in tables for note in table.notes]
    for table, table_names in zip(tables, names, strict=True):
        missing_names = set(names[0]).difference(table_names, optional_names or ())
        if missing_names and optional_names is not None:
            raise InputError(
                f"{table.path} lacks the columns {format_name_list(sorted(missing_names))}, which "
                f"{first.path} has. See --ignore-column."
            )
        if not by_name and table.width != first.width:
            raise table.make_error(0, f"{table.width} fields where {first.path} has {first.width}.")
        if extra_names := [name for name in table_names if name not in common_names]:
            notes.append(f"not read: column {format_name_list(extra_names)} (some files lack it)")
        indices = {name: index for index, name in enumerate(table_names)}
        order = [indices[name] for name in names[0] if name in common_names]
        column_orders.append(order if by_name else range(first.width))
    return Table.concatenate(tables, column_orders, header, notes)


def split_rows(schema: TableSchema, times: np.ndarray | None, restarts: bool) -> SequenceRows:
    """Return the rows of each sequence. With `restarts`, a time that restarts begins a new one."""
    table = schema.table
    for column in schema.get_columns(ID, GROUP):
        if "" in (fields := schema.get_fields(column)):
            cause = f"the {schema.roles[column]} (column {table.names[column]}) is empty."
            raise table.make_error(fields.index(""), cause)
    codes = get_sequence_codes(schema)
    if restarts and times is None and schema.file.resolve("splits_runs", _has_recurring_ids, codes):
        table.notes.append("ids recur, and each run of one id is read as a sequence")
        codes = np.cumsum(np.diff(codes, prepend=codes[0]) != 0)
    sequences = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    if times is None:
        return sequences
    times = times.view(np.int64) if times.dtype.kind == "M" else times
    restart_rows = schema.file.resolve(
        "restart_rows", _find_restarts, sequences if restarts else [], times
    )
    is_restart = np.isin(np.arange(len(table)), restart_rows)
    # Adjacent segments with one id stay one sequence, and each is sorted separately.
    joins_segments = schema.get_columns(ID, GROUP) and not schema.config.per_sequence
    sorted_sequences: list[Any] = []
    for rows in sequences:
        segments = np.split(rows, np.flatnonzero(is_restart[rows]))
        segments = [_sort_by_time(segment, times) for segment in segments]
        is_one_sequence = joins_segments and rows[-1] - rows[0] + 1 == len(rows)
        sorted_sequences += [np.concatenate(segments)] if is_one_sequence else segments
    if (count := len(sorted_sequences)) > len(sequences):
        table.notes.append(f"the time restarts, which makes {count:,} sequences")
    if (np.concatenate(sorted_sequences) != np.concatenate(sequences)).any():
        table.notes.append("the rows were put in time order")
    return sorted_sequences


def select_rows(values: Any, rows: np.ndarray) -> Any:
    """Return `values[rows]`, as a view if `rows` are consecutive."""
    is_range = rows[-1] - rows[0] + 1 == len(rows) and (rows[:-1] < rows[1:]).all()
    return values[int(rows[0]) : int(rows[-1]) + 1] if is_range else values[rows]


def _has_recurring_ids(codes: np.ndarray) -> bool:
    """Return whether some of the sequence `codes` have several runs, and the runs are long."""
    return bool(codes.max() < np.count_nonzero(np.diff(codes)) < len(codes) / MIN_RUN_LENGTH)


def _is_mostly_ascending(times: np.ndarray) -> bool:
    return bool(np.sign(np.diff(times)).sum() >= 0)


def _sort_by_time(rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Sort `rows` stably. If they mostly descend, rows with equal times are reversed too."""
    if (np.diff(times[rows]) >= 0).all():
        return rows
    rows = rows if _is_mostly_ascending(times[rows]) else rows[::-1]
    return rows[np.argsort(times[rows], kind="stable")]


def _find_restarts(sequences: SequenceRows, times: np.ndarray) -> list[int]:
    """Return the rows at which the time returns to the start of the previous segment."""
    restart_rows = []
    for rows in sequences:
        values = times[rows] if _is_mostly_ascending(times[rows]) else -times[rows]
        boundaries = np.flatnonzero(np.diff(values) < 0) + 1
        if 0 < len(boundaries) <= len(rows) / 4:
            starts = values[np.r_[0, boundaries]]
            ends = values[np.r_[boundaries - 1, -1]]
            is_restart = starts[1:] <= starts[:-1] + 0.2 * (ends - starts)[:-1]
            restart_rows += rows[boundaries[is_restart & (ends[1:] > starts[:-1])]].tolist()
    return restart_rows


def read_features(
    schema: TableSchema, columns: list[int]
) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Return the values [rows, I], with NaN where missing, and the categories by column name."""
    categories = _get_known_categories(schema, columns)
    schema.table.infer_decimal([column for column in columns if column not in categories])
    schema.release_values()
    dtype = np.float64 if schema.config.task == "frames" else np.float32  # see feature_offsets.py
    values = np.empty((schema.row_count, len(columns)), dtype)
    for index, column in enumerate(columns):
        if column in categories:
            values[:, index], categories[column] = _encode_categories(
                schema, column, categories[column]
            )
        else:
            values[:, index] = schema.table.parse_numbers([column], allow_missing=True)[:, 0]
    return values, {schema.table.names[column]: categories[column] for column in categories}


def _get_known_categories(schema: TableSchema, columns: list[int]) -> dict[int, list[str]]:
    """Return the reference's categories for each categorical column; empty for training data."""
    if not (reference := schema.reference):
        return {column: [] for column in columns if schema.types[column] == STRING}
    roles = {schema.roles[column] for column in columns}
    names = [name for name, role in reference.columns.items() if role in roles]
    if len(names) != len(columns):
        names = [schema.table.names[column] for column in columns]
    pairs = zip(columns, names, strict=True)
    return {c: reference.categories[name] for c, name in pairs if name in reference.categories}


def _encode_categories(
    schema: TableSchema, column: int, categories: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Return each row's index in `categories`, -1 if unknown or NaN if missing; and `categories`.

    If `categories` is empty, they are taken from the column.
    """
    codes, fields = schema.get_fields(column).factorize()
    fields = list(map(normalize_category, fields))
    categories = categories or sorted(set(fields) - {""})
    indices = {category: float(index) for index, category in enumerate(categories)} | {"": np.nan}
    if unknown := sorted(set(fields) - indices.keys()):
        schema.table.notes.append(
            f"column {schema.table.names[column]} has categories that are new to the model: "
            f"{format_name_list(unknown)}"
        )
    return np.array([indices.get(field, -1) for field in fields])[codes], categories


def normalize_category(value: object) -> str:
    """Return the canonical spelling of a categorical `value`, or "" if it is missing."""
    return normalize_text(as_text(value).strip()).rstrip(".")


def forward_fill(records: Records) -> Records:
    """Replace each missing value by the last one before it, and set `missing_masks`."""
    masks = [np.isnan(frames) for frames in records.items]
    counts = np.sum([mask.sum(axis=0) for mask in masks], axis=0)
    if not counts.any():
        return records
    items = []
    for frames, mask in zip(records.items, masks, strict=True):
        rows = np.maximum.accumulate(np.where(mask, 0, np.arange(len(frames))[:, None]), axis=0)
        items.append(np.take_along_axis(frames, rows, axis=0))
    names = format_name_list(
        records.feature_names[index] if records.feature_names else index + 1
        for index in np.flatnonzero(counts)
    )
    warning = f"{counts.sum():,} missing values in feature {names} were forward-filled"
    if leading_count := sum(int(np.isnan(frames).sum()) for frames in items):
        warning += f", or set to the training mean where no value precedes them ({leading_count:,})"
    return dataclasses.replace(records, items=items, missing_masks=masks).add_warnings(warning)


def get_identifier_fields(schema: TableSchema, sequences: SequenceRows) -> dict[str, Any]:
    """Return the `Records` fields with each sequence's id and group, and each frame's row."""
    table = schema.table
    first_rows = np.array([rows[0] for rows in sequences])

    def join_first_fields(columns: list[int]) -> list[str]:
        fields = [schema.get_fields(column)[first_rows] for column in columns]
        return list(map(" ".join, zip(*fields, strict=True)))

    file_names = [schema.series_names[table.get_file_index(row)] for row in first_rows]
    groups = join_first_fields(schema.get_columns(GROUP))
    ids = join_first_fields(schema.get_columns(ID)) or groups
    row_id_columns = [
        column
        for column in schema.get_columns(UNUSED)
        if (column == 0 or schema.normalized_names[column] in column_aliases.ROW_ID)
        and schema.is_unique(column)
    ][:1] or schema.get_columns(TIME)
    row_ids = schema.join_fields(row_id_columns)
    return {
        "ids": ids or (file_names if len(set(file_names)) > 1 else None),
        "groups": groups if len(set(groups)) > 1 else None,
        "row_indices": sequences,
        "row_ids": [select_rows(row_ids, rows) for rows in sequences] if row_id_columns else None,
    }
