"""Tag each word of a sentence."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from seqmnist.config import Settings
from seqmnist.data.datasets.tagged_text import TagReader
from seqmnist.data.examples import Examples
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.token_features import TokenChannel
from seqmnist.data.records import Records
from seqmnist.model.objectives.base import PerExampleResults, Scores
from seqmnist.model.objectives.confidence_intervals import ConfidenceInterval
from seqmnist.tasks.defaults import choose_epoch_count, choose_window
from seqmnist.tasks.scoring import Scorer
from seqmnist.tasks.span_metrics import Span, compute_f1_interval, compute_f1_scores
from seqmnist.tasks.splitting import Splitter
from seqmnist.tasks.targets import compute_label_mask, require_labels
from seqmnist.tasks.token_task import (
    TOKEN_DEFAULTS,
    VOCABULARY_SAMPLE_SIZE,
    WORD_CHANNELS,
    SentenceSplitter,
    TokenTask,
    adapt_to_vocabulary,
)

_SPAN_TAG_PATTERN = re.compile(r"O|[BIESLUM]([-_].+)?")


class TagScorer(Scorer):
    """Adds span F1 if the tags follow a span scheme, such as BIO."""

    def get_primary_metric(self, preprocessor: Preprocessor) -> str:
        # Most words are outside any span, so a model that finds no span has a high accuracy.
        return "f1" if preprocessor.has_span_tags else self.default_primary_metric

    def compute_scores(
        self,
        records: Records,
        examples: Examples,
        preprocessor: Preprocessor,
        example_results: PerExampleResults,
    ) -> Scores:
        if not _are_span_tags(preprocessor.labels):
            return {}
        true_spans, predicted_spans = _extract_unmasked_spans(
            records, preprocessor, example_results.predicted
        )
        return compute_f1_scores(true_spans, predicted_spans)

    def compute_interval(
        self,
        records: Records,
        preprocessor: Preprocessor,
        example_results: PerExampleResults,
        group_ids: np.ndarray,
    ) -> ConfidenceInterval:
        true_spans, predicted_spans = _extract_unmasked_spans(
            records, preprocessor, example_results.predicted
        )
        mask = _compute_tag_mask(records, preprocessor)
        return compute_f1_interval(true_spans, predicted_spans, group_ids[mask])


class TagTask(TokenTask):
    reader_class = TagReader
    splitter_class: type[Splitter] = SentenceSplitter
    scorer_class = TagScorer

    def get_default_settings(self, train: Records, overrides: Settings) -> Settings:
        epochs = choose_epoch_count(
            1200, len(train), self.config.batch_size, min_epochs=6, max_epochs=60
        )
        window = choose_window(list(map(len, train.items)), default=200)
        defaults = TOKEN_DEFAULTS | {"epochs": epochs, "token_dropout": 0.15, "window": window}
        sequences = train.items[:VOCABULARY_SAMPLE_SIZE]
        by_character = all(len(token) == 1 for sequence in sequences for token in sequence)
        return adapt_to_vocabulary(defaults, sequences, by_character)

    def tokenize(self, item: list[str]) -> Sequence[str]:
        return item

    def get_channels(self) -> dict[str, TokenChannel]:
        return WORD_CHANNELS

    def fit_preprocessor(self, train: Records) -> Preprocessor:
        preprocessor = super().fit_preprocessor(train)
        return dataclasses.replace(preprocessor, has_span_tags=_are_span_tags(preprocessor.labels))


def extract_spans(sentences: Iterable[list[str]]) -> set[Span]:
    """Return the spans that each sentence's tags mark. As in conlleval, an I tag can open one."""
    spans = set()
    offset = 0
    for tags in sentences:
        start = None
        entity_type = ""
        for index, tag in enumerate([*tags, "O"]):
            continues = tag[0] in "IMEL" and tag[2:] == entity_type and tags[index - 1][0] in "BIM"
            if start is not None and not continues:
                spans.add(Span(offset + start, offset + index, entity_type))
                start = None
            if start is None and tag != "O":
                start = index
                entity_type = tag[2:]
        offset += len(tags)
    return spans


def _are_span_tags(tags: list[str]) -> bool:
    return all(map(_SPAN_TAG_PATTERN.fullmatch, tags)) and any(tag[0] in "BI" for tag in tags)


def _compute_tag_mask(records: Records, preprocessor: Preprocessor) -> np.ndarray:
    return compute_label_mask(itertools.chain.from_iterable(require_labels(records)), preprocessor)


def _extract_unmasked_spans(
    records: Records, preprocessor: Preprocessor, predicted: np.ndarray
) -> tuple[set[Span], set[Span]]:
    """Return the true and the predicted spans, after removing the masked positions.

    So a span continues across a masked position, such as a word's second subword token.
    """
    mask = _compute_tag_mask(records, preprocessor)
    is_unmasked = iter(mask.tolist())
    true_tags = [[tag for tag in tags if next(is_unmasked)] for tags in require_labels(records)]
    predictions = map(preprocessor.labels.__getitem__, predicted[mask].tolist())
    predicted_tags = [list(itertools.islice(predictions, len(tags))) for tags in true_tags]
    return extract_spans(true_tags), extract_spans(predicted_tags)
