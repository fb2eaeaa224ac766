"""Normalizing text and splitting it into tokens."""

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Callable, Iterator, Sequence

_UNSPACED_SCRIPTS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
)
# Combining marks, and the Indic scripts that use them. They are parts of words, but are not in \w.
_COMBINING_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_WORD_PATTERN = re.compile(rf"(?:[^\W{_UNSPACED_SCRIPTS}]|[{_COMBINING_MARKS}])+|\S")
_MAX_MEAN_WORD_LENGTH = 12  # text with longer words is tokenized by characters
BYTE_TOKENS = [chr(byte) if 0x20 <= byte < 0x7F else f"<0x{byte:02X}>" for byte in range(256)]
"""The token of each byte: itself if it is printable ASCII, and else a name such as <0xC3>."""


def normalize_text(text: str) -> str:
    """Return `text` in lowercase NFKC form, which unifies full-width and half-width characters."""
    return unicodedata.normalize("NFKC", text).lower()


normalize_token = functools.lru_cache(maxsize=1 << 16)(normalize_text)
"""`normalize_text` with a cache, for single words and characters."""


def split_words(text: str) -> list[str]:
    """Return normalized words and punctuation. Unspaced scripts such as Chinese give characters."""
    return _WORD_PATTERN.findall(normalize_text(text))


def split_cased_words(text: str) -> list[str]:
    """Like `split_words`, but preserve case, unless no word starts with a lowercase letter."""
    words = _WORD_PATTERN.findall(unicodedata.normalize("NFKC", text))
    return words if any(word[0].islower() for word in words) else split_words(text)


@functools.lru_cache(maxsize=1 << 16)
def get_word_shape(word: str) -> str:
    """Return the first four runs of character classes in `word`: "McCoy-3" gives "AaAa"."""
    runs = itertools.groupby(word, _get_character_class)
    return "".join(character_class for character_class, _ in runs)[:4]


def _get_character_class(character: str) -> str:
    if character.isupper():
        return "A"
    if character.isalpha():
        return "a"
    return "0" if character.isdigit() else character


def split_characters(text: str) -> list[str]:
    """Return the normalized characters of `text`, with each run of whitespace as one space."""
    return list(" ".join(normalize_text(text).split()))


def split_bytes(text: str) -> list[str]:
    """Return the `BYTE_TOKENS` of `text` in UTF-8."""
    return [BYTE_TOKENS[byte] for byte in text.encode(errors="replace")]


def join_bytes(tokens: Sequence[str]) -> str:
    """Invert `split_bytes`. A byte sequence that is not valid UTF-8 becomes U+FFFD."""
    return bytes(map(BYTE_TOKENS.index, tokens)).decode(errors="replace")


def compact_text(text: str) -> str:
    """Return the normalized `text` without whitespace."""
    return "".join(unicodedata.normalize("NFKC", text).lower().split())


def make_punctuation_remover(texts: Sequence[str]) -> Callable[[str], str]:
    """Return a function of `compact_text` results that makes retyped duplicates in `texts` equal.

    Punctuation is kept between digits, as in 1.5, and in a text that has nothing else. It is also
    kept if `texts` are not prose but formulas or codes, where it is significant.
    """
    if not _is_prose(texts[:: len(texts) // 1000 + 1]):
        return str
    characters = set(string.punctuation + "".join(itertools.filterfalse(str.isascii, texts)))
    alphabet = set(normalize_text(" ".join(characters)))
    punctuation = "".join(char for char in alphabet if unicodedata.category(char)[0] == "P")
    pattern = re.compile(rf"[{re.escape('`^|~' + punctuation)}](?:(?<!\d.)|(?!\d))")
    return lambda text: text if text.isalpha() else pattern.sub("", text) or text


def normalize_for_deduplication(texts: Sequence[str]) -> Iterator[str]:
    """Return `texts` without case, whitespace and punctuation: see `make_punctuation_remover`."""
    return map(make_punctuation_remover(texts), map(compact_text, texts))


def _is_prose(texts: Sequence[str]) -> bool:
    """Return whether `texts` are mostly alphanumeric, and mostly contain spaces or non-ASCII."""
    characters = "".join("".join(texts).split())
    multiword_count = sum(" " in text or not text.isascii() for text in texts)
    alphanumeric_count = sum(
        unicodedata.category(char)[0] in "LM" or char.isdigit() for char in characters
    )
    return 2 * multiword_count > len(texts) and 3 * alphanumeric_count > 2 * len(characters)


def choose_token_unit(sample_words: Sequence[str]) -> str:
    """Return "words", or "characters" if `sample_words` are too long to be natural words."""
    has_long_words = sum(map(len, sample_words)) > _MAX_MEAN_WORD_LENGTH * len(sample_words)
    return "characters" if has_long_words else "words"
