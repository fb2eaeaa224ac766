"""Parsing JSON and JSON Lines into a table."""

import json
import re
from typing import Any

from seqmnist.data.formats.arrow import pa
from seqmnist.data.formats.columnar import read_arrow_table
from seqmnist.data.formats.datetime_parsing import is_date
from seqmnist.data.formats.file_io import Text
from seqmnist.data.formats.ragged_rows import batch_rows, build_table
from seqmnist.data.formats.table import Table, format_value
from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.errors import InputError


def parse_json(text: Text) -> Table:
    """Parse a row on each line, or one document in a layout that `_extract_rows` accepts."""
    spec = text.spec.replace(delimiter=None, quote=None)
    if table := _read_uniform_lines(text, spec):
        return table
    lines = {number: line for number, line in enumerate(text.lines, 1) if line.strip()}
    if len(lines) > 1 and re.fullmatch(r"\s*(\{.*\}|\[.*\])\s*", next(iter(lines.values()))):
        rows = {number: _load_json(text, line, number) for number, line in lines.items()}
    else:
        document = _load_json(text, "\n".join(text.lines), 1) if lines else []
        rows = dict(enumerate(_extract_rows(document), 1))
        spec = spec.replace(encoding=None)  # errors then give row numbers, not line numbers
    if all(isinstance(row, list) for row in rows.values()):
        numbered_rows = ((number, list(map(format_value, row))) for number, row in rows.items())
        return build_table(text.path, batch_rows(numbered_rows), spec, text.notes)
    if all(isinstance(row, str) for row in rows.values()):
        rows = {number: {"text": row} for number, row in rows.items()}
    for number, row in rows.items():
        if not isinstance(row, dict) or not row:
            location = f"{text.path}, {'line' if spec.encoding else 'row'} {number}"
            raise InputError(
                f'{location}: expected an object, such as {{"text": ..., "label": ...}}.'
            )
    objects = list(rows.values())
    _flatten_nested_objects(objects)
    header = list(dict.fromkeys(name for row in objects for name in row))
    if not 0 < len(header) <= 10 * max(map(len, objects)) + 100:
        raise InputError(f"{text.path} is not a table: its objects do not share their keys.")
    fields = (map(format_value, map(row.get, header)) for row in objects)
    return Table.from_rows(text.path, fields, rows, spec, header=header, notes=text.notes)


def _read_uniform_lines(text: Text, spec: TableSpec) -> Table | None:
    """Parse with `pyarrow.json`, if each line has the first one's keys and types. Else None.

    The types are strings, integers and lists of either, which Arrow stores as they are written.
    """
    from pyarrow import json as arrow_json

    if len(text.head) < 2:
        return None
    try:
        schema = pa.schema(pa.infer_type([json.loads(text.head[0])]))
        scalar_types = {getattr(type_, "value_type", type_) for type_ in schema.types}
        if not schema or scalar_types - {pa.string(), pa.int64()}:
            return None
        data = arrow_json.read_json(
            pa.BufferReader(text.content),
            arrow_json.ReadOptions(use_threads=False),
            arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        data.validate(full=True)  # JSON can hold a lone surrogate
    except ValueError, TypeError, OverflowError, RecursionError, pa.ArrowException:
        return None
    has_empty_row = all(column.null_count for column in data.columns)
    if has_empty_row or len(data) != text.content.rstrip().count(b"\n") + 1:
        return None
    table = read_arrow_table(text.path, data, spec)
    table.notes = text.notes
    return table


def _flatten_nested_objects(rows: list[dict[str, Any]]) -> None:
    """Replace {"data": {"text": ...}} by {"data.text": ...}, if all `rows` have those keys."""
    for name, nested in list(rows[0].items()):
        if isinstance(nested, dict) and all(
            isinstance(row.get(name), dict) and row[name].keys() == nested.keys() for row in rows
        ):
            for row in rows:
                row |= {f"{name}.{key}": value for key, value in row.pop(name).items()}


def _load_json(text: Text, content: str, first_line_number: int) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        line_number = first_line_number + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise InputError(f"{text.path}, line {line_number}: not valid JSON ({cause}).") from error


def _extract_rows(document: Any) -> list[Any]:
    """Return the rows of an array, of an object that wraps one, or of an object of columns or rows.

    Row keys become an unnamed first column, as when pandas writes CSV.
    """
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = list(map(str, document["columns"]))
        rows = [row for row in document["data"] if isinstance(row, list)]
        if {len(row) for row in rows} == {len(names)}:
            objects = [dict(zip(names, row, strict=True)) for row in rows]
            if isinstance(index := document.get("index"), list) and len(index) == len(rows):
                return [{"": key} | row for key, row in zip(index, objects, strict=True)]
            return objects
    wrapped = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    wrapped = wrapped or list(filter(_is_object_of_objects, values))
    if len(wrapped) == 1:
        return _extract_rows(wrapped[0])
    if _is_object_of_objects(document):
        inner_keys = dict.fromkeys(key for value in values for key in value)
        if _is_keyed_by_row(document, inner_keys) or len(inner_keys) > 2 * max(map(len, values)):
            return [{"": key} | row for key, row in document.items()]
        return [
            {"": key} | {name: v.get(key) for name, v in document.items()} for key in inner_keys
        ]
    if all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]


def _is_object_of_objects(value: Any) -> bool:
    return isinstance(value, dict) and set(map(type, value.values())) == {dict}


def _is_keyed_by_row(outer: dict[str, Any], inner: dict[str, Any]) -> bool:
    """Return whether the `outer` keys are the row keys: numbers or dates, or else more numerous."""
    is_index = [all(key.isdecimal() or is_date(key) for key in keys) for keys in (outer, inner)]
    return is_index == [True, False] if any(is_index) else len(outer) > len(inner)
