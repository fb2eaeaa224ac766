"""Opening a table in any supported format."""

import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from seqmnist.data.formats import file_io
from seqmnist.data.formats.arrow import pa
from seqmnist.data.formats.columnar import convert_data_frame, read_arrow_table, read_parquet
from seqmnist.data.formats.delimited import parse_delimited
from seqmnist.data.formats.file_io import Text
from seqmnist.data.formats.headers import read_number_header
from seqmnist.data.formats.json_tables import parse_json
from seqmnist.data.formats.list_parsing import expand_number_lists
from seqmnist.data.formats.table import Table
from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.data.formats.workbooks import read_workbook
from seqmnist.errors import InputError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES, *_WORKBOOK_SUFFIXES, *_PARQUET_SUFFIXES)
_ARFF_ATTRIBUTE = re.compile(r"""\s*@attribute\s+('[^']*'|"[^"]*"|\S+)\s+(\w*)""", re.IGNORECASE)


def open_table(source: Any, spec: TableSpec, is_numeric: bool = False) -> Table | Text:
    """Read `source`, a path or a DataFrame. Text that declares no format is returned as `Text`."""
    binary_spec = spec.replace(encoding=None, delimiter=None, quote=None)
    if not isinstance(source, Path):
        return read_arrow_table(Path("DataFrame"), convert_data_frame(source), binary_spec)
    suffix = file_io.get_suffix(source)
    if suffix in _WORKBOOK_SUFFIXES:
        return read_workbook(source, binary_spec)
    if suffix in _PARQUET_SUFFIXES:
        return read_parquet(source, binary_spec)
    text = file_io.read_text(source, spec, is_numeric)
    prefix = "".join(line.strip()[:20] for line in text.head[:5])
    if suffix in _JSON_SUFFIXES or re.match(r'\[?\{ ?"', prefix):
        return parse_json(text)
    return _parse_arff(text) if suffix == ".arff" else text


def read_number_table(source: Any, spec: TableSpec, known_names: Collection[str]) -> Table:
    """Read a mostly numeric table. A first row with one of `known_names` is its header."""
    table = open_table(source, spec, is_numeric=True)
    if isinstance(table, Text):
        table = parse_delimited(table, spaced=True, number_header_names=known_names)
    read_number_header(table, known_names)
    expand_number_lists(table)
    pa.default_memory_pool().release_unused()  # returns the file's content to the system
    return table


def _parse_arff(text: Text) -> Table:
    """Parse Weka's format: an @attribute line per column, and CSV after a line @data."""
    lines = [line.strip().lower() for line in text.lines]
    start = lines.index("@data") + 1 if "@data" in lines else 0
    attributes = [match for line in text.lines[:start] if (match := _ARFF_ATTRIBUTE.match(line))]
    if not attributes:
        raise InputError(f"{text.path} has no lines @attribute and @data, as an ARFF file must.")
    is_sparse = any(line.startswith("{") for line in lines[start:])
    if is_sparse or any(match[2].lower() in ("relational", "string") for match in attributes):
        raise InputError(
            f"{text.path}: only ARFF files of plain numbers and classes are read. Use the "
            "dataset's .ts file, or save it as CSV."
        )
    content = "\n".join(
        "" if index < start or line.startswith("%") else line.replace("'", '"')
        for index, line in enumerate(text.lines)
    )
    table = parse_delimited(dataclasses.replace(text, content=content.encode()), spaced=True)
    if table.width != len(attributes):
        raise table.make_error(0, f"{table.width} fields for {len(attributes)} attributes.")
    table.header = [match[1].strip("'\"") for match in attributes]
    return table
