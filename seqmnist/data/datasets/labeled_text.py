"""Labeled texts: tables, labeled lines, a file or a directory per class, TensorFlow Datasets."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

from seqmnist.data.datasets import class_directories
from seqmnist.data.datasets.base import LanguageReader
from seqmnist.data.datasets.class_directories import FILE_PER_CLASS, FILE_PER_TEXT
from seqmnist.data.formats import directories, file_io, line_format
from seqmnist.data.formats.arrays import Arrays
from seqmnist.data.formats.delimited import parse_delimited
from seqmnist.data.formats.file_io import Text
from seqmnist.data.formats.headers import read_text_header
from seqmnist.data.formats.number_parsing import normalize_label
from seqmnist.data.formats.table import Table
from seqmnist.data.formats.table_formats import TABLE_SUFFIXES, open_table
from seqmnist.data.formats.tfds import decode_texts, open_tfds
from seqmnist.data.records import ColumnRoles, FileSpec, Records, SplitLoaders, concatenate_records
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.labels import check_labels_repeat, read_labels
from seqmnist.data.schema.table_schema import LABEL, TEXT, TableSchema, get_header_names
from seqmnist.data.schema.texts import infer_text_roles
from seqmnist.errors import InputError

# With the keys of `line_format.LABEL_INDICES`, the formats that a `FileSpec` stores.
_FASTTEXT = "fasttext"
_DELIMITED = "delimited"
_PLAIN = "plain"


class TextReader(LanguageReader):
    def find_splits(self, source: str) -> SplitLoaders:
        if not source.startswith("tfds:"):
            return super().find_splits(source)
        loaders = open_tfds(source, "text").items()
        return {split: functools.partial(_read_tfds, source, load) for split, load in loaders}

    def load_paths(self, paths: list[Path]) -> Records:
        files = class_directories.find_class_directories(paths, self._read_text, self._list_texts)
        if not files:
            return super().load_paths(paths)
        used_paths = [path for file in files for path in self._list_texts(file.source)]
        warnings = directories.describe_unread_files(paths, used_paths)
        return self.load_files(files).add_warnings(*warnings)

    def read_files(self, files: list[FileSpec]) -> Records:
        if "label" in files[0].parameters:
            source = os.path.commonpath([file.source for file in files])
            return dataclasses.replace(super().read_files(files), source=source)
        contents = [self._read_content(file, len(files) == 1) for file in files]
        parts = [content for content in contents if isinstance(content, Records)]
        if texts := [content for content in contents if isinstance(content, Text)]:
            if parts or len(texts) == 1:
                raise InputError(
                    f"{texts[0].path} needs a column of texts and one of labels, with a tab or a "
                    "comma between them. If a label begins or ends each line, give --label-column "
                    "first or --label-column last."
                )
            if any(class_directories.is_label_file(text.path) for text in texts):
                return class_directories.read_parallel_files(texts, self)
            parts = list(map(self._read_class_file, files, texts, strict=True))
            return class_directories.label_by_file_names(parts)
        is_training_data = self.reference is None
        if all(part.labels is not None for part in parts):
            if is_training_data and not self.config.label_column:
                class_directories.check_not_class_files(parts)
        elif len(parts) > 1 and (is_training_data or self._layout == FILE_PER_CLASS):
            return class_directories.label_by_file_names(parts)
        elif is_training_data:
            raise InputError(f"{parts[0].source} needs a column of texts and one of labels.")
        records = concatenate_records(parts)
        if is_training_data and records.labels:
            check_labels_repeat(records.labels, records.source)
        return records

    def read_file(self, file: FileSpec) -> Records:
        """Read a class directory, in which each file is a text."""
        texts = map(self._read_text, self._list_texts(file.source))
        records = concatenate_records(list(map(class_directories.read_document, texts)))
        labels = [file.parameters["label"]] * len(records)
        return dataclasses.replace(records, labels=labels, roles=ColumnRoles(layout=FILE_PER_TEXT))

    def read_unlabeled(self, file: FileSpec) -> Records:
        """Return a table's texts, or else each line as a text."""
        content = self.parse_file(open_table, file)
        if isinstance(content, Table):
            return self._read_with_empty_rows(file, content)
        is_table = file_io.get_suffix(content.path) in TABLE_SUFFIXES
        if self._layout == FILE_PER_TEXT and not is_table and content.path != file_io.STDIN:
            records = class_directories.read_document(content)
            return dataclasses.replace(records, file_names=[str(content.path)])
        return self._read_lines(
            file, content, is_table=bool(self.config.text_column)
        ) or line_format.read_plain_texts(content, file, self._header_names, self.reference)

    @property
    def _layout(self) -> str:
        return self.reference.layout if self.reference else ""

    @functools.cached_property
    def _header_names(self) -> set[str]:
        return get_header_names(self, column_aliases.TEXT, ("id",))

    @functools.cached_property
    def _list_texts(self) -> Callable[[Path], list[Path]]:
        """A cached function that returns the data files in a directory, at any depth."""
        return functools.cache(
            lambda path: directories.select_data_paths(directories.list_files([path]))
        )

    def _read_text(self, path: Path) -> Text:
        return self.parse_file(file_io.read_text, FileSpec(path))

    def _read_content(self, file: FileSpec, is_only_file: bool) -> Records | Text:
        """Return the records of `file`, or its `Text` if each line is a plain text."""
        content = self.parse_file(open_table, file)
        if isinstance(content, Table):
            return self._read_table(file, content)
        is_class_file = self._layout == FILE_PER_CLASS and not is_only_file
        return (
            content if is_class_file else self._read_lines(file, content, is_only_file) or content
        )

    def _read_class_file(self, file: FileSpec, text: Text) -> Records:
        records = line_format.read_plain_texts(text, file, self._header_names)
        if not (rows := [row.strip() for row in records.items if row.strip()]):
            raise InputError(f"{text.path} is empty.")
        return dataclasses.replace(records, items=rows)

    def _read_lines(self, file: FileSpec, text: Text, is_table: bool) -> Records | None:
        """Return None if the lines are plain texts. With `is_table`, any delimiter counts."""
        name = file.parameters.get("format") or self._infer_label_format(text, is_table)
        table = None
        if name == _DELIMITED or (is_table and not name):
            table = parse_delimited(text, spaced=False)
            table = table if table.width > 1 else None
        elif not name:
            classes = self.classes if self.preprocessor and not self.is_labeled else None
            table = line_format.parse_if_delimited(text, self._header_names, classes)
        file.parameters["format"] = name or (_DELIMITED if table else _PLAIN)
        if table:
            text.free_content()
        if name == _FASTTEXT:
            return line_format.read_fasttext(text, self.is_labeled)
        if name in line_format.LABEL_INDICES:
            table = line_format.split_at_label(text, name)
            return _make_records(
                TableSchema(table, file, self, functools.partial(_assign_ends, name))
            )
        return (
            self._read_table(file, table, has_read_header=not (name or is_table)) if table else None
        )

    def _infer_label_format(self, text: Text, is_only_file: bool) -> str:
        """Return `_FASTTEXT`, a key of `LABEL_INDICES`, or "" if the lines have neither."""
        if line_format.is_fasttext(text):
            return _FASTTEXT
        if self.classes and self._layout in line_format.LABEL_INDICES:
            counts = line_format.count_end_tokens(text, self._layout)
            classes = set(self.classes)
            labels = [token for token in counts if {token, normalize_label(token)} & classes]
            if sum(counts[label] for label in labels) > 0.8 * counts.total():
                return self._layout
        if not self.is_labeled:
            return ""
        layout = f"label {self.config.label_column.replace('1', 'first').lower()}"
        is_requested = layout in line_format.LABEL_INDICES
        if is_requested and line_format.has_space_delimited_label(text, layout):
            return layout
        return line_format.infer_label_position(text, is_only_file)

    def _read_table(self, file: FileSpec, table: Table, has_read_header: bool = False) -> Records:
        if not has_read_header:
            read_text_header(table, self._header_names)
        return _make_records(TableSchema(table, file, self, infer_text_roles))

    def _read_with_empty_rows(self, file: FileSpec, table: Table) -> Records:
        """Read an unlabeled table. In a sheet of one column, an empty row is an empty text."""
        first_line = table.line_numbers[0]
        row_count = len(table)
        records = self._read_table(file, table)
        if table.width > 1 or table.spec.encoding:
            return records
        texts = dict(zip(table.line_numbers, records.items, strict=True))
        lines = range(first_line + (len(table) < row_count), table.line_numbers[-1] + 1)
        return dataclasses.replace(records, items=[texts.get(line, "") for line in lines])


def _assign_ends(layout: str, schema: TableSchema) -> None:
    is_label_first = line_format.LABEL_INDICES[layout] == 0
    schema.roles = {0: LABEL, 1: TEXT} if is_label_first else {0: TEXT, 1: LABEL}
    schema.layout = layout


def _make_records(schema: TableSchema) -> Records:
    """Join the text columns. An unnamed one holds the overflow after an unquoted delimiter."""
    table = schema.table
    columns = schema.get_columns(TEXT)
    is_labeled = schema.context.is_labeled
    labels = read_labels(schema) if is_labeled and schema.get_columns(LABEL) else None
    texts = list(schema.get_fields(columns[0]))
    for column in columns[1:]:
        is_overflow = table.header and not table.header[column] and table.spec.delimiter
        separator = f"{table.spec.delimiter} " if is_overflow else " "
        pairs = zip(texts, schema.get_fields(column), strict=True)
        texts = [separator.join(filter(None, pair)) for pair in pairs]
    if not any(texts):
        raise schema.make_error(f"the text column ({schema.format_names(columns)}) is empty.")
    if is_labeled and "" in texts:
        line = table.line_numbers[texts.index("")]
        table.notes.append(f"{texts.count(''):,} texts are empty, the first on line {line}")
    return schema.to_records(texts, labels)


def _read_tfds(source: str, load_arrays: Callable[[], Arrays]) -> Records:
    arrays = load_arrays()
    return Records(source, decode_texts(arrays["x"]), arrays["y"].tolist())
