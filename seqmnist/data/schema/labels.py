"""Reading a column of class labels, and checking that it holds classes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from seqmnist.data.formats.list_parsing import parse_list
from seqmnist.data.formats.number_parsing import (
    correct_labels,
    is_missing_value,
    is_number,
    normalize_label,
)
from seqmnist.data.formats.table import Table
from seqmnist.data.masking import MISSING_LABEL
from seqmnist.data.preprocessing.vocabulary import normalize_integer_label
from seqmnist.data.schema.context import ReadContext
from seqmnist.data.schema.table_schema import LABEL, TableSchema
from seqmnist.errors import InputError

_LABEL_LIST = re.compile(r"""\[((\d+|'[^'\\]*'|"[^"\\]*")(, ?| |(?=\])))*+\]""")
_SAVETXT_NUMBER = re.compile(r"\.\d{6,}e\+", re.IGNORECASE)  # 7.000000e+00, as NumPy saves a 7
_MAX_FRACTIONAL_CLASSES = 20
_MIN_LABELS_TO_REPEAT = 12


def read_labels(schema: TableSchema, allow_missing: bool = False) -> list[str]:
    """Return the labels as written. With `allow_missing`, a missing one is `MISSING_LABEL`."""
    column, *other_columns = schema.get_columns(LABEL)
    if other_columns:
        raise schema.make_error("--label-column takes one column.")
    table = schema.table
    fields = schema.get_fields(column)
    name = table.names[column]
    codes, distinct_fields = fields.factorize()
    labels = {field: _parse_label(table, fields, field) for field in distinct_fields}
    if not schema.context.has_verbatim_labels:
        labels = _normalize_as_format_2(labels)
    for field in _find_missing_labels(labels):
        if not allow_missing:
            cause = f"the label (column {name}) is {'missing' if field else 'empty'}."
            raise table.make_error(fields.index(field), cause)
        del labels[field]
    if na_labels := labels.keys() & {"NA", "NaN", "nan", "#N/A"}:
        table.notes.append(f"the label {min(na_labels)} was read as a class, and not as missing")
    if schema.reference is None:
        _check_class_numbers(schema, column, labels)
    distinct_labels = [labels.get(field, MISSING_LABEL) for field in distinct_fields]
    return np.array(distinct_labels, object)[codes].tolist()


def parse_labels(fields: Sequence[str], context: ReadContext) -> list[str]:
    """Return the labels of `fields`, which are not in a table. Only 7.000000e+00 is respelled."""
    return [
        field.strip()
        if context.has_verbatim_labels and not _SAVETXT_NUMBER.search(field)
        else normalize_label(field)
        for field in fields
    ]


def check_labels_repeat(labels: Sequence[str], source: str) -> None:
    """Raise InputError if most of `labels`, one per sequence, occur once, and so are no classes."""
    singletons = [label for label, count in Counter(labels).items() if count == 1]
    multiword_count = sum(" " in label for label in singletons)
    are_sequences = 2 * multiword_count > len(labels)
    if len(labels) >= _MIN_LABELS_TO_REPEAT and (
        are_sequences or len(singletons) > 0.9 * len(labels)
    ):
        raise InputError(
            f"{source}: {len(singletons):,} of {len(labels):,} labels occur only once, such as "
            f"{singletons[0][:40]!r}, so the targets are sequences or ids and not classes. "
            "Sequence-to-sequence learning is not supported. For one label per word, use --task "
            "tag; if this is the wrong column, give --label-column."
        )


def _parse_label(table: Table, fields: Sequence[str], field: str) -> str:
    """Unwrap a list of one label, as annotation tools write it, and NumPy's 7.000000e+00."""
    if not _LABEL_LIST.fullmatch(field):
        return normalize_integer_label(field) if _SAVETXT_NUMBER.search(field) else field
    items = parse_list(table, 0, field)
    if len(items) != 1:
        cause = f"{field[:40]} is {len(items)} labels, and a model gives exactly one."
        raise table.make_error(fields.index(field), cause)
    return items[0].strip()


def _normalize_as_format_2(labels: dict[str, str]) -> dict[str, str]:
    """Respell `labels` as the classes and fingerprints of formats 1 and 2 have them: 7.0 as 7."""
    has_three_decimals = all(re.fullmatch(r"-?\d+[.,]000", label) for label in labels.values())
    integers = {
        field: label[:-4] if has_three_decimals else normalize_integer_label(label)
        for field, label in labels.items()
    }
    corrected = correct_labels(set(integers.values()))
    return {field: corrected[label] for field, label in integers.items()}


def _find_missing_labels(labels: dict[str, str]) -> Collection[str]:
    """Return the empty field, and fields such as NA if all other `labels` are numbers."""
    strings = sorted(field for field, label in labels.items() if not is_number(label))
    are_missing = all(is_missing_value(field) and field not in ("-", ".") for field in strings)
    return strings if are_missing and len(strings) < len(labels) else labels.keys() & {""}


def _check_class_numbers(schema: TableSchema, column: int, labels: dict[str, str]) -> None:
    """Reject a single string among class numbers, and a column of continuous values."""
    fields = schema.get_fields(column)
    name = schema.table.names[column]
    strings = [field for field, label in labels.items() if not is_number(label)]
    if len(strings) == 1 and len(fields) > 5 * len(labels) > 10 and fields.count(strings[0]) == 1:
        cause = (
            f"the label {strings[0][:40]!r} (column {name}) is not a number, but all others are."
        )
        raise schema.table.make_error(fields.index(strings[0]), cause)
    numbers = map(normalize_integer_label, filter(is_number, labels.values()))
    fractions = [number for number in numbers if not number.lstrip("+-").isdecimal()]
    are_codes = len(strings) > _MAX_FRACTIONAL_CLASSES or schema.config.target == "classes"
    if len(fractions) > _MAX_FRACTIONAL_CLASSES and not are_codes:  # such as 250.1 and V10.3
        raise schema.make_error(
            f"column {name} holds continuous values, such as {min(fractions)}, and not classes. "
            "Only --task frames and --task forecast learn numbers; or see --label-column."
        )
