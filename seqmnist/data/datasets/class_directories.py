"""Texts whose labels are the names of their directories or files."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path

from seqmnist.data.formats import directories, file_io
from seqmnist.data.formats.file_io import Text
from seqmnist.data.formats.table import normalize_name
from seqmnist.data.formats.table_formats import TABLE_SUFFIXES
from seqmnist.data.records import FileSpec, Records, concatenate_records
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.context import ReadContext
from seqmnist.data.schema.labels import parse_labels
from seqmnist.errors import InputError

# Stored values of `ColumnRoles.layout`.
FILE_PER_CLASS = "a file per class"
FILE_PER_TEXT = "a file per text"
_LABEL_FILE = re.compile(r"(?<![a-z])labels?$|^y_(train|val|dev|test)", re.IGNORECASE)
_UNLABELED_DIRECTORIES = ("unsup", "unlabeled", "unlabelled")  # as in the IMDb reviews


def read_document(text: Text) -> Records:
    return text.to_records([text.lines.text.strip()])


def find_class_directories(
    paths: list[Path], read_text: Callable[[Path], Text], list_texts: Callable[[Path], list[Path]]
) -> list[FileSpec]:
    """Return the directories of `paths`, each with its label, if they hold a text per file.

    They replace their files, because a checkpoint must not list the examples. `list_texts` returns
    the data files in a directory.
    """
    root = Path(os.path.commonpath([path.parent for path in paths]))
    labels = {path: path.relative_to(root).parts[0] for path in paths if path.parent != root}
    labels = {
        p: label for p, label in labels.items() if label.lower() not in _UNLABELED_DIRECTORIES
    }
    if (
        len(set(labels.values())) < 2
        or any(file_io.get_suffix(path) in TABLE_SUFFIXES for path in labels)
        or all(_is_tab_separated(read_text(path)) for path in labels)
    ):
        return []
    # A directory that also holds files of another split cannot replace them.
    directory_labels = {root / label: label for label in labels.values()}
    if [path for entry in directory_labels for path in list_texts(entry)] == list(labels):
        labels = directory_labels
    return [FileSpec(path, parameters={"label": label}) for path, label in labels.items()]


def _is_tab_separated(text: Text) -> bool:
    return len(text.lines) > 2 and all("\t" in line for line in text.lines if line)


def is_label_file(path: Path) -> bool:
    return bool(_LABEL_FILE.search(directories.get_stem(path)))


def label_by_file_names(parts: list[Records]) -> Records:
    """Label each of `parts` with the words of its file name that are not in all the others."""
    words = [re.split(r"[\W_]+", Path(part.source).name.removesuffix(".gz")) for part in parts]
    common_words = set(words[0]).intersection(*words)
    labeled_parts = []
    for part, name_words in zip(parts, words, strict=True):
        label = "_".join(word for word in name_words if word not in common_words)
        if part.labels is not None:
            other = next(other for other in parts if other.labels is None)
            raise InputError(f"{other.source} has no column of labels, as {part.source} has.")
        if not label or re.fullmatch(r"(part|data|file|chunk|batch)?_?\d+", label.lower()):
            raise InputError(
                f"{part.source} has no labels, and its name is not a class. Name such files as "
                "good.txt and bad.txt, put them in a directory per class, or label each line."
            )
        roles = dataclasses.replace(part.roles, layout=FILE_PER_CLASS)
        labeled_parts.append(dataclasses.replace(part, labels=[label] * len(part), roles=roles))
    return concatenate_records(labeled_parts).add_warnings(
        "each file was read as a class, with a text on each line"
    )


def check_not_class_files(parts: list[Records]) -> None:
    """Raise InputError if the label column was inferred, and no two files share a label."""
    column = next(iter(parts[0].roles.get_columns("label")), "")
    if (
        len(parts) < 2
        or not parts[0].roles.has_header
        or normalize_name(column) in column_aliases.LABEL
    ):
        return
    classes = [set(part.labels or ()) for part in parts]
    if len(parts) < sum(map(len, classes)) == len(set().union(*classes)):
        raise InputError(
            f"{parts[0].source}: the label could be column {column}, or each file's name. Give "
            "that column as --label-column or as --ignore-column."
        )


def read_parallel_files(files: list[Text], context: ReadContext) -> Records:
    """Pair the lines of files such as train_text.txt and train_labels.txt."""
    labels = [text for text in files if is_label_file(text.path)]
    texts = [text for text in files if not is_label_file(text.path)]
    if len(texts) != 1 or len(labels) != 1 or len(texts[0].lines) != len(labels[0].lines):
        raise InputError(
            f"{labels[0].path} seems to hold labels. It needs exactly one file of texts beside it, "
            "with as many lines."
        )
    classes = parse_labels(labels[0].lines, context)
    if "" in classes:
        raise InputError(f"{labels[0].path}, line {classes.index('') + 1}: the label is empty.")
    return texts[0].to_records(list(texts[0].lines), classes)
