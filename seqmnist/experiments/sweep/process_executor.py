"""Runs a sweep's jobs in worker processes on this machine."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import psutil

from seqmnist.experiments.sweep.executors import Job, JobResult, run_job
from seqmnist.training.data_loading import DatasetSplits

_cached_dataset: DatasetSplits | None = (
    None  # in a worker process: the last dataset that it received
)


class ProcessExecutor:
    """Each worker is a pool of one process, so a worker that crashes fails only its own job."""

    def __init__(self, worker_count: int) -> None:
        self._dispatchers = ThreadPoolExecutor(worker_count)
        self._workers: dict[int, _Worker] = {}  # by the id of the dispatcher thread
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, job: Job, dataset: DatasetSplits) -> Future[JobResult]:
        return self._dispatchers.submit(self._dispatch_job, job, dataset)

    def close(self) -> None:
        self._dispatchers.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for worker in list(self._workers.values()):
            worker.interrupt()
        self._dispatchers.shutdown()
        for worker in self._workers.values():
            worker.pool.shutdown()

    def _dispatch_job(self, job: Job, dataset: DatasetSplits) -> JobResult:
        """Run `job` on the calling thread's worker, starting one if necessary, and wait for it."""
        thread_id = threading.get_ident()
        try:
            worker = self._workers.get(thread_id) or _Worker()
            with self._lock:
                if self._closed:
                    worker.pool.shutdown()
                    return JobResult(error="the sweep was stopped")
                self._workers[thread_id] = worker
                future = worker.submit(job, dataset)
            return future.result()
        except BrokenExecutor:
            self._workers.pop(thread_id, None)
            return JobResult(error="its worker process died")


class _Worker:
    """One process, started by loky: multiprocessing's spawn would rerun the caller's script."""

    def __init__(self) -> None:
        from loky.backend import get_context

        self.pool = ProcessPoolExecutor(
            max_workers=1,
            mp_context=get_context("loky"),
            initializer=_initialize_worker,
            initargs=(os.getpid(),),
        )
        self._process = psutil.Process(self.pool.submit(os.getpid).result())
        self._dataset: DatasetSplits | None = None
        self._future: Future[JobResult] | None = None

    def submit(self, job: Job, dataset: DatasetSplits) -> Future[JobResult]:
        """Submit `job`. `dataset` is serialized only if it differs from the previous job's."""
        new_dataset = None if dataset is self._dataset else dataset
        self._dataset = dataset
        self._future = self.pool.submit(_run_job_in_worker, job, new_dataset)
        return self._future

    def interrupt(self) -> None:
        """Terminate the process if a job is running. On SIGTERM it saves a checkpoint first."""
        if self._future and not self._future.done():
            with contextlib.suppress(psutil.Error):
                self._process.terminate()


def _run_job_in_worker(job: Job, new_dataset: DatasetSplits | None) -> JobResult:
    global _cached_dataset
    if new_dataset is not None:
        _cached_dataset = new_dataset
    assert _cached_dataset is not None
    return run_job(job, _cached_dataset)


def _initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(parent_pid)
        while parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    os._exit(1)
