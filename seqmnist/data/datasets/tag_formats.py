"""Inferring the format of a text file of tokenized sentences."""

import itertools
import re

from seqmnist.data.formats import conll, file_io
from seqmnist.data.formats.file_io import Text
from seqmnist.data.formats.table import normalize_name
from seqmnist.data.formats.table_formats import TABLE_SUFFIXES
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.context import ReadContext
from seqmnist.data.schema.table_schema import TEXT
from seqmnist.data.schema.tokens import are_sentences

# The formats, as a `FileSpec` stores them.
CONLLU = "conllu"
CONLL = "conll"
DELIMITED = "delimited"
PLAIN = "plain"
INLINE_TAG_PATTERNS = {
    f"word{mark}tag": re.compile(
        rf"(.+)[{mark}]([^{mark}A-Za-z]*[A-Za-z][^{mark}]*|[^\w{mark}]{{1,5}}|-100)"
    )
    for mark in "/_|"
}

BOUNDARY_TAG = re.compile(r"[BMEIS]([-_]\w+)?", re.IGNORECASE)
SENTENCE_COLUMN_NAMES = ("text", "sentence", "content", "文本", "句子")
_CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio", ".bmes")
# The People's Daily corpus numbers its lines, and brackets its names: [a/n b/n]nt
_PEOPLES_DAILY_MARKUP = re.compile(
    r"^\d{8}-\d\d-\d{3}-\d{3}/m|\[(?<!\S\[)(?=[^\s/])|\](?<=\w\])[a-z]+\b"
)


def infer_tag_format(text: Text, context: ReadContext) -> str:
    """Return CONLLU, DELIMITED, CONLL, a key of `INLINE_TAG_PATTERNS`, or PLAIN."""
    if conll.is_conllu(text):
        return CONLLU
    if _is_delimited(text, context):
        return DELIMITED
    if file_io.get_suffix(text.path) in _CONLL_SUFFIXES or _has_token_per_line(text, context):
        return CONLL
    tokens = itertools.chain.from_iterable(map(split_tagged_line, text.lines))
    sample = list(itertools.islice(tokens, 500))
    match_counts = {
        name: sum(bool(pattern.fullmatch(token)) for token in sample)
        for name, pattern in INLINE_TAG_PATTERNS.items()
    }
    name = max(match_counts, key=match_counts.__getitem__)
    return name if match_counts[name] > 0.8 * len(sample) else PLAIN


def split_tagged_line(line: str) -> list[str]:
    """Return the word/tag tokens of `line`, without markup."""
    has_markup = "[" in line or "]" in line or line[:8].isdecimal()
    return (_PEOPLES_DAILY_MARKUP.sub("", line) if has_markup else line).split()


def _is_delimited(text: Text, context: ReadContext) -> bool:
    """Return whether `text` is a table with a header, or has commas between words and tags."""
    if not (lines := [line for line in text.head[:50] if line.strip()]):
        return False
    suffix = file_io.get_suffix(text.path)
    word_names = {*column_aliases.WORD, normalize_name(context.config.text_column) or "word"}
    if context.reference and context.reference.has_header:
        word_names |= set(map(normalize_name, context.reference.get_columns(TEXT)))
    names = set(map(normalize_name, re.split("[,;\n]", "\n".join(lines[:10]))))
    if suffix in TABLE_SUFFIXES and names & {*SENTENCE_COLUMN_NAMES, *word_names}:
        return True
    rows = [[field.strip() for field in line.strip().split("\t")] for line in lines]
    if min(map(len, rows)) > 1 and any(map(are_sentences, zip(*rows, strict=False))):
        return True
    for line in lines[:5]:
        names = set(map(normalize_name, re.split(r"[,;\t|]", line)))
        is_header = len(names) > 1 and names & word_names and not any(map(str.isdecimal, names))
        # With tabs, only a column of sentence ids distinguishes a table from CoNLL columns.
        if is_header and ("\t" not in line or any(name.startswith("sent") for name in names)):
            return True
    has_commas = all(re.search("[,;]", line) and "\t" not in line for line in lines)
    return suffix == ".csv" and has_commas and (context.is_labeled or " " not in "".join(lines))


def _has_token_per_line(text: Text, context: ReadContext) -> bool:
    """Return whether each line of `text` is one word with any tags, and not a sentence."""
    rows, width = conll.sample_rows(text, line_count=2000)
    nonempty_rows = list(filter(None, rows))
    word_rows = [row for row in nonempty_rows if len(row) == width]
    comment_count = sum(row[0].startswith("#") and len(row) != width for row in nonempty_rows)
    if not word_rows or len(word_rows) + comment_count < 0.9 * len(nonempty_rows):
        return False
    if width == 1:
        sentence_count = sum(is_nonempty for is_nonempty, _ in itertools.groupby(rows, bool))
        return 1 < sentence_count <= len(nonempty_rows) / 2
    _, *columns = zip(*word_rows, strict=True)
    if context.config.task == "segment" and all(map(BOUNDARY_TAG.fullmatch, columns[-1])):
        return True
    return any(_are_tags(fields, set(context.classes)) for fields in columns)


def _are_tags(fields: tuple[str, ...], known_tags: set[str]) -> bool:
    """Return whether most `fields` are `known_tags`, or all are a few uppercase codes."""
    return 2 * sum(field in known_tags for field in fields) > len(fields) or (
        all(field.isascii() and not field.islower() for field in fields)
        and any(map(str.isupper, fields))
        and len(set(fields)) <= len(fields) / 3
        and not any(map(INLINE_TAG_PATTERNS["word/tag"].fullmatch, fields))
    )
