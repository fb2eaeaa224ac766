"""Building vocabularies and class lists, and encoding tokens and labels as ids."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

import numpy as np

from seqmnist.data.examples import UNSEEN_LABEL
from seqmnist.data.preprocessing.preprocessor import UNKNOWN_TOKEN_ID
from seqmnist.data.preprocessing.tokenizers import normalize_text
from seqmnist.errors import InputError

UNKNOWN_TOKEN = "<unk>"
MAX_CLASSES = 50_000
_MAX_TYPO_RATE = 0.1
_DECIMAL_INTEGER = re.compile(r"-?\d{1,30}([.,](0{1,2}|0{4,})|\.\d+[eE]\+\d\d)|-?\d[eE]\+0\d")


def make_vocabulary(counts: Counter[str], min_count: int, max_size: int) -> list[str]:
    """Return `UNKNOWN_TOKEN`, then the tokens with at least `min_count`, most frequent first."""
    tokens = sorted(
        token for token, count in counts.items() if count >= min_count and token != UNKNOWN_TOKEN
    )
    tokens.sort(key=counts.__getitem__, reverse=True)
    return [UNKNOWN_TOKEN, *tokens[: max_size - 1]]


def make_labels(labels: Iterable[str], source: str, variants: str = "auto") -> list[str]:
    """Return the distinct `labels` in natural sort order, where 2 precedes 10.

    Variants of one label, such as Spam and spam, merge into the most frequent spelling, as
    --label-variants `variants` decides. `source` names the data in errors.
    """
    counts = Counter(labels)
    groups: dict[str, list[str]] = {}
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        is_distinct = variants == "keep" or (len(label) == 1 and label.isalpha())
        groups.setdefault(label if is_distinct else _get_label_key(label), []).append(label)
    if variants == "auto":
        _check_variants_are_synonyms(list(groups.values()), counts, source)
    classes = sorted((group[0] for group in groups.values()), key=_get_natural_sort_key)
    if len(classes) < 2:
        raise InputError(
            f"{source}: every label is {classes[0]!r}, and a classifier needs two classes. "
            "If that is the wrong column, give --label-column."
        )
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{source}: {len(classes):,} different labels, and the limit is {MAX_CLASSES:,}. "
            "If that is the wrong column, give --label-column."
        )
    return classes


def normalize_integer_label(label: str) -> str:
    """Return 7 for 7.0, 7,00 or 7.000e+00, and any other `label` unchanged, such as 7,000."""
    if not _DECIMAL_INTEGER.fullmatch(label):
        return label
    number = Decimal(label.replace(",", "."))
    return str(int(number)) if number == int(number) else label


def _get_label_key(label: str) -> str:
    """Return the key that variants share: they differ in case, width, a final period, or ".0"."""
    return normalize_integer_label(re.sub(r"(?<=[^\W_])\.$", "", normalize_text(label)))


def _check_variants_are_synonyms(
    groups: list[list[str]], counts: Counter[str], source: str
) -> None:
    """Raise InputError unless each of `groups`, most frequent label first, is clearly one class.

    That holds for numbers, for rare variants, and where several words all have variants.
    """
    if len(groups) > 1 and all(len(group) > 1 for group in groups) and max(map(len, counts)) > 2:
        return
    for label, *variants in groups:
        is_number = _get_label_key(label).lstrip("-").isdecimal()
        if variants and not is_number and counts[variants[0]] > _MAX_TYPO_RATE * counts[label]:
            raise InputError(
                f"{source}: the labels {label!r} ({counts[label]:,} times) and {variants[0]!r} "
                f"({counts[variants[0]]:,} times) could be one class or two. Give --label-variants "
                "merge or --label-variants keep."
            )


def _get_natural_sort_key(label: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda match: match[0].zfill(20), label), label


def encode_tokens(tokens: Iterable[str], vocabulary: list[str]) -> np.ndarray:
    """Return the int32 index of each token in `vocabulary`, or `UNKNOWN_TOKEN_ID`."""
    id_by_token = {token: token_id for token_id, token in enumerate(vocabulary)}
    return np.fromiter(map(id_by_token.get, tokens, itertools.repeat(UNKNOWN_TOKEN_ID)), np.int32)


def encode_labels(labels: Iterable[str], classes: list[str]) -> np.ndarray:
    """Return the int32 index of each label in `classes`, or `UNSEEN_LABEL`.

    An exact match takes precedence over a variant, such as spam for Spam or 7.0 for 7.
    """
    id_by_name = {_get_label_key(name): class_id for class_id, name in enumerate(classes)}
    id_by_name |= {name: class_id for class_id, name in enumerate(classes)}

    @functools.cache
    def get_class_id(label: str) -> int:
        return id_by_name.get(label, id_by_name.get(_get_label_key(label), UNSEEN_LABEL))

    return np.fromiter(map(get_class_id, labels), np.int32)
