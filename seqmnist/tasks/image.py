"""Classify an image, read as a sequence of rows, columns or pixels."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from seqmnist.config import Config, Settings
from seqmnist.data import leakage, near_duplicates, splits
from seqmnist.data.datasets.image_dataset import ImageReader
from seqmnist.data.examples import Batch, Examples
from seqmnist.data.preprocessing.augmentation import distort_images
from seqmnist.data.preprocessing.digits import are_centered_digits
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.transforms import (
    NoisePadding,
    Patch,
    Permute,
    Standardize,
    Transform,
    Transpose,
    partition_transforms,
    transform_batch,
)
from seqmnist.data.preprocessing.vocabulary import encode_labels, make_labels
from seqmnist.data.records import Records
from seqmnist.tasks.base import Task
from seqmnist.tasks.decoding import Decoder, Prediction
from seqmnist.tasks.defaults import choose_epoch_count
from seqmnist.tasks.splitting import Splitter
from seqmnist.tasks.targets import require_labels

_MIN_LONG_SEQUENCE_LENGTH = 200  # steps
_CHUNK_SIZE = 1 << 16  # pixels; this many squared bytes sum to less than 2**32


class ImageSplitter(Splitter):
    def compute_content_hashes(self, records: Records) -> leakage.ContentHashes:
        strata = splits.get_strata(records)
        noisy_copies = near_duplicates.find_near_duplicate_images(records.items, strata)
        return leakage.hash_images(records.items).concatenate(noisy_copies)


class ImageDecoder(Decoder):
    def list_column_names(self, prediction: Prediction) -> list[str]:
        names = ["label", "probability", "2nd", "probability", "3rd", "probability"]
        return names[: 2 * len(prediction["top"])]

    def format_prediction(self, prediction: Prediction) -> str:
        return "\t".join(
            f"{label}\t{probability:.4f}" for label, probability in prediction["top"].items()
        )


class ImageTask(Task):
    """In this class, `shape` is an image's (height, width, channels)."""

    reader_class = ImageReader
    splitter_class = ImageSplitter
    decoder_class = ImageDecoder
    per_step = False

    def make_reference_preprocessor(self, train: Records) -> Preprocessor:
        return dataclasses.replace(
            super().make_reference_preprocessor(train),
            image_shape=list(train.items.shape[1:]),
            has_centered_digits=bool(are_centered_digits(train.items)),
            removes_clutter=True,
        )

    def get_default_settings(self, train: Records, overrides: Settings) -> Settings:
        epochs = choose_epoch_count(
            1000, len(train), self.config.batch_size, min_epochs=3, max_epochs=60
        )
        settings: Settings = {"epochs": epochs, "init_scale": 2.0, "weight_decay": 0.1}
        if self._count_steps(train.items.shape[1:]) >= _MIN_LONG_SEQUENCE_LENGTH:
            settings |= {
                "layers": 1,
                "hidden": (128,),
                "dropout": 0.0,
                "lr": 1e-2,
                "init_scale": 3.0,
                "weight_decay": 0.05,
            }
        if self.config.noise_padding:
            settings["init_scale"] = 0.3  # with larger weights, the noise overwrites the state
        return settings

    def fit_preprocessor(self, train: Records) -> Preprocessor:
        shape = train.items.shape[1:]
        if self.config.standardize:
            mean, std = _compute_channel_moments(train.items)
        else:
            mean = [0.0]
            std = [255.0]
        permutation = _make_permutation(self.config, shape[0] * shape[1])
        return dataclasses.replace(
            self.make_reference_preprocessor(train),
            labels=make_labels(require_labels(train), train.source, self.config.label_variants),
            typical_length=self._count_steps(shape),
            feature_count=self._count_pixels_per_step(shape) * shape[-1],
            transforms=self.make_transforms(shape, mean, std, permutation),
        )

    def make_transforms(
        self, shape: Sequence[int], mean: list[float], std: list[float], permutation: list[int]
    ) -> list[Transform]:
        """Return the transforms from pixels to steps.

        `mean` and `std` are per channel. `permutation` reorders the pixels, unless it is empty.
        """
        config = self.config
        height, _, channel_count = shape
        patch_size = self._count_pixels_per_step(shape) * config.patch
        transforms: list[Transform] = []
        if config.sequence == "columns":
            transforms.append(Transpose(height))
        if permutation:
            transforms.append(Permute(permutation))
        if patch_size > 1:
            transforms.append(Patch(patch_size))
        repeat_count = patch_size if len(mean) > 1 else 1
        transforms.append(Standardize(mean * repeat_count, std * repeat_count))
        if config.noise_padding:
            transforms.append(NoisePadding(config.noise_padding, patch_size * channel_count))
        return transforms

    def encode(self, records: Records, preprocessor: Preprocessor) -> Examples:
        targets = encode_labels(records.labels or [""] * len(records), preprocessor.labels)
        dataset_transforms, batch_transforms = partition_transforms(preprocessor.transforms)
        sequences = transform_batch(dataset_transforms, _flatten_images(records.items))
        lengths = np.full(len(records), sequences.shape[1])
        inputs = sequences.reshape(-1, sequences.shape[2])
        return Examples(inputs, lengths, targets, self.per_step, batch_transforms)

    def preprocess_batch(self, batch: Batch, preprocessor: Preprocessor, step: int | None) -> Batch:
        if step is None:
            return super().preprocess_batch(batch, preprocessor, step)
        if self.config.augment:
            batch = batch._replace(inputs=self._augment_inputs(batch.inputs, preprocessor, step))
        batch = super().preprocess_batch(batch, preprocessor, step)
        if self.config.noise_padding:
            padding = batch.inputs[:, -self.config.noise_padding :]
            padding[:] = self.make_noise_rng(step).standard_normal(padding.shape, np.float32)
        return batch

    def _augment_inputs(
        self, inputs: np.ndarray, preprocessor: Preprocessor, step: int
    ) -> np.ndarray:
        """Convert `inputs` [B, T, I] back to images, distort them, and encode them again."""
        dataset_transforms, _ = partition_transforms(preprocessor.transforms)
        height, width, channel_count = preprocessor.image_shape
        pixel_count = height * width
        pixel_order = transform_batch(dataset_transforms, np.arange(pixel_count)[None, :, None])
        inverse_order = np.argsort(pixel_order.ravel()[:pixel_count])
        pixels = inputs.reshape(len(inputs), -1, channel_count).take(inverse_order, axis=1)
        images = pixels.reshape(len(inputs), height, width, channel_count)
        distorted = distort_images(images, self.config.augment, self.make_noise_rng(step))
        return transform_batch(dataset_transforms, _flatten_images(distorted))

    def _count_pixels_per_step(self, shape: Sequence[int]) -> int:
        """Return the number of pixels in a step, before `--patch` merges steps."""
        height, width, _ = shape
        return {"rows": width, "columns": height}.get(self.config.sequence, 1)

    def _count_steps(self, shape: Sequence[int]) -> int:
        height, width, _ = shape
        patch_size = self._count_pixels_per_step(shape) * self.config.patch
        return math.ceil(height * width / patch_size) + self.config.noise_padding


def _flatten_images(images: np.ndarray) -> np.ndarray:
    """[B, height, width, channels] -> [B, height * width, channels]."""
    return images.reshape(len(images), -1, images.shape[-1])


def _compute_channel_moments(images: np.ndarray) -> tuple[list[float], list[float]]:
    """Return each channel's mean and standard deviation, from exact sums of uint8 `images`."""
    pixels = images.reshape(-1, images.shape[-1])
    sums = np.zeros(pixels.shape[1])
    squared_sums = np.zeros(pixels.shape[1])
    for start in range(0, len(pixels), _CHUNK_SIZE):
        chunk = np.ascontiguousarray(pixels[start : start + _CHUNK_SIZE].T, np.uint32)
        sums += chunk.sum(axis=1, dtype=np.uint32)
        squared_sums += (chunk * chunk).sum(axis=1, dtype=np.uint32)
    mean = sums / len(pixels)
    std = np.sqrt(np.maximum(squared_sums / len(pixels) - mean**2, 0))
    return mean.tolist(), np.where(std > 0, std, 1).tolist()


def _make_permutation(config: Config, pixel_count: int) -> list[int]:
    """Return the seeded or bit-reversal pixel order of `--sequence permuted`, or else []."""
    if config.sequence != "permuted":
        return []
    if isinstance(config.permutation, int):
        return np.random.RandomState(config.permutation).permutation(pixel_count).tolist()
    bit_count = (pixel_count - 1).bit_length()
    bit_reversed = (int(f"{index:0{bit_count}b}"[::-1], 2) for index in range(1 << bit_count))
    return [index for index in bit_reversed if index < pixel_count]
