"""Transforms of the network's numeric inputs, and their inverses on its outputs.

A model stores one list of fitted transforms. Training, `predict`, streams and both exports all run
that list, each with its own `ArrayOps`. An image enters as [B, height * width, channels].
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from seqmnist.data.preprocessing.array_ops import Array, ArrayOps, NumPyOps
from seqmnist.utils.serialization import Key, deserialize_fields, serialize_fields

_VARIANCE_EPSILON = 1e-12  # maps a constant feature to zero instead of NaN
_FIRST_INDEX = np.zeros(1, np.int32)  # 1-D, so that `take` keeps the axis


class MaskedSequences(NamedTuple):
    values: Array  # [B, T, I]
    mask: Array  # [B, T, 1]: 1.0, or 0.0 at padding. None for images, which have no padding


@dataclass(frozen=True)
class Transform:
    """The base class, which is the identity transform."""

    # Identifies the subclass in checkpoints.
    stored_kind: ClassVar[str]
    # The result at a step depends on later steps, so the transform cannot be streamed.
    needs_full_sequence: ClassVar[bool] = False
    # At the head of the list, the transform runs once on the dataset instead of on each batch.
    is_precomputed: ClassVar[bool] = False

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        return sequences

    def postprocess_outputs(
        self, ops: ArrayOps, outputs: Array, sequences: MaskedSequences
    ) -> Array:
        """Map the network's `outputs` back to data units. `sequences` is the input of `apply`."""
        return outputs

    def get_output_width(self, input_width: int) -> int:
        return input_width

    def get_output_length[Length: (int, np.ndarray)](self, input_length: Length) -> Length:
        return input_length


@dataclass(frozen=True)
class FillMissing(Transform):
    """Replaces NaN, a missing value with no earlier value to repeat, by the training mean."""

    mean: Annotated[list[float], Key("mean")]

    stored_kind = "FillGaps"
    is_precomputed = True

    @functools.cached_property
    def _mean_array(self) -> np.ndarray:
        return np.array(self.mean, np.float32)

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        return MaskedSequences(ops.replace_nan(sequences.values, self._mean_array), sequences.mask)


@dataclass(frozen=True)
class OneHot(Transform):
    """Expands each categorical feature into one indicator feature per category."""

    category_counts: Annotated[list[int], Key("words")]  # per feature; 0 for a numeric feature

    stored_kind = "OneHot"
    is_precomputed = True

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        columns = []
        for feature_index, category_count in enumerate(self.category_counts):
            column = ops.take(sequences.values, _FIRST_INDEX + feature_index, 2)
            if category_count:
                column = ops.equal(column, np.arange(category_count, dtype=np.float32))
            columns.append(column)
        return MaskedSequences(ops.concat(columns, 2), sequences.mask)

    def get_output_width(self, input_width: int) -> int:
        return sum(count or 1 for count in self.category_counts)


@dataclass(frozen=True)
class Standardize(Transform):
    """Standardizes by the training `mean` and `std`, each of length I or 1."""

    mean: Annotated[list[float], Key("mean")]
    std: Annotated[list[float], Key("std")]

    stored_kind = "Scale"

    @functools.cached_property
    def _mean_array(self) -> np.ndarray:
        return np.array(self.mean, np.float32)

    @functools.cached_property
    def _std_array(self) -> np.ndarray:
        return np.array(self.std, np.float32)

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        standardized = (sequences.values - self._mean_array) / self._std_array
        return MaskedSequences(standardized, sequences.mask)


@dataclass(frozen=True)
class StandardizeSequence(Transform):
    """Standardizes each sequence by its own mean and variance."""

    stored_kind = "ScaleEach"
    needs_full_sequence = True
    is_precomputed = True

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        values, mask = sequences
        step_count = ops.sum_over_time(mask)
        # Subtracting the first frame avoids the loss of precision that a large offset causes.
        shifted = values - ops.take(values, _FIRST_INDEX, 1)
        centered = shifted - ops.sum_over_time(shifted * mask) / step_count
        variance = ops.sum_over_time(centered * centered * mask) / step_count
        return MaskedSequences(centered / ops.sqrt(variance + _VARIANCE_EPSILON), mask)


@dataclass(frozen=True)
class StandardizeRunning(Transform):
    """Standardizes each frame by the mean and variance of its sequence up to that frame.

    The first frames give no variance estimate, so the estimate starts from a prior:
    `prior_frame_count` frames of `variance`, the typical variance within a training sequence.
    """

    variance: Annotated[list[float], Key("variance")]
    prior_frame_count: Annotated[int, Key("frames")] = 20

    stored_kind = "ScaleSoFar"
    is_precomputed = True

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        values, mask = sequences
        step_count = ops.cumulative_sum(mask)
        first_frame = ops.cumulative_sum(values * (mask - ops.shift_right(mask)) * mask)
        shifted = values - first_frame
        centered = shifted - ops.cumulative_sum(shifted * mask) / step_count
        prior_sum = np.array(self.variance, np.float32) * self.prior_frame_count + _VARIANCE_EPSILON
        sum_of_squares = ops.cumulative_sum(centered * centered * mask) + prior_sum
        variance = sum_of_squares / (step_count + float(self.prior_frame_count))
        return MaskedSequences(centered / ops.sqrt(variance), mask)


@dataclass(frozen=True)
class AppendDeltas(Transform):
    """Appends each feature's difference from the previous frame, which is 0 at the first frame."""

    stored_kind = "Deltas"

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        values, mask = sequences
        deltas = (values - ops.shift_right(values)) * ops.shift_right(mask)
        return MaskedSequences(ops.concat([values, deltas], 2), mask)

    def get_output_width(self, input_width: int) -> int:
        return 2 * input_width


@dataclass(frozen=True)
class Patch(Transform):
    """Merges every `size` consecutive steps into one. An image row is a patch of pixels."""

    size: Annotated[int, Key("size")]

    stored_kind = "Patch"
    is_precomputed = True

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        values, mask = sequences
        if mask is None:
            return MaskedSequences(ops.extract_patches(values, self.size), None)
        patch_mask = ops.take(ops.extract_patches(mask, self.size), _FIRST_INDEX, 2)
        return MaskedSequences(ops.extract_patches(values * mask, self.size), patch_mask)

    def get_output_width(self, input_width: int) -> int:
        return self.size * input_width

    def get_output_length[Length: (int, np.ndarray)](self, input_length: Length) -> Length:
        return -(-input_length // self.size)


@dataclass(frozen=True)
class Transpose(Transform):
    """Reorders an image's pixels from row-major to column-major order."""

    height: Annotated[int, Key("height")]

    stored_kind = "Transpose"
    needs_full_sequence = True
    is_precomputed = True

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        return MaskedSequences(ops.transpose_image(sequences.values, self.height), None)


@dataclass(frozen=True)
class Permute(Transform):
    """Reorders an image's pixels so that step `t` holds pixel `order[t]`."""

    order: Annotated[list[int], Key("order")]

    stored_kind = "Permute"
    needs_full_sequence = True
    is_precomputed = True

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        return MaskedSequences(ops.take(sequences.values, np.array(self.order, np.int32), 1), None)


@dataclass(frozen=True)
class NoisePadding(Transform):
    """Appends `step_count` steps of Gaussian noise to an image, as a test of long memory.

    Training draws new noise for every image. Inference uses the fixed sample drawn here, so that
    predictions are deterministic.
    """

    step_count: Annotated[int, Key("steps")]
    feature_count: Annotated[int, Key("features")]

    stored_kind = "NoisePadding"
    needs_full_sequence = True  # the noise starts where the image ends

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        noise = np.random.RandomState(0).standard_normal((self.step_count, self.feature_count))
        zeros = ops.take(sequences.values, np.zeros(self.step_count, np.int32), 1) * 0.0
        batched_noise = zeros + noise.astype(np.float32)
        return MaskedSequences(ops.concat([sequences.values, batched_noise], 1), None)

    def get_output_length[Length: (int, np.ndarray)](self, input_length: Length) -> Length:
        return input_length + self.step_count


@dataclass(frozen=True)
class StandardizeWindow(Transform):
    """Standardizes a forecast window by its own level and scale, and inverts that on the forecast.

    The model can thus follow a series to levels that are absent from the training data. Only the
    first feature, which is the forecast target, is transformed.
    """

    lookback: Annotated[int, Key("lookback")]
    feature_count: Annotated[int, Key("features")]
    # The level is the mean of this many final steps.
    level_step_count: Annotated[int, Key("recent")]
    # Interpolates between the last value (0) and the network's forecast (1).
    network_weight: Annotated[float, Key("trust")] = 1.0

    stored_kind = "ScaleWindow"
    needs_full_sequence = True

    def compute_level_and_scale(self, ops: ArrayOps, values: Array) -> tuple[Array, Array]:
        """Return the level and the scale, each [B, 1, 1], of the windows `values` [B, T, I]."""
        last_value = self._get_last_value(ops, values)
        shifted = ops.take(values, _FIRST_INDEX, 2) - last_value
        centered = shifted - ops.sum_over_time(shifted) / float(self.lookback)
        variance = ops.sum_over_time(centered * centered) / float(self.lookback)
        level_start = self.lookback - self.level_step_count
        level_steps = ops.take(shifted, np.arange(level_start, self.lookback, dtype=np.int32), 1)
        level = last_value + ops.sum_over_time(level_steps) / float(self.level_step_count)
        scale = ops.sqrt(variance + last_value * last_value * _VARIANCE_EPSILON + 1e-20)
        return level, scale

    def apply(self, ops: ArrayOps, sequences: MaskedSequences) -> MaskedSequences:
        level, scale = self.compute_level_and_scale(ops, sequences.values)
        values = (ops.take(sequences.values, _FIRST_INDEX, 2) - level) / scale
        if self.feature_count > 1:
            covariate_indices = np.arange(1, self.feature_count, dtype=np.int32)
            covariates = ops.take(sequences.values, covariate_indices, 2)
            values = ops.concat([values, covariates], 2)
        return MaskedSequences(values, sequences.mask)

    def postprocess_outputs(
        self, ops: ArrayOps, outputs: Array, sequences: MaskedSequences
    ) -> Array:
        level, scale = self.compute_level_and_scale(ops, sequences.values)
        last_value = self._get_last_value(ops, sequences.values)
        scalar_index = np.array(0, np.int32)  # removes the time axis
        level = ops.take(level, scalar_index, 1)
        scale = ops.take(scale, scalar_index, 1)
        last_value = ops.take(last_value, scalar_index, 1)
        return (outputs * scale + level - last_value) * self.network_weight + last_value

    def _get_last_value(self, ops: ArrayOps, values: Array) -> Array:
        last_frame = ops.take(values, _FIRST_INDEX + self.lookback - 1, 1)
        return ops.take(last_frame, _FIRST_INDEX, 2)


def apply_transforms(
    transforms: Iterable[Transform], ops: ArrayOps, sequences: MaskedSequences
) -> tuple[MaskedSequences, Callable[[Array], Array]]:
    """Return the network's inputs, and a function that maps its outputs back to data units."""
    applied: list[tuple[Transform, MaskedSequences]] = []
    for transform in transforms:
        applied.append((transform, sequences))
        sequences = transform.apply(ops, sequences)

    def postprocess_outputs(outputs: Array) -> Array:
        for transform, transform_inputs in reversed(applied):
            outputs = transform.postprocess_outputs(ops, outputs, transform_inputs)
        return outputs

    return sequences, postprocess_outputs


def transform_batch(
    transforms: Iterable[Transform], values: np.ndarray, lengths: np.ndarray | None = None
) -> np.ndarray:
    """Apply `transforms` to `values` [B, T, I] in NumPy.

    `lengths` [B] is None for images, which stay uint8 under transforms that only reorder pixels.
    """
    mask = None
    if lengths is not None:
        mask = (np.arange(values.shape[1]) < lengths[:, None]).astype(np.float32)[..., None]
    transformed, _ = apply_transforms(transforms, NumPyOps(), MaskedSequences(values, mask))
    if transformed.values.dtype == np.float64:
        return transformed.values.astype(np.float32)
    return transformed.values


def partition_transforms(
    transforms: Sequence[Transform],
) -> tuple[list[Transform], list[Transform]]:
    """Return the prefix that runs once on the dataset, and the rest, which runs on each batch."""
    precomputed = list(itertools.takewhile(lambda transform: transform.is_precomputed, transforms))
    return precomputed, list(transforms[len(precomputed) :])


def get_transformed_length[Length: (int, np.ndarray)](
    transforms: Iterable[Transform], length: Length
) -> Length:
    """Return the sequence length, or array of lengths, after `transforms`."""
    for transform in transforms:
        length = transform.get_output_length(length)
    return length


def serialize_transform(transform: Transform) -> dict[str, Any]:
    return {"kind": transform.stored_kind, **serialize_fields(transform)}


def deserialize_transform(stored: dict[str, Any]) -> Transform:
    classes_by_kind = {cls.stored_kind: cls for cls in Transform.__subclasses__()}
    fields = dict(stored)
    cls = classes_by_kind[fields.pop("kind")]
    return cls(**deserialize_fields(cls, fields))
