"""Parsing a long delimited file with `pyarrow.csv`, given the layout of its first lines."""

import dataclasses
import itertools
import re
from collections.abc import Collection

import numpy as np

from seqmnist.data.formats.arrow import ArrowArray, pa, pc
from seqmnist.data.formats.file_io import Text
from seqmnist.data.formats.headers import read_number_header
from seqmnist.data.formats.ragged_rows import MAX_FOOTER_ROWS
from seqmnist.data.formats.table import Table, make_arrow_table

_MIN_PIXEL_COLUMNS = 64
_MIN_RELEASED_BYTES = 1 << 20
_RELEASE_INTERVAL = 3  # in blocks


def read_regular_csv(
    text: Text, layout: Table, number_header_names: Collection[str] | None
) -> Table | None:
    """Return `text` as a table, or None unless all of it fits `layout`, its parsed first lines.

    With `number_header_names`, a table of pixels loses its header and gets uint8 columns.
    """
    delimiter = layout.spec.delimiter or " "
    quote = layout.spec.quote or ""
    if text.spec.quote is None and not quote and b'"' in text.content:
        quote = '"'
    if delimiter == " " or not delimiter.isascii() or layout.spec.row_terminator:
        return None
    # In a table of tabs, only marks that enclose a whole field are quotes.
    parser_quote = "" if delimiter == "\t" else quote
    if parser_quote and not _matches_pattern(text, _make_grammar(delimiter, quote)):
        return None
    layout.spec = layout.spec.replace(quote=quote)
    pixels = None
    if number_header_names is not None and layout.width >= _MIN_PIXEL_COLUMNS:
        pixels = _read_pixels(text, layout, number_header_names, parser_quote)
    return pixels or _read_table(text, layout, [pa.string()] * layout.width, parser_quote)


def _read_pixels(
    text: Text, layout: Table, header_names: Collection[str], parser_quote: str
) -> Table | None:
    """Read the rows below the header, with uint8 columns where `layout` has only 0 to 255."""
    spec = layout.spec.replace(totals_row_count=0, na_values=())
    layout = dataclasses.replace(layout, spec=spec, notes=list(layout.notes))
    read_number_header(layout, header_names)
    layout.spec = layout.spec.replace(
        totals_row_count=text.spec.totals_row_count, na_values=text.spec.na_values
    )
    byte_fields = pa.array(map(str, range(256)))
    is_byte = [pc.all(pc.is_in(column, byte_fields)).as_py() for column in layout.data.columns]
    # A repeat of the header must fail to parse, and a leading zero must not be lost.
    names = set(itertools.compress(layout.header or [""] * layout.width, is_byte))
    if names <= set(byte_fields.to_pylist()) or _matches_pattern(text, r"[^\w.]0[\dxX]"):
        return None
    types = [pa.uint8() if flag else pa.string() for flag in is_byte]
    return _read_table(text, layout, types, parser_quote)


def _read_table(text: Text, layout: Table, types: list[object], parser_quote: str) -> Table | None:
    """Read the nonempty rows from the first line of `layout` on, as columns of `types`."""
    try:
        columns, line_numbers = _read_columns(text, layout, types, parser_quote)
    except pa.ArrowInvalid:  # a row of another width, or a field that is not a uint8
        return None
    table = Table(text.path, make_arrow_table(columns), line_numbers, layout.spec, layout.header)
    table.notes = layout.notes
    is_filled = np.zeros(len(table), bool)
    for column in columns:
        is_string = column.type == pa.string()
        is_filled |= np.asarray(pc.not_equal(column, "") if is_string else column.is_valid())
        if is_filled.all():
            return table
    row_count = int(is_filled.sum())
    table.keep_rows(slice(row_count) if is_filled[:row_count].all() else is_filled)
    last_rows = zip(*table.get_fields(range(row_count)[-MAX_FOOTER_ROWS:]), strict=True)
    return table if all(any(row[1:]) for row in last_rows) else None  # else it may have a footer


def _matches_pattern(text: Text, pattern: str) -> bool:
    return bool(pc.match_substring_regex(text.as_array(), pattern)[0].as_py())


def _make_grammar(delimiter: str, quote: str) -> str:
    """Return the pattern of a file with well-formed quotes, which pyarrow does not verify."""
    separators = re.escape(delimiter) + r"\n"
    quoted = f"{quote}(?:[^{quote}]|{quote * 2})*{quote}"
    field = f"(?:{quoted}| *(?:[^{quote} {separators}][^{separators}]*)?)"
    return f"^{field}(?:[{separators}]{field})*$"


def _read_columns(
    text: Text, layout: Table, types: list[object], parser_quote: str
) -> tuple[list[ArrowArray], np.ndarray]:
    """Return the stripped columns of `types`, with a row for each empty line; and line numbers."""
    from pyarrow import csv

    names = list(map(str, range(layout.width)))
    first_line = int(layout.line_numbers[0])
    block_size = min(max(1 << 20, layout.width << 12), 1 << 24)  # each chunk has 2 KB of overhead
    reader = csv.open_csv(
        pa.BufferReader(text.content),
        csv.ReadOptions(
            use_threads=False, block_size=block_size, skip_rows=first_line - 1, column_names=names
        ),
        csv.ParseOptions(
            delimiter=layout.spec.delimiter,
            quote_char=parser_quote or False,
            newlines_in_values=bool(parser_quote),
            ignore_empty_lines=False,
        ),
        csv.ConvertOptions(column_types=dict(zip(names, types, strict=True)), null_values=[""]),
    )
    chunks: list[list[ArrowArray]] = [[] for _ in names]
    line_counts = [np.array([first_line], np.int32)]
    for batch in reader:
        line_counts.append(np.ones(len(batch), np.int32))
        for column_chunks, fields in zip(chunks, batch.columns, strict=True):
            if fields.type != pa.uint8():
                if parser_quote and b"\n" in fields.buffers()[2].to_pybytes():
                    line_counts[-1] += np.asarray(pc.count_substring(fields, "\n"))
                    fields = pc.replace_substring_regex(fields, " *\n", " ")
                if layout.spec.quote and not parser_quote:
                    fields = unquote_fields(fields, layout.spec.quote)
                fields = pc.utf8_trim_whitespace(fields)
            column_chunks.append(fields)
        if len(line_counts) % _RELEASE_INTERVAL == 0:
            pa.default_memory_pool().release_unused()  # the parser's buffers between the chunks

    columns = []
    while chunks:
        columns.append(pa.concat_arrays(chunks.pop(0)))
        if columns[-1].nbytes > _MIN_RELEASED_BYTES or not chunks:
            pa.default_memory_pool().release_unused()  # the chunks of that column
    return columns, np.concatenate(line_counts)[:-1].cumsum(dtype=np.int32)


def unquote_fields(fields: ArrowArray, quote: str) -> ArrowArray:
    """Return `fields` without the marks `quote` that enclose a whole field."""
    fields = pc.utf8_trim_whitespace(fields)
    is_quoted = pc.match_substring_regex(fields, f"^{quote}([^{quote}]|{quote * 2})*{quote}$")
    contents = pc.replace_substring(pc.utf8_slice_codeunits(fields, 1, -1), quote * 2, quote)
    return pc.if_else(is_quoted, contents, fields)
