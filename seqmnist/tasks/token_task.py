"""The base class of tasks with token inputs: vocabularies, token encoding and token dropout."""

import dataclasses
import weakref
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqmnist.config import OPTIONS, Settings
from seqmnist.data import leakage
from seqmnist.data.examples import Batch, Examples
from seqmnist.data.preprocessing.preprocessor import UNKNOWN_TOKEN_ID, Preprocessor
from seqmnist.data.preprocessing.token_features import (
    FactorizedStrings,
    TokenChannel,
    flatten_sequences,
)
from seqmnist.data.preprocessing.tokenizers import (
    get_word_shape,
    normalize_for_deduplication,
    normalize_text,
)
from seqmnist.data.preprocessing.vocabulary import make_vocabulary
from seqmnist.data.records import Records
from seqmnist.tasks.base import Task
from seqmnist.tasks.defaults import has_small_vocabulary
from seqmnist.tasks.splitting import Splitter

WORD_CHANNELS = {
    "word": TokenChannel(normalize_text),
    "suffix3": TokenChannel(lambda word: normalize_text(word[-3:])),
    "suffix2": TokenChannel(lambda word: normalize_text(word[-2:])),
    "shape": TokenChannel(get_word_shape),
}
"""The channels other than "word" also carry information for out-of-vocabulary words."""

VOCABULARY_SAMPLE_SIZE = 2000  # sequences
_DROPOUT_OPTIONS = ("dropout", "input_dropout", "token_dropout", "pair_dropout")
TOKEN_DEFAULTS: Settings = {
    "layers": 1,
    "hidden": (128,),
    "bidirectional": True,
    "dropout": 0.4,
    "input_dropout": 0.4,
    "token_dropout": 0.05,
    "lr": 1e-2,
}


class _TokenFeatures(NamedTuple):
    channels: dict[str, FactorizedStrings]  # the feature of every token, by channel name
    lengths: np.ndarray  # of the sequences


# `fit_preprocessor` leaves the training split's features here for the `encode` that follows it.
_pending_features: dict[tuple[int, str], _TokenFeatures] = {}


def adapt_to_vocabulary(
    defaults: Settings, sequences: Iterable[Sequence[str]], by_character: bool
) -> Settings:
    """Return `defaults`, with no dropout if the token `sequences` have a small vocabulary.

    In such data, as in parity, one dropped token can change the target.
    """
    if not has_small_vocabulary(sequences, by_character):
        return defaults
    return defaults | dict.fromkeys(_DROPOUT_OPTIONS, 0.0)


class SentenceSplitter(Splitter):
    def compute_content_hashes(self, records: Records) -> leakage.ContentHashes:
        """Sentences that differ only in case, spacing or punctuation are duplicates."""
        sentences = list(map(" ".join, records.items))
        return leakage.hash_items(normalize_for_deduplication(sentences))


class TokenTask(Task):
    @abstractmethod
    def tokenize(self, item: Any) -> Sequence[str]:
        """Return the tokens of one of `Records.items`."""

    @abstractmethod
    def get_channels(self) -> dict[str, TokenChannel]:
        """Return the input channels by name. Each has its own vocabulary and embedding."""

    def fit_preprocessor(self, train: Records) -> Preprocessor:
        config = self.config
        key = self._make_features_key(train)
        channels, lengths = _pending_features[key] = self._extract_features(train)
        weakref.finalize(train, _pending_features.pop, key, None)
        vocabularies = {
            name: make_vocabulary(features.count_values(), config.min_count, config.vocab_size)
            for name, features in channels.items()
        }
        mean_length = round(int(lengths.sum()) / len(lengths))
        return dataclasses.replace(
            self.target_encoder.fit_labels(self.make_reference_preprocessor(train), train),
            typical_length=min(mean_length, config.window),
            vocabularies=vocabularies,
        )

    def encode(self, records: Records, preprocessor: Preprocessor) -> Examples:
        pending = _pending_features.pop(self._make_features_key(records), None)
        channels, lengths = pending or self._extract_features(records)
        token_ids = [
            channels[name].to_token_ids(vocabulary)
            for name, vocabulary in preprocessor.vocabularies.items()
        ]
        targets = np.zeros(len(token_ids[0]) if self.per_step else len(lengths), np.int32)
        examples = Examples(np.stack(token_ids, axis=1), lengths, targets, self.per_step)
        if not self.target_encoder.has_targets(records):
            return examples
        return self.target_encoder.attach_targets(examples, records, preprocessor)

    def _extract_features(self, records: Records) -> _TokenFeatures:
        tokens, lengths = flatten_sequences(map(self.tokenize, records.items))
        channels = {
            name: channel.extract_features(tokens, lengths)
            for name, channel in self.get_channels().items()
        }
        return _TokenFeatures(channels, lengths)

    def _make_features_key(self, records: Records) -> tuple[int, str]:
        """Identify `records`, while they are alive, and the options that tokenize them."""
        names = [name for name, option in OPTIONS.items() if option.affects_preprocessing]
        return id(records), repr([getattr(self.config, name) for name in ("task", *names)])

    def preprocess_batch(self, batch: Batch, preprocessor: Preprocessor, step: int | None) -> Batch:
        """In training, replace random token ids with the unknown token's."""
        config = self.config
        dropout_rates = [
            config.pair_dropout if "pair" in name else config.token_dropout
            for name in preprocessor.vocabularies
        ]
        if step is None or not any(dropout_rates):
            return batch
        noise = self.make_noise_rng(step).random(batch.inputs.shape, np.float32)
        is_dropped = noise < dropout_rates
        return batch._replace(inputs=np.where(is_dropped, UNKNOWN_TOKEN_ID, batch.inputs))
