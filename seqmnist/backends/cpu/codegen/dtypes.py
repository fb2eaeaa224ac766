"""The element types of GEMM operands: how each is rounded, stored and multiplied.

The GEMM multiplies 32-bit *words*. A word is one float32, or two bfloat16 or int16 with consecutive
indices along the depth. Accumulators are float32, or int32 for int16.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from seqmnist.backends.cpu.codegen.ir_builder import (
    I16,
    I32,
    Address,
    IntLike,
    call_intrinsic,
    get_builder,
    get_target,
)
from seqmnist.backends.cpu.codegen.vector import (
    FLOAT,
    IntVector,
    Vector,
    call_vector_intrinsic,
    get_vector_type,
    load_elements,
    load_vector,
    shuffle_lanes,
    store_elements,
    store_vector,
)
from seqmnist.backends.cpu.program import BFLOAT16_BYTES, FLOAT32_BYTES
from seqmnist.backends.cpu.target import Target


class _LlvmBfloatType(ir.Type):
    """LLVM's `bfloat`, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LlvmBfloatType)

    def __hash__(self) -> int:
        return hash(_LlvmBfloatType)


class Float32:
    itemsize = FLOAT32_BYTES  # of an operand as a vector loop stores it
    elements_per_word = 1
    is_quantized = False
    max_unroll = 4  # limits `Target.gemm_unroll`

    def __repr__(self) -> str:
        return type(self).__name__

    def store(self, destination: Address, values: Vector, count: IntLike | None) -> None:
        """Convert `values` to this type, and store the first `count` or all of them."""
        store_vector(destination, values, count)

    def interleave_rows(self, rows: Sequence[Vector]) -> Vector:
        """Return one word for each column of `elements_per_word` float32 `rows`."""
        return rows[0]

    def pack_row(self, vectors: Sequence[Vector]) -> Vector:
        """Return the words of `elements_per_word` consecutive float32 `vectors` of one row."""
        return vectors[0]

    def load_interleaved(self, rows: Sequence[Address]) -> Vector:
        """Like `interleave_rows`, for `rows` in memory that have this type already."""
        return load_vector(rows[0])

    def multiply_add(self, a: Vector, b: Vector, accumulator: Vector) -> Vector:
        """Only the target decides whether this is fused, so every tile size rounds alike."""
        return call_vector_intrinsic("fmuladd", a, b, accumulator)


class Bfloat16(Float32):
    """bfloat16 emulated with ordinary instructions, at half the speed of float32."""

    itemsize = BFLOAT16_BYTES
    elements_per_word = 2

    def round_values(self, values: Vector) -> Any:
        """Round to nearest even, and keep NaN. Return a vector of i16."""
        bits = values.bitcast_to_int()
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        rounded = rounded.where(values.equals(values), bits | 1 << 22)
        return get_builder().trunc((rounded >> 16).value, get_vector_type(I16))

    def store(self, destination: Address, values: Vector, count: IntLike | None) -> None:
        store_elements(destination, self.round_values(values), count)

    def interleave_rows(self, rows: Sequence[Vector]) -> Vector:
        return _combine_halves(*map(self.round_values, rows))

    def pack_row(self, vectors: Sequence[Vector]) -> Vector:
        first, second = map(self.round_values, vectors)
        halves = shuffle_lanes(first, second, list(range(2 * get_target().lanes)))
        return Vector(get_builder().bitcast(halves, get_vector_type(FLOAT)))

    def load_interleaved(self, rows: Sequence[Address]) -> Vector:
        return _combine_halves(*(load_elements(row, I16) for row in rows))

    def multiply_add(self, a: Vector, b: Vector, accumulator: Vector) -> Vector:
        a_high, b_high = ((v.bitcast_to_int() & 0xFFFF0000).bitcast_to_float() for v in (a, b))
        a_low, b_low = ((v.bitcast_to_int() << 16).bitcast_to_float() for v in (a, b))
        accumulator = super().multiply_add(a_high, b_high, accumulator)
        return super().multiply_add(a_low, b_low, accumulator)


class X86Bfloat16(Bfloat16):
    """AVX-512 BF16."""

    def round_values(self, values: Vector) -> Any:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        return call_intrinsic(name, get_vector_type(I16), values.value)

    def multiply_add(self, a: Vector, b: Vector, accumulator: Vector) -> Vector:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return _call_dot_product(name, get_vector_type(I32), a, b, accumulator)


class ArmBfloat16(Bfloat16):
    """Arm's BFDOT."""

    def multiply_add(self, a: Vector, b: Vector, accumulator: Vector) -> Vector:
        name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
        return _call_dot_product(name, ir.VectorType(_LlvmBfloatType(), 8), a, b, accumulator)


class Int16(Float32):
    """int16 with scales. Vector loops store float32, which `quantization` converts.

    An accumulator holds the bits of an int32. The sums are exact, so all targets agree.
    """

    elements_per_word = 2
    is_quantized = True
    max_unroll = 2  # a product takes AVX2's last register, and a longer loop body spills

    def multiply_add(self, a: Vector, b: Vector, accumulator: Vector) -> Vector:
        """LLVM selects `pmaddwd` for this pattern on x86, and `smull` on Arm."""
        builder = get_builder()
        count = 2 * get_target().lanes
        factors = [builder.sext(split_words(words), ir.VectorType(I32, count)) for words in (a, b)]
        products = builder.mul(*factors)
        even, odd = (
            IntVector(shuffle_lanes(products, products, list(range(start, count, 2))))
            for start in (0, 1)
        )
        total = (accumulator.bitcast_to_int() + (even + odd)).bitcast_to_float()
        # Without the fence, LLVM reassociates the sums of an unrolled tile, and spills.
        is_unrolled = get_target().gemm_unroll > 1
        return call_vector_intrinsic("arithmetic.fence", total) if is_unrolled else total


class VnniInt16(Int16):
    """AVX-VNNI or AVX-512 VNNI."""

    max_unroll = Float32.max_unroll

    def multiply_add(self, a: Vector, b: Vector, accumulator: Vector) -> Vector:
        name = f"llvm.x86.avx512.vpdpwssd.{8 * get_target().vector_bytes}"
        operands = accumulator.bitcast_to_int().value, split_words(a), split_words(b)
        return IntVector(call_intrinsic(name, get_vector_type(I32), *operands)).bitcast_to_float()


def split_words(words: Vector | IntVector) -> Any:
    """Reinterpret `words` as an LLVM vector of twice as many int16."""
    return get_builder().bitcast(words.value, ir.VectorType(I16, 2 * get_target().lanes))


def _combine_halves(low: Any, high: Any) -> Vector:
    low_bits = IntVector(get_builder().zext(low, get_vector_type(I32)))
    high_bits = IntVector(get_builder().zext(high, get_vector_type(I32)))
    return (low_bits | high_bits << 16).bitcast_to_float()


def _call_dot_product(
    name: str, operand_type: Any, a: Vector, b: Vector, accumulator: Vector
) -> Vector:
    operands = [get_builder().bitcast(words.value, operand_type) for words in (a, b)]
    return Vector(call_intrinsic(name, get_vector_type(FLOAT), accumulator.value, *operands))


OperandType = Float32


def get_operand_type(precision: str, target: Target) -> OperandType:
    """Return the implementation of `precision`, "float32", "bfloat16" or "int16", for `target`."""
    if precision == "float32":
        return Float32()
    if precision == "int16":
        has_vnni = target.has_feature("avx512vnni" if target.lanes == 16 else "avxvnni")
        return VnniInt16() if has_vnni else Int16()
    if target.has_feature("avx512bf16"):
        return X86Bfloat16()
    return ArmBfloat16() if target.is_arm and target.has_feature("bf16") else Bfloat16()
