"""Find the words in text written without spaces, by tagging its characters."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from seqmnist.config import Config, Settings
from seqmnist.data.datasets.tagged_text import WordReader, has_word_breaks
from seqmnist.data.examples import Examples
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.token_features import TokenChannel
from seqmnist.data.preprocessing.tokenizers import normalize_text, normalize_token
from seqmnist.data.records import Records
from seqmnist.errors import InputError
from seqmnist.model.objectives.base import PerExampleResults, Scores
from seqmnist.model.objectives.confidence_intervals import ConfidenceInterval
from seqmnist.tasks.decoding import Decoder, Prediction
from seqmnist.tasks.defaults import choose_epoch_count, choose_window
from seqmnist.tasks.scoring import Scorer
from seqmnist.tasks.span_metrics import Span, compute_f1_interval, compute_f1_scores
from seqmnist.tasks.targets import TargetEncoder
from seqmnist.tasks.token_task import (
    TOKEN_DEFAULTS,
    VOCABULARY_SAMPLE_SIZE,
    SentenceSplitter,
    TokenTask,
    adapt_to_vocabulary,
)

# The tags of a word's middle, last, first and only character. The index is
# 2 * (the character starts a word) + (the character ends a word).
_TAGS_BY_SCHEME = {"bmes": "MEBS", "bis": "IIBS"}


class SegmentTargetEncoder(TargetEncoder):
    """Derives a tag for each character from the word boundaries."""

    def has_targets(self, records: Records) -> bool:
        return has_word_breaks(records.items)

    def get_target_labels(self, records: Records) -> Iterable[str]:
        middle, end, begin, single = tuple(_TAGS_BY_SCHEME[self.config.tag_scheme])
        return "".join(
            single if length == 1 else begin + middle * (length - 2) + end
            for length in map(len, _iterate_words(records))
        )


class SegmentDecoder(Decoder):
    def decode_outputs(self, outputs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the best tag sequence that forms words, with a boundary after each of `lengths`.

        This is Viterbi decoding with two states: inside a word, and at a word boundary.
        """
        classes = _get_classes(self.config)
        tags = _TAGS_BY_SCHEME[self.config.tag_scheme]
        class_indices = np.array([classes.index(tag) for tag in tags])
        scores = outputs[:, class_indices].astype(float)
        scores[np.ix_(np.cumsum(lengths) - 1, (0, 2))] = -np.inf  # the tags that end no word

        inside_score = -np.inf
        boundary_score = 0.0
        backpointers = []  # [character][ends a word]: whether it starts a word on the best path
        for middle, end, begin, single in scores.tolist():
            to_inside = (inside_score + middle, boundary_score + begin)
            to_boundary = (inside_score + end, boundary_score + single)
            backpointers.append((to_inside[1] > to_inside[0], to_boundary[1] > to_boundary[0]))
            inside_score = max(to_inside)
            boundary_score = max(to_boundary)

        path = []
        ends_word = True
        for backpointer in reversed(backpointers):
            starts_word = backpointer[ends_word]
            path.append(2 * starts_word + ends_word)
            ends_word = starts_word
        return class_indices[path[::-1]]

    def make_predictions(
        self,
        records: Records,
        examples: Examples,
        preprocessor: Preprocessor,
        outputs: np.ndarray,
        decision_scores: np.ndarray,
    ) -> list[Prediction]:
        """Return the words of each record. Spaces in the input stay word boundaries."""
        text = "".join(_iterate_words(records))
        lengths = np.fromiter(map(len, _iterate_words(records)), np.int64)
        spans = _get_predicted_spans(self.decode_outputs(decision_scores, lengths), self.config)
        words = [text[span.start : span.end] for span in spans]
        record_offsets = np.searchsorted(
            [span.start for span in spans], [*examples.start_offsets, len(text)]
        )
        return [{"words": words[start:end]} for start, end in itertools.pairwise(record_offsets)]

    def make_empty_prediction(self) -> Prediction:
        return {"words": []}

    def format_prediction(self, prediction: Prediction) -> str:
        return " ".join(prediction["words"])


class SegmentScorer(Scorer):
    """Adds word F1, and the recall of words that are not in the training data."""

    default_primary_metric = "f1"

    def compute_scores(
        self,
        records: Records,
        examples: Examples,
        preprocessor: Preprocessor,
        example_results: PerExampleResults,
    ) -> Scores:
        training_words = set(preprocessor.training_words)
        true_spans = _get_true_spans(records)
        predicted_spans = set(_get_predicted_spans(example_results.predicted, self.config))
        unseen_matches = [
            span in predicted_spans
            for span, word in zip(true_spans, _iterate_words(records), strict=True)
            if normalize_text(word) not in training_words
        ]
        scores = compute_f1_scores(set(true_spans), predicted_spans)
        if unseen_matches:
            scores["unseen_recall"] = sum(unseen_matches) / len(unseen_matches)
        return scores | {"unseen_words": len(unseen_matches)}

    def compute_interval(
        self,
        records: Records,
        preprocessor: Preprocessor,
        example_results: PerExampleResults,
        group_ids: np.ndarray,
    ) -> ConfidenceInterval:
        predicted_spans = _get_predicted_spans(example_results.predicted, self.config)
        return compute_f1_interval(set(_get_true_spans(records)), set(predicted_spans), group_ids)


class SegmentTask(TokenTask):
    reader_class = WordReader
    splitter_class = SentenceSplitter
    target_encoder_class = SegmentTargetEncoder
    decoder_class = SegmentDecoder
    scorer_class = SegmentScorer
    streaming_restriction = "--task segment uses later characters to place each word boundary"

    def get_default_settings(self, train: Records, overrides: Settings) -> Settings:
        epochs = choose_epoch_count(
            2500, len(train), self.config.batch_size, min_epochs=4, max_epochs=60
        )
        window = choose_window([sum(map(len, words)) for words in train.items], default=200)
        defaults = TOKEN_DEFAULTS | {"epochs": epochs, "vocab_size": 1_000_000, "window": window}
        sequences = map(self.tokenize, train.items[:VOCABULARY_SAMPLE_SIZE])
        return adapt_to_vocabulary(defaults, sequences, by_character=True)

    def tokenize(self, item: list[str]) -> Sequence[str]:
        return list(map(normalize_token, "".join(item)))

    def get_channels(self) -> dict[str, TokenChannel]:
        channels = {"character": TokenChannel()}
        if self.config.ngrams:
            channels["left_pair"] = TokenChannel(paired_with="previous")
            channels["right_pair"] = TokenChannel(paired_with="next")
            channels["kind"] = TokenChannel(lambda token: unicodedata.category(token[0]))
        return channels

    def fit_preprocessor(self, train: Records) -> Preprocessor:
        if not self.target_encoder.has_targets(train):
            raise InputError(
                f"{train.source} has no word boundaries. Put spaces between its words."
            )
        return dataclasses.replace(
            super().fit_preprocessor(train),
            labels=_get_classes(self.config),
            training_words=sorted(set(map(normalize_text, _iterate_words(train)))),
        )


def _get_classes(config: Config) -> list[str]:
    return list(config.tag_scheme.upper())


def _iterate_words(records: Records) -> Iterable[str]:
    return itertools.chain.from_iterable(records.items)


def _get_true_spans(records: Records) -> list[Span]:
    boundaries = [0, *itertools.accumulate(map(len, _iterate_words(records)))]
    return list(itertools.starmap(Span, itertools.pairwise(boundaries)))


def _get_predicted_spans(class_indices: np.ndarray, config: Config) -> list[Span]:
    """Return the word spans, given each character's class in `class_indices`."""
    start_classes = [_get_classes(config).index(tag) for tag in "BS"]
    starts = np.flatnonzero(np.isin(class_indices, start_classes))
    boundaries = [*starts.tolist(), len(class_indices)]
    return list(itertools.starmap(Span, itertools.pairwise(boundaries)))
