"""Schema inference for a table with one token, or one list of tokens, per row."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.column_profile import MAX_IDS_PER_ROW
from seqmnist.data.schema.table_schema import ID, LABEL, TEXT, UNUSED, TableSchema

_SENTENCE = re.compile(r" |^\[..|[\u3000-\u9fff\uff00-\uffef]{7}")
_SPAN_TAG = re.compile(r"O|[BIES]-\S+")
_SENTENCE_ID = re.compile(r"|\S*\d\S*|\S+ \d+|[\w.-]+", re.ASCII)  # 7, dev-s7 or Sentence: 7


def are_sentences(fields: Sequence[str]) -> bool:
    """Return whether most `fields` are whole sentences, as lists or as text, and not tokens."""
    return 2 * sum(bool(_SENTENCE.search(field)) for field in fields) > len(fields)


def infer_token_roles(schema: TableSchema) -> None:
    """Assign the roles by name, or else by position: any numbering, the tokens, and tags last."""
    sample = schema.table.sample
    reference = schema.reference
    by_position = reference and not reference.has_header and len(reference.columns) == len(sample)
    schema.apply_reference([TEXT], bool(by_position))
    schema.assign_default(TEXT, schema.find_by_name(column_aliases.WORD)[:1])
    schema.assign_default(LABEL, schema.find_by_name(column_aliases.TAG)[:1])
    sentence_ids = [
        column
        for column in schema.get_unassigned()
        if schema.normalized_names[column].startswith("sent") and _are_ids(sample[column])
    ]
    schema.assign_default(ID, sentence_ids[:1])
    if sentence_columns := [c for c, fields in enumerate(sample) if are_sentences(fields)]:
        schema.assign_default(ID, schema.find_by_name(column_aliases.ROW_ID)[:1])
        schema.assign_default(TEXT, _select_sentence_column(schema, sentence_columns))
    are_span_tags = [all(map(_SPAN_TAG.fullmatch, fields)) for fields in sample]
    if are_span_tags == [True, False] and not schema.roles:
        schema.assign_role(LABEL, [0])  # the tag precedes its token
    _assign_numbering(schema)
    schema.assign_default(TEXT, schema.get_unassigned()[:1])
    nonempty = [column for column in schema.get_unassigned() if set(sample[column]) - {"-", "_"}]
    schema.assign_default(LABEL, (nonempty or schema.get_unassigned())[-1:])
    lacks_label = schema.context.is_labeled and schema.lacks_target and not schema.reference_names
    if lacks_label or not schema.get_columns(TEXT):
        raise schema.make_error("expected a token and its tag on each line.")
    schema.assign_role(UNUSED, schema.get_unassigned())


def _assign_numbering(schema: TableSchema) -> None:
    """Assign the token indices and the sentence id among the columns before the tokens."""
    texts = schema.get_columns(TEXT)
    required_count = (not texts) + (schema.context.is_labeled and schema.lacks_target)
    for column in schema.get_unassigned():
        if len(schema.get_unassigned()) <= required_count or any(text < column for text in texts):
            return
        if _are_token_indices(schema.get_fields(column)):
            schema.assign_role(UNUSED, [column])
        elif not schema.get_columns(ID) and _are_run_ids(schema.get_fields(column)):
            schema.assign_role(ID, [column])
        else:
            return


def _are_ids(fields: Sequence[str]) -> bool:
    return all(map(_SENTENCE_ID.fullmatch, fields))


def _select_sentence_column(schema: TableSchema, columns: list[int]) -> list[int]:
    """Return the first of `columns` that holds text, or its tokenized copy if there is one."""
    sample = schema.table.sample
    # A model that was trained on tokens may be given only the untokenized text.
    raw_texts = [
        c for c in schema.reference_names if schema.normalized_names[c] in column_aliases.TEXT
    ]
    available = schema.get_unassigned() + raw_texts
    candidates = [c for c in columns if c in available and not _are_ids(sample[c])]
    characters = {column: "".join(sample[column]).replace(" ", "") for column in candidates}
    copies = [column for column in candidates if characters[column] == characters[candidates[0]]]
    return sorted(copies, key=lambda column: -"".join(sample[column]).count(" "))[:1]


def _are_token_indices(fields: Sequence[str]) -> bool:
    """Return whether `fields` count up and restart, as in 1, 2, 3, 1, 2."""
    if not all(map(str.isdecimal, fields)) or max(map(len, fields)) >= 10:
        return False
    indices = np.fromiter(map(int, fields), np.int64)
    is_increment = np.diff(indices) == 1
    is_valid = is_increment | (indices[1:] <= 1)
    return bool(2 * is_increment.sum() >= len(is_increment) and is_valid.all())


def _are_run_ids(fields: Sequence[str]) -> bool:
    """Return whether each value fills one run of `fields`, or starts a run of empty ones."""
    ids = [field for field, _ in itertools.groupby(filter(None, fields))]
    return len(ids) == len(set(ids)) <= MAX_IDS_PER_ROW * len(fields)
