"""Runs a sweep's jobs on a Dask cluster."""

import contextlib
import dataclasses
import tempfile
import threading
import warnings
import weakref
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from seqmnist.errors import SeqmnistError, import_optional_dependency
from seqmnist.experiments.sweep.executors import Job, JobResult, PackedFiles, run_job
from seqmnist.storage.run import Run
from seqmnist.training.data_loading import DatasetSplits


class DaskExecutor:
    """Datasets and run directories are sent over the network, so no shared disk is needed."""

    def __init__(self, address: str) -> None:
        distributed = import_optional_dependency("distributed")
        try:
            self._client = distributed.Client(address, timeout=15, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SeqmnistError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        self._executor = self._client.get_executor(pure=False)
        self._dataset_futures: dict[int, Any] = {}  # by id(dataset)
        self._job_futures: weakref.WeakSet[Future[JobResult]] = weakref.WeakSet()
        self._lock = threading.Lock()

    def submit(self, job: Job, dataset: DatasetSplits) -> Future[JobResult]:
        with self._lock, warnings.catch_warnings(action="ignore"):  # Dask's large-graph warning
            if id(dataset) not in self._dataset_futures:
                # Unlike scattered data, a task's result is recomputed when its worker is lost.
                self._dataset_futures[id(dataset)] = self._client.submit(
                    _identity, dataset, pure=False
                )
            future: Future[JobResult] = self._executor.submit(
                _run_remote_job, job, self._dataset_futures[id(dataset)], job.run.read_files()
            )
            self._job_futures.add(future)
        return future

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            for future in list(self._job_futures):
                future.cancel()
            self._executor.shutdown(wait=False)
            self._client.close()


def _run_remote_job(job: Job, dataset: DatasetSplits, files: PackedFiles) -> JobResult:
    """Unpack `files` into a temporary run directory, train it, and return it in the result."""
    with tempfile.TemporaryDirectory() as directory:
        run = Run(Path(directory) / "trial")
        if files:
            run.write_files(files)
        result = run_job(dataclasses.replace(job, run=run), dataset)
        return dataclasses.replace(result, files=run.read_files())


def _identity(dataset: DatasetSplits) -> DatasetSplits:
    return dataset
