"""The splitter: how a task's records are ordered, split, sampled and checked for leakage."""

import math

import numpy as np

from seqmnist.config import Config
from seqmnist.data import leakage, splits
from seqmnist.data.examples import Examples
from seqmnist.data.records import Records


class Splitter:
    """Treats records as independent examples, except those that are duplicates of each other."""

    is_ordered = False  # the record order is meaningful, so splits are positional, not shuffled

    def __init__(self, config: Config) -> None:
        self.config = config

    def order_records(self, records: Records) -> Records:
        """Return the training data in the canonical order from which it is split and shuffled."""
        return records if self.is_ordered else splits.sort_by_content(records)

    def uses_positional_split(self, records: Records) -> bool:
        """Whether validation data is the end of `records`, instead of a selection of examples."""
        return self.is_ordered

    def split_by_position(self, records: Records, provided_splits: set[str]) -> dict[str, Records]:
        """Return the training split and those that follow it, except `provided_splits`.

        Required if `uses_positional_split` can return True.
        """
        raise NotImplementedError

    def compute_content_hashes(self, records: Records) -> leakage.ContentHashes:
        """Return hashes such that records that share one are duplicates, and stay in one split."""
        return leakage.hash_items(records.items)

    def find_training_overlap(self, train: Records, records: Records) -> np.ndarray:
        """Return a mask that is True for each of `records` that has a duplicate in `train`."""
        labels = train.labels + records.labels if train.labels and records.labels else None
        if isinstance(train.items, np.ndarray):
            items = np.concatenate([train.items, records.items])
        else:
            items = train.items + records.items
        hashes = self.compute_content_hashes(Records(train.source, items, labels))
        is_training = np.arange(len(train) + len(records)) < len(train)
        return hashes.find_duplicates_of(is_training)[len(train) :]

    def get_group_ids(self, records: Records, examples: Examples) -> np.ndarray:
        """Return a group id for each target. Confidence intervals treat groups as independent."""
        group_ids = splits.assign_group_ids(records, self.compute_content_hashes(records))
        return examples.expand_to_targets(group_ids)

    def get_training_size(self, records: Records) -> int:
        """Return the size of `records` in the unit of `--train-size`."""
        return len(records)

    def limit_training_size(self, train: Records, size: int) -> Records:
        """Return `size` records of `train`, giving priority to the first record of each class.

        The result for a smaller `size` is a subset of the result for a larger one.
        """
        labels = train.labels if train.labels and isinstance(train.labels[0], str) else []
        first_indices: dict[str, int] = {}
        for index, label in enumerate(labels):
            first_indices.setdefault(label, index)
        is_optional = ~np.isin(np.arange(len(train)), list(first_indices.values()))
        return train.take(np.sort(np.argsort(is_optional, kind="stable")[:size]))

    def needs_refit(self, train: Records, val: Records) -> bool:
        """Whether the dataset is so small that the final model should also train on `val`."""
        return False

    def sample_records(self, records: Records, fraction: float) -> Records:
        """Return `fraction` of `records`, for a learning curve.

        The sample depends on the seed, so its sampling error averages out over runs.
        """
        order = self.make_sampling_rng().permutation(len(records))
        return records.take(order[: math.ceil(fraction * len(records))])

    def make_sampling_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, 3])

    def select_records(self, records: Records, sequence_indices: np.ndarray) -> Records:
        """Return the records that contain the examples at `sequence_indices`."""
        return records.take(sequence_indices)
