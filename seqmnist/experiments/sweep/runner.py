"""Runs a sweep: validates every grid point, tunes it if requested, trains the seeds, compares."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from seqmnist.config import OPTIONS, Settings
from seqmnist.errors import InputError, SeqmnistError, TrainingInterrupted
from seqmnist.experiments.compare.comparison import Comparison, compare_paths
from seqmnist.experiments.sweep.dask_executor import DaskExecutor
from seqmnist.experiments.sweep.executors import Executor, Job, collect_result
from seqmnist.experiments.sweep.grid import (
    GridPoint,
    PointResolver,
    compute_digest,
    reject_unused_options,
)
from seqmnist.experiments.sweep.process_executor import ProcessExecutor
from seqmnist.experiments.sweep.search_space import (
    Axis,
    AxisSpecs,
    combine_settings,
    expand_grid,
    parse_axes,
)
from seqmnist.storage.run import Run, check_directory_name
from seqmnist.utils import terminal
from seqmnist.utils.resource_limits import count_usable_cpus

if TYPE_CHECKING:
    from seqmnist.experiments.sweep.study import Study

DEFAULT_TRIAL_COUNT = 12  # per grid point, for --tune without --trials
_MAX_CONCURRENT_STUDIES = 256

type Logger = Callable[[str], None]


class _PointWithAxes(NamedTuple):
    point: GridPoint
    tune_axes: list[Axis]  # only those that have an effect on `point`


class _SeedJob(NamedTuple):
    job: Job
    point: GridPoint


def run_sweep(
    options: dict[str, Any],
    grid: AxisSpecs,
    tune: AxisSpecs,
    *,
    trials: int | None = None,
    seeds: int = 3,
    jobs: int | None = None,
    scheduler: str | None = None,
    runs_dir: Path = Path("runs"),
    name: str | None = None,
    progress: bool = True,
) -> Comparison:
    """Train every point of `grid` with `seeds` seeds, and return the comparison of the runs.

    `options` are those of `train`. `trials` is the number of trials per point if `tune` is given,
    and otherwise the number of points sampled from `grid`. A run or study that fails is listed in
    the result's `failures`, and does not stop the others.
    """
    log: Logger = terminal.print_progress if progress else lambda line: None
    _validate_counts(trials=trials, seeds=seeds, jobs=jobs)
    if jobs and scheduler:
        raise InputError("give --jobs or --scheduler, not both.")
    grid_axes, tune_axes = parse_axes(grid, tune)
    trial_count = (trials or DEFAULT_TRIAL_COUNT) if tune_axes else 0
    sample_count = None if tune_axes else trials

    resolver = PointResolver(options, check_memory=not scheduler)
    fixed_settings = resolver.get_fixed_settings()
    base_seed = fixed_settings.get("seed", 0)
    seed_values = [OPTIONS["seed"].parse(base_seed + index) for index in range(seeds)]
    combinations = expand_grid(grid_axes, sample_count, base_seed, seeds + trial_count)
    resolved = _resolve_grid(combinations, tune_axes, resolver, log)
    points = [point for point, _ in resolved]
    directory = _choose_sweep_directory(runs_dir, name, fixed_settings, grid_axes + tune_axes)
    final_points = [point for point, axes in resolved if not axes]
    _make_seed_jobs(final_points, seed_values, directory)  # rejects conflicting runs up front

    parallel_runs_per_point = seeds
    if tune_axes:
        from seqmnist.experiments.sweep.study import Study  # Optuna is slow to import
        from seqmnist.experiments.sweep.tuning import get_batch_size

        parallel_runs_per_point = max(seeds, get_batch_size(trial_count))
    max_parallel_runs = len(points) * parallel_runs_per_point
    worker_count, thread_count = _allocate_workers(points, jobs, scheduler, max_parallel_runs)

    studies = []
    failures: dict[str, str] = {}
    with _open_executors(scheduler, worker_count) as (executor, study_pool):
        if tune_axes:
            studies = [
                Study(point, axes, resolver, directory, executor, thread_count, log)
                for point, axes in resolved
                if axes
            ]
            log(
                f"{directory}: tuning {len(studies)} of {len(points)} settings, "
                f"{trial_count} trials each"
            )
            final_points += _run_studies(studies, trial_count, study_pool, failures, log)
        seed_jobs = _make_seed_jobs(final_points, seed_values, directory)
        _run_seed_jobs(seed_jobs, directory, executor, thread_count, failures, log)

    run_paths = [job.run.path for job, _ in seed_jobs if job.run.exists()]
    if not run_paths:
        failed_name, cause = next(iter(failures.items()))
        raise SeqmnistError(f"{failed_name} failed, and there is nothing to compare: {cause}")
    comparison = compare_paths(run_paths, False, [], None)
    pivot_keys = [key.name for axis in grid_axes for key in axis.keys if key.role == "setting"]
    if pivot_keys and len(comparison.rankings) > 1:
        log(
            f"For one table: seqmnist compare {terminal.quote_for_shell(directory)} --pivot "
            f"{pivot_keys[0]}"
        )
    searches = [study.to_json() for study in studies]
    return dataclasses.replace(comparison, searches=searches, failures=failures)


def _validate_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count > 0):
            raise InputError(f"--{name} must be a positive integer, not {count!r}.")


def _resolve_grid(
    combinations: list[Settings], tune_axes: list[Axis], resolver: PointResolver, log: Logger
) -> list[_PointWithAxes]:
    """Return the distinct points of `combinations`, each with the axes to tune for it.

    Each point is validated with every listed value and range bound of `tune_axes`, so that an
    invalid value is reported before any training.
    """
    axis_values = [axis.enumerate_values() for axis in tune_axes]
    corners = [
        combine_settings(values[index % len(values)] for values in axis_values)
        for index in range(max(map(len, axis_values), default=1))
    ]
    resolved = {}
    validated_points = []
    for combination in combinations:
        corner_points = [resolver.resolve_point(combination | corner) for corner in corners]
        used_names = {name for point in corner_points for name in point.hyperparameters}
        used_axes = [
            axis.match_option_type(corner_points[0].cell_options)
            for axis in tune_axes
            if any(key.name in used_names for key in axis.keys)
        ]
        hyperparameters = {name: value for name, value in combination.items() if name in used_names}
        point = dataclasses.replace(corner_points[0], hyperparameters=hyperparameters)
        resolved[repr(hyperparameters)] = _PointWithAxes(point, used_axes)
        validated_points += corner_points
    reject_unused_options(validated_points)
    for note in dict.fromkeys(note for point in validated_points for note in point.notes):
        log(f"Note: {note}")
    return list(resolved.values())


def _choose_sweep_directory(
    runs_dir: Path, name: str | None, fixed_settings: Settings, axes: list[Axis]
) -> Path:
    """The default name hashes only the fixed options, so an extended grid reuses finished runs."""
    varied = {"seed", "threads", *(key.name for axis in axes for key in axis.keys)}
    constant = sorted((key, value) for key, value in fixed_settings.items() if key not in varied)
    directory = runs_dir / check_directory_name(name or f"sweep-{compute_digest(constant)}")
    if Run(directory).exists():
        raise InputError(f"{directory} is a run, not a sweep. Choose another --name.")
    return directory


def _allocate_workers(
    points: list[GridPoint], jobs: int | None, scheduler: str | None, max_parallel_runs: int
) -> tuple[int, int]:
    """Return the number of local workers, and the number of threads per worker."""
    requested_threads = points[0].settings.get("threads", 0)
    if scheduler:
        return 0, requested_threads or 1
    cpu_count = count_usable_cpus()
    if not jobs:
        uses_gpu = any(point.uses_gpu for point in points)  # workers would compete for its memory
        jobs = 1 if uses_gpu else max(1, cpu_count // (requested_threads or 1))
    worker_count = min(jobs, max_parallel_runs)
    return worker_count, requested_threads or max(1, cpu_count // worker_count)


@contextlib.contextmanager
def _open_executors(
    scheduler: str | None, worker_count: int
) -> Iterator[tuple[Executor, ThreadPoolExecutor]]:
    """Yield the job executor and a thread pool for studies. SIGTERM is handled like SIGINT."""
    executor = DaskExecutor(scheduler) if scheduler else ProcessExecutor(worker_count)
    study_pool = ThreadPoolExecutor(_MAX_CONCURRENT_STUDIES)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread:
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield executor, study_pool
    except KeyboardInterrupt:
        raise TrainingInterrupted("Stopped. Run the same command again to continue.") from None
    finally:
        executor.close()
        study_pool.shutdown(cancel_futures=True)
        if is_main_thread:
            signal.signal(signal.SIGTERM, previous_handler)


def _run_studies(
    studies: list[Study],
    trial_count: int,
    study_pool: ThreadPoolExecutor,
    failures: dict[str, str],
    log: Logger,
) -> list[GridPoint]:
    """Run `studies` concurrently and return their best points. Errors are added to `failures`."""
    futures = [study_pool.submit(study.optimize, trial_count) for study in studies]
    best_points = []
    for study, future in zip(studies, futures, strict=True):
        try:
            best_points.append(future.result())
        except SeqmnistError as error:
            failures[study.name] = str(error)
            log(f"{study.name}: failed: {error}")
    for study in studies:
        if study.name not in failures:
            log(study.format_summary())
    return best_points


def _make_seed_jobs(points: list[GridPoint], seeds: list[int], directory: Path) -> list[_SeedJob]:
    """Order the jobs by seed, so that an interrupted sweep covers as many points as possible."""
    return [
        _SeedJob(Job(point.settings | {"seed": seed}, point.locate_run(directory, seed)), point)
        for seed in seeds
        for point in points
    ]


def _run_seed_jobs(
    seed_jobs: list[_SeedJob],
    directory: Path,
    executor: Executor,
    thread_count: int,
    failures: dict[str, str],
    log: Logger,
) -> None:
    """Train the runs that are not finished. Errors are added to `failures`."""
    start_time = time.monotonic()
    pending = {}
    unfinished = [seed_job for seed_job in seed_jobs if not _is_finished(seed_job.job.run)]
    log(f"{directory}: {len(seed_jobs)} runs, {len(seed_jobs) - len(unfinished)} already done")
    for job, _ in seed_jobs:
        if _is_finished(job.run):
            _report_missing_test_lengths(job, log)
    for job, point in unfinished:
        job = dataclasses.replace(job, settings=job.settings | {"threads": thread_count})
        pending[executor.submit(job, point.dataset)] = _SeedJob(job, point)
    for completed_count, future in enumerate(as_completed(pending), 1):
        job, point = pending.pop(future)
        run_name = job.run.path.name
        result = collect_result(future, job.run)
        if result.error:
            failures[run_name] = result.error
            outcome = f"failed: {result.error}"
        else:
            score = result.validation_metrics[point.metric.name]
            outcome = f"validation {point.metric.label} {point.metric.format_value(score)}"
        seconds_per_run = (time.monotonic() - start_time) / completed_count
        minutes, seconds = divmod(round(seconds_per_run * len(pending)), 60)
        progress = f"{completed_count}/{len(unfinished)}, {minutes}:{seconds:02} left"
        log(f"[{progress}] {run_name}: {outcome}")


def _report_missing_test_lengths(job: Job, log: Logger) -> None:
    """Log the requested test lengths that the finished run of `job` has no scores for."""
    stored_scores = job.run.read_info().get("test_by_length", {})
    requested_lengths = map(str, job.settings.get("test_lengths", ()))
    if missing_lengths := [length for length in requested_lengths if length not in stored_scores]:
        log(
            f"{job.run.path.name}: done, but not tested at length {', '.join(missing_lengths)}. "
            "Use eval --test-lengths, or another --name."
        )


def _is_finished(run: Run) -> bool:
    return run.exists() and run.read_info()["status"] == "done"
