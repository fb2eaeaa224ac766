"""Reading all splits of a new or resumed run, with their overlap with the training data."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from seqmnist.data.read_spec import ReadSpec
from seqmnist.data.records import Records
from seqmnist.data.splits import VAL, argsort_by_content, compute_fingerprint
from seqmnist.errors import InputError
from seqmnist.loading.data_splits import (
    SPLIT_NAMES,
    CheckpointSplitReader,
    OverlapMask,
    SplitReader,
)
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.tasks.base import Task


@dataclass(frozen=True)
class DatasetSplits:
    """Everything that a run reads from disk. A sweep reads it once and sends it to its workers."""

    records: dict[str, Records]  # train, val, and test if there is test data
    fingerprints: dict[str, str]
    parent: Checkpoint | None = None  # the --init-from model
    # Only for the splits that overlap the training data.
    overlap_masks: dict[str, np.ndarray] = field(default_factory=dict)
    refit_records: Records | None = None  # train and val, if the final model is trained on both
    split_assignment: str = ""  # the held-out examples, if any: see data/splits.py
    read_spec: ReadSpec | None = None

    def sort_overlap_masks_by_content(self, task: Task) -> dict[str, np.ndarray]:
        """Return the masks in content order, in which a checkpoint stores them.

        Reordering a file's rows keeps its fingerprint, so row order would not be stable.
        """
        return {
            split: mask if task.splitter.is_ordered else mask[argsort_by_content(records)]
            for split, records in self.records.items()
            if (mask := self.overlap_masks.get(split)) is not None
        }


def read_dataset_splits(task: Task, parent: Checkpoint | None) -> DatasetSplits:
    """Read the splits that `task.config` names. `parent` is the --init-from model, if any."""
    reader = SplitReader(task, parent.preprocessor if parent else None)
    records_by_split = {
        split: records for split in SPLIT_NAMES if (records := reader.get_split(split))
    }
    read_spec = reader.make_read_spec(records_by_split)
    test_records = records_by_split.get("test")
    if (
        test_records
        and not task.target_encoder.has_targets(test_records)
        and not task.config.test_data
    ):
        # Kaggle datasets include a test file without labels.
        del records_by_split["test"]
        records_by_split["train"] = records_by_split["train"].add_warnings(
            f"no test score, as {test_records.source} has no labels"
        )
    fingerprints = {
        split: compute_fingerprint(records, task.splitter.is_ordered)
        for split, records in records_by_split.items()
    }
    overlap_masks = {
        split: reader.find_overlap(records, include_validation=split == "test")
        for split, records in records_by_split.items()
        if split == "test" or (split == "val" and VAL not in reader.split_assignment)
    }
    dataset = DatasetSplits(
        records=records_by_split,
        fingerprints=fingerprints,
        parent=parent,
        overlap_masks=_drop_empty_masks(overlap_masks),
        refit_records=reader.get_refit_records(),
        split_assignment=reader.split_assignment,
        read_spec=read_spec,
    )
    return _add_parent_overlap(dataset, parent) if parent else dataset


def _add_parent_overlap(dataset: DatasetSplits, parent: Checkpoint) -> DatasetSplits:
    """Add the examples that `parent` was trained on to `dataset.overlap_masks`."""
    parent_reader = CheckpointSplitReader.from_checkpoint(parent)
    records = dict(dataset.records)
    overlap_masks = dict(dataset.overlap_masks)
    for split in records.keys() - {"train"}:
        try:
            if (mask := parent_reader.get_overlap_mask(records[split], split)) is not None:
                overlap_masks[split] = mask | overlap_masks.get(split, False)
        except InputError:
            records[split] = records[split].add_warnings(
                "overlap with the --init-from model's training data cannot be counted: "
                f"{parent.config.data} is missing or changed"
            )
    return dataclasses.replace(dataset, records=records, overlap_masks=overlap_masks)


def read_checkpoint_splits(checkpoint: Checkpoint, splits: list[str]) -> DatasetSplits:
    """Read `splits` of the checkpoint's data. Raises InputError if any of them has changed."""
    reader = CheckpointSplitReader.from_checkpoint(checkpoint)
    records_by_split = {split: reader.get_verified_split(split) for split in splits}
    overlap_masks = {
        split: reader.get_overlap_mask_if_known(records, split)
        for split, records in records_by_split.items()
    }
    return DatasetSplits(
        records=records_by_split,
        fingerprints=checkpoint.fingerprints,
        overlap_masks=_drop_empty_masks(overlap_masks),
        refit_records=reader.get_refit_records() if "train" in records_by_split else None,
        split_assignment=checkpoint.split_assignment,
        read_spec=checkpoint.read_spec,
    )


def _drop_empty_masks(masks: dict[str, OverlapMask]) -> dict[str, np.ndarray]:
    return {split: mask for split, mask in masks.items() if mask is not None}
