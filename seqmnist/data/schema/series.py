"""Schema inference for a table with one whole series per row, and detection of that layout."""

import re
from collections import Counter

import numpy as np

from seqmnist.data.formats.file_io import format_name_list
from seqmnist.data.formats.table_spec import DATETIME, EMPTY, NUMBER, STRING
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.column_order import sort_step_columns
from seqmnist.data.schema.column_profile import MIN_SERIES_LENGTH
from seqmnist.data.schema.forecast_checks import check_header_has_no_times
from seqmnist.data.schema.table_schema import (
    FEATURE,
    GROUP,
    ID,
    LABEL,
    TARGET,
    TIME,
    UNUSED,
    TableSchema,
)

SERIES_PER_ROW = "a series per row"  # a stored value of `ColumnRoles.layout`
_MAX_SAMPLE_SIZE = 2000
_AMBIGUOUS_LAYOUT = (
    "a row could be a whole series, or one time step. Give --rows series or --rows frames."
)


def is_time_along_rows(values: np.ndarray) -> bool | None:
    """Return whether `values` [rows, columns] autocorrelate along rows or down; None if unclear."""
    values = values[:_MAX_SAMPLE_SIZE, :_MAX_SAMPLE_SIZE]
    is_present = ~np.isnan(values)
    values = np.where(is_present, values, 0).astype(float)
    centered = (values - values.sum(axis=0) / np.maximum(is_present.sum(axis=0), 1)) * is_present
    standardized = centered / np.maximum(centered.std(axis=0), 1e-30)
    along = _compute_autocorrelation(standardized.T)
    down = _compute_autocorrelation(standardized)
    are_smooth = _compute_autocorrelation((values - values.mean(axis=1, keepdims=True)).T) > 0.6
    if along > max(0.25 if are_smooth else 0.5, down + 0.2):
        return True
    return False if down > max(0.5, along + 0.1) else None


def _compute_autocorrelation(values: np.ndarray) -> float:
    """Return the lag-1 autocorrelation of centered `values` along axis 0."""
    variance = max(float((values**2).mean()), 1e-30)
    return float((values[1:] * values[:-1]).mean()) / variance if len(values) > 1 else 0


def infer_series_roles(schema: TableSchema) -> None:
    """For --task frames, assign the roles and set the layout if each row is a series."""
    config = schema.config
    context = schema.context
    reference = schema.reference
    table = schema.table
    # A model that was trained on arrays or a .ts file has no reference columns.
    is_univariate = (
        context.feature_count == 1 and config.per_sequence and not context.has_format_1_reference
    )
    is_possible = (
        not reference
        or reference.layout == SERIES_PER_ROW
        or (is_univariate and table.width >= MIN_SERIES_LENGTH and not reference.columns)
    )
    if config.rows == "frames" or not is_possible:
        return
    schema.apply_reference([FEATURE])
    schema.assign_label_by_name()
    ids = schema.find_by_stem((*column_aliases.ROW_ID, *column_aliases.SEQUENCE))
    ids += schema.find_row_ids()
    if 0 not in ids or schema.normalized_names[0]:  # an unnamed index is the id
        strings = [column for column in schema.get_unassigned(STRING) if column not in ids]
        ids += filter(schema.is_unique, strings if len(table) > 3 else ())
    groups = schema.find_by_stem(column_aliases.GROUP)
    steps = [column for column in schema.get_unassigned() if column not in ids + groups]
    if len(steps) < 2 and not reference:
        return
    labels = _find_label_candidates(schema, steps) if steps and schema.lacks_target else []
    steps = [column for column in steps if column not in labels[:1]]
    if not (reference or config.rows == "series" or _has_series_rows(schema, ids, steps, labels)):
        return
    if schema.lacks_target and len(labels) != 1 and (context.is_labeled or labels):
        raise schema.make_error(
            "each row is a series, but the label column is ambiguous. Give "
            "--label-column or --target-column, such as first or last."
        )
    schema.assign_role(LABEL, labels)
    schema.assign_default(ID, ids[-1:])
    schema.assign_default(GROUP, groups[:1])
    _assign_steps(schema, steps)


def infer_forecast_series_roles(schema: TableSchema) -> None:
    """For --task forecast, assign the roles and set the layout if each row is a series."""
    if schema.reference and schema.reference.layout != SERIES_PER_ROW:
        return
    ids = sorted(schema.find_row_ids())
    steps = [column for column in schema.get_unassigned(NUMBER, EMPTY) if column not in ids]
    if schema.reference or schema.config.rows == "series" or _has_forecast_rows(schema, steps):
        _assign_steps(schema, steps)
        schema.assign_default(ID, (schema.get_unassigned(STRING) or ids)[:1])
        schema.assign_role(UNUSED, schema.get_unassigned(), "not a time step")


def _assign_steps(schema: TableSchema, steps: list[int]) -> None:
    schema.assign_role(FEATURE, steps)
    if len(schema.get_columns(FEATURE)) < 2:
        raise schema.make_error("expected a whole series in each row, with a column per step.")
    schema.layout = SERIES_PER_ROW
    schema.column_order = [
        *sort_step_columns(schema, schema.get_columns(FEATURE)),
        *schema.column_order,
    ]


def _count_stems(schema: TableSchema, columns: list[int]) -> Counter[str]:
    """Count the names of `columns` without their numbers: t1 and t2 give {"t": 2}."""
    return Counter(re.sub(r"[\d_]+", "", schema.normalized_names[column]) for column in columns)


def _has_forecast_rows(schema: TableSchema, steps: list[int]) -> bool:
    """Return whether each row is a named series that autocorrelates along `steps`."""
    if (
        schema.config.rows == "frames"
        or schema.get_columns(TIME, TARGET, FEATURE)
        or schema.get_unassigned(DATETIME)
        or len(steps) < MIN_SERIES_LENGTH
        or len(_count_stems(schema, steps[1:])) != 1
    ):
        return False
    check_header_has_no_times(schema)
    has_ids = any(map(schema.is_unique, schema.get_columns(ID) + schema.get_unassigned(STRING)))
    values = schema.table.parse_numbers(steps[:_MAX_SAMPLE_SIZE], allow_missing=True)
    is_along_rows = is_time_along_rows(values)
    if has_ids and is_along_rows:
        return True
    if is_along_rows or (has_ids and (schema.row_count < len(steps) or is_along_rows is None)):
        raise schema.make_error(_AMBIGUOUS_LAYOUT)
    return False


def _find_label_candidates(schema: TableSchema, steps: list[int]) -> list[int]:
    """Return those of the first and last of `steps` that could be the label."""
    is_labeled = schema.context.is_labeled
    reference_roles = schema.reference.columns.values() if schema.reference else ()
    if roles := [role for role in reference_roles if role in (FEATURE, LABEL, TARGET)]:
        label = steps[0] if roles[0] != FEATURE else steps[-1]
        if len(steps) == len(roles) or (is_labeled and not schema.is_discrete(label)):
            return [label]
        if len(steps) == roles.count(FEATURE) and not is_labeled:
            return []
    middle = steps[len(steps) // 2]
    has_integer_steps = schema.types[middle] == NUMBER and schema.is_discrete(middle)
    return [
        column
        for column in (steps[0], steps[-1])
        if schema.is_discrete(column) and (not has_integer_steps or schema.is_categorical(column))
    ]


def _has_series_rows(
    schema: TableSchema, ids: list[int], steps: list[int], label_candidates: list[int]
) -> bool:
    """Return whether each row is a series with the columns `steps`. Raise if that is ambiguous."""
    table = schema.table
    stems = _count_stems(schema, steps)
    if (
        min(stems.values(), default=0) < MIN_SERIES_LENGTH
        or schema.get_columns(TIME)
        or any(schema.types[column] not in (NUMBER, EMPTY) for column in steps)
        or not all(map(schema.is_unique, ids + schema.get_columns(ID)))
    ):
        return False
    schema.load_values(steps)
    if any(map(schema.is_row_index, [steps[0], *label_candidates])):
        return False
    if re.search(r"_(TRAIN|TEST)\b", table.path.name):  # as in the UCR archive
        return True
    # Rows are frames if each file is a sequence, or if one end is an id and the other a label.
    labels = schema.get_columns(LABEL, TARGET) + label_candidates
    id_candidates = [steps[0], *(label_candidates[:1] if len(labels) > 1 else ())]
    if table.files or any(map(schema.is_contiguous, id_candidates)):
        return False
    steps = sort_step_columns(schema, steps)[:_MAX_SAMPLE_SIZE]
    values = np.stack([schema.get_values(column)[:_MAX_SAMPLE_SIZE] for column in steps], axis=1)
    is_along_rows = is_time_along_rows(values)
    label_changes_often = labels and schema.count_runs(labels[0]) > len(table) // 4
    if len(stems) == 1 and (is_along_rows or schema.config.per_sequence):
        return True
    if is_along_rows is False or not label_changes_often:
        return False
    if len(stems) == 1:
        raise schema.make_error(_AMBIGUOUS_LAYOUT)
    raise schema.make_error(
        f"each row seems to hold several series ({format_name_list(stems)}), which is not read. "
        "Save them as .npz or .ts. If each row is one frame, give --rows frames."
    )
