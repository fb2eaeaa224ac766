"""Reading bytes and lines of text from a file, which may be gzipped."""

import codecs
import contextlib
import functools
import gzip
import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqmnist.data.formats.arrow import ArrowArray, pa, pc
from seqmnist.data.formats.string_array import StringArray
from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.data.records import Records
from seqmnist.errors import InputError

MAX_BYTES = 2 << 30  # in a file, once decompressed
MAX_LINE_LENGTH = 200_000_000  # characters; some corpora are a single line
STDIN = Path("-")
_UNMEASURED_GZIP_BYTES = 128 << 20  # a larger gzip file is measured before it is loaded
_CHUNK_CHARACTERS = 1 << 18
_HEAD_LINE_COUNT = 2000
# Without this list, chardet takes short Windows-1252 files for rare legacy encodings.
_ENCODINGS = [
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp1251",
    "gb18030", "big5hkscs", "cp932", "cp949", "cp1253", "cp1254", "cp1256", "euc_jis_2004",
]  # fmt: skip
# A table of numbers has too few letters to tell these from Windows-1252, whose £ they misread.
_PROSE_ENCODINGS = ["cp1250", "iso8859-2", "koi8-r"]
UNSUPPORTED_FORMATS = {
    ".7z": "an archive", ".bz2": "an archive", ".rar": "an archive", ".tar": "an archive",
    ".tgz": "an archive", ".xz": "an archive", ".zip": "an archive",
    ".arrow": "an Arrow file", ".feather": "an Arrow file", ".db": "a database",
    ".sqlite": "a database", ".doc": "a Word document", ".docx": "a Word document",
    ".dta": "a Stata file", ".edf": "an EDF recording", ".h5": "an HDF5 file",
    ".hdf5": "an HDF5 file", ".heic": "a HEIC image", ".heif": "a HEIC image",
    ".libsvm": "a LIBSVM file", ".svm": "a LIBSVM file", ".mat": "a MATLAB file",
    ".flac": "an audio file", ".mp3": "an audio file", ".wav": "an audio file",
    ".pdf": "a PDF file",
    ".pickle": "a pickle", ".pkl": "a pickle", ".pt": "a PyTorch file", ".rdata": "an R file",
    ".rds": "an R file", ".sav": "an SPSS file", ".tfrecord": "a TFRecord file",
    ".tsf": "a Monash .tsf file",
}  # fmt: skip
# The signatures of binary formats, for files whose suffix says that they are text.
_SIGNATURES = {
    rb"PK\x03\x04.*(xl/workbook|opendocument\.spreadsheet)": "a workbook. Rename it to .xlsx",
    rb"\xd0\xcf\x11\xe0": "a workbook or another Office document. Rename a workbook to .xls",
    rb"PAR1\x15": "a Parquet file. Rename it to .parquet",
    rb"PK\x03\x04": "a ZIP archive. Extract it first",
}


@dataclass
class Text:
    """A decoded text file."""

    path: Path
    content: bytes  # UTF-8. CR, LF and CRLF end a line, and each has become LF
    spec: TableSpec  # with the file's encoding set

    @functools.cached_property
    def lines(self) -> StringArray:
        """All lines, without terminators."""
        lines = pc.split_pattern(self.as_array("large_string"), "\n").values.cast(pa.string())
        return StringArray(lines if lines[-1].as_py() else lines[:-1])

    @functools.cached_property
    def head(self) -> list[str]:
        """The first 2,000 of `lines`, for inference that need not split the whole file."""
        lines = itertools.islice(io.BytesIO(self.content), _HEAD_LINE_COUNT)
        return [line.decode().removesuffix("\n") for line in lines]

    def free_content(self) -> None:
        """Free `content`, once it is parsed."""
        self.content = b""
        vars(self).pop("lines", None)
        pa.default_memory_pool().release_unused()

    def as_array(self, type_name: str = "large_binary") -> ArrowArray:
        """Return an array whose only element is `content`, without copying it."""
        buffers = [None, pa.array([0, len(self.content)]).buffers()[1], pa.py_buffer(self.content)]
        return pa.Array.from_buffers(pa.type_for_alias(type_name), 1, buffers)

    def to_records(
        self, items: list[Any], labels: list[Any] | None = None, **fields: Any
    ) -> Records:
        """Return `items` and `labels` as `Records` with this file's path, encoding and notes."""
        fields |= {"warnings": tuple(self.notes), "text_encoding": self.spec.encoding}
        return Records(str(self.path), items, labels, **fields)

    @property
    def notes(self) -> list[str]:
        encoding = self.spec.encoding
        return [] if encoding == "utf-8" else [f"the text was read as {encoding} (see --encoding)"]


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`, decompressed if it is gzipped."""
    if path == STDIN:
        content = sys.stdin.buffer.read(MAX_BYTES + 1)
        check_size(path, len(content))
        return content
    with wrap_errors(path, "a gzip file, and may be truncated"), path.open("rb") as file:
        check_size(path, path.stat().st_size)
        if file.peek(2)[:2] != b"\x1f\x8b":
            return path.read_bytes() if file.seekable() else file.read()
        with gzip.open(file) as gzip_file:
            content = gzip_file.read(_UNMEASURED_GZIP_BYTES)
            if len(content) < _UNMEASURED_GZIP_BYTES:
                return content
            check_size(path, gzip_file.seek(MAX_BYTES + 1))
            gzip_file.seek(0)
            return gzip_file.read()


@contextlib.contextmanager
def wrap_errors(path: Path, format_description: str) -> Iterator[None]:
    """Convert any exception that a library raises on the corrupt file `path` to an `InputError`."""
    try:
        yield
    except InputError, KeyboardInterrupt, SystemExit, ImportError:
        raise
    except BaseException as error:  # a Rust panic is not an Exception
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"{path}: {error.strerror}.") from error
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{path} cannot be read as {format_description} ({cause}).") from error


def check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(f"{path} holds more than {MAX_BYTES >> 30} GiB, the limit for one file.")


def read_text(path: Path, spec: TableSpec, is_numeric: bool = False) -> Text:
    """Decode `path` with `spec.encoding`, or else with the encoding that chardet detects.

    `is_numeric` says that the file is a mostly numeric table.
    """
    import chardet  # slow to import, and MNIST does not need it

    refuse_unsupported(path)
    content = read_bytes(path)
    for signature, description in _SIGNATURES.items():
        if re.match(signature, content, re.DOTALL):
            raise InputError(f"{path} is not text but {description}.")
    encoding = spec.encoding
    if not encoding:
        detection = chardet.detect(
            content,
            max_bytes=len(content) + 1,
            include_encodings=_ENCODINGS if is_numeric else _ENCODINGS + _PROSE_ENCODINGS,
            compat_names=False,
        )
        encoding = detection["encoding"] or "utf-8"
        if not encoding.lower().startswith(("ascii", "utf")):
            _refuse_stray_bytes(path, content)
    content = _transcode_content(path, content, encoding)
    codec_name = codecs.lookup(encoding).name
    encoding = "utf-8" if codec_name in ("ascii", "utf-8-sig") else codec_name
    return Text(path, content, spec.replace(encoding=encoding))


def _refuse_stray_bytes(path: Path, content: bytes) -> None:
    """Reject UTF-8 with a few invalid bytes, which any other codec would garble throughout."""
    letters = re.sub(r"[\0-\x7f]+", "", content.decode("utf-8", "replace"))
    if 3 * letters.count("\ufffd") < len(letters):
        _transcode_content(path, content, "utf-8")  # raises an error with the line number


def _transcode_content(path: Path, content: bytes, encoding: str) -> bytes:
    """Convert `content` to UTF-8 in chunks, because a `str` can take four times its size."""
    output = io.BytesIO()
    try:
        file = io.TextIOWrapper(io.BytesIO(content), encoding)
        while text := file.read(_CHUNK_CHARACTERS) + (last_line := file.readline()):
            if len(last_line) > MAX_LINE_LENGTH:
                limit = f"{MAX_LINE_LENGTH:,} characters, the limit"
                raise InputError(f"{path} has a line of more than {limit}.")
            output.write(text.removeprefix("" if output.tell() else "\ufeff").encode())
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is not known. Try utf-8 or cp1252.") from error
    except UnicodeDecodeError as error:
        offset = file.buffer.tell() - len(error.object) + error.start
        line_number = content[:offset].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line_number}: the byte 0x{error.object[error.start]:02x} is not text "
            f"in {encoding}. Correct that line, or give --encoding."
        ) from error
    check_size(path, output.tell() + 1)
    content = output.getvalue()
    if b"\0" in content:
        line_number = content.count(b"\n", 0, content.index(0)) + 1
        raise InputError(f"{path}, line {line_number}: a zero byte is not text. See --encoding.")
    return content


def refuse_unsupported(path: Path) -> None:
    if description := UNSUPPORTED_FORMATS.get(get_suffix(path)):
        is_archive = description == "an archive"
        remedy = "Unpack it" if is_archive else "Convert it to a format in docs/files.md"
        raise InputError(f"{path} is {description}, which is not read. {remedy}.")


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_name_list(names: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` for a message, and count the rest."""
    texts = list(map(str, names))
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def parse_text_or_path(argument: str) -> str | Path:
    """Return the command-line `argument` as a path if it names a file, and otherwise as text."""
    if len(argument) > 1000 or not argument.strip():
        return argument
    path = Path(argument)
    try:
        if argument == "-" or (path.exists() and ("/" in argument[1:] or not path.is_dir())):
            return path
    except OSError, ValueError:
        return argument
    if re.fullmatch(r"\S+\.(txt|[ct]sv|jsonl?|conllu?|xlsx|parquet)(\.gz)?", argument, re.I):
        raise InputError(f"{argument} does not exist.")
    return argument
