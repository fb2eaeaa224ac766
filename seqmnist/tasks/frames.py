"""Label each frame of a recording, or the whole recording."""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqmnist.config import Config, Settings, merge_settings
from seqmnist.config.synthetic_problems import get_problem_task
from seqmnist.data import leakage, near_duplicates, splits
from seqmnist.data.datasets import synthetic
from seqmnist.data.datasets.sequence_dataset import FrameReader
from seqmnist.data.examples import Batch, Examples
from seqmnist.data.masking import MISSING_LABEL, infer_class_mask_labels
from seqmnist.data.noisy_overlaps import find_noisy_overlaps
from seqmnist.data.preprocessing import transform_fitting
from seqmnist.data.preprocessing.augmentation import warp_time
from seqmnist.data.preprocessing.feature_offsets import center_features
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.transforms import (
    AppendDeltas,
    Patch,
    Standardize,
    StandardizeRunning,
    StandardizeSequence,
    Transform,
    get_transformed_length,
    partition_transforms,
)
from seqmnist.data.records import Records, SplitLoaders
from seqmnist.errors import InputError
from seqmnist.tasks.base import Task
from seqmnist.tasks.defaults import choose_epoch_count, choose_window
from seqmnist.tasks.splitting import Splitter
from seqmnist.tasks.targets import require_labels

_DEFAULT_WINDOW = 50  # steps
_MAX_SMALL_DATASET_SIZE = 1000  # recordings with one target each
_MAX_REFIT_SIZE = 300  # recordings; up to this many, the validation tenth is needed for training


class FramesSplitter(Splitter):
    def uses_positional_split(self, records: Records) -> bool:
        """Whole recordings are held out, unless there is only one."""
        return len(records) == 1 and not records.per_sequence and len(records.items[0]) >= 10

    def split_by_position(self, records: Records, provided_splits: set[str]) -> dict[str, Records]:
        """Hold out the last tenth of the single recording."""
        if "val" in provided_splits:
            return {"train": records}
        train_length = len(records.items[0]) * 9 // 10
        train = records.slice_steps([slice(train_length)])
        val = records.slice_steps([slice(train_length, None)])
        return {"train": train, "val": dataclasses.replace(val, warnings=())}

    def needs_refit(self, train: Records, val: Records) -> bool:
        return train.per_sequence and len(train) + len(val) <= _MAX_REFIT_SIZE

    def compute_content_hashes(self, records: Records) -> leakage.ContentHashes:
        """Recordings that overlap or are copies, exactly or with noise, are duplicates."""
        strata = splits.get_strata(records)
        noisy_copies = near_duplicates.find_near_duplicate_sequences(records.items, strata)
        noisy_overlaps = find_noisy_overlaps(records.items, strata)
        exact_overlaps = leakage.hash_subsequences(records.items)
        return exact_overlaps.concatenate(noisy_copies).concatenate(noisy_overlaps)

    def find_training_overlap(self, train: Records, records: Records) -> np.ndarray:
        _check_feature_count(records, train.items[0].shape[1])
        return super().find_training_overlap(train, records)


class FramesTask(Task):
    reader_class = FrameReader
    splitter_class = FramesSplitter

    def __init__(self, config: Config) -> None:
        self.per_step = not config.per_sequence
        super().__init__(config)

    def open_source(self, source: str, preprocessor: Preprocessor | None = None) -> SplitLoaders:
        if get_problem_task(source) == "frames":
            return synthetic.open_synthetic(source, self.config.train_size)
        offsets = preprocessor.feature_offsets if preprocessor else None

        def load_centered(load_records: Callable[[], Records]) -> Records:
            return center_features(load_records(), offsets)

        loaders = super().open_source(source, preprocessor)
        return {split: functools.partial(load_centered, load) for split, load in loaders.items()}

    def read_inputs(self, inputs: Sequence[Any], preprocessor: Preprocessor) -> Records:
        records = super().read_inputs(inputs, preprocessor)
        return center_features(records, preprocessor.feature_offsets)

    def make_reference_preprocessor(self, train: Records) -> Preprocessor:
        return dataclasses.replace(
            super().make_reference_preprocessor(train),
            feature_count=train.items[0].shape[1],
            feature_offsets=list(train.feature_offsets),
        )

    def get_default_settings(self, train: Records, overrides: Settings) -> Settings:
        lengths = list(map(len, train.items))
        per_sequence = self.config.per_sequence or train.per_sequence
        is_regression = bool(train.target_names)
        window = overrides.get("window", choose_window(lengths, default=_DEFAULT_WINDOW))
        if per_sequence:
            example_count = len(lengths)
        else:
            example_count = sum(math.ceil(length / window) for length in lengths)
        batch_size = overrides.get("batch_size", 8 if example_count < 1000 else 32)
        sample = transform_fitting.transform_sequences(
            transform_fitting.fit_cleaning_transforms(train),
            [frames[:2000] for frames in train.items[:200]],
        )
        is_smooth = _is_smooth(sample)
        input_width = sample[0].shape[1] * (2 if is_smooth else 1)
        settings: Settings = {
            "per_sequence": per_sequence,
            "target": "numbers" if is_regression else "classes",
            "layers": 2,
            "hidden": (128,),
            # A backward layer can count the frames to the end, which leaks a target such as
            # remaining life. That count is unknown for a recording that is still in progress.
            "bidirectional": per_sequence or not is_regression,
            # Dropout noise changes a regression output directly, but rarely changes an argmax.
            "dropout": 0.05 if is_regression else 0.3,
            "input_dropout": 0.3 if input_width >= 32 and not is_regression else 0.0,
            # A smooth signal's deltas are small relative to its level, but often more informative.
            "deltas": is_smooth,
            "standardize_each": not per_sequence and _has_calibration_offsets(sample, train),
            "lr": 1e-2,
            "weight_decay": 0.05,
            "window": window,
            "batch_size": batch_size,
            "epochs": choose_epoch_count(
                2000, example_count, batch_size, min_epochs=5, max_epochs=30
            ),
        }
        if per_sequence and len(train) <= _MAX_SMALL_DATASET_SIZE:
            return merge_settings(
                settings, _get_small_dataset_settings(train, is_smooth, overrides)
            )
        if window > _DEFAULT_WINDOW:  # longer windows give fewer batches, so need more epochs
            epochs = choose_epoch_count(
                800, example_count, batch_size, min_epochs=5, max_epochs=200
            )
            settings["epochs"] = max(settings["epochs"], epochs)
        return settings

    def fit_preprocessor(self, train: Records) -> Preprocessor:
        transforms = self._fit_transforms(train)
        mean_length = round(sum(map(len, train.items)) / len(train))
        if self.per_step:
            typical_length = min(mean_length, self.config.window)
        else:
            typical_length = get_transformed_length(transforms, mean_length)
        return dataclasses.replace(
            self.target_encoder.fit_labels(self.make_reference_preprocessor(train), train),
            typical_length=typical_length,
            transforms=transforms,
        )

    def _fit_transforms(self, train: Records) -> list[Transform]:
        config = self.config
        transforms = transform_fitting.fit_cleaning_transforms(train)
        if config.standardize_each and config.bidirectional:
            transforms.append(StandardizeSequence())
        elif config.standardize_each:
            sequences = transform_fitting.transform_sequences(transforms, train.items)
            variances = [frames.var(axis=0) for frames in sequences]
            transforms.append(StandardizeRunning(np.mean(variances, axis=0, dtype=float).tolist()))
        if config.deltas:
            transforms.append(AppendDeltas())
        if config.standardize:
            sequences = transform_fitting.transform_sequences(transforms, train.items)
            transforms.append(transform_fitting.fit_standardization(sequences))
        else:
            # This identity starts the per-batch transforms, so patching follows augmentation.
            transforms.append(Standardize([0.0], [1.0]))
        if self.per_step and (config.patch > 1 or config.augment):
            option = "--patch" if config.patch > 1 else "--augment"
            raise InputError(
                f"{option} would misalign frames and targets, because every frame has its own "
                "target. Omit it, or give --per-sequence."
            )
        if config.patch > 1:
            transforms.append(Patch(config.patch))
        return transforms

    def encode(self, records: Records, preprocessor: Preprocessor) -> Examples:
        _check_feature_count(records, preprocessor.feature_count)
        dataset_transforms, batch_transforms = partition_transforms(preprocessor.transforms)
        sequences = transform_fitting.transform_sequences(dataset_transforms, records.items)
        frames = np.concatenate(sequences)
        lengths = np.fromiter(map(len, sequences), np.int64)
        targets = np.zeros(len(frames) if self.per_step else len(records), np.int32)
        examples = Examples(frames, lengths, targets, self.per_step, batch_transforms)
        if records.labels is None:
            return examples
        return self.target_encoder.attach_targets(examples, records, preprocessor)

    def preprocess_batch(self, batch: Batch, preprocessor: Preprocessor, step: int | None) -> Batch:
        if step is not None and self.config.augment:
            rng = self.make_noise_rng(step)
            warped = warp_time(batch.inputs, batch.lengths, self.config.augment, rng)
            batch = batch._replace(inputs=warped)
        return super().preprocess_batch(batch, preprocessor, step)


def _check_feature_count(records: Records, expected_count: int) -> None:
    feature_count = records.items[0].shape[1]
    if feature_count != expected_count:
        raise InputError(
            f"{records.source} has {feature_count} features where the model has {expected_count}. "
            "See --id-column, --label-column and --ignore-column."
        )


def _is_smooth(sequences: list[np.ndarray]) -> bool:
    """Whether the median feature's deltas have under half the standard deviation of its values."""
    with_deltas = np.concatenate(transform_fitting.transform_sequences([AppendDeltas()], sequences))
    value_std, delta_std = np.split(with_deltas.std(axis=0), 2)
    return bool(np.median((delta_std + 1e-30) / (value_std + 1e-30)) < 0.5)


def _get_small_dataset_settings(train: Records, is_smooth: bool, overrides: Settings) -> Settings:
    """Return settings for a small model that reads each sequence in about 25 patches.

    Time warping helps to classify smooth curves. It would invalidate a regression target.
    """
    median_length = float(np.median(list(map(len, train.items))))
    is_long = median_length >= 40
    classifies_curves = is_long and not train.target_names
    batch_size = overrides.get("batch_size", 16)
    return {
        "layers": 1,
        "hidden": (64,),
        "patch": math.ceil(median_length / 25) if is_long else 1,
        "pool": "max" if classifies_curves else "last",
        "augment": 1.0 if classifies_curves and is_smooth else 0.0,
        "batch_size": batch_size,
        "steps": max(1000, 30 * math.ceil(len(train) / batch_size)),
    }


def _has_calibration_offsets(sequences: list[np.ndarray], train: Records) -> bool:
    """Whether long recordings with mixed classes vary more between than within recordings.

    A recording's mean then reflects the sensor's calibration, not the class, and does not
    generalize. `sequences` are samples of the first recordings of `train`.
    """
    labels = require_labels(train)[: len(sequences)]
    if train.target_names or len(sequences) < 3 or min(map(len, sequences)) < 4 * _DEFAULT_WINDOW:
        return False
    class_counts = [Counter(row) for row in labels]
    mask_labels = [MISSING_LABEL, *infer_class_mask_labels(set().union(*class_counts))]
    for counts, label in itertools.product(class_counts, mask_labels):
        del counts[label]
    has_mixed_classes = all(
        max(counts.values(), default=0) < 0.8 * counts.total() for counts in class_counts
    )
    between_variance = np.var([frames.mean(axis=0) for frames in sequences], axis=0)
    within_variance = np.mean([frames.var(axis=0) for frames in sequences], axis=0)
    return has_mixed_classes and bool((between_variance > within_variance).mean() > 0.5)
