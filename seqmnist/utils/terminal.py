"""Terminal output: escaping, encoding, shell quoting and column alignment."""

import codecs
import contextlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

_CONTROL_CHARACTER = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_ASCII_FALLBACKS = str.maketrans("▁▂▃▄▅▆▇█…→×±", "_.:-=+*#~>x~")
_ERROR_HANDLER_NAME = "seqmnist_ascii_fallback"
_MIN_TERMINAL_WIDTH = 100


def escape_control_characters(text: str) -> str:
    """Escape control characters, which could move the cursor, except newlines and tabs."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_to_single_line(text: str) -> str:
    """Escape all control characters, including newlines and tabs."""
    return escape_control_characters(text).replace("\n", "\\n").replace("\t", "\\t")


def print_progress(line: str) -> None:
    """Print a progress line to stderr. A closed pipe is ignored, so that training continues."""
    with contextlib.suppress(OSError):
        print(escape_to_single_line(line), file=sys.stderr, flush=True)


def configure_output_encoding() -> None:
    """Encode redirected stdout and stderr as UTF-8, and replace unencodable characters."""
    codecs.register_error(_ERROR_HANDLER_NAME, _replace_with_ascii)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            keep_encoding = stream.isatty() or "PYTHONIOENCODING" in os.environ
            encoding = None if keep_encoding else "utf-8"
            stream.reconfigure(encoding=encoding, errors=_ERROR_HANDLER_NAME)


def _replace_with_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    replacement = error.object[error.start : error.end].translate(_ASCII_FALLBACKS)
    return replacement.encode("ascii", "backslashreplace").decode(), error.end


def quote_for_shell(path: object) -> str:
    """Quote `path` for this platform's shell. cmd.exe supports only double quotes."""
    if sys.platform != "win32":
        return shlex.quote(str(path))
    return str(path) if re.fullmatch(r"[\w.:/\\-]+", str(path)) else f'"{path}"'


def get_terminal_width() -> int:
    return max(_MIN_TERMINAL_WIDTH, shutil.get_terminal_size((_MIN_TERMINAL_WIDTH, 24)).columns)


def format_columns(
    rows: Sequence[Sequence[str]], right: Sequence[int] = (), gap: int = 2
) -> list[str]:
    """Return `rows` as aligned lines.

    `right` has the indices of the right-aligned columns. `gap` is the spacing between columns.
    """
    escaped_rows = [[escape_to_single_line(field) for field in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*escaped_rows, strict=True)]

    def pad_field(field: str, column_index: int) -> str:
        padding = " " * (widths[column_index] - cell_len(field))
        return padding + field if column_index in right else field + padding

    separator = " " * gap
    return [
        separator.join(pad_field(field, index) for index, field in enumerate(row)).rstrip()
        for row in escaped_rows
    ]


def truncate_left(text: str, width: int) -> str:
    """Truncate `text` to `width` columns from the left, since names differ at their ends."""
    text = escape_to_single_line(text)
    if cell_len(text) <= width:
        return text
    return "…" + set_cell_size(text[::-1], width - 1).rstrip()[::-1]
