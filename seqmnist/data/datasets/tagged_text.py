"""Readers of tokenized sentences, with or without tags: CoNLL, tables, word/tag and plain lines."""

import dataclasses
import itertools
import re
import unicodedata
from typing import Any

import numpy as np

from seqmnist.data.datasets import tag_formats
from seqmnist.data.datasets.base import LanguageReader
from seqmnist.data.formats import conll, directories
from seqmnist.data.formats.delimited import parse_delimited
from seqmnist.data.formats.file_io import Text
from seqmnist.data.formats.headers import read_text_header
from seqmnist.data.formats.line_format import read_plain_texts
from seqmnist.data.formats.list_parsing import parse_lists
from seqmnist.data.formats.number_parsing import correct_labels
from seqmnist.data.formats.string_array import StringArray, factorize
from seqmnist.data.formats.table import Table
from seqmnist.data.formats.table_formats import open_table
from seqmnist.data.masking import MISSING_LABEL
from seqmnist.data.preprocessing.tokenizers import normalize_text
from seqmnist.data.records import ColumnRoles, FileSpec, Records, concatenate_records
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.table_schema import ID, LABEL, TEXT, UNUSED, TableSchema, get_header_names
from seqmnist.data.schema.tokens import are_sentences, infer_token_roles
from seqmnist.errors import InputError

type Sentences = list[list[str]]  # the words, or the tags, of each sentence

_HEADER_NAMES = (*column_aliases.WORD, *column_aliases.TAG, *tag_formats.SENTENCE_COLUMN_NAMES)


class TagReader(LanguageReader):
    """Reads sentences as lists of words, with one tag per word."""

    def parse_item(self, value: Any) -> list[str]:
        return value.split() if isinstance(value, str) else list(map(str, value))

    def read_unlabeled(self, file: FileSpec) -> Records:
        if isinstance(content := self._read_content(file), Records):
            return dataclasses.replace(content, labels=None)
        lines = read_plain_texts(content, file, column_aliases.TEXT, self.reference)
        return dataclasses.replace(lines, items=[line.split() for line in lines.items])

    def read_file(self, file: FileSpec) -> Records:
        if isinstance(content := self._read_content(file), Records):
            return content
        table, start_rows = conll.read_columns(content)
        if table.width > 4 and len(start_rows) == 1 and not self.config.label_column:
            raise InputError(
                f"{table.path} seems to hold sentences without tags. Write word/tag, or a word and "
                "its tag on each line."
            )
        return self._read_table(file, table, start_rows)

    def _read_content(self, file: FileSpec) -> Records | Text:
        """Return the records of `file`, or its `Text` if it has no recognizable tags."""
        content = self.parse_file(open_table, file)
        if isinstance(content, Text):
            match file.resolve("format", tag_formats.infer_tag_format, content, self):
                case tag_formats.PLAIN:
                    return content
                case tag_formats.CONLLU:
                    return self._read_table(file, *conll.read_conllu(content))
                case tag_formats.CONLL:
                    return self._read_table(file, *conll.read_columns(content))
                case tag_formats.DELIMITED:
                    content = parse_delimited(content, spaced=False)
                case name:
                    return _read_inline_tags(content, tag_formats.INLINE_TAG_PATTERNS[name])
        read_text_header(content, get_header_names(self, _HEADER_NAMES))
        return self._read_table(file, content, None)

    def _read_table(self, file: FileSpec, table: Table, start_rows: list[int] | None) -> Records:
        """Read a table with a sentence or a word in each row.

        `start_rows` are the first rows of a CoNLL file's sentences. It is None for other tables.
        """
        schema = TableSchema(table, file, self, infer_token_roles)
        columns = schema.get_columns(TEXT)[:1] + schema.get_columns(LABEL)[:1]
        ids = schema.join_fields(schema.get_columns(ID))
        is_conll = start_rows is not None
        if not is_conll and file.resolve(
            "has_sentence_rows", are_sentences, table.sample[columns[0]]
        ):
            start_rows = list(range(len(table)))
            sentences = parse_lists(table, columns[0])
            tags = self._parse_tag_lists(table, columns[1]) if columns[1:] else None
        else:
            if start_rows is None or (ids and len(start_rows) == 1):
                start_rows = _find_sentence_starts(table, ids)
            if len(start_rows) == 1 and len(table) > 200 and not (is_conll and self.reference):
                raise schema.make_error(
                    "nothing shows where its sentences end. Put an empty line between them, or "
                    "give --id-column."
                )
            slices = list(itertools.starmap(slice, itertools.pairwise([*start_rows, len(table)])))
            fields = table.get_columns(columns)
            sentences = list(map(fields[0].__getitem__, slices))
            tags = list(map(fields[1].__getitem__, slices)) if fields[1:] else None
        if tags and not self.has_verbatim_labels:
            corrections = correct_labels(set().union(*tags))
            tags = [list(map(corrections.__getitem__, sentence_tags)) for sentence_tags in tags]
        if tags and self.is_labeled:
            # An empty field of a table masks its target. In CoNLL columns it is a truncated line.
            absent_tags = {"", "_"} if is_conll else {"_"}
            _check_tags(table, columns[1], start_rows, sentences, tags, absent_tags)
        records = schema.to_records(sentences, tags)
        return dataclasses.replace(records, ids=list(ids[np.array(start_rows)]) if ids else None)

    def _parse_tag_lists(self, table: Table, column: int) -> Sentences:
        """Parse one list of tags per row. It may also be written as O,O,B-PER."""
        model = self.preprocessor
        has_null_class = model and not model.mask_labels and "None" in model.labels
        null_tag = None if has_null_class else MISSING_LABEL
        return [
            tags[0].split(",") if len(tags) == 1 and tags[0].strip(",") == tags[0] else tags
            for tags in parse_lists(table, column, null_tag)
        ]


@dataclasses.dataclass
class WordReader(TagReader):
    """Reads segmented sentences. Boundary tags join characters into words; others are dropped."""

    is_labeled: bool = False  # the words are the labels, so no file needs tags

    def parse_item(self, value: Any) -> list[str]:
        """A CoNLL-U word may contain a space, and then becomes two words."""
        return list(map(_compose_accents, " ".join(super().parse_item(value)).split()))

    def read_unlabeled(self, file: FileSpec) -> Records:
        """Spaces in plain text stay word boundaries. Those of an annotated file are removed."""
        records = super().read_unlabeled(file)
        separator = "" if records.roles.columns else " "
        items = [self.parse_item(separator.join(words)) for words in records.items]
        return dataclasses.replace(records, items=items)

    def read_files(self, files: list[FileSpec]) -> Records:
        """Skip files of unsegmented text and word lists, unless there are no others."""
        parts = {file.source: self.read_file(file) for file in files}
        used_paths = [
            file.source
            for file in files
            if file.resolve("is_segmented", has_word_breaks, parts[file.source].items)
        ] or list(parts)
        records = concatenate_records([parts[path] for path in used_paths])
        records = dataclasses.replace(records, items=list(map(self.parse_item, records.items)))
        return records.add_warnings(*directories.describe_unread_files(list(parts), used_paths))

    def read_file(self, file: FileSpec) -> Records:
        if isinstance(content := self._read_content(file), Text):
            return _read_separated_words(file, content)
        sentences = content.items
        tags = content.labels
        records = dataclasses.replace(content, labels=None)
        if tags and file.resolve("has_character_tokens", _are_characters, sentences):
            if not all(map(tag_formats.BOUNDARY_TAG.fullmatch, set().union(*tags))):
                raise InputError(
                    f"{file.source} has a tag for each character, and they are not B, M, E, I and "
                    "S. To learn these tags, use --task tag."
                )
            items = list(map(_join_characters, sentences, tags, strict=False))
            return dataclasses.replace(records, items=items)
        roles = records.roles
        if not roles.has_header and tags and len(tags[0]) == len(sentences[0]):
            records = records.add_warnings("the words' tags were left out; --task tag learns them")
        columns = roles.columns | dict.fromkeys(roles.get_columns(LABEL), UNUSED)
        return dataclasses.replace(records, roles=dataclasses.replace(roles, columns=columns))


def has_word_breaks(sentences: Sentences) -> bool:
    """Return whether `sentences` are segmented. Unsegmented text has spaces in few of its lines."""
    sample = [word for words in sentences[:1000] for word in words]
    multiword_count = sum(len(words) > 1 for words in sentences)
    return 10 * multiword_count > len(sentences) and sum(map(len, sample)) < 20 * len(sample)


def _are_characters(sentences: Sentences) -> bool:
    character_count = sum(len(token) == 1 for tokens in sentences for token in tokens)
    return character_count > 0.9 * sum(map(len, sentences))


def _find_sentence_starts(table: Table, ids: StringArray) -> list[int]:
    """Return the rows at which `ids` change or, without `ids`, that follow an empty line.

    A row with an empty id continues its sentence.
    """
    if not ids:
        return [0, *(np.flatnonzero(np.diff(table.line_numbers) > 1) + 1).tolist()]
    codes, distinct_ids = ids.factorize()
    keys = factorize(np.array(list(map(normalize_text, distinct_ids)), object))[codes]
    rows = np.flatnonzero(np.append(True, np.array(list(map(bool, distinct_ids)))[codes[1:]]))
    return rows[np.diff(keys[rows], prepend=-1) != 0].tolist()


def _check_tags(
    table: Table,
    tag_column: int,
    start_rows: list[int],
    sentences: Sentences,
    tag_lists: Sentences,
    absent_tags: set[str],
) -> None:
    """Raise InputError unless each word is nonempty and has a tag outside `absent_tags`."""
    has_row_per_word = len(start_rows) < len(table)
    for start_row, words, tags in zip(start_rows, sentences, tag_lists, strict=True):
        if len(words) != len(tags) or not tags:
            raise table.make_error(start_row, f"{len(words)} words, but {len(tags)} tags.")
        if all(words) and absent_tags.isdisjoint(tags):
            continue
        index = next(
            index for index, tag in enumerate(tags) if tag in absent_tags or not words[index]
        )
        cause = f"has no tag in column {table.names[tag_column]}" if words[index] else "is empty"
        row = start_row + index if has_row_per_word else start_row
        raise table.make_error(row, f"the word {cause}.")


def _read_inline_tags(text: Text, pattern: re.Pattern[str]) -> Records:
    """Read tokens such as river/NOUN. The groups of `pattern` are the word and the tag."""
    word_by_token: dict[str, str] = {}
    tag_by_token: dict[str, str] = {}
    sentences = []
    tag_lists = []
    for line_number, tokens in enumerate(map(tag_formats.split_tagged_line, text.lines), 1):
        for token in itertools.filterfalse(word_by_token.__contains__, tokens):
            if not (match := pattern.fullmatch(token)):
                raise InputError(
                    f"{text.path}, line {line_number}: {token[:40]!r} has no tag, as others do."
                )
            word_by_token[token], tag_by_token[token] = match.groups()
        if tokens:
            sentences.append(list(map(word_by_token.__getitem__, tokens)))
            tag_lists.append(list(map(tag_by_token.__getitem__, tokens)))
    return text.to_records(sentences, tag_lists, roles=ColumnRoles({"word": TEXT, "tag": LABEL}))


def _compose_accents(word: str) -> str:
    """Return the NFC form of `word` if that merges a letter with its combining accent."""
    composed = unicodedata.normalize("NFC", word)
    return composed if len(composed) < len(word) else word


def _read_separated_words(file: FileSpec, text: Text) -> Records:
    if not (lines := [" ".join(words) for line in text.lines if (words := line.split())]):
        raise InputError(f"{text.path} is empty.")
    separator = file.resolve("word_separator", _infer_word_separator, lines)
    sentences = (f"{line} ".replace(separator, " ").split() for line in lines)
    return text.to_records(list(filter(None, sentences)))


def _infer_word_separator(lines: list[str]) -> str:
    """Return a / or | that stands between all words, with any spaces around it; or a space."""
    has_spaces = any(" " in line for line in lines)
    for mark in "/|":
        if has_spaces and all(set(line.split()[1::2]) <= {mark} for line in lines):
            return f" {mark} "
        if not has_spaces and 2 * sum(mark in line for line in lines) > len(lines):
            return mark
    return " "


def _join_characters(characters: list[str], tags: list[str]) -> list[str]:
    """Return the words of `characters`. The tags B and S start a word."""
    pairs = zip(characters, tags, strict=True)
    text = "".join(f" {character}" if tag[0] in "BSbs" else character for character, tag in pairs)
    return text.split()
