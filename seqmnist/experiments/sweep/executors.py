"""A training job of a sweep, its result, and the interface of the executors that run it."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from seqmnist.config import Settings
from seqmnist.errors import DivergenceError
from seqmnist.storage.run import Run
from seqmnist.training import trainer
from seqmnist.training.callbacks import Callback
from seqmnist.training.data_loading import DatasetSplits

type PackedFiles = dict[str, bytes]
"""The contents of a run directory, by file name."""


@dataclass(frozen=True)
class Job:
    settings: Settings
    run: Run
    step_fraction: float = 1.0  # training pauses after this fraction of the run's steps


@dataclass(frozen=True)
class JobResult:
    error: str = ""
    diverged: bool = False  # `error` was caused by the hyperparameters, not by the machine
    validation_metrics: dict[str, Any] = field(default_factory=dict)  # empty after an error
    files: PackedFiles = field(default_factory=dict)  # empty unless trained on a remote worker


class Executor(Protocol):
    def submit(self, job: Job, dataset: DatasetSplits) -> Future[JobResult]:
        """Schedule `job` on a worker. Several threads may call this concurrently."""

    def close(self) -> None:
        """Cancel the pending jobs and interrupt the running ones."""


def run_job(job: Job, dataset: DatasetSplits) -> JobResult:
    """Train `job.run` in this process, resuming it if it exists. Errors go into the result."""
    path = job.run.path
    try:
        if job.run.exists():
            overrides = {"cell": job.settings["cell"]} if "cell" in job.settings else {}
            result = trainer.resume_run(
                path, overrides, Callback(), dataset, pause_at=job.step_fraction
            )
        else:
            result = trainer.start_run(
                job.settings,
                path.parent,
                path.name,
                Callback(),
                dataset,
                pause_at=job.step_fraction,
            )
    except (Exception, KeyboardInterrupt) as error:
        return JobResult(
            error=str(error) or repr(error), diverged=isinstance(error, DivergenceError)
        )
    return JobResult(validation_metrics=result["val"])


def collect_result(future: Future[JobResult], run: Run) -> JobResult:
    """Wait for `future`, and write the files that a remote worker returned into `run`."""
    if error := future.exception():
        return JobResult(error=repr(error))
    result = future.result()
    if result.files:
        run.write_files(result.files)
    return result
