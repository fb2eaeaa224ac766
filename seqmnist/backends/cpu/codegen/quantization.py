"""Convert float32 GEMM operands to int16.

The depth is split into *groups*. In each, every row of A and every column of B is divided by its
own scale and rounded. It is stored as a word that holds the scale, followed by the pairs of int16.

The scale is the smallest power of two that brings the Euclidean norm below 2**15. So every element
fits in an int16, and by the Cauchy-Schwarz inequality every partial sum of products is below about
2**30. Rounding n elements adds at most sqrt(n) / 2 to a norm, so int32 cannot overflow.

Scaling by a power of two is exact, and the norms are summed in the same order and without fused
multiply-adds on every target. All targets therefore compute the same bits.
"""

import math
import operator
from collections.abc import Callable, Iterator

from seqmnist.backends.cpu.codegen.dtypes import split_words
from seqmnist.backends.cpu.codegen.ir_builder import (
    Address,
    Int,
    IntLike,
    Variable,
    get_builder,
    get_target,
    loop,
    when,
)
from seqmnist.backends.cpu.codegen.vector import (
    IntVector,
    Vector,
    as_vector,
    load_vector,
    select,
    shuffle_lanes,
    splat_int,
    store_elements,
    store_vector,
)
from seqmnist.backends.cpu.program import CACHE_LINE_BYTES, FLOAT32_BYTES

MAX_GROUP_LENGTH = 512  # the rounding error grows with its square root
STRIP_COLUMNS = 32  # processed at once; two vectors of the widest target
_NORM_MARGIN = 1 + 2**-8  # exceeds the rounding error of a sum of squares, and of one element
_MIN_SQUARED_NORM = 2.0**-100  # exceeds the sum of all squares that underflow
_ROUNDING_OFFSET = 1.5 * 2**23  # adding it rounds to an integer, in the low bits of the mantissa
_MAGNITUDE_BITS = 15  # of an int16
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127


def count_group_words[Length: (int, Int)](length: Length) -> Length:
    """Return the words of a group of `length` elements, including that of the scale."""
    return (length + 1) // 2 + 1


def count_row_bytes(word_count: int) -> int:
    """Return the bytes to reserve for a quantized row, whose last strip is stored whole."""
    return FLOAT32_BYTES * (word_count + STRIP_COLUMNS // 2)


def emit_quantize_row(source: Address, length: Int, destination: Address) -> None:
    """Quantize `length` contiguous float32 as one group."""
    lanes = get_target().lanes
    sums = [Variable(as_vector(0.0)) for _ in range(STRIP_COLUMNS // lanes)]
    for _, vectors in _loop_over_row(source, length):
        _accumulate_squares(sums, vectors)
    terms = [variable.get() for variable in sums]
    while half := len(terms) // 2:  # the order of `reduce_lanes`, for any number of lanes
        terms = list(map(operator.add, terms[:half], terms[half:], strict=True))
    scale = _compute_scale(terms[0].reduce_lanes(operator.add))
    store_vector(destination, scale, 1)
    factor = _invert_scale(scale)
    for start, vectors in _loop_over_row(source, length):
        words = destination + (start // 2 + 1) * FLOAT32_BYTES
        for index in range(0, len(vectors), 2):
            first = split_words(_round_scaled(vectors[index], factor))
            second = split_words(_round_scaled(vectors[index + 1], factor))
            low_halves = shuffle_lanes(first, second, list(range(0, 4 * lanes, 2)))
            store_elements(words + index // 2 * lanes * FLOAT32_BYTES, low_halves)


def _loop_over_row(source: Address, length: Int) -> Iterator[tuple[Int, list[Vector]]]:
    """Emit a loop that yields the start and the vectors of each strip, padded with zeros."""
    offsets = range(0, STRIP_COLUMNS, get_target().lanes)

    def load_strip(start: Int, is_partial: bool) -> list[Vector]:
        return [
            load_vector(
                source + (start + offset) * FLOAT32_BYTES,
                length - start - offset if is_partial else None,
            )
            for offset in offsets
        ]

    aligned_length = length // STRIP_COLUMNS * STRIP_COLUMNS
    for start in loop(0, aligned_length, STRIP_COLUMNS):
        yield start, load_strip(start, False)
    with when(aligned_length < length):
        yield aligned_length, load_strip(aligned_length, True)


def emit_quantize_columns(
    locate_row: Callable[[Int], Address],
    row_count: Int,
    column_count: Int,
    locate_destination: Callable[[Int], Address],
    depth_stride: IntLike,
) -> None:
    """Quantize each column of a float32 matrix as one group of `row_count` elements.

    `locate_destination(column)` is the address of that column's scale. Its words follow at
    intervals of `depth_stride` bytes. A strip of columns stays in the cache between the two passes.
    """
    lanes = get_target().lanes

    def emit_strip(start: Int, width: int, lane_count: Int | None) -> None:
        columns = [start + offset for offset in range(0, width, lanes)]
        destinations = list(map(locate_destination, columns))
        strip_bytes = width * FLOAT32_BYTES

        def load_strip(row: Int, prefetches_next: bool = False) -> list[Vector]:
            source = locate_row(row) + start * FLOAT32_BYTES
            if prefetches_next:
                for offset in range(0, strip_bytes, CACHE_LINE_BYTES):
                    (source + strip_bytes + offset).prefetch()
            offsets = range(0, strip_bytes, lanes * FLOAT32_BYTES)
            return [load_vector(source + offset, lane_count) for offset in offsets]

        def store_pairs(row: Int, first: list[Vector], second: list[Vector]) -> None:
            for index, destination in enumerate(destinations):
                low = _round_scaled(first[index], factors[index])
                high = _round_scaled(second[index], factors[index])
                words = (low & 0xFFFF | high << 16).bitcast_to_float()
                store_vector(destination + (row // 2 + 1) * depth_stride, words)

        sums = [Variable(as_vector(0.0)) for _ in columns]
        for row in loop(row_count):
            _accumulate_squares(sums, load_strip(row))
        scales = [_compute_scale(variable.get()) for variable in sums]
        for destination, scale in zip(destinations, scales, strict=True):
            store_vector(destination, scale)
        factors = list(map(_invert_scale, scales))
        for row in loop(0, row_count - 1, 2):
            store_pairs(row, *(load_strip(row + index, prefetches_next=True) for index in (0, 1)))
        with when(row_count % 2 > 0):
            store_pairs(row_count - 1, load_strip(row_count - 1), [as_vector(0.0)] * len(columns))

    aligned_count = column_count // STRIP_COLUMNS * STRIP_COLUMNS
    for start in loop(0, aligned_count, STRIP_COLUMNS):
        emit_strip(start, STRIP_COLUMNS, None)
    for start in loop(aligned_count, column_count, lanes):
        emit_strip(start, lanes, column_count - start)


def _accumulate_squares(sums: list[Variable[Vector]], vectors: list[Vector]) -> None:
    for total, vector in zip(sums, vectors, strict=True):
        total.set(total.get() + Vector(get_builder().fmul(vector.value, vector.value)))


def _compute_scale(squared_norm: Vector) -> Vector:
    """Return a power of two above norm / 2**15, or NaN if `squared_norm` is not finite."""
    bound = Vector(get_builder().fmul(squared_norm.value, as_vector(_NORM_MARGIN).value))
    exponent = (bound + _MIN_SQUARED_NORM).bitcast_to_int() >> _MANTISSA_BITS
    root_exponent = (exponent + (_EXPONENT_BIAS + 2)) >> 1  # of a power of two above the norm
    scale = ((root_exponent - _MAGNITUDE_BITS) << _MANTISSA_BITS).bitcast_to_float()
    return select(bound < math.inf, scale, math.nan)


def _invert_scale(scale: Vector) -> Vector:
    """Negate the exponent."""
    bits = splat_int(2 * _EXPONENT_BIAS << _MANTISSA_BITS) - scale.bitcast_to_int()
    return bits.bitcast_to_float()


def _round_scaled(values: Vector, factor: Vector) -> IntVector:
    """Return words whose low 16 bits are `values * factor`, rounded to nearest even."""
    return (values * factor + _ROUNDING_OFFSET).bitcast_to_int()
