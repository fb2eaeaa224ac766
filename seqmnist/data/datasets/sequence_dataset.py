"""Sequences of float vectors, from tables, arrays and the formats of the series archives."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.data.datasets import sequence_table
from seqmnist.data.datasets.base import NumericReader
from seqmnist.data.datasets.in_memory import is_data_frame
from seqmnist.data.datasets.sequence_arrays import read_sequence_arrays
from seqmnist.data.datasets.sequence_table import SequenceRows
from seqmnist.data.datasets.targets import (
    check_target_precision,
    parse_sequence_targets,
    read_targets,
)
from seqmnist.data.formats import directories, file_io, ts_format
from seqmnist.data.formats.arrays import ARRAY_SUFFIXES, Arrays
from seqmnist.data.formats.table import Table, normalize_name
from seqmnist.data.formats.table_formats import TABLE_SUFFIXES
from seqmnist.data.records import FileSpec, Records, SplitLoaders, concatenate_records
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.labels import check_labels_repeat
from seqmnist.data.schema.sequences import (
    CLASS_DIRECTORIES,
    infer_forecast_roles,
    infer_frame_roles,
)
from seqmnist.data.schema.series import SERIES_PER_ROW
from seqmnist.data.schema.table_schema import FEATURE, TARGET, TableSchema
from seqmnist.data.schema.time_values import read_times
from seqmnist.errors import InputError

_SUBJECT_NAME = re.compile(rf"({'|'.join(column_aliases.GROUP)}|sub|p|s)[-_ ]?\d+", re.IGNORECASE)
_KEY_NAMES = (*column_aliases.TIME, *column_aliases.ROW_ID)


class FrameReader(NumericReader):
    def find_splits(self, source: str) -> SplitLoaders:
        path = directories.require_existing_path(source)
        is_array_file = file_io.get_suffix(path) in ARRAY_SUFFIXES
        return self.open_array_file(path) if is_array_file else super().find_splits(source)

    def _read_inputs(self, inputs: Sequence[Any]) -> Records:
        """Read files, directories, DataFrames, or arrays. One array [T, I] is one sequence."""
        if not is_data_frame(inputs[0]) and not isinstance(inputs[0], str | os.PathLike):
            rank = np.ndim(inputs[0])
            is_univariate = self.feature_count == 1
            if rank == 0:
                inputs = [np.reshape(inputs, (-1, 1) if is_univariate else (1, -1))]
            elif rank == 1 and (not is_univariate or all(len(frame) == 1 for frame in inputs)):
                inputs = [inputs]
        parts = list(map(self._read_input, inputs))
        for index, part in enumerate(parts if len(parts) > 1 else ()):
            if len(part) == 1 and not part.ids and isinstance(inputs[index], str | os.PathLike):
                parts[index] = dataclasses.replace(part, ids=[part.source])
        return concatenate_records(parts)

    def _read_input(self, value: Any) -> Records:
        if is_data_frame(value):
            return self._read_tables([FileSpec(value)])
        if isinstance(value, str | os.PathLike):
            return directories.read_inputs(Path(value), self.load_paths)
        try:
            x = np.asarray(value, np.float64)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"a sequence must be numbers, as [steps, features] ({error})."
            ) from error
        if not x.size or x.ndim > 3:
            raise InputError(f"a sequence must be [steps, features], and not {list(x.shape)}.")
        x = x if x.ndim == 3 else x.reshape(1, len(x), -1)
        # Where each frame needs a prediction, a trailing NaN is a missing value and not padding.
        lengths = {} if self.config.per_sequence else {"lengths": np.full(len(x), x.shape[1])}
        return self.convert_arrays(FileSpec("input"), {"x": x, **lengths})

    def read_file(self, file: FileSpec) -> Records:
        return self.read_array_file(file)

    def convert_arrays(self, file: FileSpec, arrays: Arrays) -> Records:
        return self._complete_records(read_sequence_arrays(file, arrays, self))

    def read_files(self, files: list[FileSpec]) -> Records:
        paths = [file.source for file in files]
        suffixes = set(map(file_io.get_suffix, paths))
        if suffixes <= set(ARRAY_SUFFIXES):
            return super().read_files(files)
        if suffixes == {".ts"}:
            parts = [ts_format.read_ts(path, self.config) for path in paths]
            records = concatenate_records([part for part, _ in parts])
            return self._complete_records(parse_sequence_targets(records, parts[0][1], self))
        if files[0].resolve("are_signals", ts_format.are_signal_files, paths, self.reference):
            specs = dict(zip(paths, files, strict=True))
            records = ts_format.read_signal_files(
                paths,
                self.config,
                self.reference,
                lambda path: self.read_table(specs[path], column_aliases.GROUP, ["y"]),
            )
            return self._complete_records(parse_sequence_targets(records, "auto", self))
        records = self._read_tables(files)
        suffix = f" and {len(paths) - 1:,} more" if paths[1:] else ""
        return dataclasses.replace(records, source=records.source + suffix)

    def _complete_records(self, records: Records) -> Records:
        """Complete `records`, which are not from a table."""
        return sequence_table.forward_fill(records)

    def _read_tables(self, files: list[FileSpec]) -> Records:
        optional_names = {*_KEY_NAMES, *map(normalize_name, self.config.ignore_column)}
        table = sequence_table.concatenate_tables(
            list(map(self._open_table, files)), None if self.reference else optional_names
        )
        return sequence_table.forward_fill(self._read_table(table, files[0]))

    def _open_table(self, file: FileSpec) -> Table:
        table = self.read_table(file, _KEY_NAMES)
        empty_count = table.line_numbers[-1] - table.line_numbers[0] + 1 - len(table)
        if table.width == 1 and empty_count:
            note = f"{empty_count:,} empty lines were not read; write NA for a missing value"
            table.notes.append(note)
        return table

    def _read_table(self, table: Table, file: FileSpec) -> Records:
        schema = TableSchema(table, file, self, infer_frame_roles)
        targets = read_targets(schema)
        if schema.layout == SERIES_PER_ROW:
            return _read_series_rows(schema, targets)
        records = _read_sequences(schema, schema.get_columns(FEATURE), exact=False)
        sequences = records.row_indices or []
        directory_names = _get_directory_names(table, sequences)
        label_level, group_level = file.resolve(
            "directory_levels", _infer_directory_levels, directory_names, sequences, targets
        )
        changes: dict[str, Any] = {"per_sequence": self.config.per_sequence}
        if targets is not None:
            changes["target_names"] = schema.get_names(TARGET)
            changes["labels"] = _split_targets(schema, targets, sequences)
        elif self.is_labeled and (not self.reference or self.reference.layout == CLASS_DIRECTORIES):
            roles = dataclasses.replace(records.roles, layout=CLASS_DIRECTORIES)
            changes = {"labels": directory_names[label_level], "per_sequence": True, "roles": roles}
        if group_level is not None and not records.groups:
            changes["groups"] = directory_names[group_level]
        return dataclasses.replace(records, **changes)


class SeriesReader(FrameReader):
    """Series to forecast. Their targets are among their features, and they have no labels."""

    def _read_inputs(self, inputs: Sequence[Any]) -> Records:
        """Several tables are read together, since they may continue one series."""
        paths = [Path(value) for value in inputs if isinstance(value, str | os.PathLike)]
        tables = [path for path in paths if file_io.get_suffix(path) in (*TABLE_SUFFIXES, ".txt")]
        if len(tables) == len(inputs):
            return self.load_paths(tables)
        return super()._read_inputs(inputs)

    def _read_table(self, table: Table, file: FileSpec) -> Records:
        schema = TableSchema(table, file, self, infer_forecast_roles)
        if schema.layout == SERIES_PER_ROW:
            records = _read_series_rows(schema, None)
            names = ("value",)
            return dataclasses.replace(
                records, feature_names=names, target_names=names, per_sequence=False
            )
        check_target_precision(schema)
        records = _read_sequences(schema, schema.get_columns(FEATURE, TARGET), exact=True)
        targets = schema.get_names(TARGET)
        if categories := set(targets) & records.roles.categories.keys():
            raise schema.make_error(
                f"column {min(categories)} is categorical, and cannot be forecast."
            )
        _check_unique_times(table, records)
        return dataclasses.replace(records, target_names=targets)

    def convert_arrays(self, file: FileSpec, arrays: Arrays) -> Records:
        if "y" in arrays and self.is_labeled:
            raise InputError(f"{file.source}: a forecast's targets are the values of x. Drop y.")
        return super().convert_arrays(file, arrays)

    def _complete_records(self, records: Records) -> Records:
        """Name the columns of `records` as the model does, or else by their numbers."""
        names = tuple(str(index + 1) for index in range(records.items[0].shape[1]))
        targets = self.config.target_column or names
        if self.preprocessor and len(self.preprocessor.feature_names) == len(names):
            names = tuple(self.preprocessor.feature_names)
            targets = tuple(self.preprocessor.target_names)
        if set(targets) - set(names):
            raise InputError(
                f"{records.source}: its columns are 1 to {len(names)}. See --target-column."
            )
        return dataclasses.replace(
            super()._complete_records(records),
            labels=None,
            feature_names=names,
            target_names=targets,
            per_sequence=False,
        )


def _read_sequences(schema: TableSchema, columns: list[int], exact: bool) -> Records:
    """Return the unlabeled sequences. `exact` times are extrapolated, and never restart."""
    table = schema.table
    times, time_format = read_times(schema, exact)
    sequences = sequence_table.split_rows(schema, times, restarts=not exact)
    values, categories = sequence_table.read_features(schema, columns)
    has_names = table.header or categories or exact
    items = [sequence_table.select_rows(values, rows) for rows in sequences]
    return dataclasses.replace(
        schema.to_records(items, None, categories=categories, date_format=time_format),
        feature_names=tuple(table.names[column] for column in columns) if has_names else (),
        times=None if times is None else [times[rows] for rows in sequences],
        **sequence_table.get_identifier_fields(schema, sequences),
    )


def _read_series_rows(schema: TableSchema, targets: np.ndarray | None) -> Records:
    table = schema.table
    values, _ = sequence_table.read_features(schema, schema.get_columns(FEATURE))
    items = [
        ts_format.strip_padding(series[:, None], table.get_location(row))
        for row, series in enumerate(values)
    ]
    if schema.reference is None:
        table.notes.append("each row was read as a whole series (see --rows)")
    return dataclasses.replace(
        schema.to_records(items, None if targets is None else list(targets)),
        target_names=() if targets is None else schema.get_names(TARGET),
        per_sequence=True,
    )


def _check_unique_times(table: Table, records: Records) -> None:
    pairs = zip(records.times or (), records.row_indices or (), strict=False)
    repeats = [rows[1:][times[1:] == times[:-1]] for times, rows in pairs]
    if sum(map(len, repeats)) > 0.2 * (len(table) - len(records)):
        cause = (
            "its time is a duplicate. If there are several series, give --id-column. If the time "
            "has several columns, give them all as --time-column, with their --date-format."
        )
        raise table.make_error(np.concatenate(repeats)[0], cause)


def _get_directory_names(table: Table, sequences: SequenceRows) -> list[list[str]]:
    """Return the names of each sequence's directory at level 0, and of its parent at level 1."""
    get_directory = functools.cache(lambda path: path.absolute().parent)
    paths = [get_directory(table.get_file_path(rows[0])) for rows in sequences]
    return [[path.name for path in paths], [path.parent.name for path in paths]]


def _infer_directory_levels(
    names: list[list[str]], sequences: SequenceRows, targets: np.ndarray | None
) -> list[Any]:
    """Return the level of `names` that could give the classes, and that of the subjects or None.

    Subjects are named like user1, or are three or more directories that hold several `targets`.
    """
    counts = [len(set(level_names)) for level_names in names]
    for level in (1, 0):
        if min(counts) > 1 and all(map(_SUBJECT_NAME.fullmatch, names[level])):
            return [1 - level, level]
    if targets is None or counts[0] < 3:
        return [0, None]
    pairs = zip(names[0], sequences, strict=True)
    distinct_pairs = {(name, value) for name, rows in pairs for value in targets[rows].flat}
    return [0, 0 if len(distinct_pairs) > counts[0] else None]


def _split_targets(schema: TableSchema, targets: np.ndarray, sequences: SequenceRows) -> list[Any]:
    """Return the targets of each sequence's frames, or its one target with --per-sequence."""
    is_regression = targets.ndim > 1
    if not schema.config.per_sequence:
        return [targets[rows] if is_regression else targets[rows].tolist() for rows in sequences]
    for rows in sequences:
        differs = (targets[rows] != targets[rows[0]]).reshape(len(rows), -1).any(axis=1)
        if differs.any():
            row = rows[differs.argmax()]
            raise schema.table.make_error(
                row,
                f"the label changes from {targets[rows[0]]} to {targets[row]} within a sequence. "
                "Check --id-column, or leave out --per-sequence.",
            )
    labels = [targets[rows[0]] for rows in sequences]
    if not (is_regression or schema.reference):
        check_labels_repeat(labels, str(schema.table.path))
    return labels
