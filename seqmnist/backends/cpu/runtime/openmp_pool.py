"""A thread pool whose workers are another framework's OpenMP threads.

OpenMP threads spin for milliseconds after each parallel region, and would compete for the cores
with workers of our own. So each dispatch is one parallel region of the framework's runtime.
"""

import ctypes
import functools
from typing import Any, NamedTuple

from seqmnist.backends.cpu.codegen import work_stealing
from seqmnist.backends.cpu.runtime.jit import compile_function
from seqmnist.backends.cpu.runtime.thread_pool import (
    DEFAULT_SPIN_SECONDS,
    ThreadPool,
    make_argument_buffer,
)
from seqmnist.backends.cpu.target import get_host_target
from seqmnist.utils.locks import ForkSafeLock

_DISPATCH_ARGUMENTS = work_stealing.TeamArguments._fields.index("dispatch_arguments")
# GOMP_parallel(function, argument, thread_count, flags)
_ParallelFunction = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
)


class OpenMpRuntime(NamedTuple):
    """The addresses of two functions of GNU's OpenMP interface."""

    run_parallel: int
    get_thread_id: int


def find_openmp_runtime(library_path: str) -> OpenMpRuntime | None:
    """Return the runtime that a shared library links to, or None if it lacks GNU's interface."""
    library = ctypes.CDLL(library_path)
    try:
        functions = library.GOMP_parallel, library.omp_get_thread_num
    except AttributeError:
        return None
    return OpenMpRuntime(*(ctypes.cast(entry, ctypes.c_void_p).value or 0 for entry in functions))


class OpenMpPool(ThreadPool):
    """The runtime may provide fewer than `thread_count` threads; those then take all the jobs."""

    def __init__(self, thread_count: int, runtime: OpenMpRuntime) -> None:
        super().__init__(thread_count, DEFAULT_SPIN_SECONDS)
        compile_kernel = functools.partial(compile_function, get_host_target())
        self._worker_arguments = self._create_worker_arguments()
        self._addresses = make_argument_buffer(list(map(ctypes.addressof, self._worker_arguments)))
        team_arguments = work_stealing.TeamArguments(
            get_thread_id=runtime.get_thread_id,
            dispatch=compile_kernel(work_stealing.emit_dispatch),
            dispatch_arguments=0,
            run_worker=compile_kernel(work_stealing.emit_worker_loop),
            worker_arguments=ctypes.addressof(self._addresses),
        )
        self._team_arguments = make_argument_buffer(team_arguments)
        self._team_member = compile_kernel(work_stealing.emit_team_member)
        self._run_parallel = _ParallelFunction(runtime.run_parallel)
        self._lock = ForkSafeLock()  # one team at a time may use the pool state
        self.dispatch = self._dispatch_on_team

    def _start_workers(self) -> None:
        """The runtime owns the threads, so none is started."""

    def _dispatch_on_team(self, arguments: Any) -> None:
        with self._lock:
            self._team_arguments[_DISPATCH_ARGUMENTS] = ctypes.addressof(arguments)
            self.state[work_stealing.IS_SHUT_DOWN] = 0
            self._run_parallel(self._team_member, self._team_arguments, self.thread_count, 0)


get_openmp_pool = functools.cache(OpenMpPool)
