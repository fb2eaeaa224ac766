"""Rules that several tasks use to adapt their default options to the data."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

_MAX_WINDOW = 2000  # steps
_MAX_SHORT_LENGTH = 200  # steps
_MIN_SEQUENCE_COUNT = 20  # for training on full sequences longer than _MAX_SHORT_LENGTH
_MAX_CODE_VOCABULARY_SIZE = 256
_MAX_SMALL_VOCABULARY_SIZE = 22  # fewer than the letters and punctuation of an alphabetic script
_MIN_MEAN_TOKEN_COUNT = 20
_MAX_SINGLETON_FRACTION = 0.1  # about half the distinct words of natural language occur once


def choose_epoch_count(
    step_count: int, sequence_count: int, batch_size: int, *, min_epochs: int, max_epochs: int
) -> float:
    """Return the number of epochs that gives about `step_count` updates, within the bounds."""
    steps_per_epoch = math.ceil(sequence_count / batch_size)
    return float(min(max_epochs, max(min_epochs, round(step_count / steps_per_epoch))))


def choose_window(lengths: Sequence[int], default: int) -> int:
    """Return a training window that covers the longest sequence, if feasible, or else `default`.

    With full sequences, a target can depend on any step. A few long recordings are split into
    windows instead, because they would give too few updates.
    """
    has_many = len(lengths) >= _MIN_SEQUENCE_COUNT and np.median(lengths) <= _MAX_WINDOW / 2
    if has_many or max(lengths) <= _MAX_SHORT_LENGTH:
        return max(default, min(max(lengths), _MAX_WINDOW))
    return default


def has_small_vocabulary(sequences: Iterable[Sequence[str]], by_character: bool) -> bool:
    """Whether the token `sequences` use a few frequent symbols, unlike natural language.

    The limit is higher if most tokens are codes, such as 17, k3 or x, rather than words or the
    characters of a text. A repeated sequence counts once.
    """
    counts = Counter(token for sequence in set(map(tuple, sequences)) for token in sequence)
    singleton_count = sum(count == 1 for count in counts.values())
    code_count = sum(
        token.isascii() and (len(token) == 1 or not token.isalpha()) for token in counts
    )
    has_codes = not by_character and 2 * code_count > len(counts)
    return (
        len(counts) <= (_MAX_CODE_VOCABULARY_SIZE if has_codes else _MAX_SMALL_VOCABULARY_SIZE)
        and counts.total() >= _MIN_MEAN_TOKEN_COUNT * len(counts)
        and singleton_count <= _MAX_SINGLETON_FRACTION * len(counts)
    )
