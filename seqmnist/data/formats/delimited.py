"""Parsing delimited text, and inferring its delimiter and quotation mark.

The layout is inferred from the first lines. `regular_csv` then parses a long file whose rows all
have that layout. Any other file is split here, with the line number of each irregular row.
"""

import contextlib
import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from seqmnist.data.formats.arrow import ArrowArray, pa, pc
from seqmnist.data.formats.file_io import Text
from seqmnist.data.formats.number_parsing import is_number
from seqmnist.data.formats.ragged_rows import RowBatch, batch_rows, build_table
from seqmnist.data.formats.regular_csv import read_regular_csv, unquote_fields
from seqmnist.data.formats.string_array import StringArray
from seqmnist.data.formats.table import Table
from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.errors import InputError

_DELIMITERS = "\t;|,"  # by priority, because commas also occur within text and numbers
_SAMPLE_LINE_COUNT = 200
_BATCH_BYTES = 1 << 20
_MAX_SPLIT_BYTES = 1 << 16  # a shorter file gains nothing from pyarrow.csv
_EXCEL_HINT = re.compile(r'"?sep=."?')  # in the first line
# Text whose punctuation is not a delimiter: quoted fields, and HTML character references.
_OPAQUE_TEXT = re.compile(
    r'(?<![^\s,;|])"(?:[^"]|"")*"(?![^\s,;|])'
    r"|(?<![^\n\t,;|])'(?:[^'\n]|'')*'(?![^\n\t,;|])"
    r"|&(?:quot|amp|lt|gt|apos|nbsp|#\d+);"
)
_R_TABLE_LINE = re.compile(r'"[^"]*"( ("(?:[^"\\]|\\.)*+"|[\w.+-]+))++')
_LIBSVM_LINE = re.compile(r"\S+( \d+:[-+.\de]+){2,} *")
csv.field_size_limit(2**31 - 1)


def parse_delimited(
    text: Text, spaced: bool, number_header_names: Collection[str] | None = None
) -> Table:
    """Parse `text`, inferring what `text.spec` leaves unset. `spaced` allows a space delimiter.

    With `number_header_names`, the header of a table of pixels may already be removed.
    """
    if len(text.content) > _MAX_SPLIT_BYTES and not text.spec.footer_row_count:
        head = "\n".join(text.head[:_SAMPLE_LINE_COUNT] + [""]).encode()
        head_spec = text.spec.replace(footer_row_count=0)
        # The second prefix ends before a quoted field that continues past the first.
        for prefix in (head, head[: head.rfind(b"\n", 0, head.replace(b'""', b"  ").rfind(b'"'))]):
            with contextlib.suppress(InputError):  # the whole file determines the error
                layout = _split_table(Text(text.path, prefix, head_spec), spaced)
                if table := read_regular_csv(text, layout, number_header_names):
                    return table
                break
    return _split_table(text, spaced)


def _split_table(text: Text, spaced: bool) -> Table:
    lines = text.lines
    if lines and _EXCEL_HINT.fullmatch(lines[0]):
        lines = StringArray(pa.concat_arrays([pa.array([""]), lines.array[1:]]))
    sample = list(itertools.islice(filter(str.strip, lines), _SAMPLE_LINE_COUNT))
    if not sample:
        raise InputError(f"{text.path} is empty.")
    if spaced and _LIBSVM_LINE.fullmatch(sample[-1]):
        raise InputError(f"{text.path} is a LIBSVM file, which is not read. Save it as CSV.")
    terminator = text.spec.row_terminator
    if terminator is None:
        terminated_count = sum(line.count(";") == 1 and line.rstrip()[-1] == ";" for line in sample)
        is_terminated = 2 * terminated_count > len(sample) and text.spec.delimiter != ";"
        terminator = ";" if is_terminated else ""
    if terminator:
        lines = StringArray(pc.replace_substring_regex(lines.array, r";\s*$", ""))
        sample = [line.rstrip().removesuffix(";") for line in sample]
    delimiter = text.spec.delimiter
    if delimiter is None:
        delimiter = _infer_delimiter(text, sample, spaced)
    errors = []
    for quote in _list_quotes(lines, delimiter) if text.spec.quote is None else [text.spec.quote]:
        spec = text.spec.replace(delimiter=delimiter, quote=quote, row_terminator=terminator)
        try:
            return build_table(text.path, _split_fields(text.path, lines, spec), spec, text.notes)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _infer_delimiter(text: Text, sample: list[str], spaced: bool) -> str:
    """Return the delimiter that gives the most lines of `sample` one width, or "" if none does."""
    lines = _OPAQUE_TEXT.sub("q", "\n".join(sample)).split("\n")
    matches = {delimiter: _find_regular_lines(lines, delimiter) for delimiter in _DELIMITERS}
    tab_line_count = sum("\t" in line for line in sample)
    if 2 * len(matches["\t"]) >= len(lines) or tab_line_count > 0.9 * len(sample):
        return "\t"
    tokens = lines[-1].split() if spaced else []
    is_numeric = sum(map(is_number, tokens)) >= max(2, len(tokens) - 2)
    is_numeric &= all(is_number(token) for token in tokens if re.search("[,;|]", token))
    has_list = len(matches[","]) == len(lines) and is_numeric and _is_labeled_list(lines[0], tokens)
    if is_r_table(sample) or (is_numeric and not has_list):
        return " "
    if spaced and "," not in lines[0] and len(lines) > 2 and all(map(is_number, lines[1:])):
        return ""  # one column, with decimal commas
    best_count = max(map(len, matches.values()))
    if best_count < 0.3 * len(lines):
        return " " if len(tokens) > 1 and any(map(is_number, tokens)) else ""
    delimiter = next(key for key, indices in matches.items() if len(indices) >= 0.8 * best_count)
    if delimiter == "," or len(lines) < 3 or not matches[","] >= matches[delimiter]:
        return delimiter
    # Commas fit every line that the delimiter fits, so one of the two is part of the fields.
    body = [lines[index] for index in matches[delimiter]]
    fields = [field.strip() for line in body for field in line.split(delimiter) if "," in field]
    if 2 * sum(map(is_number, fields)) > len(fields):
        return delimiter  # decimal commas
    is_punctuation = {key: all(f"{key} " in line for line in body) for key in (",", delimiter)}
    if is_punctuation[","] != is_punctuation[delimiter]:
        return delimiter if is_punctuation[","] else ","
    if matches[","] > matches[delimiter]:
        return ","  # only commas fit the header
    raise InputError(f"{text.path}: the delimiter could be {delimiter!r} or ','. Give --delimiter.")


def _find_regular_lines(lines: list[str], delimiter: str) -> set[int]:
    """Return the indices of the `lines` with the most common nonzero count of `delimiter`."""
    counts = [line.count(delimiter) for line in lines]
    modal_counts = [count for count, _ in Counter(filter(None, counts)).most_common(1)]
    return {index for index, count in enumerate(counts) if count in modal_counts}


def _is_labeled_list(first_line: str, tokens: list[str]) -> bool:
    """Return whether a line such as "3,0 0 12 ..." begins with a label, not with the number 3,0.

    It does if `first_line` is a header such as label,pixels, or if `tokens` form a square image.
    """
    side = math.isqrt(len(tokens))
    has_comma = ["," in token for token in tokens]
    is_image = side >= 16 and side**2 == len(tokens) and has_comma[0] and not any(has_comma[1:])
    return is_image or 2 * len(first_line.split()) < len(tokens)


def is_r_table(sample: list[str]) -> bool:
    """Return whether the lines are as R's write.table saves text: quoted and space-delimited."""
    return bool(sample) and all(map(_R_TABLE_LINE.fullmatch, sample[:2] + sample[-1:]))


def _count_matches(lines: StringArray, pattern: str) -> int:
    return int(pc.sum(pc.match_substring_regex(lines.array, pattern)).as_py())


def _list_quotes(lines: StringArray, delimiter: str) -> list[str]:
    """Return the quotation marks to try, in order. The first that parses all `lines` is used."""
    double_count = _count_matches(lines, '"')
    double_quote = '"' if double_count else ""
    escaped = re.escape(delimiter)
    pattern = f"(^|{escaped})'([^']|'')*'({escaped}|$)"
    single_count = _count_matches(lines, pattern) if delimiter.strip(" ") else 0
    if single_count > max(double_count, len(lines) / 2):
        return ["'", double_quote]
    return [double_quote, "'"] if single_count else [double_quote]


def _split_fields(path: Path, lines: StringArray, spec: TableSpec) -> Iterator[RowBatch]:
    """Split `lines` into fields."""
    delimiter = spec.delimiter or "\n"
    quote = spec.quote
    if quote and delimiter != "\n" and not (delimiter == "\t" and _has_one_width(lines.array)):
        yield from batch_rows(_read_quoted_rows(path, lines, delimiter, quote))
        return
    batch_size = max(1024, _BATCH_BYTES * len(lines) // lines.array.nbytes)
    for start in range(0, len(lines), batch_size):
        batch = lines.array.slice(start, batch_size)
        if delimiter == " ":
            rows = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(batch))
        else:
            rows = pc.split_pattern(batch, delimiter)
        if quote:
            rows = pa.ListArray.from_arrays(rows.offsets, unquote_fields(rows.values, quote))
        yield rows, np.arange(len(rows)) + start + 1


def _has_one_width(lines: ArrowArray) -> bool:
    """Return whether the tabs alone form a table. A lone quotation mark is then a character."""
    is_filled = pc.not_equal(pc.utf8_trim_whitespace(lines), "")
    tab_counts = np.asarray(pc.count_substring(lines, "\t").filter(is_filled))
    return len(np.unique(np.trim_zeros(tab_counts, "f"))) == 1


def _read_quoted_rows(
    path: Path, lines: StringArray, delimiter: str, quote: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its fields. A line break in a field is a space."""
    reader = csv.reader(
        (line.rstrip(" ") + "\n" for line in lines),
        delimiter=delimiter,
        quotechar=quote,
        escapechar="\\" if delimiter == " " else None,  # as in R's write.table
        skipinitialspace=True,
        strict=True,
    )
    line_number = 1
    try:
        for fields in reader:
            if reader.line_num > line_number:
                fields = [field.replace("\n", " ") for field in fields]
            yield line_number, fields
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line_number}: a quote is not closed where it should be ({error}). "
            "Double each quotation mark within a quoted field, or give --quote."
        ) from error


def parse_single_column(text: Text) -> list[str]:
    """Return the fields of a one-column table. Only marks that enclose a whole row are quotes."""
    lines = text.lines[1:] if text.lines and _EXCEL_HINT.fullmatch(text.lines[0]) else text.lines
    content = "\n".join(lines).rstrip()
    if not content or text.spec.quote == "":
        return content.split("\n") if content else []
    if content[-1] in ",;\t" and all(line.endswith(content[-1]) for line in lines if line):
        content = re.sub(r"(?m).$", "", content)  # a spreadsheet's empty second column
    quote = text.spec.quote or '"'
    rows = re.finditer(f"(?m)^(?:{quote}((?:[^{quote}]|{quote * 2})*+){quote}$|.*)", content)
    return [
        row[0] if row[1] is None else row[1].replace(quote * 2, quote).replace("\n", " ")
        for row in rows
    ]
