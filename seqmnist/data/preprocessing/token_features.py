"""Per-token input features, such as the token itself, its suffix, or its bigram.

Tokens repeat, so each feature is computed once per distinct token and then gathered by index.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from seqmnist.data.preprocessing.vocabulary import encode_tokens


class FactorizedStrings(NamedTuple):
    """A dictionary-encoded list of strings: element `i` is `uniques[codes[i]]`."""

    uniques: list[str]
    codes: np.ndarray

    @staticmethod
    def from_strings(strings: Iterable[str]) -> FactorizedStrings:
        code_by_string: dict[str, int] = defaultdict(itertools.count().__next__)
        codes = np.fromiter(map(code_by_string.__getitem__, strings), np.int64)
        return FactorizedStrings(list(code_by_string), codes)

    def count_values(self) -> Counter[str]:
        counts = Counter[str]()
        for value, count in zip(self.uniques, np.bincount(self.codes).tolist(), strict=True):
            counts[value] += count
        return counts

    def to_token_ids(self, vocabulary: list[str]) -> np.ndarray:
        return encode_tokens(self.uniques, vocabulary)[self.codes]


class TokenChannel(NamedTuple):
    """One feature of each token. Each channel has its own embedding."""

    feature: Callable[[str], str] = str
    paired_with: str = ""  # "previous" or "next": a space-separated bigram with that token

    def extract_features(self, tokens: FactorizedStrings, lengths: np.ndarray) -> FactorizedStrings:
        """Return the feature of each of `tokens`, which are concatenated sequences of `lengths`.

        In a bigram, a neighbor outside the sequence is the empty string.
        """
        features = FactorizedStrings.from_strings(map(self.feature, tokens.uniques))
        codes = features.codes[tokens.codes]
        if not self.paired_with:
            return FactorizedStrings(features.uniques, codes)
        values = [*features.uniques, ""]
        boundary_code = len(features.uniques)
        end_offsets = np.cumsum(lengths)[lengths > 0]
        if self.paired_with == "previous":
            left_codes = np.roll(codes, 1)
            left_codes[end_offsets - lengths[lengths > 0]] = boundary_code
            right_codes = codes
        else:
            left_codes = codes
            right_codes = np.roll(codes, -1)
            right_codes[end_offsets - 1] = boundary_code
        pairs, pair_codes = np.unique(left_codes * len(values) + right_codes, return_inverse=True)
        unique_lefts, unique_rights = np.divmod(pairs, len(values))
        bigrams = [
            f"{values[left]} {values[right]}"
            for left, right in zip(unique_lefts.tolist(), unique_rights.tolist(), strict=True)
        ]
        return FactorizedStrings(bigrams, pair_codes)

    def extract_feature(self, previous_token: str | None, token: str) -> str:
        """Return the feature of one streamed `token`. Not valid if `paired_with` is "next"."""
        if not self.paired_with:
            return self.feature(token)
        previous_feature = "" if previous_token is None else self.feature(previous_token)
        return f"{previous_feature} {self.feature(token)}"


def flatten_sequences(sequences: Iterable[Sequence[str]]) -> tuple[FactorizedStrings, np.ndarray]:
    """Return the concatenated tokens and each sequence's length. Consumes `sequences` lazily."""
    lengths: list[int] = []

    def record_lengths() -> Iterator[Sequence[str]]:
        for sequence in sequences:
            lengths.append(len(sequence))
            yield sequence

    tokens = FactorizedStrings.from_strings(itertools.chain.from_iterable(record_lengths()))
    return tokens, np.array(lengths, np.int64)
