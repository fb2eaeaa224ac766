"""Detecting numbers, such as -200 or 9999, that stand for missing values."""

import re

import numpy as np

from seqmnist.data.formats.number_parsing import parse_number
from seqmnist.data.formats.table_spec import NUMBER
from seqmnist.data.schema.table_schema import TableSchema

_ALL_NINES = re.compile(r"-?99+(\.9+)?")
_MIN_DISTINCT_VALUES = 12  # fewer may be category codes


def check_sentinels(schema: TableSchema, columns: list[int]) -> None:
    """Raise InputError if training data has a sentinel in `columns` that no option declares."""
    decimal = schema.table.spec.decimal or "."
    kept_values = np.array(
        [parse_number(text, decimal) for text in schema.config.keep_value], float
    )
    for column in columns:
        if schema.reference or schema.types[column] != NUMBER:
            continue
        values = schema.get_values(column)
        distinct = np.unique(values)
        distinct = distinct[~np.isnan(distinct) & ~np.isin(distinct, kept_values)]
        # The second value from an end counts too, because two sentinels hide each other.
        for index in (0, -1, 1, -2) if len(distinct) > _MIN_DISTINCT_VALUES else ():
            low, high = distinct[[index + 1, -1] if index >= 0 else [0, index - 1]]
            rows = np.flatnonzero(values == distinct[index])
            if _is_sentinel(distinct[index], len(rows) > 1, low, high):
                text = f"{distinct[index]:.15g}".replace(".", decimal)
                raise schema.table.make_error(
                    rows[0],
                    f"column {schema.table.names[column]} has {text} in {len(rows):,} of its rows, "
                    f"far from its values of {low:g} to {high:g}. Give --na-value={text} if it "
                    f"marks missing data, or --keep-value={text} if it is real.",
                )


def _is_sentinel(value: float, is_repeated: bool, low: float, high: float) -> bool:
    """Return whether `value` is isolated from the other values, which are `low` to `high`."""
    distance = max(low - value, value - high) / (high - low)
    is_only_negative = value < 0 <= low
    if _ALL_NINES.fullmatch(f"{value:.15g}"):
        return is_only_negative or distance > (0.5 if is_repeated else 2)
    if not is_repeated:  # an outlier is real, unless it is a round number with the wrong sign
        return is_only_negative and value % 100 == 0 and distance > 1
    if is_only_negative:
        return value <= -99 or distance > 0.25
    return value != 0 and distance > (1 if value < 0 else 5)  # zero is a closed shop
