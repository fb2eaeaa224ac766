"""Building a table from rows of unequal width, without its title, footer and empty rows."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from seqmnist.data.formats.arrow import ArrowArray, pa, pc
from seqmnist.data.formats.number_parsing import is_number
from seqmnist.data.formats.table import Table, make_arrow_table
from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.errors import InputError

_MAX_TITLE_ROWS = 30
MAX_FOOTER_ROWS = 10
type RowBatch = tuple[ArrowArray, np.ndarray]  # a list of fields per row, and the line numbers


def batch_rows(numbered_rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[RowBatch]:
    """Convert (line number, fields) pairs to Arrow batches."""
    for batch in itertools.batched(numbered_rows, 2048, strict=False):
        line_numbers, rows = zip(*batch, strict=True)
        yield pa.array(rows, pa.list_(pa.string())), np.array(line_numbers, np.int32)


def build_table(
    path: Path, batches: Iterable[RowBatch], spec: TableSpec, notes: list[str]
) -> Table:
    """Return the table in `batches`. Raise an `InputError` if its rows differ in width."""
    chunks, line_numbers, widths, used_widths = _drop_empty_rows(path, batches)
    table = Table(path, None, line_numbers, spec, notes=list(notes))
    rows = pa.chunked_array(chunks)
    footer_count = spec.footer_row_count
    if footer_count is None:
        footer_count = _count_footer_rows(rows, line_numbers)
    if footer_count:
        table.notes.append(f"from line {line_numbers[-footer_count]} on, remarks were not read")
    end = len(rows) - footer_count
    if (used_widths < widths)[:end].sum() > end // 2:  # rows end in empty fields
        widths = np.minimum(widths, used_widths[:end].max())
    width_counts = np.bincount(widths[:end])
    width = int(widths[:end][width_counts[widths[:end]] == width_counts.max()][-1])
    start = spec.title_row_count
    if start is None:
        top_rows = rows[: min(_MAX_TITLE_ROWS, end - 1)].to_pylist()
        top_rows = [row[:row_width] for row, row_width in zip(top_rows, widths, strict=False)]
        start = _count_title_rows(top_rows, line_numbers, width)
    if start:
        span = f"lines {line_numbers[0]} to {line_numbers[start - 1]} were"
        span = span if start > 1 else f"line {line_numbers[0]} was"
        table.notes.append(f"{span} read as a title")
    if widths[start] == width - 1 and _has_row_names(rows[start:end]):
        header = pa.array([["", *rows[start].as_py()]], rows.type)
        rows = pa.chunked_array([*rows[:start].chunks, header, *rows[start + 1 :].chunks])
        widths[start] = width
    if (is_ragged := widths[start:end] != width).any():
        row = start + int(is_ragged.argmax())
        actual = f"{widths[row]} fields"
        actual = actual if widths[row] > 1 else f"only {rows[row].as_py()[0][:40]!r},"
        remedy = " Quote any field that contains the delimiter." * int(widths[row] > width)
        remedy += " See --delimiter and --quote." if spec.delimiter else ""
        raise table.make_error(row, f"{actual} where the other rows have {width}.{remedy}")
    chunks = rows[start:end].chunks
    del rows  # so that each chunk is freed once it is transposed
    table.data = make_arrow_table(_transpose(chunks, width))
    table.line_numbers = line_numbers[start:end]
    table.spec = spec.replace(title_row_count=start, footer_row_count=footer_count)
    return table


def _drop_empty_rows(
    path: Path, batches: Iterable[RowBatch]
) -> tuple[list[ArrowArray], np.ndarray, np.ndarray, np.ndarray]:
    """Strip all fields, and return the nonempty rows in chunks, with three values for each row.

    The values are its line number, its width, and its width up to the last nonempty field.
    """
    chunks = []
    statistics = []
    for rows, line_numbers in batches:
        fields = pc.utf8_trim_whitespace(rows.values)
        offsets = np.asarray(rows.offsets)
        filled_ends = np.r_[0, np.flatnonzero(np.asarray(pc.binary_length(fields))) + 1]
        last_ends = filled_ends[np.searchsorted(filled_ends, offsets[1:], "right") - 1]
        used_widths = last_ends - offsets[:-1]
        is_filled = used_widths > 0
        rows = pa.ListArray.from_arrays(rows.offsets, fields)
        chunks.append(rows if is_filled.all() else rows.filter(is_filled))
        values = np.array([line_numbers, np.diff(offsets), used_widths], np.int32)
        statistics.append(values[:, is_filled])
    if not any(map(len, chunks)):
        raise InputError(f"{path} is empty.")
    line_numbers, widths, used_widths = np.concatenate(statistics, axis=1)
    return chunks, line_numbers.copy(), widths, used_widths


def _transpose(chunks: list[ArrowArray], width: int) -> list[ArrowArray]:
    """Return the first `width` columns of the rows in `chunks`, emptying that list."""
    columns: list[list[ArrowArray]] = [[] for _ in range(width)]
    while chunks:
        rows = chunks.pop(0)
        fields = rows.values
        starts = np.asarray(rows.offsets)[:-1]
        for index, column in enumerate(columns):
            column.append(fields.take(starts + index))
    return [pa.concat_arrays(columns.pop()) for _ in range(width)][::-1]


def _count_footer_rows(rows: ArrowArray, line_numbers: np.ndarray) -> int:
    """Count the remarks, such as "Source: ...", that follow the table after an empty line."""
    if len(rows) < 4 or len(rows[len(rows) // 2]) == 1:
        return 0
    for count in range(1, min(MAX_FOOTER_ROWS, len(rows) - 3) + 1):
        first_field, *other_fields = rows[-count].as_py()
        if any(other_fields) or " " not in first_field or is_number(first_field):
            break
        if line_numbers[-count] > line_numbers[-count - 1] + 1:
            return count
    return 0


def _count_title_rows(top_rows: list[list[str]], line_numbers: np.ndarray, width: int) -> int:
    """Count the first `top_rows` that precede a table of `width` columns."""
    filled_counts = [sum(map(bool, fields)) for fields in top_rows]
    for row, fields in enumerate(top_rows):
        is_comment = fields[0].startswith(("#", "//")) and len(fields) != width
        is_short = filled_counts[row] <= max(1, min(4, width // 3))
        # An export's metadata, such as "Rate, 50 Hz", ends at an empty line.
        is_metadata = any(
            line_numbers[later] > line_numbers[later - 1] + 1
            and max(filled_counts[:later]) < min(filled_counts[later], width)
            for later in range(row + 1, len(top_rows))
        )
        is_data = width == 1 or not fields[0] or is_number(fields[0])
        if is_data or not (is_comment or is_short or is_metadata):
            return row
    return len(top_rows)


def _has_row_names(rows: ArrowArray) -> bool:
    """Return whether `rows` are as R writes them: with row names, which have no header field."""
    header = rows[0].as_py()
    name_count = pc.count_distinct(pc.list_element(rows[1:], 0)).as_py()
    return len(header) > 1 and name_count == len(rows) - 1 > 1 and not any(map(is_number, header))
