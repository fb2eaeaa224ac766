"""The compiled scans of a step, found by its JSON text. They live as long as its modules."""

import functools
import json
import weakref
from typing import Any

import torch

from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime.openmp_pool import find_openmp_runtime
from seqmnist.compiler.scan_graph import GradientSpec
from seqmnist.compiler.serialization import deserialize_step
from seqmnist.integrations.torch.arrays import TorchArrays

_OPENMP_RUNTIME = find_openmp_runtime(torch._C.__file__)


class CompiledStep:
    """Owns the scans' packed weights, scratch memory and recycled tapes."""

    def __init__(self, equations: str) -> None:
        self.step = deserialize_step(json.loads(equations))
        self._equations = equations
        self._scans: dict[tuple[bool, bool, int], CpuScan] = {}

    def get_scan(self, saves_tape: bool, needs_d_x: bool) -> CpuScan:
        """Return the scan for PyTorch's current thread count. The first call compiles it."""
        thread_count = torch.get_num_threads()
        key = saves_tape, needs_d_x, thread_count
        if key not in self._scans:
            spec = GradientSpec(inputs=needs_d_x, states=True) if saves_tape else None
            # PyTorch's checks compare all outputs of an operator between runs, the tape included.
            options = CpuOptions(
                thread_count, openmp=_OPENMP_RUNTIME, zero_new_tapes=True, arrays=TorchArrays()
            )
            self._scans[key] = CpuScan(self.step, None, spec, options)
        return self._scans[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return get_compiled_step, (self._equations,)


_live_steps: weakref.WeakValueDictionary[str, CompiledStep] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=4)  # for exported graphs, which call the operator without a module
def get_compiled_step(equations: str) -> CompiledStep:
    return _live_steps.get(equations) or _live_steps.setdefault(equations, CompiledStep(equations))
