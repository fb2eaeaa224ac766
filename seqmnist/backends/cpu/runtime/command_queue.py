"""A queue of job phases, separated by barriers, that runs with one call.

Python is slow after a pass has evicted its data from the caches, and the workers wait for it. So
a whole training step is enqueued first, and reused while the batches keep their lengths.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from seqmnist.backends.cpu.codegen.gradient_gemm import WORKSPACE_FLOATS
from seqmnist.backends.cpu.codegen.work_stealing import DispatchArguments
from seqmnist.backends.cpu.runtime.buffers import allocate_aligned, get_address
from seqmnist.backends.cpu.runtime.openmp_pool import OpenMpRuntime, get_openmp_pool
from seqmnist.backends.cpu.runtime.thread_pool import (
    DEFAULT_SPIN_SECONDS,
    ThreadPool,
    get_thread_pool,
    make_argument_buffer,
)

MIN_COST_PER_THREAD = 1_500_000  # multiply-adds; less does not repay the synchronization


class BackwardJobs(NamedTuple):
    """The job tables of one backward pass."""

    scans: list[np.ndarray]  # for each chunk of steps
    gradients: list[np.ndarray]  # for each chunk, to run after its scan
    reductions: np.ndarray  # to run after the last gradient jobs


def allocate_workspace() -> np.ndarray:
    """Return private memory for the calling thread. Weight-gradient jobs need it."""
    return allocate_aligned(WORKSPACE_FLOATS)


def choose_thread_count(max_threads: int, cost: int) -> int:
    """Return the threads that a pass of `cost` multiply-adds can keep busy."""
    return max(1, min(max_threads, cost // MIN_COST_PER_THREAD))


class CommandQueue:
    def __init__(
        self,
        max_threads: int = 1,
        cost: int = 0,
        spin_seconds: float = DEFAULT_SPIN_SECONDS,
        openmp: OpenMpRuntime | None = None,
    ) -> None:
        self.thread_count = choose_thread_count(max_threads, cost)
        self._pool: ThreadPool
        if openmp and self.thread_count > 1:
            self._pool = get_openmp_pool(max_threads, openmp)
        else:
            self._pool = get_thread_pool(max_threads if self.thread_count > 1 else 1, spin_seconds)
        self._tables: list[np.ndarray] = []
        self._phase_sizes: list[int] = []
        self._deferred: list[list[np.ndarray]] = []  # tables for each of the following phases

    def enqueue_phase(self, *tables: np.ndarray) -> Self:
        """Enqueue jobs that may run in any order, after all earlier phases have finished.

        The caller takes jobs from the front, and the workers from the back. With two threads, each
        half of a table therefore stays with one thread, and in its cache, from phase to phase.
        """
        phase = [*tables, *(self._deferred.pop(0) if self._deferred else ())]
        if self.thread_count > 1:
            front_halves = [table[: (len(table) + 1) // 2] for table in phase]
            back_halves = [table[(len(table) + 1) // 2 :][::-1] for table in reversed(phase)]
            phase = front_halves + back_halves
        self._tables += phase
        self._phase_sizes.append(sum(map(len, phase)))
        return self

    def enqueue_backward_jobs(self, *directions: BackwardJobs) -> Self:
        """Enqueue the backward jobs of each direction in `directions`.

        The weight-gradient jobs of a chunk run concurrently with the scan of the next chunk.
        """
        for chunk in range(len(directions[0].scans)):
            self.enqueue_phase(np.concatenate([jobs.scans[chunk] for jobs in directions]))
            self._defer_jobs(0, np.concatenate([jobs.gradients[chunk] for jobs in directions]))
        self._defer_jobs(1, np.concatenate([jobs.reductions for jobs in directions]))
        return self

    def _defer_jobs(self, skipped_phases: int, table: np.ndarray) -> None:
        while len(self._deferred) <= skipped_phases:
            self._deferred.append([])
        self._deferred[skipped_phases].append(table)

    def build_launcher(self, workspace: np.ndarray | None = None) -> Callable[[], None]:
        """Return a function that runs all phases. It may be called repeatedly."""
        while self._deferred:
            self.enqueue_phase()
        jobs = np.concatenate(self._tables)
        bounds = make_argument_buffer(list(itertools.accumulate(self._phase_sizes, initial=0)))
        arguments = make_argument_buffer(
            DispatchArguments(
                pool=self._pool.address,
                jobs=get_address(jobs),
                phase_bounds=ctypes.addressof(bounds),
                phase_count=len(self._phase_sizes),
                workspace=0 if workspace is None else get_address(workspace),
            )
        )
        arguments.referenced_memory = jobs, bounds, workspace  # keeps the addresses valid
        return functools.partial(self._pool.dispatch, arguments)
