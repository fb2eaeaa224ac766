"""The CPU that code is generated for. SEQMNIST_CPU_FEATURES overrides the host's features."""

import ctypes
import functools
import os
import sys
from dataclasses import dataclass

from llvmlite import binding

_AT_HWCAP2 = 26
_HWCAP2_BF16 = 1 << 14


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # in LLVM's syntax, such as "+avx2,+fma"
    registers_per_vector: int = 1  # LLVM splits a wider vector, and interleaves the instructions

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def has_feature(self, name: str) -> bool:
        return f"+{name}" in self.features.split(",")

    @functools.cached_property
    def lanes(self) -> int:
        """The number of float32 in a vector. A feature implies those that it extends."""
        has_avx = "+avx" in self.features or self.has_feature("fma")
        register_lanes = 16 if "+avx512" in self.features else 8 if has_avx else 4
        return register_lanes * self.registers_per_vector

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def register_count(self) -> int:
        """The number of vector registers."""
        return 32 if self.lanes == 16 or self.is_arm else 16

    @property
    def tile_rows(self) -> int:
        """The height of a GEMM tile."""
        return 6

    @property
    def tile_vectors(self) -> int:
        """The width of a GEMM tile. Its accumulators fill three quarters of the registers."""
        return self.register_count * 3 // 4 // self.tile_rows

    @property
    def gemm_unroll(self) -> int:
        """The depth unroll factor. AVX2 needs one to amortize the loop's own instructions.

        Without FMA, a product takes a register, and an unrolled tile spills.
        """
        return 4 if self.lanes == 8 and self.has_feature("fma") else 1

    @property
    def interleave_count(self) -> int:
        """The vectors that a latency-bound loop computes together. Only AVX2 has been timed."""
        return 4 if self.lanes == 8 else 1

    @property
    def panel_columns(self) -> int:
        """The columns of a panel, which is the part of a packed matrix that one tile reads."""
        return self.tile_vectors * self.lanes

    @property
    def panel_row_bytes(self) -> int:
        return self.tile_vectors * self.vector_bytes

    def count_vectors(self, float_count: int) -> int:
        return -(-float_count // self.lanes)


@functools.cache
def get_host_target() -> Target:
    triple = binding.get_process_triple()
    if (requested_features := os.environ.get("SEQMNIST_CPU_FEATURES")) is not None:
        return Target(triple, "generic", requested_features)
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system
        features = binding.FeatureMap()
    if Target(triple, "generic", "").is_arm:
        features["bf16"] = _detect_arm_bfloat16()
    return Target(triple, binding.get_host_cpu_name(), features.flatten())


def _detect_arm_bfloat16() -> bool:
    """Ask the operating system, because LLVM does not report this feature."""
    if sys.platform == "darwin":
        result = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(result))
        name = b"hw.optional.arm.FEAT_BF16"
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(result), ctypes.byref(size), None, 0)
        return bool(result.value)
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(_AT_HWCAP2) & _HWCAP2_BF16)
