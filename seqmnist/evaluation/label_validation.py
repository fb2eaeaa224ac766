"""Validate the labels of a data split against the classes of a model."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from seqmnist.config.synthetic_problems import parse_problem_name
from seqmnist.data.examples import UNSEEN_LABEL
from seqmnist.data.formats.file_io import format_name_list
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.vocabulary import encode_labels
from seqmnist.errors import InputError
from seqmnist.evaluation.result import EncodedSplit
from seqmnist.tasks.base import Task
from seqmnist.tasks.targets import make_all_masked_error, require_labels


class _UnseenLabels(NamedTuple):
    target_count: int  # targets whose label is not a class of the model
    examples_text: str  # the most frequent of these labels, quoted and comma-separated


def check_labels(task: Task, split: EncodedSplit, preprocessor: Preprocessor) -> None:
    """Raise InputError unless `split` has an unmasked target that the model can predict."""
    if not task.target_encoder.has_targets(split.records):
        require_labels(split.records)
    unmasked_count = _count_unmasked_targets(split)
    if not unmasked_count:
        raise make_all_masked_error(split.records)
    unseen = _find_unseen_labels(task, split, preprocessor)
    if unseen.target_count == unmasked_count:
        model_labels = ", ".join(map(repr, preprocessor.labels[:10]))
        raise InputError(
            f"{split.records.source}: none of its labels ({unseen.examples_text}) is one of the "
            f"model's ({model_labels}). See --label-column."
        )


def collect_split_warnings(
    task: Task, split: EncodedSplit, preprocessor: Preprocessor
) -> list[str]:
    """Return the warnings of the reader and the task, and those on masked and unseen labels."""
    warnings = [*split.records.warnings, *task.get_data_warnings(split.records, preprocessor)]
    target_count = split.examples.target_count
    masked_count = target_count - _count_unmasked_targets(split)
    # A synthetic problem's mask is part of its definition.
    if masked_count and not parse_problem_name(split.records.source):
        warnings.append(
            f"{masked_count:,} of {target_count:,} targets are masked, and have no loss and no "
            "score"
        )
    if merges := _describe_merged_labels(task, split, preprocessor):
        warnings.append(f"label variants were merged: {format_name_list(merges)}")
    unseen = _find_unseen_labels(task, split, preprocessor)
    if unseen.target_count:
        warnings.append(
            f"{unseen.target_count:,} labels never seen in training count as errors: "
            f"{unseen.examples_text}"
        )
    return [f"{split.records.source}: {warning}." for warning in warnings]


def _describe_merged_labels(
    task: Task, split: EncodedSplit, preprocessor: Preprocessor
) -> list[str]:
    """Return text such as "'Spam' into 'spam'" for each label that is a variant of a class."""
    classes = preprocessor.labels
    if not classes or not split.records.labels:
        return []
    labels = sorted(set(task.target_encoder.get_target_labels(split.records)).difference(classes))
    return [
        f"{label!r} into {classes[class_id]!r}"
        for label, class_id in zip(labels, encode_labels(labels, classes), strict=True)
        if class_id != UNSEEN_LABEL
    ]


def _count_unmasked_targets(split: EncodedSplit) -> int:
    mask = split.examples.mask
    return split.examples.target_count if mask is None else int(mask.sum())


def _find_unseen_labels(
    task: Task, split: EncodedSplit, preprocessor: Preprocessor
) -> _UnseenLabels:
    if not preprocessor.labels or not split.records.labels:
        return _UnseenLabels(0, "")
    indices = np.flatnonzero(split.examples.targets == UNSEEN_LABEL)
    labels = list(task.target_encoder.get_target_labels(split.records)) if len(indices) else []
    label_counts = Counter(labels[index] for index in indices)
    quoted_labels = [repr(str(label)) for label, _ in label_counts.most_common(5)]
    return _UnseenLabels(len(indices), ", ".join(quoted_labels))
