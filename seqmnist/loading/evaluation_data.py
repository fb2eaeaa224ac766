"""Reading the records to evaluate a checkpoint on, and their overlap with its training data."""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

from seqmnist.data.records import Records
from seqmnist.data.splits import compute_fingerprint
from seqmnist.errors import InputError
from seqmnist.loading.data_splits import CheckpointSplitReader, OverlapMask, SplitReader, load_split
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.storage.lookup import find_checkpoint
from seqmnist.tasks.base import Task


class EvaluationRecords(NamedTuple):
    records: Records
    split: str | None  # None if the records are not a named split
    overlap_mask: OverlapMask


def read_evaluation_records(
    checkpoint: Checkpoint, data_task: Task | None, split: str | None
) -> EvaluationRecords:
    """Read `split` of the source `data_task.config.data`, or of the checkpoint's own data.

    The checkpoint's data is read if `data_task` is None. `split` defaults to the test split, or to
    the validation split of a model that has no test data.
    """
    reader = CheckpointSplitReader.from_checkpoint(checkpoint)
    if data_task is None:
        split = split or ("test" if "test" in checkpoint.fingerprints else "val")
        records = reader.get_verified_split(split)
        return EvaluationRecords(records, split, reader.get_overlap_mask_if_known(records, split))

    source = data_task.config.data
    loaders = data_task.open_source(source, checkpoint.preprocessor)
    may_be_training_data = (split or "test") not in loaders or split == "train"
    relocated_reader = _open_relocated_data(checkpoint, source) if may_be_training_data else None
    relocated_records = None
    if relocated_reader:
        reader = relocated_reader
        with contextlib.suppress(InputError):
            relocated_records = reader.get_split(split) if split else None

    if relocated_records:
        records = relocated_records
    elif len(loaders) == 1:
        records = load_split(loaders, "test", source)
        split = split if split in loaders else None
    elif split == "val" and "val" not in loaders:
        held_out_records = SplitReader(data_task, checkpoint.preprocessor).get_split("val")
        records = held_out_records or loaders["train"]()
    else:
        records = load_split(loaders, split or "test", source)

    evaluated_as = split or "test"
    fingerprint = compute_fingerprint(records, data_task.splitter.is_ordered)
    if fingerprint == checkpoint.fingerprints.get(evaluated_as):
        overlap_mask = reader.get_overlap_mask_if_known(records, evaluated_as)
    else:
        records, overlap_mask = _find_training_overlap(checkpoint, reader, records, evaluated_as)
    return EvaluationRecords(records, split, overlap_mask)


def _open_relocated_data(checkpoint: Checkpoint, source: str) -> CheckpointSplitReader | None:
    """Return a reader of `source` if it holds the checkpoint's training data, otherwise None."""
    config = dataclasses.replace(checkpoint.config, data=source, test_data="")
    reader = CheckpointSplitReader.from_checkpoint(dataclasses.replace(checkpoint, config=config))
    try:
        reader.get_verified_split("train")
    except InputError:
        return None
    return reader


def _find_training_overlap(
    checkpoint: Checkpoint, reader: CheckpointSplitReader, records: Records, split: str
) -> tuple[Records, OverlapMask]:
    """Mark the `records` that `checkpoint` or any of its `--init-from` ancestors was trained on.

    The returned records carry a warning if a checkpoint or its training data cannot be read.
    """
    combined_mask: OverlapMask = None
    visited_paths: set[Path] = set()

    def add_warning(source: str) -> Records:
        return records.add_warnings(
            f"overlap with the training data may be undercounted: {source} is missing or changed"
        )

    while True:
        try:
            if (mask := reader.get_overlap_mask(records, split)) is not None:
                combined_mask = mask if combined_mask is None else combined_mask | mask
        except InputError:
            records = add_warning(checkpoint.config.data)
        if not (parent_source := checkpoint.config.init_from):
            break
        try:
            parent_path = find_checkpoint(parent_source)
            checkpoint = Checkpoint.load(parent_path)
        except InputError:
            records = add_warning(parent_source)
            break
        if parent_path in visited_paths:  # a run was renamed to its parent's name
            records = add_warning(parent_source)
            break
        visited_paths.add(parent_path)
        reader = CheckpointSplitReader.from_checkpoint(checkpoint)
    return records, combined_mask
