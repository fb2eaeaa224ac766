"""Reading the targets of sequences, as class labels or as numbers."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from seqmnist.data.formats.number_parsing import is_missing_value, is_number, parse_number
from seqmnist.data.formats.table_spec import NUMBER
from seqmnist.data.records import Records
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.context import ReadContext
from seqmnist.data.schema.id_columns import get_sequence_codes
from seqmnist.data.schema.labels import parse_labels, read_labels
from seqmnist.data.schema.series import SERIES_PER_ROW
from seqmnist.data.schema.table_schema import LABEL, TARGET, TableSchema
from seqmnist.data.schema.targets import is_regression_target
from seqmnist.errors import InputError


def read_targets(schema: TableSchema) -> np.ndarray | None:
    """Return the labels [rows], or float32 targets [rows, K]; or None without a target column."""
    columns = schema.get_columns(LABEL, TARGET)
    if not (columns and schema.context.is_labeled):
        return None
    model = schema.context.preprocessor
    if model and model.target_names and len(columns) != len(model.target_names):
        raise schema.make_error(f"expected the target columns {', '.join(model.target_names)}.")
    is_regression = _has_regression_targets(schema, columns)
    schema.assign_role(TARGET if is_regression else LABEL, columns)
    per_step = not (schema.layout == SERIES_PER_ROW or schema.config.per_sequence)
    if not is_regression:
        return np.array(read_labels(schema, allow_missing=per_step), object)
    values = schema.table.parse_numbers(columns, np.float32, allow_missing=per_step)
    check_target_precision(schema)
    return values


def check_target_precision(schema: TableSchema) -> None:
    """Raise InputError if a training target would be nearly constant in float32."""
    columns = [c for c in schema.get_columns(TARGET) if schema.types[c] == NUMBER]
    schema.load_values(columns)
    for column in columns if schema.reference is None else ():
        minimum = np.nanmin(schema.get_values(column))
        maximum = np.nanmax(schema.get_values(column))
        if 0 < maximum - minimum < 5e-6 * abs(maximum):
            raise schema.make_error(
                f"column {schema.table.names[column]} varies only in digits that float32 cannot "
                f"hold, from {minimum:.15g} to {maximum:.15g}. Subtract a constant from it."
            )


def _has_regression_targets(schema: TableSchema, columns: list[int]) -> bool:
    table = schema.table
    column = columns[0]
    if schema.context.target_type != "auto" or schema.types[column] != NUMBER:
        return schema.context.target_type == "numbers"
    if schema.get_columns(TARGET) or len(columns) > 1:
        return True
    fields = schema.get_fields(column)
    is_series = schema.layout == SERIES_PER_ROW
    if schema.config.per_sequence and not is_series:  # count each sequence's target once
        fields = fields[np.unique(get_sequence_codes(schema), return_index=True)[1]]
    is_named_class = (
        is_series or not table.header or schema.normalized_names[column] in column_aliases.CLASSES
    )
    return _are_continuous(fields, is_named_class, f"{table.path}: column {table.names[column]}")


def _are_continuous(fields: Sequence[str], is_named_class: bool, location: str) -> bool:
    distinct = {field for field in set(fields) if not is_missing_value(field)}
    numbers = {field: parse_number(field, ".") for field in distinct if is_number(field)}
    if not numbers or len(numbers) < min(len(distinct), 20):
        return False  # a few classes, of which some are strings
    values = np.array(list(map(numbers.get, fields)), float)
    return is_regression_target(values, is_named_class, location)


def parse_sequence_targets(records: Records, declared_type: str, context: ReadContext) -> Records:
    """Parse the labels of `records`, one field per sequence.

    `declared_type` is the file's own value for --target.
    """
    if (fields := records.labels) is None or not context.is_labeled:
        return dataclasses.replace(records, labels=None)
    target_type = declared_type if context.target_type == "auto" else context.target_type
    if target_type == "classes" or (
        target_type == "auto" and not _are_continuous(fields, True, f"{records.source}: the label")
    ):
        return dataclasses.replace(records, labels=parse_labels(fields, context))
    values = np.array([[parse_number(field, ".")] for field in fields], np.float32)
    if np.isnan(values).any():
        number = np.isnan(values).argmax() + 1
        raise InputError(f"{records.source}, sequence {number}: its target is not a number.")
    return dataclasses.replace(records, labels=list(values), target_names=("target",))
