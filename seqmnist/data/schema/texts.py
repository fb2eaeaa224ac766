"""Schema inference for a table with one text per row."""

import re

from seqmnist.data.formats.file_io import format_name_list
from seqmnist.data.formats.table_spec import DATETIME, EMPTY, NUMBER, STRING
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.table_schema import ID, LABEL, TEXT, UNUSED, TableSchema

_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")  # approximately, in any script
_PERSON_NAMES = (*column_aliases.GROUP, "author", "user_name", "username")
_TIMESTAMP = re.compile(r".{0,20}\d\d:\d\d:\d\d.{0,20}")
_CODE = re.compile(r"[\w.-]*\d[\w.-]*")


def infer_text_roles(schema: TableSchema) -> None:
    missing_names = schema.apply_reference([TEXT], by_position=_has_reference_positions(schema))
    if missing_names and schema.reference_names and schema.get_columns(TEXT):
        note = f"the model also read column {format_name_list(missing_names)}, which is absent"
        schema.table.notes.append(note)
    _assign_id(schema)
    if schema.context.is_labeled:
        _assign_label(schema)
    else:
        labels = schema.find_by_name((*column_aliases.LABEL, *column_aliases.LIKELY_LABEL))
        schema.assign_role(UNUSED, labels if len(labels) < len(schema.get_unassigned()) else [])
    if not schema.get_columns(TEXT) and schema.get_unassigned():
        _assign_texts(schema)
    # A file with a header may lack labels: a Kaggle test file, or one file per class.
    lacks_label = schema.context.is_labeled and schema.lacks_target and not schema.table.header
    if lacks_label or not schema.get_columns(TEXT):
        raise schema.make_error(
            "expected a text column and a label column, with a tab or a comma between them."
        )


def _count_characters(schema: TableSchema, column: int) -> int:
    """Return the total length of the distinct sampled fields; 0 for timestamps."""
    fields = set(schema.table.sample[column])
    return 0 if all(map(_TIMESTAMP.fullmatch, fields)) else sum(map(len, fields))


def _count_mean_words(schema: TableSchema, column: int) -> float:
    """Return the mean number of words in a nonempty sampled field; 0 unless they are strings."""
    fields = list(filter(None, schema.table.sample[column]))
    if schema.types[column] != STRING or all(map(_TIMESTAMP.fullmatch, fields)):
        return 0
    return sum(len(_WORD.findall(field[:500])) for field in fields) / len(fields)


def _has_high_cardinality(schema: TableSchema, column: int) -> bool:
    return schema.count_distinct(column) > min(50, schema.row_count // 5)


def _has_reference_positions(schema: TableSchema) -> bool:
    """Return whether the table has the reference's width, and its longest column at a text's."""
    roles = list(schema.reference.columns.values()) if schema.reference else []
    return len(roles) == schema.table.width and (
        roles[max(range(len(roles)), key=lambda c: _count_characters(schema, c))] == TEXT
    )


def _assign_id(schema: TableSchema) -> None:
    """Assign a column named like an id, or a first column of unique codes or numbers."""
    table = schema.table
    unassigned = schema.get_unassigned()
    if len(unassigned) + len(schema.get_columns(TEXT)) < 2:
        return
    candidates = [c for c in unassigned if re.search(r"_id$|[a-z]I[dD]$", table.names[c])]
    if (
        0 in unassigned
        and (len(unassigned) > 2 or len(table) > 20 or schema.reference is not None)
        and schema.normalized_names[0] not in (*column_aliases.LABEL, *column_aliases.TEXT)
        and all(map(_CODE.fullmatch, table.sample[0]))
    ):
        candidates.append(0)
    unique_columns = list(filter(schema.is_unique, candidates))
    schema.assign_first(ID, schema.find_by_name(column_aliases.ROW_ID) + unique_columns)


def _assign_label(schema: TableSchema) -> None:
    """Assign the label by its name, or else the one column of short values that repeat."""
    schema.assign_label_by_name()
    if schema.get_columns(LABEL):
        return
    columns = [c for c in schema.get_unassigned(NUMBER, STRING) if not schema.is_mostly_empty(c)]
    if columns and not schema.get_columns(TEXT):
        named = schema.find_by_name(column_aliases.TEXT)
        columns.remove(max(columns, key=lambda c: (c in named, _count_characters(schema, c))))
    short = [column for column in columns if _count_mean_words(schema, column) < 1.5]
    repeating = [
        c for c in columns if 1 < schema.count_distinct(c) <= max(3, schema.row_count // 2)
    ]
    categorical = [c for c in repeating if c in short or not _has_high_cardinality(schema, c)]
    schema.assign_label(categorical or repeating or short)


def _has_text_head_noun(name: str) -> bool:
    """Return True for a `name` such as review_title or text_2, and False for review_outcome."""
    words = [word for word in name.split("_") if len(word) > 2 or not word.isascii()]
    return bool(words) and words[-1] in column_aliases.TEXT


def _is_metadata(name: str) -> bool:
    """Return whether `name`, such as tweet_location or user_description, is a text's origin."""
    prefix, _, suffix = name.partition("_")
    last_word = suffix.rpartition("_")[2]
    if prefix in _PERSON_NAMES:
        return last_word in ("description", "bio", "title", *column_aliases.METADATA)
    return prefix in column_aliases.TEXT and last_word in (*column_aliases.METADATA, *_PERSON_NAMES)


def _assign_texts(schema: TableSchema) -> None:
    """Assign the main text, and any columns that belong with it, such as a title."""
    names = schema.normalized_names
    types = schema.types
    columns = [
        column
        for column in schema.get_unassigned()
        if types[column] not in (DATETIME, EMPTY) and not _is_metadata(names[column])
    ] or schema.get_unassigned()
    named = [
        column
        for column in columns
        if names[column] in column_aliases.TEXT
        or (types[column] == STRING and set(names[column].split("_")) & set(column_aliases.TEXT))
    ]
    main = max(named or columns, key=lambda column: _count_characters(schema, column))
    if schema.context.has_format_1_reference:  # such a model was trained on one column
        longest = max(columns, key=lambda column: _count_characters(schema, column))
        schema.assign_role(TEXT, schema.find_by_name(column_aliases.TEXT[:12])[:1] or [longest])
        return
    # A text with an unquoted delimiter overflows into unnamed columns.
    texts = [main, *(c for c in columns if c > main and schema.table.header and not names[c])]
    ambiguous: list[int] = []
    for column in columns:
        is_excluded = column in texts or names[column] in _PERSON_NAMES
        if is_excluded or not _has_high_cardinality(schema, column):
            continue
        word_count = _count_mean_words(schema, column)
        if column in named and word_count >= 1:
            (texts if _has_text_head_noun(names[column]) else ambiguous).append(column)
        elif word_count >= (3 if schema.table.header else 1.5):
            (ambiguous if named else texts).append(column)
        elif (
            not named
            and _count_mean_words(schema, main) < 1.5
            and 2 * _count_characters(schema, column) > _count_characters(schema, main)
        ):
            ambiguous.append(column)
    if ambiguous:
        flag = "--text-column, with commas between the names if several are to be read"
        raise schema.make_ambiguity_error("text", texts + ambiguous, flag)
    schema.assign_role(TEXT, texts)
