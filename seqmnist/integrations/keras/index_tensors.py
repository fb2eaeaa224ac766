"""Symbolic tensors of any rank, on top of the IR's two-dimensional Values.

An *index tensor* is an int64 array with one index per element. An index encodes a Value, a sequence
of a small sample batch, and an offset in that Value. Reshaping, transposing or slicing a tensor
does the same to its indices, and emits no IR. Only arithmetic *materializes* its operands, with
few slices and concatenations.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from seqmnist.compiler.ir import BATCH, EquationError, Value, as_value, make_value
from seqmnist.compiler.ops import concat, maximum, reshape, row_max, row_sum
from seqmnist.compiler.step import MAX_OPERATIONS

SAMPLE_BATCH_SIZE = 3
TOO_MANY_OPERATIONS = f"more than {MAX_OPERATIONS:,} operations in a step"
_CROSS_BATCH_OPERATION = "an operation across the sequences of a batch"

# index = value_id * VALUE_STRIDE + sequence_id * _SEQUENCE_STRIDE + offset
# Sequence ids start at 1; 0 marks a batch-invariant element. Value id 0 marks a constant, whose
# offset is its float32 bit pattern.
VALUE_STRIDE = 1 << 36
_SEQUENCE_STRIDE = 1 << 32

# A gather by matmul is faster than a concatenation of many short slices.
_MAX_SHORT_SLICES = 8
_SHORT_SLICE_SIZE = 8
_MAX_GATHER_MATRIX_SIZE = 1 << 19

type IndexTensor = np.ndarray


class UnsupportedOperationError(EquationError):
    """The message names what the IR cannot express.

    Checkpoints store it, and it is part of `Step.digest`: rewording one changes the cell's digest.
    """


def encode_constants(array: Any) -> IndexTensor:
    return np.asarray(array, np.float32).view(np.uint32).astype(np.int64)


def decode_constants(indices: IndexTensor) -> np.ndarray | None:
    """Return the float32 elements of `indices`, or None if any element is not a constant."""
    if (indices >= _SEQUENCE_STRIDE).any():
        return None
    return indices.astype(np.uint32).view(np.float32)


class ValueTable:
    """Assigns ids to Values, and emits the IR for arithmetic on their index tensors.

    Arithmetic is emitted once per sample sequence. Values are hash-consed, so the results coincide.
    """

    def __init__(self) -> None:
        self._values: list[Any] = [None]  # by value id
        self._value_ids: dict[Value, int] = {}
        self._materialize_count = 0

    def get_indices(self, value: Value, sequence_id: int = 0) -> IndexTensor:
        """Return the flat indices of a batch-invariant `value`, or of one sequence's row."""
        if value not in self._value_ids:
            self._value_ids[value] = len(self._values)
            self._values.append(value)
        base = self._value_ids[value] * VALUE_STRIDE
        if value.is_batch_invariant:
            return base + np.arange(math.prod(value.shape))
        return base + sequence_id * _SEQUENCE_STRIDE + np.arange(value.width)

    def get_batch_indices(self, value: Value, shape: Sequence[int]) -> IndexTensor:
        """Return the indices of `value`, with the shape [SAMPLE_BATCH_SIZE, *shape]."""
        sequence_ids = range(1, SAMPLE_BATCH_SIZE + 1)
        rows = [self.get_indices(value, sequence_id) for sequence_id in sequence_ids]
        return np.stack([row.reshape(shape) for row in rows])

    def map(self, function: Callable[..., Value], *operands: IndexTensor) -> IndexTensor:
        """Apply the elementwise `function` to `operands`, with NumPy's broadcasting."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        stacked = np.stack([np.broadcast_to(operand, shape) for operand in operands])
        stacked = _unbroadcast_axes(stacked, range(1, stacked.ndim))
        sequence_ids = _propagate_sequence_ids(reduce_sequence_ids(stacked, axis=0))
        result = np.empty(sequence_ids.shape, np.int64)
        for sequence_id in np.unique(sequence_ids):
            mask = sequence_ids == sequence_id
            if sequence_ids.any():
                column_count = mask.sum()
            else:
                column_count = np.atleast_1d(sequence_ids.squeeze()).shape[-1]
            blocks = [operand[mask].reshape(-1, column_count) for operand in stacked]
            result[mask] = self._map_blocks(function, blocks, sequence_id)
        return np.broadcast_to(result, shape)

    def _map_blocks(
        self, function: Callable[..., Value], blocks: list[IndexTensor], sequence_id: int
    ) -> IndexTensor:
        """Apply `function` to `blocks` of one shape and one sequence. Return the flat indices."""
        arguments = [self.materialize_value(_unbroadcast_axes(block, (0, 1))) for block in blocks]
        value = broadcast_value(function(*arguments), blocks[0].shape)
        return self.get_indices(value, sequence_id)

    def reduce(self, operation: str, indices: IndexTensor, axes: Sequence[int]) -> IndexTensor:
        """Apply `operation`, "sum" or "max", over `axes`. They are kept, with size 1."""
        axes = sorted({axis % indices.ndim for axis in axes})
        shape = [1 if axis in axes else size for axis, size in enumerate(indices.shape)]
        groups = np.moveaxis(indices, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
        sequence_ids = reduce_sequence_ids(groups, axis=1)
        result = np.empty(len(groups), np.int64)
        for sequence_id in np.unique(sequence_ids):
            mask = sequence_ids == sequence_id
            if sequence_id:
                result[mask] = self._reduce_groups(operation, groups[mask], sequence_id)
            else:
                matrix = self.materialize_value(_unbroadcast_axes(groups[mask], [0]))
                result[mask] = self.get_indices(make_value(operation, matrix, attributes=(1,)))
        return result.reshape(shape)

    def _reduce_groups(self, operation: str, groups: IndexTensor, sequence_id: int) -> IndexTensor:
        """Reduce each row of `groups`, all of one sequence, to one index."""
        return self.get_indices(self._unroll_reduction(operation, groups), sequence_id)

    def _unroll_reduction(self, operation: str, groups: IndexTensor) -> Value:
        group_count, group_size = groups.shape
        fits_matmul = groups.size * group_count <= _MAX_GATHER_MATRIX_SIZE // 8
        if operation == "sum" and min(group_count, group_size) > 1 and fits_matmul:
            unique_indices = np.unique(groups)
            summation_matrix = (unique_indices[:, None, None] == groups).sum(axis=2)
            return self.materialize_value(unique_indices[None]) @ summation_matrix
        is_contiguous = group_size > 1 and groups[0, 1] - groups[0, 0] == 1
        if group_count == 1 or is_contiguous:
            reduce_row = row_sum if operation == "sum" else row_max
            return concat(*(reduce_row(self.materialize_value(group[None])) for group in groups))
        combine = Value.__add__ if operation == "sum" else maximum
        return functools.reduce(
            combine, (self.materialize_value(terms[None]) for terms in groups.T)
        )

    def matmul(self, a: IndexTensor, b: IndexTensor) -> IndexTensor:
        """Multiply `a` [..., M, K] by `b` [..., K, N]."""
        if get_sequence_ids(b).any():
            if get_sequence_ids(a).any():
                return self._multiply_and_sum(a, b)
            return self.matmul(b.swapaxes(-1, -2), a.swapaxes(-1, -2)).swapaxes(-1, -2)
        if b.ndim > 2:
            batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            a = np.broadcast_to(a, batch_shape + a.shape[-2:])
            b = np.broadcast_to(b, batch_shape + b.shape[-2:])
            return np.stack([self.matmul(*pair) for pair in zip(a, b, strict=True)])

        matrix = self.materialize_value(b)
        rows = a.reshape(-1, len(b))
        result = np.empty((len(rows), matrix.width), np.int64)
        if get_sequence_ids(rows).any():
            for row_index, sequence_id in enumerate(reduce_sequence_ids(rows, axis=1)):
                row = self.materialize_value(rows[row_index : row_index + 1])
                result[row_index] = self.get_indices(row @ matrix, sequence_id)
        else:
            product = self.materialize_value(_unbroadcast_axes(rows, [0])) @ matrix
            result[:] = self.get_indices(product).reshape(product.shape)
        return result.reshape(*a.shape[:-1], -1)

    def _multiply_and_sum(self, a: IndexTensor, b: IndexTensor) -> IndexTensor:
        """Compute `matmul` as an elementwise product [..., M, K, N] and a sum over K."""
        products = self.map(Value.__mul__, a[..., None], b[..., None, :, :])
        return self.reduce("sum", products, [-2])[..., 0, :]

    def is_signal(self, indices: IndexTensor) -> bool:
        """Return whether a local variable with these `indices` is offered to `probe`."""
        return True

    def materialize_batch(self, indices: IndexTensor) -> Value:
        """Return the Value with one row per sequence for `indices` [SAMPLE_BATCH_SIZE, ...].

        Each sequence must have the same expression, and read no other sequence.
        """
        if indices.shape[:1] != (SAMPLE_BATCH_SIZE,):
            raise UnsupportedOperationError(_CROSS_BATCH_OPERATION)
        rows = indices.reshape(SAMPLE_BATCH_SIZE, -1)
        sequence_ids = get_sequence_ids(rows)
        expected_ids = np.arange(1, SAMPLE_BATCH_SIZE + 1)[:, None]
        reads_other_sequence = ((sequence_ids != 0) & (sequence_ids != expected_ids)).any()
        rows_differ = (clear_sequence_ids(rows) != clear_sequence_ids(rows[:1])).any()
        if reads_other_sequence or rows_differ:
            raise UnsupportedOperationError(_CROSS_BATCH_OPERATION)
        return self.materialize_value(rows[:1])

    def materialize_value(self, block: IndexTensor) -> Value:
        """Return the Value for `block`: a batch-invariant matrix, or one row of one sequence."""
        self._materialize_count += 1
        if self._materialize_count > 4 * SAMPLE_BATCH_SIZE * MAX_OPERATIONS:
            raise UnsupportedOperationError(TOO_MANY_OPERATIONS)
        block = clear_sequence_ids(block)
        if (constants := decode_constants(block)) is not None:
            return as_value(constants)
        if (unbroadcast_block := _unbroadcast_axes(block, (0, 1))).size < block.size:
            return broadcast_value(self.materialize_value(unbroadcast_block), block.shape)
        if (value := self._match_slice(block)) is not None:
            return value
        if (value := self._match_slice(block.T)) is not None:
            return value.T

        axis, split_points = _choose_split(block)
        slice_count = len(split_points)
        is_scattered = (
            slice_count > _MAX_SHORT_SLICES and block.size < _SHORT_SLICE_SIZE * slice_count
        )
        if is_scattered and (value := self._gather_by_matmul(block)) is not None:
            return value
        return concat(*map(self.materialize_value, np.split(block, split_points, axis)), axis=axis)

    def _match_slice(self, block: IndexTensor) -> Value | None:
        """Return `block` as a slice of one Value, reshaped first if batch-invariant; or None."""
        value_id, offset = divmod(int(block[0, 0]), VALUE_STRIDE)
        if value_id == 0:
            return None
        value = self._values[value_id]
        row_count, column_count = block.shape
        if not value.is_batch_invariant:
            is_contiguous = np.array_equal(block[0], block[0, 0] + np.arange(column_count))
            if row_count == 1 and is_contiguous:
                return value[:, offset : offset + column_count]
            return None

        size = math.prod(value.shape)
        if row_count > 1:
            row_stride = int(block[1, 0] - block[0, 0])
        elif offset % value.width + column_count <= value.width:
            row_stride = value.width
        else:
            row_stride = size
        if row_stride < 1 or size % row_stride or offset % row_stride + column_count > row_stride:
            return None
        slice_offsets = np.arange(row_count)[:, None] * row_stride + np.arange(column_count)
        if (block != block[0, 0] + slice_offsets).any():
            return None
        row, column = divmod(offset, row_stride)
        matrix = reshape(value, size // row_stride, row_stride)
        return matrix[row : row + row_count, column : column + column_count]

    def _gather_by_matmul(self, block: IndexTensor) -> Value | None:
        """Return `block` as a matmul with a one-hot matrix, or None if that matrix is too large."""
        value_ids = block // VALUE_STRIDE
        spans = []
        for value_id in np.unique(value_ids):
            indices = block[value_ids == value_id]
            if value_id:
                spans.append(np.arange(indices.min(), indices.max() + 1))
            else:
                spans.append(np.unique(indices))
        source_indices = np.concatenate(spans)
        if source_indices.size * block.size > _MAX_GATHER_MATRIX_SIZE:
            return None
        source = concat(*(self.materialize_value(span[None]) for span in spans))
        gathered = source @ (source_indices[:, None] == block.ravel())
        return reshape(gathered, *block.shape) if gathered.is_batch_invariant else gathered


def get_sequence_ids(indices: IndexTensor) -> np.ndarray:
    return indices % VALUE_STRIDE // _SEQUENCE_STRIDE


def clear_sequence_ids(indices: IndexTensor) -> IndexTensor:
    return indices - get_sequence_ids(indices) * _SEQUENCE_STRIDE


def reduce_sequence_ids(indices: IndexTensor, axis: int) -> np.ndarray:
    """Return the sequence id that the elements along `axis` share. Raise if they have several."""
    sequence_ids = get_sequence_ids(indices)
    common_ids = sequence_ids.max(axis, keepdims=True)
    if ((sequence_ids != 0) & (sequence_ids != common_ids)).any():
        raise UnsupportedOperationError(_CROSS_BATCH_OPERATION)
    return np.asarray(common_ids.squeeze(axis))


def _propagate_sequence_ids(sequence_ids: np.ndarray) -> np.ndarray:
    """Assign batch-invariant elements in a sequence's row, such as padding, to that sequence."""
    for axis in reversed(range(sequence_ids.ndim)):
        common_ids = sequence_ids.max(axis, keepdims=True)
        if ((sequence_ids == 0) | (sequence_ids == common_ids)).all():
            sequence_ids = np.broadcast_to(common_ids, sequence_ids.shape)
    return sequence_ids


def _unbroadcast_axes(indices: IndexTensor, axes: Iterable[int]) -> IndexTensor:
    """Shrink to size 1 each of `axes` along which `indices` is constant."""
    for axis in axes:
        first_slice = indices.take([0], axis)
        if (indices == first_slice).all():
            indices = first_slice
    return indices


def broadcast_value(value: Value, shape: tuple[int, ...]) -> Value:
    target_shape = (shape[0] if value.is_batch_invariant else BATCH, shape[1])
    if value.shape == target_shape:
        return value
    return make_value("broadcast", value, attributes=target_shape)


def _choose_split(block: IndexTensor) -> tuple[int, np.ndarray]:
    """Return an axis, and the points at which to split `block` into more regular parts."""
    for axis, indices in ((1, block[0]), (0, block[:, 0])):
        split_points = _find_stride_changes(indices)
        if len(split_points):
            return axis, split_points
    longest_axis = int(np.argmax(block.shape))
    return longest_axis, np.arange(1, block.shape[longest_axis])


def _find_stride_changes(indices: IndexTensor) -> np.ndarray:
    """Return the positions at which the vector `indices` departs from its most frequent stride."""
    strides = np.diff(indices)
    if not strides.size:
        return strides
    unique_strides, counts = np.unique(
        strides[np.abs(strides) < _SEQUENCE_STRIDE], return_counts=True
    )
    common_stride = unique_strides[counts.argmax()] if unique_strides.size else 1
    is_constant = indices < _SEQUENCE_STRIDE
    is_between_constants = is_constant[1:] & is_constant[:-1]
    return np.flatnonzero((strides != common_stride) & ~is_between_constants) + 1
