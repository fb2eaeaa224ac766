"""Parsing localized numbers, such as 1,250.5, 1.250,5, $1 250 and 2.21M, and missing values."""

import functools
import math
import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np

from seqmnist.data.formats.arrow import ArrowArray, pa, pc
from seqmnist.data.formats.string_array import StringArray

MAX_FLOAT32 = 3e38
_MISSING_VALUE = re.compile(
    r"|na|n/a|-?nan|nat|null|none|missing|<na>|\?|\.|-+|–|—|#[\w/]+[!?]?", re.IGNORECASE
)
_SYMBOL_TRANSLATION = str.maketrans({"−": "-", "–": "-", "’": " ", "'": " ", "%": None})
_MAGNITUDE_EXPONENTS = {"k": "e3", "K": "e3", "M": "e6", "B": "e9"}
_INTEGER_WITH_MAGNITUDE = re.compile(r"\d+ ?[kKMB]")
_EXPONENT = r"([eE][+-]?\d+)?"
_PLAIN_NUMBER = re.compile(rf"[+-]?\d+(\.\d*)?{_EXPONENT}")
_PATTERN_BY_DECIMAL = {
    ".": re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([, ]\d{{2,3}})*[, ]\d{{3}})(\.\d*)?|\.\d+){_EXPONENT}"
    ),
    ",": re.compile(rf"[+-]?((\d+|[1-9]\d{{0,2}}([. ]\d{{3}})+)(,\d+)?|,\d+){_EXPONENT}"),
}
_THOUSANDS_BY_DECIMAL = {".": ",", ",": "."}


def is_missing_value(field: str) -> bool:
    return bool(_MISSING_VALUE.fullmatch(field))


@functools.lru_cache(maxsize=1 << 16)
def get_readings(field: str) -> dict[str, float]:
    """Return {decimal separator: value} for each separator that fits `field`. 1,250 has two."""
    if len(field) > 400:
        return {}
    text = unicodedata.normalize("NFKC", field).translate(_SYMBOL_TRANSLATION)
    text = re.sub(r"[$€£¥₹] ?| ?[€£]", "", text).strip()
    if negative := re.fullmatch(r"\((\d.*)\)|(\d.*)-", text):  # accounting notation
        text = "-" + (negative[1] or negative[2])
    if exponent := _MAGNITUDE_EXPONENTS.get(text[-1:]):
        text = text[:-1].rstrip() + exponent
    return {
        decimal: float(re.sub(f"[ {_THOUSANDS_BY_DECIMAL[decimal]}]", "", text).replace(",", "."))
        for decimal, pattern in _PATTERN_BY_DECIMAL.items()
        if pattern.fullmatch(text)
    }


def is_number(field: str) -> bool:
    """Return whether `field` alone shows that it is a number. 5K or 12B may be a name."""
    if _PLAIN_NUMBER.fullmatch(field):
        return True
    return bool(get_readings(field)) and not _INTEGER_WITH_MAGNITUDE.fullmatch(field)


def parse_number(field: str, decimal: str) -> float | None:
    """Return the value of `field`: NaN if it is missing, and None if it is not a finite number."""
    if decimal == "." and _PLAIN_NUMBER.fullmatch(field):
        value = float(field)
    elif readings := get_readings(field):
        value = readings.get(decimal, next(iter(readings.values())))
    else:
        return math.nan if is_missing_value(field) else None
    return value if abs(value) < MAX_FLOAT32 else None


def parse_array(fields: ArrowArray, decimal: str) -> np.ndarray:
    """Return `fields` as float64: NaN for a missing value, and infinity for any other text."""
    texts = fields
    if decimal == ",":
        texts = pc.replace_substring(pc.replace_substring(fields, ".", "?"), ",", ".")
    try:
        texts[:100].cast(pa.float64())  # a cast in which most fields fail is slow
        return np.asarray(texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        is_plain = pc.match_substring_regex(texts, f"^{_PLAIN_NUMBER.pattern}$")
    values = np.array(pc.if_else(is_plain, texts, "nan").cast(pa.float64()))
    codes, uniques = StringArray(fields.filter(pc.invert(is_plain))).factorize()
    numbers = (parse_number(field, decimal) for field in uniques)
    unique_values = np.array([math.inf if number is None else number for number in numbers])
    values[~np.asarray(is_plain)] = unique_values[codes]
    return values


def find_decimal_separators(
    columns: Sequence[Sequence[str]], delimiter: str | None
) -> tuple[set[str], str]:
    """Return the decimal separators that `columns` imply, and a field that fits both, or ""."""
    text = "\n".join(map("\n".join, columns)) + "\n"
    if "," not in text and re.search(r"\.(\d\d?|\d{4}.*)\n|\b0\.\d", text):
        return {"."}, ""
    separators: set[str] = set()
    example = ""
    for column in columns:
        readings = {field: get_readings(field) for field in set(column) if set(field) & set(",.")}
        separators.update(*(values for values in readings.values() if len(values) == 1))
        ambiguous = sorted(field for field, values in readings.items() if len(values) == 2)
        if not ambiguous:
            continue
        separator = "," if "," in ambiguous[0] else "."
        # Beside 950, 1,250 is 1250. A point groups thousands only in European spreadsheets.
        has_hundreds = any(re.fullmatch(r"-?\d{3}", field) for field in column)
        may_group = separator == "," or delimiter == ";" or any(f[-1] == "0" for f in ambiguous)
        if len(ambiguous) == len(readings) and has_hundreds and may_group:
            separators.add(_THOUSANDS_BY_DECIMAL[separator])
        if "," not in example:
            example = ambiguous[0]
    return separators, example


def normalize_label(label: object) -> str:
    """Return `label` as text, in which 7, 7.0 and 7.000e+00 are equal. 7,000 is not 7."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    integer_match = re.fullmatch(
        r"-?\d+(?:[.,](?:00?|0{4,})|\.\d+e\+\d\d)", text := text.strip(), re.IGNORECASE
    )
    number = float(text.replace(",", ".")) if integer_match else 0.5
    return str(int(number)) if number.is_integer() else text


def correct_labels(labels: Collection[str]) -> dict[str, str]:
    """Return {label: corrected label}: 7 for 7e+00 or a full-width 7, and `good` for `good.`"""
    corrections = {}
    for label in labels:
        if re.fullmatch(r"-?\de\+0\d", label, re.IGNORECASE):
            corrections[label] = str(int(float(label)))
        elif label.isdecimal():
            corrections[label] = unicodedata.normalize("NFKC", label)
        else:
            is_typo = label.endswith(".") and label[-2:-1].isalnum() and label[:-1] in labels
            corrections[label] = label[:-1] if is_typo else label
    return corrections
