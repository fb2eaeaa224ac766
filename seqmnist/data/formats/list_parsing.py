"""Parsing fields that hold a list: a sentence's tokens, a series' values, an image's pixels."""

import ast
import itertools
import json
import re
import sys

import numpy as np

from seqmnist.data.formats.arrow import pa, pc
from seqmnist.data.formats.number_parsing import is_number
from seqmnist.data.formats.string_array import StringArray
from seqmnist.data.formats.table import Table, make_arrow_table

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")
_NULL_ITEMS = ("None", "nan", "<NA>")
_MIN_UNBRACKETED_LENGTH = 8  # fewer space-separated numbers may be one number, such as 1 250 000


def is_list(field: str) -> bool:
    return field.startswith("[") and field.endswith("]")


def is_number_list(field: str) -> bool:
    items = field[:400].replace(",", " ").strip("[]").split()[:_MIN_UNBRACKETED_LENGTH]
    is_long = len(items) == _MIN_UNBRACKETED_LENGTH or (is_list(field) and len(items) > 1)
    return is_long and all(is_number(item.strip("[]")) for item in items)


def parse_list(table: Table, row: int, field: str, null_text: str | None = None) -> list[str]:
    """Return the items of `field`: a JSON, Python or NumPy list, or space-separated tokens.

    If given, `null_text` replaces each unquoted null, None or NaN in a list.
    """
    if not is_list(field):
        return field.split()
    try:
        items = json.loads(field)
    except ValueError, RecursionError:
        items = _ITEM.findall(field[1:-1])  # NumPy writes no commas
        if "..." in items:
            raise table.make_error(
                row, "a list was cut short, at ..., when it was saved."
            ) from None
        is_nested = any(item.startswith(("[", "(", "{")) for item in items)
        is_null = [item in _NULL_ITEMS for item in items]
        try:
            items = [ast.literal_eval(item) if item[0] in "'\"" else item for item in items]
        except (ValueError, SyntaxError) as error:
            raise table.make_error(row, f"{field[:40]!r} is not a list of words.") from error
    else:
        if set(map(type, items)) <= {str, int}:  # the common case: nothing is null or nested
            return [text.strip() or text for text in map(str, items)]
        is_nested = any(isinstance(item, list | dict) for item in items)
        is_null = [item is None or item != item for item in items]
    if is_nested:
        raise table.make_error(
            row,
            f"{field[:40]!r} is a list of lists or of spans, which is not read. Give a flat list, "
            "with a tag for each word; or, for numbers, an .npz file.",
        )
    if null_text is not None:
        items = [null_text if null else item for item, null in zip(items, is_null, strict=True)]
    return [str(item).strip() or str(item) for item in items]


def parse_lists(table: Table, column: int, null_text: str | None = None) -> list[list[str]]:
    """Return `parse_list` of each field of `column`. Equal items share one string."""
    lists = table.data.column(column).chunk(0)
    has_flat_lists = lists.type in (pa.list_(pa.string()), pa.list_(pa.int64()))
    if not has_flat_lists or lists.null_count or lists.flatten().null_count:
        fields = enumerate(table.get_column(column))
        return [list(map(sys.intern, parse_list(table, *field, null_text))) for field in fields]
    codes, uniques = StringArray(lists.flatten().cast(pa.string())).factorize()
    items = np.array([item.strip() or item for item in uniques], object)[codes]
    offsets = (np.asarray(lists.offsets) - lists.offsets[0].as_py()).tolist()
    return [items[start:end].tolist() for start, end in itertools.pairwise(offsets)]


def expand_number_lists(table: Table) -> None:
    """Replace each column of number lists by a column per item, padding with empty fields."""
    for index, field in reversed(list(enumerate(table.get_row(0)))):
        if not is_number_list(field):
            continue
        fields = table.get_column(index)
        lists = (parse_list(table, row, field) for row, field in enumerate(fields))
        batches = itertools.batched(lists, 256, strict=False)
        rows = pa.chunked_array(pa.array(batch, pa.list_(pa.string())) for batch in batches)
        width = pc.max(pc.list_value_length(rows)).as_py()
        if width * len(table) > 100 * fields.array.nbytes:
            cause = "its lists differ too much in length. Save them as a .ts file."
            raise table.make_error(0, cause)
        rows = pc.list_slice(rows, 0, width, return_fixed_size_list=True).combine_chunks()
        columns = table.data.columns
        columns[index : index + 1] = [pc.list_element(rows, item) for item in range(width)]
        if table.header:
            names = [f"{table.header[index]} {item + 1}" for item in range(width)]
            table.header[index : index + 1] = names
        table.set_data(make_arrow_table(columns))
