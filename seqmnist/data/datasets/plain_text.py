"""Plain text, or a table's texts, as lines."""

import dataclasses
from pathlib import Path

from seqmnist.data.datasets.base import LanguageReader
from seqmnist.data.datasets.labeled_text import TextReader
from seqmnist.data.formats import file_io
from seqmnist.data.formats.table_formats import TABLE_SUFFIXES
from seqmnist.data.records import FileSpec, Records
from seqmnist.errors import InputError


class LineReader(LanguageReader):
    def read_unlabeled(self, file: FileSpec) -> Records:
        if not isinstance(file.source, Path):
            raise InputError("a language model reads strings or files. Give it one column.")
        if file_io.get_suffix(file.source) in TABLE_SUFFIXES:
            records = TextReader(self.config, is_labeled=False).read_unlabeled(file)
            lines = [line for text in records.items for line in text.split("\n")]
            return dataclasses.replace(records, items=lines, ids=None, groups=None)
        text = self.parse_file(file_io.read_text, file)
        return text.to_records(list(text.lines))

    def read_file(self, file: FileSpec) -> Records:
        records = self.read_unlabeled(file)
        if not any(map(str.strip, records.items)):
            raise InputError(f"{records.source} is empty.")
        return records
