"""Classify a text."""

from collections.abc import Iterator, Sequence

import numpy as np

from seqmnist.config import Settings
from seqmnist.data import leakage
from seqmnist.data.datasets.labeled_text import TextReader
from seqmnist.data.preprocessing import tokenizers
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.token_features import TokenChannel
from seqmnist.data.preprocessing.vocabulary import UNKNOWN_TOKEN
from seqmnist.data.records import Records
from seqmnist.tasks.decoding import Decoder, Prediction
from seqmnist.tasks.defaults import choose_epoch_count
from seqmnist.tasks.splitting import Splitter
from seqmnist.tasks.token_task import (
    TOKEN_DEFAULTS,
    VOCABULARY_SAMPLE_SIZE,
    WORD_CHANNELS,
    TokenTask,
    adapt_to_vocabulary,
)


class TextSplitter(Splitter):
    def compute_content_hashes(self, records: Records) -> leakage.ContentHashes:
        """Duplicates may differ in case, spacing, punctuation, and after `--max-length`."""
        remove_punctuation = tokenizers.make_punctuation_remover(records.items)
        max_length = self.config.max_length

        def generate_keys() -> Iterator[str]:
            for text in records.items:
                compact = tokenizers.compact_text(text)
                yield remove_punctuation(compact)
                is_long = len(text) > max_length
                yield "".join(tokenizers.split_words(text)[:max_length]) if is_long else compact

        hashes = leakage.hash_texts(generate_keys()).hashes.reshape(-1, 2)
        is_distinct = np.column_stack([np.ones(len(hashes), bool), hashes[:, 0] != hashes[:, 1]])
        return leakage.ContentHashes(np.nonzero(is_distinct)[0], hashes[is_distinct])


class TextDecoder(Decoder):
    def make_empty_prediction(self) -> Prediction:
        return {"label": None, "probability": None, "top": {}}


class TextTask(TokenTask):
    reader_class = TextReader
    splitter_class = TextSplitter
    decoder_class = TextDecoder
    per_step = False

    def get_default_settings(self, train: Records, overrides: Settings) -> Settings:
        sample_words = [
            word for text in train.items[:1000] for word in tokenizers.split_words(text[:1000])
        ]
        token_unit = overrides.get("tokens") or tokenizers.choose_token_unit(sample_words)
        multi_character_count = sum(len(word) > 1 for word in sample_words)
        defaults = TOKEN_DEFAULTS | {
            "input_dropout": 0.6,
            "token_dropout": 0.1,
            "weight_decay": 0.1,
            "tokens": token_unit,
            "spelling": token_unit == "words" and 2 * multi_character_count > len(sample_words),
            "min_count": 2 if len(train) >= 2000 else 1,
            "epochs": choose_epoch_count(
                2000, len(train), self.config.batch_size, min_epochs=5, max_epochs=40
            ),
        }
        by_character = token_unit == "characters"
        tokenize = tokenizers.split_characters if by_character else tokenizers.split_words
        sequences = (tokenize(text[:1000]) for text in train.items[:VOCABULARY_SAMPLE_SIZE])
        return adapt_to_vocabulary(defaults, sequences, by_character)

    def tokenize(self, item: str) -> Sequence[str]:
        return self._split_tokens(item)[: self.config.max_length] or [UNKNOWN_TOKEN]

    def get_channels(self) -> dict[str, TokenChannel]:
        config = self.config
        token = WORD_CHANNELS["word"] if config.spelling else TokenChannel()
        channels = {"token": token}
        if config.ngrams:
            channels["pair"] = TokenChannel(token.feature, paired_with="previous")
        if config.spelling:
            channels |= {name: WORD_CHANNELS[name] for name in ("suffix3", "shape")}
        return channels

    def get_data_warnings(self, records: Records, preprocessor: Preprocessor) -> list[str]:
        max_length = self.config.max_length
        truncated_count = sum(
            len(text) > max_length and len(self._split_tokens(text)) > max_length
            for text in records.items
        )
        if not truncated_count:
            return []
        return [f"{truncated_count:,} texts are truncated to --max-length {max_length}"]

    def _split_tokens(self, text: str) -> list[str]:
        if self.config.tokens == "characters":
            return tokenizers.split_characters(text)
        if self.config.spelling:
            return tokenizers.split_cased_words(text)
        return tokenizers.split_words(text)
