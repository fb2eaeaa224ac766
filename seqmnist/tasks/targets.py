"""The target encoder: how a task's labels become training targets, and the loss on them."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from seqmnist.config import Config
from seqmnist.data.examples import Examples
from seqmnist.data.masking import MISSING_LABEL, infer_class_mask_labels
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.vocabulary import (
    encode_labels,
    make_labels,
    normalize_integer_label,
)
from seqmnist.data.records import Records
from seqmnist.errors import InputError
from seqmnist.model.objectives.base import Objective
from seqmnist.model.objectives.classification import ClassificationObjective


class TargetEncoder:
    """Encodes labels as class indices: one per step if `per_step`, else one per sequence."""

    def __init__(self, config: Config, per_step: bool) -> None:
        self.config = config
        self.per_step = per_step

    def has_targets(self, records: Records) -> bool:
        return records.labels is not None

    def get_target_labels(self, records: Records) -> Iterable[str]:
        """Return the label of each target of `records`, as one flat sequence."""
        labels = require_labels(records)
        return itertools.chain.from_iterable(labels) if self.per_step else labels

    def fit_labels(self, preprocessor: Preprocessor, train: Records) -> Preprocessor:
        """Return `preprocessor` with the classes of `train`, and the labels that mask a target."""
        labels = list(self.get_target_labels(train))
        normalized = set(map(normalize_integer_label, set(labels)))
        mask_labels = infer_class_mask_labels(normalized) if self.per_step else []
        preprocessor = dataclasses.replace(preprocessor, mask_labels=mask_labels)
        mask = compute_label_mask(labels, preprocessor)
        if not mask.any():
            raise make_all_masked_error(train)
        classes = make_labels(
            itertools.compress(labels, mask), train.source, self.config.label_variants
        )
        return dataclasses.replace(preprocessor, labels=classes)

    def attach_targets(
        self, examples: Examples, records: Records, preprocessor: Preprocessor
    ) -> Examples:
        """Return `examples` with the targets of `records` and their mask."""
        labels = list(self.get_target_labels(records))
        mask = compute_label_mask(labels, preprocessor)
        targets = np.where(mask, encode_labels(labels, preprocessor.labels), 0)
        return dataclasses.replace(examples, targets=targets).with_mask(mask)

    def make_objective(self, preprocessor: Preprocessor) -> Objective:
        return ClassificationObjective(len(preprocessor.labels), self.config.label_smoothing)


def compute_label_mask(labels: Iterable[str], preprocessor: Preprocessor) -> np.ndarray:
    """Return, for each of `labels`, False if it masks its target."""
    mask_labels = {MISSING_LABEL, *preprocessor.mask_labels}.difference(preprocessor.labels)
    return ~np.fromiter(map(mask_labels.__contains__, labels), bool)


def require_labels(records: Records) -> list[Any]:
    """Return `records.labels`, or raise `InputError` if the records are unlabeled."""
    if records.labels is None:
        raise InputError(f"{records.source} has no labels. To label it, use seqmnist predict.")
    return records.labels


def make_all_masked_error(records: Records) -> InputError:
    return InputError(
        f"{records.source}: expected at least one unmasked target in each split, but all targets "
        "of one are missing, null or -100. Check the target column, or give --val-data if only "
        "the held-out part has no targets."
    )
