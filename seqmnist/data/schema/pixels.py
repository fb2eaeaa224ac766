"""Schema inference for a table with one image per row."""

import re
from collections.abc import Callable

import numpy as np

from seqmnist.data.formats.table_spec import DATETIME, EMPTY, NUMBER, STRING
from seqmnist.data.schema.column_order import sort_pixel_columns
from seqmnist.data.schema.table_schema import FEATURE, ID, LABEL, UNUSED, TableSchema


def infer_pixel_roles(schema: TableSchema, is_image_size: Callable[[int], bool]) -> None:
    """Assign the pixels as features, in order. `is_image_size` tests a count of pixel columns."""
    if schema.apply_reference([FEATURE], by_position=False):  # the pixels have other names
        for column in schema.get_columns(FEATURE):
            del schema.roles[column], schema.reference_names[column]
        schema.column_order = list(schema.reference_names)
    schema.assign_label_by_name()
    schema.assign_default(LABEL, schema.find_by_name(["y"])[:1])
    schema.assign_first(ID, schema.find_row_ids())
    if not schema.get_columns(FEATURE):
        _assign_non_pixel_columns(schema, is_image_size)
        schema.assign_role(FEATURE, schema.get_unassigned())
    schema.column_order = sort_pixel_columns(schema, schema.get_columns(FEATURE))


def _assign_non_pixel_columns(schema: TableSchema, is_image_size: Callable[[int], bool]) -> None:
    """Assign a row index and the label by their values, so that the other columns make an image."""
    needs_label = not schema.get_columns(LABEL)
    if not needs_label and schema.table.header and not is_image_size(len(schema.get_unassigned())):
        non_numeric = schema.get_unassigned(STRING, DATETIME, EMPTY)
        schema.assign_role(UNUSED, non_numeric[:20], "not numeric")
    columns = schema.get_unassigned()
    if is_image_size(len(columns)):
        return
    unnumbered = [c for c in columns if not re.search(r"\d", schema.normalized_names[c])]
    if len(unnumbered) > 1 and is_image_size(len(columns) - len(unnumbered)):
        schema.assign_label([c for c in unnumbered if needs_label and schema.is_categorical(c)])
        schema.assign_role(UNUSED, [c for c in unnumbered if c not in schema.roles], "not a pixel")
        return
    if is_image_size(len(columns) - 1 - needs_label) and not schema.get_columns(ID):
        starts_with_id = schema.is_unique(columns[0])
    else:
        starts_with_id = needs_label and schema.row_count > 100 and schema.is_row_index(columns[0])
    if starts_with_id:
        schema.assign_role(ID, [columns.pop(0)])
    if needs_label and not is_image_size(len(columns)) and is_image_size(len(columns) - 1):
        schema.assign_role(LABEL, [_infer_label_column(schema, columns)])


def _infer_label_column(schema: TableSchema, columns: list[int]) -> int:
    """Return the first or last of `columns`. The other is a pixel, which resembles its neighbor."""
    for column in (columns[0], columns[-1]):
        if schema.types[column] != NUMBER:
            return column
    values = schema.table.parse_numbers([columns[0], columns[1], columns[-1], columns[-2]]).T
    first_score = _score_label_column(*values[:2])
    last_score = _score_label_column(*values[2:])
    low_score, high_score = sorted([first_score, last_score])
    if high_score >= 0.2 and high_score > 2 * low_score:
        return columns[0] if first_score > last_score else columns[-1]
    reference_roles = list(schema.reference.columns.values()) if schema.reference else []
    if len(reference_roles) == schema.table.width and LABEL in reference_roles:
        return reference_roles.index(LABEL)
    raise schema.make_error(
        "the label could be the first column or the last. "
        "Give --label-column first or --label-column last."
    )


def _score_label_column(values: np.ndarray, neighbors: np.ndarray) -> float:
    """Return the fraction of `values` that differ from `neighbors`; 0 unless dense integers."""
    if (values % 1).any() or np.ptp(values) > max(50, 3 * len(set(values))):
        return 0.0
    return float((values != neighbors).mean())
