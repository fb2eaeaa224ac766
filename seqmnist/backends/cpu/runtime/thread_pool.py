"""A pool of threads that run compiled jobs without the GIL."""

import atexit
import ctypes
import functools
import operator
import os
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from seqmnist.backends.cpu.codegen import work_stealing
from seqmnist.backends.cpu.codegen.gradient_gemm import WORKSPACE_FLOATS
from seqmnist.backends.cpu.codegen.work_stealing import JOB_WORDS, WorkerArguments
from seqmnist.backends.cpu.runtime.buffers import allocate_aligned, get_address
from seqmnist.backends.cpu.runtime.contention import ContentionDetector
from seqmnist.backends.cpu.runtime.jit import as_callable, compile_function
from seqmnist.backends.cpu.target import get_host_target

DEFAULT_SPIN_SECONDS = 1e-3  # longer than the Python code between two training steps
SHORT_SPIN_SECONDS = 5e-5  # for when another framework's threads need the cores between calls
_CONTENDED_SPIN_SECONDS = 3e-6  # for when other processes need the cores


def make_job_table(jobs: Iterable[Sequence[int]]) -> np.ndarray:
    """Return the argument buffers of `jobs` as a zero-padded [jobs, JOB_WORDS] array."""
    rows = [(*job, *[0] * (JOB_WORDS - len(job))) for job in jobs]
    return np.array(rows, np.int64).reshape(-1, JOB_WORDS)


def make_argument_buffer(words: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(words))(*words)


class ThreadPool:
    """`thread_count` includes the thread that calls `dispatch`."""

    def __init__(self, thread_count: int, spin_seconds: float) -> None:
        self.thread_count = thread_count
        self._run_phases = as_callable(
            compile_function(get_host_target(), work_stealing.emit_dispatch)
        )
        self.dispatch = self._run_phases
        self.state = np.zeros(work_stealing.WORKER_STATES + 2 * thread_count, np.int64)
        self.state[work_stealing.THREAD_COUNT] = thread_count
        self.state[work_stealing.ACTIVE_COUNT] = thread_count
        self.address = get_address(self.state)
        if thread_count > 1:
            spin_rate = _measure_spin_rate()
            self._idle_spin_limit = round(spin_rate * spin_seconds)
            self._contended_spin_limit = round(spin_rate * _CONTENDED_SPIN_SECONDS)
            self.state[work_stealing.SPIN_LIMIT] = self._idle_spin_limit
            self._contention = ContentionDetector(thread_count)
            self.dispatch = self._dispatch_and_adapt
            self._create_locks()
            self._start_workers()

    @property
    def active_thread_count(self) -> int:
        """The threads that the next dispatch will use. Contention for the cores reduces them."""
        return int(self.state[work_stealing.ACTIVE_COUNT])

    def _dispatch_and_adapt(self, arguments: Any) -> None:
        """Run the phases, and choose the active threads and the spin limit of the next dispatch."""
        start_times = _read_clocks()
        self._run_phases(arguments)
        contention = self._contention
        contention.record_dispatch(*map(operator.sub, _read_clocks(), start_times, strict=True))
        self.state[work_stealing.ACTIVE_COUNT] = contention.thread_count
        self.state[work_stealing.SPIN_LIMIT] = (
            self._contended_spin_limit if contention.is_contended else self._idle_spin_limit
        )

    def _create_locks(self) -> None:
        """Threads sleep on CPython's locks, which are portable and do not need the GIL."""
        api = ctypes.pythonapi
        allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))
        for worker_id in range(self.thread_count):
            lock = allocate_lock()
            api.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
            self.state[work_stealing.WORKER_STATES + 2 * worker_id + 1] = lock
        for index, function in (
            (work_stealing.ACQUIRE_FUNCTION, api.PyThread_acquire_lock),
            (work_stealing.RELEASE_FUNCTION, api.PyThread_release_lock),
        ):
            self.state[index] = ctypes.cast(function, ctypes.c_void_p).value or 0

    def _create_worker_arguments(self) -> list[Any]:
        """Allocate each thread's workspace, and return its argument buffer."""
        self._workspaces = [allocate_aligned(WORKSPACE_FLOATS) for _ in range(self.thread_count)]
        return [
            make_argument_buffer(WorkerArguments(self.address, worker_id, get_address(workspace)))
            for worker_id, workspace in enumerate(self._workspaces)
        ]

    def _start_workers(self) -> None:
        run_worker = as_callable(
            compile_function(get_host_target(), work_stealing.emit_worker_loop)
        )
        shutdown_arguments, *worker_arguments = self._create_worker_arguments()
        workers = [
            threading.Thread(target=run_worker, args=[buffer], daemon=True, name="seqmnist-kernel")
            for buffer in worker_arguments
        ]
        owner_pid = os.getpid()

        def shut_down_workers() -> None:
            if os.getpid() == owner_pid:
                run_worker(shutdown_arguments)
                for worker in workers:
                    worker.join()

        for worker in workers:
            worker.start()
        atexit.register(shut_down_workers)


get_thread_pool = functools.cache(ThreadPool)

if hasattr(os, "register_at_fork"):  # a forked child has no workers, so it creates new pools
    os.register_at_fork(after_in_child=get_thread_pool.cache_clear)


def _read_clocks() -> tuple[float, float, float]:
    return time.perf_counter(), time.thread_time(), time.process_time()


def _measure_spin_rate() -> float:
    """Return the spin iterations per second. A pause takes 1 to 150 cycles, by CPU."""
    spin = as_callable(compile_function(get_host_target(), work_stealing.emit_spin))
    iteration_count = 2000
    durations = []
    for _ in range(5):
        start_time = time.perf_counter()
        spin(make_argument_buffer([iteration_count]))
        durations.append(time.perf_counter() - start_time)
    return iteration_count / max(min(durations), 1e-7)
