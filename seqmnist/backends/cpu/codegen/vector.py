"""SIMD vectors with Python operators. LLVM lowers them to AVX-512, AVX, SSE or NEON.

A vector has the lane count of the current target. A Python number is broadcast to every lane.
Loads and stores check no bounds.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from seqmnist.backends.cpu.codegen.ir_builder import (
    I32,
    VOID,
    Address,
    Bool,
    Int,
    IntLike,
    Register,
    call_intrinsic,
    get_builder,
    get_target,
    loop,
    when,
)

FLOAT = ir.FloatType()


def get_vector_type(element_type: Any) -> Any:
    return ir.VectorType(element_type, get_target().lanes)


def _make_arithmetic(instruction: str, reflected: bool = False) -> Callable[[Vector, Any], Vector]:
    def emit_operation(self: Vector, other: Vector | float) -> Vector:
        left, right = (as_vector(other), self) if reflected else (self, as_vector(other))
        emit = getattr(get_builder(), instruction)
        return Vector(emit(left.value, right.value, flags=["contract"]))

    return emit_operation


def _make_comparison(symbol: str) -> Callable[[Vector, Any], Bool]:
    def emit_comparison(self: Vector, other: Vector | float) -> Bool:
        return Bool(get_builder().fcmp_ordered(symbol, self.value, as_vector(other).value))

    return emit_comparison


class Vector(Register):
    """A vector of float32."""

    __add__ = __radd__ = _make_arithmetic("fadd")
    __mul__ = __rmul__ = _make_arithmetic("fmul")
    __sub__ = _make_arithmetic("fsub")
    __rsub__ = _make_arithmetic("fsub", reflected=True)
    __truediv__ = _make_arithmetic("fdiv")
    __rtruediv__ = _make_arithmetic("fdiv", reflected=True)
    __lt__ = _make_comparison("<")
    __gt__ = _make_comparison(">")
    equals = _make_comparison("==")

    def __neg__(self) -> Vector:
        return Vector(get_builder().fneg(self.value))

    def __abs__(self) -> Vector:
        return call_vector_intrinsic("fabs", self)

    def sqrt(self) -> Vector:
        return call_vector_intrinsic("sqrt", self)

    def bitcast_to_int(self) -> IntVector:
        return IntVector(get_builder().bitcast(self.value, get_vector_type(I32)))

    def reduce_lanes(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """Return the reduction of all lanes in every lane, as a butterfly with a fixed order."""
        lanes = get_target().lanes
        result = self
        distance = lanes // 2
        while distance:
            indices = [lane ^ distance for lane in range(lanes)]
            result = combine(result, Vector(shuffle_lanes(result.value, result.value, indices)))
            distance //= 2
        return result


def call_vector_intrinsic(name: str, *operands: Vector) -> Vector:
    full_name = f"llvm.{name}.v{get_target().lanes}f32"
    values = (operand.value for operand in operands)
    return Vector(call_intrinsic(full_name, get_vector_type(FLOAT), *values))


def _make_integer_operation(instruction: str) -> Callable[[IntVector, IntVector | int], IntVector]:
    def emit_operation(self: IntVector, other: IntVector | int) -> IntVector:
        right = other if isinstance(other, IntVector) else splat_int(other)
        return IntVector(getattr(get_builder(), instruction)(self.value, right.value))

    return emit_operation


class IntVector(Register):
    """A vector of 32-bit integers. `>>` is a logical shift."""

    __add__ = _make_integer_operation("add")
    __sub__ = _make_integer_operation("sub")
    __mul__ = _make_integer_operation("mul")
    __and__ = _make_integer_operation("and_")
    __or__ = _make_integer_operation("or_")
    __xor__ = _make_integer_operation("xor")
    __lshift__ = _make_integer_operation("shl")
    __rshift__ = _make_integer_operation("lshr")

    def bitcast_to_float(self) -> Vector:
        return Vector(get_builder().bitcast(self.value, get_vector_type(FLOAT)))

    def convert_to_float(self) -> Vector:
        return Vector(get_builder().sitofp(self.value, get_vector_type(FLOAT)))


def as_vector(number: Vector | float) -> Vector:
    if isinstance(number, Vector):
        return number
    return Vector(get_vector_type(FLOAT)([float(number)] * get_target().lanes))


def splat_int(number: IntLike) -> IntVector:
    if isinstance(number, int):
        return IntVector(get_vector_type(I32)([number] * get_target().lanes))
    return IntVector(_splat_scalar(get_builder().trunc(number.value, I32)))


def _splat_scalar(scalar: Any) -> Any:
    vector = get_builder().insert_element(get_vector_type(scalar.type)(None), scalar, I32(0))
    return shuffle_lanes(vector, vector, [0] * get_target().lanes)


def make_lane_indices() -> IntVector:
    return IntVector(get_vector_type(I32)(list(range(get_target().lanes))))


def make_lane_mask(count: IntLike) -> Bool:
    """Return a mask that is true in the first `count` lanes."""
    return Bool(get_builder().icmp_signed("<", make_lane_indices().value, splat_int(count).value))


def select(condition: Bool, if_true: Vector | float, if_false: Vector | float) -> Vector:
    return as_vector(if_true).where(condition, as_vector(if_false))


def shuffle_lanes(first: Any, second: Any, indices: list[int]) -> Any:
    return get_builder().shuffle_vector(first, second, ir.VectorType(I32, len(indices))(indices))


def load_elements(source: Address, element_type: Any, count: IntLike | None = None) -> Any:
    """Load an LLVM vector. With `count`, only that many lanes are read, and the others are 0."""
    vector_type = get_vector_type(element_type)
    if count is None:
        return get_builder().load(source.value, align=1, typ=vector_type)
    name = f"llvm.masked.load.v{vector_type.count}{element_type.intrinsic_name}.p0"
    mask = make_lane_mask(count).value
    return call_intrinsic(name, vector_type, source.value, I32(1), mask, vector_type(None))


def store_elements(destination: Address, value: Any, count: IntLike | None = None) -> None:
    """Store an LLVM vector, or its first `count` lanes."""
    builder = get_builder()
    if count is None:
        builder.store(value, destination.value, align=1)
    elif isinstance(count, int) and count == 1:
        builder.store(builder.extract_element(value, I32(0)), destination.value, align=1)
    else:
        name = f"llvm.masked.store.v{value.type.count}{value.type.element.intrinsic_name}.p0"
        call_intrinsic(name, VOID, value, destination.value, I32(1), make_lane_mask(count).value)


def load_vector(source: Address, count: IntLike | None = None) -> Vector:
    return Vector(load_elements(source, FLOAT, count))


def store_vector(destination: Address, vector: Vector, count: IntLike | None = None) -> None:
    store_elements(destination, vector.value, count)


def load_splat(source: Address) -> Vector:
    """Load one float32 into every lane."""
    return Vector(_splat_scalar(get_builder().load(source.value, align=4, typ=FLOAT)))


def loop_over_vectors(float_count: Int) -> Iterator[tuple[Int, Int | None]]:
    """Yield (column, None) to emit a loop over full vectors, then (column, count) for the tail."""
    lanes = get_target().lanes
    aligned_count = float_count // lanes * lanes
    for column in loop(0, aligned_count, lanes):
        yield column, None
    with when(aligned_count < float_count):
        yield aligned_count, float_count - aligned_count
