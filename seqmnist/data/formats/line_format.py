"""Inferring the layout of a text file's lines: delimited, labeled at one end, or plain text."""

import re
from collections import Counter
from collections.abc import Collection

from seqmnist.data.formats import file_io
from seqmnist.data.formats.delimited import is_r_table, parse_delimited, parse_single_column
from seqmnist.data.formats.file_io import Text
from seqmnist.data.formats.headers import read_text_header
from seqmnist.data.formats.number_parsing import normalize_label
from seqmnist.data.formats.table import Table, normalize_name
from seqmnist.data.formats.table_formats import TABLE_SUFFIXES
from seqmnist.data.records import ColumnRoles, FileSpec, Records
from seqmnist.data.schema import column_aliases
from seqmnist.errors import InputError

LABEL_INDICES = {"label first": 0, "label last": -1}  # {layout: the label's index among tokens}
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)")
_DELIMITER = re.compile(r"[,;\t|]")
_IDENTIFIER = re.compile(r"[\w.-]*\d[\w.-]*")


def _sample_lines(text: Text) -> list[str]:
    return list(filter(str.strip, text.head[:200]))


def _split_at_any_delimiter(lines: list[str]) -> list[list[str]]:
    return [[field.strip(' "') for field in _DELIMITER.split(line)] for line in lines]


def read_plain_texts(
    text: Text, file: FileSpec, known_names: Collection[str], stored: ColumnRoles | None = None
) -> Records:
    """Read a text per line. A one-column table may also have a title, a header and quotes.

    A file is such a table if its suffix says so, or if it begins with the `stored` column name.
    """
    stored_names = stored.get_columns("text") if stored and stored.has_header else []
    has_stored_name = set(text.head[:1]) & set(stored_names)
    if file_io.get_suffix(text.path) not in TABLE_SUFFIXES and not has_stored_name:
        return text.to_records(list(text.lines))
    rows = parse_single_column(text)
    start = file.resolve("first_row", _find_first_row, rows, known_names, stored_names)
    notes = [f"the lines above {rows[start - 1]} were not read"] if 1 < start <= len(rows) else []
    return text.to_records(rows[start:]).add_warnings(*notes)


def _find_first_row(rows: list[str], known_names: Collection[str], stored_names: list[str]) -> int:
    """Return the index of the row after any header. Below a title, its name must be exact."""
    if rows and _is_column_name(rows[0], known_names):
        return 1
    names = [row.strip() for row in rows[:10]]
    is_header = [name in stored_names or name.lower() == "text" for name in names]
    return is_header.index(True) + 1 if any(is_header) else 0


def _is_column_name(line: str, known_names: Collection[str]) -> bool:
    """Return whether `line` is a name such as text, tweet_text or Review Text."""
    if _DELIMITER.search(line.strip(",; ")):
        return False
    name = normalize_name(line)
    is_alias = [word.removesuffix("s") in column_aliases.TEXT for word in name.split("_")]
    return name in known_names or all(is_alias) or (any(is_alias) and " " not in line.strip())


def is_fasttext(text: Text) -> bool:
    """Return whether most lines have a __label__."""
    sample = _sample_lines(text)
    return 2 * sum(bool(_FASTTEXT_LABEL.search(line)) for line in sample) > len(sample)


def read_fasttext(text: Text, is_labeled: bool) -> Records:
    """Read fastText's format: a text and its __label__NAME on each line."""
    texts = []
    labels = []
    for number, line in enumerate(text.lines, 1):
        line_labels = _FASTTEXT_LABEL.findall(line)
        if is_labeled and not line.strip():
            continue
        if is_labeled and (len(line_labels) != 1 or not line_labels[0]):
            raise InputError(f"{text.path}, line {number}: a line needs exactly one __label__NAME.")
        texts.append(_FASTTEXT_LABEL.sub("", line).strip())
        labels += line_labels
    return text.to_records(texts, labels if is_labeled else None)


def count_end_tokens(text: Text, layout: str) -> Counter[str]:
    """Count the tokens at the label's position in `layout`. Delimited lines have none."""
    sample = _sample_lines(text)
    if text.spec.delimiter or 2 * sum("\t" in line.strip() for line in sample) > len(sample):
        return Counter()
    counts = Counter(line.split()[LABEL_INDICES[layout]] for line in text.lines if line.strip())
    delimited_count = sum(count for token, count in counts.items() if re.search('[,;|"]', token))
    return Counter() if delimited_count > 0.1 * counts.total() else counts


def has_space_delimited_label(text: Text, layout: str) -> bool:
    """Return whether only a space separates the label's position in `layout` from the rest."""
    is_delimited = all(map(_DELIMITER.search, _sample_lines(text)))
    return not is_delimited and bool(count_end_tokens(text, layout))


def infer_label_position(text: Text, is_only_file: bool) -> str:
    """Return the key of `LABEL_INDICES` at whose position a few tokens recur, or "".

    One of several files may be a class by itself, so only leading numbers count as its labels.
    """
    token_rows = [line.split() for line in text.head if line.strip()]
    rows = _split_at_any_delimiter(_sample_lines(text))
    if _has_label_column(rows) or (rows and len(rows[0]) > 1 and " " not in "".join(rows[0])):
        return ""
    for layout, index in LABEL_INDICES.items():
        counts = count_end_tokens(text, layout)
        are_digits = index == 0 and all(len(token) == 1 and token.isdecimal() for token in counts)
        max_class_count = 10 if are_digits else min(100, counts.total() // 3)
        if not 1 < len(counts) <= max_class_count or max(map(len, token_rows)) < 2:
            continue
        words = {token for token in counts if not re.fullmatch(r"[+-]?\d{1,4}", token)}
        are_numbers = sum(counts[word] for word in words) < 0.1 * counts.total()
        if are_numbers and (is_only_file or index == 0):
            for number, line in enumerate(text.lines, 1):
                if line.strip() and line.split()[index] in words:
                    raise InputError(f"{text.path}, line {number}: it has no class number.")
            return layout
        # "The" and "a" also begin many sentences, but they occur within them too.
        inner_counts = Counter(token.lower() for tokens in token_rows for token in tokens[1:])
        are_labels = sum(inner_counts[token.lower()] for token in counts) < 0.2 * len(token_rows)
        are_labels &= is_only_file and index == 0 and not any(map(str.istitle, counts))
        if are_labels and has_space_delimited_label(text, layout):
            return layout
    return ""


def split_at_label(text: Text, layout: str) -> Table:
    """Return a table of each line's label and text, in the order that `layout` gives them."""
    lines = {number: line for number, line in enumerate(text.lines, 1) if line.strip()}
    if LABEL_INDICES[layout] == 0:
        rows = [[*line.split(None, 1), ""][:2] for line in lines.values()]
    else:
        rows = [["", *line.rsplit(None, 1)][-2:] for line in lines.values()]
    notes = [*text.notes, f"the {layout.split()[1]} word of each line was read as its label"]
    return Table.from_rows(text.path, rows, lines, text.spec, notes=notes)


def parse_if_delimited(
    text: Text, known_names: Collection[str], classes: Collection[str] | None
) -> Table | None:
    """Return `text` as a table, or None if its delimiters are the punctuation of sentences.

    `classes` are a model's, for a file that may lack labels. With None, it must have labels.
    """
    if not (sample := _sample_lines(text)) or _is_column_name(sample[0], known_names):
        return None
    rows = _split_at_any_delimiter(sample)
    labels = {label.casefold() for label in classes or ()}
    has_table_suffix = file_io.get_suffix(text.path) in TABLE_SUFFIXES
    labeled_count = sum(
        len(row) > 1 and any(normalize_label(field).casefold() in labels for field in row)
        for row, line in zip(rows, sample, strict=True)
        if re.search(r"[,;|]\S", line) or (has_table_suffix and len(row) == 2)
    )
    is_table = (
        bool(text.spec.delimiter)
        or any(sum(normalize_name(field) in known_names for field in row) > 1 for row in rows[:10])
        or (2 * sum("\t" in line.strip() for line in sample) > len(sample) > 1)
        or labeled_count > 0.8 * len(rows) > 1
        or (len(sample) > 2 and is_r_table(sample))
    )
    try:
        table = parse_delimited(text, spaced=False)
    except InputError:
        if is_table or (classes is None and _has_label_column(rows)):
            raise
        return None
    if table.width == 1:
        return None
    read_text_header(table, known_names)
    if is_table or set(map(normalize_name, table.header or ())) & set(known_names):
        return table
    if len(table) + bool(table.header) < len(sample) and not table.spec.quote:
        return None  # lines without the delimiter would be lost as titles
    has_ids = len(table) > 1 and any(all(map(_IDENTIFIER.fullmatch, f)) for f in table.sample)
    if classes is None:
        return table if has_ids or _has_label_column(rows) else None
    is_unspaced = not re.search("[,;] ", "\n".join(sample)) or all('","' in line for line in sample)
    return table if sum([has_ids, is_unspaced, has_table_suffix]) >= 2 else None


def _has_label_column(rows: list[list[str]]) -> bool:
    """Return whether the first or the last fields of most `rows` are a few distinct words."""
    for index in LABEL_INDICES.values():
        words = [
            row[index] for row in rows if len(row) > 1 and row[index] and " " not in row[index]
        ]
        if len(words) > 0.8 * len(rows) and 2 < 2 * len(set(words)) <= len(words):
            return True
    return False
