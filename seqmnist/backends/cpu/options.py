"""The options with which the CPU back end compiles and runs a scan."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from seqmnist.backends.cpu.arrays import NumpyArrays
from seqmnist.backends.cpu.codegen.dtypes import OperandType, get_operand_type
from seqmnist.backends.cpu.runtime.jit import compile_function
from seqmnist.backends.cpu.runtime.openmp_pool import OpenMpRuntime
from seqmnist.backends.cpu.target import Target, get_host_target


@dataclass(frozen=True)
class CpuOptions:
    max_threads: int = 1  # results do not depend on it
    precision: str = "float32"  # of GEMM operands
    target: Target = field(default_factory=get_host_target)
    openmp: OpenMpRuntime | None = None  # if set, a CpuScan runs on this runtime's threads
    zero_new_tapes: bool = False  # so that a CpuScan's tape has no uninitialized padding
    arrays: NumpyArrays = field(default_factory=NumpyArrays)  # the type of the I/O buffers

    @property
    def dtype(self) -> OperandType:
        return get_operand_type(self.precision, self.target)

    def compile_kernel(self, emit: Callable[..., None], *options: Any) -> int:
        """Return the address of the function that `emit(arguments, *options, dtype)` emits."""
        return compile_function(self.target, emit, *options, self.dtype)
