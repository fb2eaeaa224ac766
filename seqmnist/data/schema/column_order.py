"""Sorting numbered columns that were shuffled, or sorted as strings."""

import re

import numpy as np

from seqmnist.data.schema.table_schema import TableSchema

_CHANNEL_INDICES = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
type _Words = tuple[str, ...]
type _SortKey = tuple[int, ...]


def sort_pixel_columns(schema: TableSchema, columns: list[int]) -> list[int]:
    """Sort `columns` that are named like pixel0, 1x1, x0_y0, or r0, g0, b0."""
    words, numbers = _split_names(schema, columns)
    has_one_number = len(set(words)) == 1 and all(len(entry) == 1 for entry in numbers)
    if schema.context.has_format_1_reference and not has_one_number:
        return columns  # such a model was trained on the file's order
    channels = [tuple(_CHANNEL_INDICES[w] for w in name if w in _CHANNEL_INDICES) for name in words]
    if len(set(channels)) == 3:
        words = [tuple(word for word in name if word not in _CHANNEL_INDICES) for name in words]
    if words and words[0][-2:] == ("x", "y"):
        numbers = [coordinates[::-1] for coordinates in numbers]  # y is the row
    keys = [position + channel for position, channel in zip(numbers, channels, strict=True)]
    return _sort_by_keys(columns, keys) if _are_numbered(words, keys) else columns


def sort_step_columns(schema: TableSchema, columns: list[int]) -> list[int]:
    """Sort `columns` that are named like t1, t2. Descending ones, such as lags, stay so."""
    words, keys = _split_names(schema, columns)
    if not _are_numbered(words, keys) or len(keys[0]) > 1:  # several numbers: a date or a fraction
        return columns
    is_uniform = np.ptp(np.diff(sorted(keys), axis=0)) == 0
    is_descending = keys == sorted(keys, reverse=True)
    return _sort_by_keys(columns, keys) if is_uniform and not is_descending else columns


def _split_names(schema: TableSchema, columns: list[int]) -> tuple[list[_Words], list[_SortKey]]:
    """Return the words and the numbers in each column's reference name, or else its own name."""
    names = [schema.reference_names.get(c, schema.table.names[c]).casefold() for c in columns]
    words = [tuple(re.findall(r"[^\W\d_]+", name)) for name in names]
    return words, [tuple(map(int, re.findall(r"\d{1,9}", name))) for name in names]


def _are_numbered(words: list[_Words], keys: list[_SortKey]) -> bool:
    """Return whether the names differ in their `keys` and not in their `words`."""
    return len(set(words)) == len(set(map(len, keys))) == 1 and len(set(keys)) == len(keys) > 1


def _sort_by_keys(columns: list[int], keys: list[_SortKey]) -> list[int]:
    return [column for _, column in sorted(zip(keys, columns, strict=True))]
