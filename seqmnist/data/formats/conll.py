"""CoNLL-U and CoNLL columns: one word per line, and an empty line between sentences."""

import re
from typing import NamedTuple

import numpy as np

from seqmnist.data.formats import file_io
from seqmnist.data.formats.arrow import ArrowArray, pa, pc
from seqmnist.data.formats.file_io import Text
from seqmnist.data.formats.table import Table, make_arrow_table, normalize_name
from seqmnist.data.schema import column_aliases
from seqmnist.errors import InputError

_CONLLU_HEADER = "number form lemma upos xpos feats head deprel deps misc"
_CONLLU_WIDTH = 10
_CONLLU_ROW = re.compile(r"\d+([-.]\d+)?\t([^\t]*\t){8}")


class SentenceTable(NamedTuple):
    table: Table  # one row per word
    start_rows: list[int]  # of each sentence


class _SplitLines:
    """The fields of `lines`, which are split at tabs where `has_tabs`, and else at whitespace."""

    def __init__(self, lines: ArrowArray, has_tabs: np.ndarray) -> None:
        is_blank = np.asarray(pc.equal(lines, ""))
        if not has_tabs.any():
            lists = pc.utf8_split_whitespace(lines)
        elif (has_tabs | is_blank).all():
            lists = pc.split_pattern(lines, "\t")
        else:
            lists = pc.if_else(
                has_tabs, pc.split_pattern(lines, "\t"), pc.utf8_split_whitespace(lines)
            )
        self._fields = lists.values
        self._offsets = np.asarray(lists.offsets)
        self.widths = np.where(is_blank, 0, np.diff(self._offsets))

    def get_column(self, index: int, rows: np.ndarray) -> ArrowArray:
        """Return field `index` of the lines `rows`, which must have that many fields."""
        return pc.utf8_trim_whitespace(self._fields.take(self._offsets[rows] + index))

    def get_row(self, row: int) -> list[str]:
        return list(self._fields.slice(self._offsets[row], self.widths[row]).to_pylist())


def is_conllu(text: Text) -> bool:
    has_suffix = file_io.get_suffix(text.path) == ".conllu"
    return has_suffix or any(map(_CONLLU_ROW.match, text.head[:100]))


def read_conllu(text: Text) -> SentenceTable:
    """Read the words of `text`. Their numbers mark the sentences, and reveal a missing row."""
    lines = pc.utf8_trim_whitespace(text.lines.array)
    line_indices = np.flatnonzero(~_match_lines(lines, "^(#|$)"))
    lines = lines.take(line_indices)
    fields = _SplitLines(lines, _find_tabs(lines))
    is_valid = fields.widths == _CONLLU_WIDTH
    rows = np.flatnonzero(is_valid)
    ids = fields.get_column(0, rows)
    has_form = np.asarray(pc.not_equal(fields.get_column(1, rows), ""))
    is_valid[rows] = _match_lines(ids, r"^\d{1,9}([-.]\d+)?$") & has_form
    if not is_valid.all():
        row = is_valid.argmin()
        raise InputError(
            f"{text.path}, line {line_indices[row] + 1}: a CoNLL-U row is a number, a word and 8 "
            f"more fields, with tabs between them. This has {fields.widths[row]} fields."
        )

    # A range such as 23-24 and an empty node such as 8.1 are not words.
    rows = np.flatnonzero(pc.ascii_is_decimal(ids))
    table = _make_table(text, fields, rows, line_indices[rows], _CONLLU_HEADER.split())
    numbers = np.asarray(ids.take(rows).cast(pa.int64()))
    previous_numbers = np.r_[0, numbers[:-1]]
    if (is_unexpected := (numbers != 1) & (numbers != previous_numbers + 1)).any():
        index = int(is_unexpected.argmax())
        cause = f"word {numbers[index]} follows word {previous_numbers[index]}."
        raise table.make_error(index, cause)
    return SentenceTable(table, np.flatnonzero(numbers == 1).tolist())


def read_columns(text: Text) -> SentenceTable:
    """Read the words of `text`, skipping comments and -DOCSTART- lines."""
    lines = pc.utf8_trim_whitespace(text.lines.array)
    fields, width = _split_columns(lines)
    is_comment = np.asarray(pc.starts_with(lines, "#")) & (fields.widths != width)
    is_comment |= _match_lines(lines, r"^#\s+\S+\s+=(\s|$)")  # as wide as the rows, by chance
    is_boundary = (fields.widths == 0) | _match_lines(lines, r"^-DOCSTART-(\s|$)")
    rows = np.flatnonzero(~is_comment & ~is_boundary)
    if len(invalid_rows := rows[fields.widths[rows] != width]):
        row = invalid_rows[0]
        raise InputError(
            f"{text.path}, line {row + 1}: {fields.widths[row]} fields where the other rows have "
            f"{width}. Write a word and its tag on each line, and an empty line between sentences."
        )

    header = None
    if len(rows) and _is_header(fields.get_row(rows[0])):
        header = fields.get_row(rows[0])
        rows = rows[1:]
    table = _make_table(text, fields, rows, rows, header)
    sentence_ids = np.cumsum(is_boundary)[rows]
    return SentenceTable(table, np.flatnonzero(np.diff(sentence_ids, prepend=-1)).tolist())


def sample_rows(text: Text, line_count: int) -> tuple[list[list[str]], int]:
    """Return the fields of the first `line_count` lines, and the most frequent number of fields."""
    lines = pc.utf8_trim_whitespace(pa.array(text.head[:line_count], pa.string()))
    fields, width = _split_columns(lines)
    return list(map(fields.get_row, range(len(lines)))), width


def _split_columns(lines: ArrowArray) -> tuple[_SplitLines, int]:
    """Split at tabs if most `lines` have one. Also return the most frequent number of fields."""
    has_tabs = _find_tabs(lines)
    is_tab_separated = 2 * has_tabs.sum() > np.count_nonzero(pc.not_equal(lines, ""))
    fields = _SplitLines(lines, has_tabs & is_tab_separated)
    widths = fields.widths[(fields.widths > 0) & ~np.asarray(pc.starts_with(lines, "#"))]
    if not len(widths):
        return fields, 0
    return fields, int(widths[np.bincount(widths)[widths].argmax()])  # the first of any tie


def _find_tabs(lines: ArrowArray) -> np.ndarray:
    return np.asarray(pc.match_substring(lines, "\t"))


def _match_lines(lines: ArrowArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(lines, pattern))


def _is_header(fields: list[str]) -> bool:
    names = set(map(normalize_name, fields))
    return bool(names & set(column_aliases.WORD) and names & set(column_aliases.TAG))


def _make_table(
    text: Text,
    fields: _SplitLines,
    rows: np.ndarray,
    line_indices: np.ndarray,
    header: list[str] | None,
) -> Table:
    """Return the table of `rows` of `fields`, which are at `line_indices` of `text`."""
    if not len(rows):
        raise InputError(f"{text.path} holds no sentences.")
    columns = [fields.get_column(index, rows) for index in range(fields.widths[rows[0]])]
    data = make_arrow_table(columns)
    return Table(text.path, data, line_indices + 1, text.spec, header, text.notes)
