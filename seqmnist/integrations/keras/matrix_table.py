"""Emits `expand` and `reduce` for the tensors of a cell with a matrix state.

`ValueTable` unrolls a broadcast or a sum along an inner axis. Here each is one operation, whatever
the sizes. A transpose stays in the indices: arithmetic runs in the storage order of the state, and
an operand that consists of broadcasts is recomputed in that order.
"""

import math
from collections.abc import Callable

import numpy as np

from seqmnist.compiler.ir import PRIMITIVES, Value, make_value, topological_sort
from seqmnist.compiler.ops import concat, equal, reshape, where
from seqmnist.integrations.keras.index_tensors import (
    VALUE_STRIDE,
    IndexTensor,
    ValueTable,
    broadcast_value,
    clear_sequence_ids,
    get_sequence_ids,
    reduce_sequence_ids,
)

_MAX_PARTS = 8  # of a row that is concatenated or interleaved from several Values
_MAX_BLOCK_DIAGONAL_SIZE = 1 << 22

type Repetition = tuple[int, int, int]  # (outer, count, inner), as for `expand` and `reduce`


class MatrixTable(ValueTable):
    """A ValueTable whose operation count does not depend on the number or the size of heads."""

    def __init__(self) -> None:
        super().__init__()
        self._row_cache: dict[bytes, Value] = {}

    def matmul(self, a: IndexTensor, b: IndexTensor) -> IndexTensor:
        """Multiply all rows of a sequence at once, if `b` is batch-invariant."""
        if get_sequence_ids(a).any() and not get_sequence_ids(b).any():
            K, N = b.shape[-2:]
            shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2])
            rows = np.broadcast_to(a, (*shape, K))
            sequence_ids = reduce_sequence_ids(rows, axis=-1)
            row_count = int((sequence_ids == sequence_ids.max()).sum())
            if row_count > 1 and 1 in (K, N):
                return self._multiply_and_sum(a, b)
            is_small = row_count**2 * K * N <= _MAX_BLOCK_DIAGONAL_SIZE
            if row_count > 1 and is_small and sequence_ids.all():
                matrices = np.broadcast_to(b[..., None, :, :], (*shape, K, N))
                result = np.empty((*shape, N), np.int64)
                for sequence_id in np.unique(sequence_ids):
                    mask = sequence_ids == sequence_id
                    row = self.materialize_value(rows[mask].reshape(1, -1))
                    product = row @ self._make_block_diagonal(matrices[mask])
                    result[mask] = self.get_indices(product, sequence_id).reshape(-1, N)
                return result
        return super().matmul(a, b)

    def materialize_value(self, block: IndexTensor) -> Value:
        if len(block) > 1 or block.size == 1:
            return super().materialize_value(block)
        row = clear_sequence_ids(block[0])
        key = row.tobytes()
        if key not in self._row_cache:
            value = self._match_row(row)
            self._row_cache[key] = super().materialize_value(block) if value is None else value
        return self._row_cache[key]

    def is_signal(self, indices: IndexTensor) -> bool:
        """A transposed tensor is no signal, since its copy would be unrolled."""
        strides = np.diff(np.atleast_1d(indices)[:1].ravel())
        return not ((strides < 0) & (strides > -indices.size)).any()

    def _map_blocks(
        self, function: Callable[..., Value], blocks: list[IndexTensor], sequence_id: int
    ) -> IndexTensor:
        """Compute in the storage order of the first operand that cannot be reordered."""
        for block in blocks if sequence_id else ():
            value = self._find_value(block)
            if value is None or _is_reorderable(value):
                continue
            if (order := _find_storage_order(block[0])) is not None:
                result = np.empty(block.size, np.int64)
                reordered = [operand[:, order] for operand in blocks]
                result[order] = super()._map_blocks(function, reordered, sequence_id)
                return result
        return super()._map_blocks(function, blocks, sequence_id)

    def _reduce_groups(self, operation: str, groups: IndexTensor, sequence_id: int) -> IndexTensor:
        """Sum in storage order: each axis along which the group number repeats is one `reduce`."""
        group_count, group_size = groups.shape
        if group_size == 1:
            return groups[:, 0]
        if operation != "sum":
            return super()._reduce_groups(operation, groups, sequence_id)
        row = groups.ravel()
        repetitions = [(group_count, group_size, 1)]
        group_numbers = np.arange(group_count)
        if self._find_value(row) is not None and (order := _find_storage_order(row)) is not None:
            stored_numbers = order // group_size
            stored_repetitions = []
            while repetition := _find_repetition(stored_numbers):
                stored_repetitions.append(repetition)
                stored_numbers = stored_numbers.reshape(repetition)[:, 0].ravel()
            if len(stored_numbers) == group_count:
                row = row[order]
                repetitions = stored_repetitions
                group_numbers = stored_numbers
        value = self.materialize_value(row[None])
        for repetition in repetitions:
            value = make_value("reduce", value, attributes=repetition)
        result = np.empty(group_count, np.int64)
        result[group_numbers] = self.get_indices(value, sequence_id)
        return result

    def _make_block_diagonal(self, matrices: IndexTensor) -> Value:
        """Return the batch-invariant `matrices` [count, K, N] as one [count * K, count * N]."""
        count, K, N = matrices.shape
        stacked = reshape(self.materialize_value(matrices.reshape(1, -1)), count * K, N)
        block_numbers = np.arange(count)
        is_diagonal = equal(block_numbers.repeat(K)[:, None], block_numbers.repeat(N))
        return where(is_diagonal, _expand_value(stacked, (1, count, N)), 0)

    def _find_value(self, indices: IndexTensor) -> Value | None:
        """Return the Value that holds all of `indices`, or None."""
        value_ids = indices // VALUE_STRIDE
        return self._values[value_ids.flat[0]] if value_ids.min() == value_ids.max() else None

    def _match_row(self, row: IndexTensor) -> Value | None:
        """Return the Value for `row`, or None to leave it to `ValueTable.materialize`."""
        if repetition := _find_repetition(row):
            source = self.materialize_value(row.reshape(repetition)[:, 0].reshape(1, -1))
            if source.width == 1:
                return broadcast_value(source, (1, row.size))
            return _expand_value(source, repetition)
        boundaries = np.flatnonzero(np.diff(row // VALUE_STRIDE)) + 1
        if 0 < len(boundaries) < _MAX_PARTS:
            return concat(
                *(self.materialize_value(part[None]) for part in np.split(row, boundaries))
            )
        if row.max() < VALUE_STRIDE or (np.diff(row) == 1).all():
            return None
        if (value := self._find_value(row)) is not None:
            offsets = row % VALUE_STRIDE
            run = _find_run(offsets)
            if value.is_batch_invariant:
                if run is None or run == row.size:
                    return None
                return reshape(self.materialize_value(row.reshape(-1, run)), 1, row.size)
            if _is_reorderable(value):
                return self._recompute_columns(value, offsets)
            if (sliced := _slice_inner_axis(value, offsets)) is not None:
                return sliced
        return self._interleave_columns(row)

    def _recompute_columns(self, value: Value, offsets: np.ndarray) -> Value:
        """Return `value[:, offsets]` by selecting the same columns of its operands."""
        arguments = []
        for argument in value.arguments[: 1 if value.operation == "broadcast_batch" else None]:
            indices = self.get_indices(argument)
            if value.operation == "expand":
                outer, count, inner = value.attributes
                indices = indices.reshape(outer, 1, inner).repeat(count, axis=1).ravel()
            if argument.width > 1:
                argument = self.materialize_value(indices[None, offsets])
            arguments.append(argument)
        is_elementwise = PRIMITIVES[value.operation].is_elementwise
        result = value.with_arguments(arguments) if is_elementwise else arguments[0]
        return broadcast_value(result, (1, len(offsets)))

    def _interleave_columns(self, row: IndexTensor) -> Value | None:
        """Return `row` as vectors stacked along a short last axis, like a convolution's window."""
        for count in range(2, _MAX_PARTS + 1):
            outer, remainder = divmod(row.size, count)
            if remainder or outer <= _MAX_PARTS:
                continue
            columns = row.reshape(outer, count).T
            if np.diff(columns, n=2).any():
                continue
            parts = [
                _expand_value(self.materialize_value(part[None]), (outer, count, 1))
                for part in columns
            ]
            result = parts[0]
            for index, part in enumerate(parts[1:], start=1):
                result = where(_make_mask(np.arange(count) == index, outer), part, result)
            return result
        return None


def is_matrix_update(value: Value) -> bool:
    """Return whether `value` is an elementwise function of an `expand`, as an outer product is.

    It is not if matmuls compute all its columns, as in an LMU: those run best as unrolled GEMMs.
    """

    def is_leaf(node: Value) -> bool:
        return not (PRIMITIVES[node.operation].is_elementwise or node.operation == "concat")

    nodes = [node for node in topological_sort([value], is_leaf) if not node.is_batch_invariant]
    matmul_width = sum(node.width for node in nodes if node.operation == "matmul")
    return matmul_width < value.width and any(node.operation == "expand" for node in nodes)


def _is_reorderable(value: Value) -> bool:
    """Return whether `value` is an elementwise function of broadcasts and weights alone."""

    def is_broadcast(node: Value) -> bool:
        is_repeated = node.operation in ("expand", "broadcast", "broadcast_batch")
        return is_repeated or node.is_batch_invariant or node.width == 1

    def is_elementwise(node: Value) -> bool:
        return PRIMITIVES[node.operation].is_elementwise

    nodes = topological_sort([value], lambda node: is_broadcast(node) or not is_elementwise(node))
    return all(is_broadcast(node) or is_elementwise(node) for node in nodes)


def _expand_value(value: Value, repetition: Repetition) -> Value:
    return make_value("expand", value, attributes=repetition)


def _make_mask(pattern: np.ndarray, count: int) -> Value:
    """Return the constant row that repeats the boolean vector `pattern` `count` times."""
    return make_value("expand", pattern, attributes=(1, count, len(pattern)))


def _slice_inner_axis(value: Value, offsets: np.ndarray) -> Value | None:
    """Return `value[:, offsets]` as a masked sum, if it is one index of a middle axis; or None."""
    inner = _find_run(offsets) if offsets[1] - offsets[0] == 1 else 1
    if inner is None or inner == len(offsets):
        return None
    outer = len(offsets) // inner
    period = int(offsets[inner] - offsets[0])
    if period <= inner or period % inner:
        return None
    start = min(int(offsets[0]), value.width - outer * period)
    pattern = np.arange(period) // inner == (offsets[0] - start) // inner
    if start < 0 or not np.array_equal(start + np.flatnonzero(np.tile(pattern, outer)), offsets):
        return None
    masked = where(_make_mask(pattern, outer), value[:, start : start + outer * period], 0)
    return make_value("reduce", masked, attributes=(outer, period // inner, inner))


def _find_repetition(row: np.ndarray) -> Repetition | None:
    """Return the shape in which `row` is constant along the middle axis, or None.

    Of several such axes, it is the innermost.
    """
    duplicates = np.flatnonzero(row == row[0])
    if len(duplicates) < 2 or row.size % duplicates[1]:
        return None
    inner = int(duplicates[1])
    chunks = row.reshape(-1, inner)
    changes = np.flatnonzero((chunks[1:] != chunks[:-1]).any(axis=1)) + 1
    count = math.gcd(len(chunks), *changes.tolist())
    return (len(chunks) // count, count, inner) if count > 1 else None


def _find_run(offsets: np.ndarray) -> int | None:
    """Return the length of the first run of equal strides, or None if it does not divide all."""
    strides = np.diff(offsets)
    changes = np.flatnonzero(strides != strides[0])
    length = int(changes[0]) + 1 if len(changes) else len(offsets)
    return None if len(offsets) % length else length


def _find_storage_order(row: IndexTensor) -> np.ndarray | None:
    """Return the permutation that sorts `row`, or None if an element is repeated."""
    order = np.argsort(row, kind="stable")
    return order if np.diff(row[order]).all() else None
