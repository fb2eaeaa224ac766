"""Month names in English and in other European languages."""

import re
import unicodedata

ENGLISH_ABBREVIATIONS = (
    "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec",
)  # fmt: skip
# French, German, Dutch, Spanish, Portuguese, Italian and Scandinavian, in full and abbreviated.
_FOREIGN_NAMES = (
    "janvier janv januar jänner jän januari enero ene janeiro gennaio gen",
    "février févr fév februar februari febrero fevereiro febbraio",
    "mars märz mär mrz maart mrt marts marzo março",
    "avril avr abril abr aprile",
    "mai mei maj mayo maio maggio mag",
    "juin juni junio junho giugno giu",
    "juillet juil juill juli julio julho luglio lug",
    "août aoû augustus augusti agosto ago",
    "septembre sept septiembre setembro settembre set",
    "octobre oktober okt octubre outubro out ottobre ott",
    "novembre noviembre novembro",
    "décembre déc dezember dez diciembre dic dezembro dicembre desember des",
)
_WORD = re.compile(r"(?:de )?([^\W\d_]{3,})\.?(?: de\b)?")


def _normalize_word(word: str) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKD", word.lower()))


_ABBREVIATION_BY_NAME = {
    _normalize_word(name): abbreviation
    for abbreviation, names in zip(ENGLISH_ABBREVIATIONS, _FOREIGN_NAMES, strict=True)
    for name in (abbreviation, *names.split())
} | {
    name: name[:3]
    for name in (
        "january", "february", "march", "april", "june", "july", "august", "september", "october",
        "november", "december",
    )
}  # fmt: skip


def translate_month_names(field: str) -> str:
    """Return `field` with each month name replaced by its English abbreviation."""
    return _WORD.sub(
        lambda word: _ABBREVIATION_BY_NAME.get(_normalize_word(word[1]), word[0]), field
    )
