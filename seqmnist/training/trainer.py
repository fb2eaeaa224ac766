"""A run's lifecycle: start, resume or import it, and keep its status in run.json current."""

import contextlib
import dataclasses
import math
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqmnist.compiler.step import Arrays
from seqmnist.config import OPTIONS, Settings
from seqmnist.config.synthetic_problems import parse_problem_name
from seqmnist.data.datasets.synthetic_tokens import MQAR_VOCABULARY_SIZE
from seqmnist.errors import DivergenceError, InputError, SeqmnistError, TrainingInterrupted
from seqmnist.loading.model_builder import check_cell_allowed, load_checkpoint_cell
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.storage.run import Run, check_run_name
from seqmnist.training import finalization
from seqmnist.training.callbacks import Callback, CheckpointCallback, LogCallback
from seqmnist.training.data_loading import DatasetSplits
from seqmnist.training.loop import TrainingLoop
from seqmnist.training.plan import TrainingPlan, make_plan, restore_plan
from seqmnist.training.result import TrainingResult
from seqmnist.training.system_info import describe_machine
from seqmnist.utils.serialization import serialize_fields
from seqmnist.utils.terminal import quote_for_shell

type RunInfo = dict[str, Any]  # the content of run.json
_FIELDS_UPDATED_ON_RESUME = ("status", "engine", "precision", "metrics", "obstacle")


def start_run(
    settings: Settings,
    runs_dir: Path,
    name: str | None,
    progress: Callback,
    dataset: DatasetSplits | None = None,
    pause_at: float = 1.0,
) -> TrainingResult:
    """Create a run in `runs_dir` and train it.

    `dataset` is the data of `settings`, if the caller has already read it. With `pause_at` < 1,
    training pauses after that fraction of the steps, and the result has only validation scores.
    """
    check_run_name(runs_dir, name)
    loop = TrainingLoop(make_plan(settings, dataset))
    run = Run.create(runs_dir, name, loop.plan.config, describe_run(loop.plan))
    with run.acquire_lock():
        return _train_and_record(loop, run, progress, pause_at)


def resume_run(
    path: Path,
    overrides: Settings,
    progress: Callback,
    dataset: DatasetSplits | None = None,
    pause_at: float = 1.0,
) -> TrainingResult:
    """Continue the run at `path` from its last checkpoint, or return its result if it is done.

    `overrides` may hold only options that are `changeable_on_resume`. New data paths are stored,
    also in a finished run. The other parameters are as in `start_run`.
    """
    if fixed_names := sorted(name for name in overrides if not OPTIONS[name].changeable_on_resume):
        raise InputError(
            f"--resume keeps a run's options, so it takes no {OPTIONS[fixed_names[0]].flag}. "
            "To continue with other options, use --init-from."
        )
    run = Run(path.parent if path.name == "last.safetensors" else path)
    if not run.exists():
        raise InputError(f"{path} is not a run directory.")
    data_paths = {name: value for name, value in overrides.items() if OPTIONS[name].role == "data"}
    if _is_done(run) and not data_paths:
        return TrainingResult.from_run(run)

    requested_cell = overrides.get("cell")
    with run.acquire_lock():
        is_done = _is_done(run)
        plan, checkpoint = _restore_run(
            run, data_paths if is_done else overrides, requested_cell, dataset
        )
        if data_paths:
            _update_checkpoint_data_paths(run, data_paths, requested_cell)
        if is_done:
            run.write_config(dataclasses.replace(run.read_config(), **data_paths))
            return TrainingResult.from_run(run)
        loop = TrainingLoop(plan, checkpoint)
        run.write_config(loop.plan.config)
        return _train_and_record(loop, run, progress, pause_at)


def create_imported_run(
    plan: TrainingPlan, weights: Arrays, runs_dir: Path, name: str | None, source: str
) -> TrainingResult:
    """Create a finished run with the `weights` imported from `source`. They are not calibrated."""
    config = dataclasses.replace(plan.config, precision="float32", calibrate=False)
    plan = dataclasses.replace(plan, config=config)
    checkpoint = plan.make_checkpoint(weights, 0)
    info = describe_run(plan) | finalization.evaluate_splits(plan, checkpoint, ("val", "test"))
    info |= {"status": "done", "imported": source}
    return TrainingResult.from_run(Run.create(runs_dir, name, config, info, best=checkpoint))


def describe_run(plan: TrainingPlan) -> RunInfo:
    """Return the content of run.json before the first step."""
    metric_specs = plan.architecture.objective.metric_specs
    class_count = len(plan.preprocessor.labels)
    return {
        "status": "running",
        "task": plan.config.task,
        "headline": plan.primary_metric,
        "metrics": {name: serialize_fields(metric) for name, metric in metric_specs.items()},
        "scale": _describe_scale(plan),
        "engine": plan.config.engine,
        "precision": plan.config.precision,
        "cell_digest": plan.cell_digest,
        "cell_options": plan.cell_options,
        "obstacle": plan.architecture.unsupported_operation or None,
        "parameters": plan.architecture.parameter_count,
        "state_size": plan.architecture.state_size,
        "classes": class_count,
        "fingerprints": plan.fingerprints,
        "steps": 0,
        "train_seconds": 0.0,
        "val": None,
        "test": None,
        **describe_machine(),
    }


def _describe_scale(plan: TrainingPlan) -> str | None:
    """Return the vocabulary size, if scores are comparable only where that is equal."""
    if parse_problem_name(plan.config.data) == "mqar":
        return f"{MQAR_VOCABULARY_SIZE:,} tokens"
    return f"{len(plan.preprocessor.labels):,} tokens" if plan.task.is_single_sequence else None


def _is_done(run: Run) -> bool:
    return bool(run.read_info()["status"] == "done")


def _override_config(checkpoint: Checkpoint, overrides: Settings) -> Checkpoint:
    config = dataclasses.replace(checkpoint.config, **overrides)
    return dataclasses.replace(checkpoint, config=config)


def _list_checkpoint_paths(run: Run) -> list[Path]:
    """Return the paths of the run's existing checkpoints, the last one before the best one."""
    return [path for path in (run.last_path, run.best_path) if path.exists()]


def _update_checkpoint_data_paths(
    run: Run, data_paths: Settings, requested_cell: str | None
) -> None:
    """Store `data_paths` in the run's checkpoints, so that `eval` also finds the moved data."""
    for path in reversed(_list_checkpoint_paths(run)):
        checkpoint, _ = load_checkpoint_cell(Checkpoint.load(path), requested_cell)
        _override_config(checkpoint, data_paths).save(path)


def _restore_run(
    run: Run, overrides: Settings, requested_cell: str | None, dataset: DatasetSplits | None
) -> tuple[TrainingPlan, Checkpoint | None]:
    """Return the run's plan, and its checkpoint or None if it must start from step 0."""
    checkpoint = None
    cell = None
    if paths := _list_checkpoint_paths(run):
        checkpoint, cell = load_checkpoint_cell(Checkpoint.load(paths[0]), requested_cell)
        checkpoint = _override_config(checkpoint, overrides)
    if checkpoint and (checkpoint.train_state or _is_done(run)):
        plan = restore_plan(checkpoint, cell, dataset)
    else:  # the run was stopped before its first resumable checkpoint
        checkpoint = None
        config = run.read_config()
        check_cell_allowed(config, requested_cell, needs_code=not config.init_from)
        settings = dataclasses.replace(config, **overrides).to_settings()
        if config.init_from and requested_cell is None:
            del settings["cell"]  # only the user's --cell may cause code to be imported
        plan = make_plan(settings, dataset)
    for name in overrides:
        OPTIONS[name].check_requirement(plan.config)
    if plan.fingerprints != run.read_info()["fingerprints"]:
        raise InputError(f"{plan.config.data} has changed since {run.path} was started.")
    return plan, checkpoint


def _train_and_record(
    loop: TrainingLoop, run: Run, progress: Callback, pause_at: float
) -> TrainingResult:
    """Train, then pause or finalize. Every outcome, including an error, is written to run.json."""
    train_state = loop.train_state
    current_info = describe_run(loop.plan)
    info = run.read_info() | {name: current_info[name] for name in _FIELDS_UPDATED_ON_RESUME}
    info.pop("error", None)
    run.write_info(info)

    def update_info(**fields: Any) -> None:
        info.update(
            fields,
            steps=train_state.step,
            best_step=train_state.best_step,
            train_seconds=train_state.elapsed_seconds,
            validation_seconds=train_state.validation_seconds,
        )
        run.write_info(info)

    try:
        _run_loop(loop, run, progress, last_step=math.ceil(pause_at * loop.total_steps))
        if loop.is_finished:
            is_refit_started = finalization.REFIT_SIZE_KEY in info
            for fields in finalization.finalize_run(loop, run, is_refit_started, progress):
                update_info(**fields)
        else:
            update_info(status="paused", val=finalization.evaluate_at_pause(loop))
    except BaseException as error:
        status = "failed" if isinstance(error, Exception) else "interrupted"
        scores = info["val"] if finalization.REFIT_SIZE_KEY in info else train_state.best_scores
        with contextlib.suppress(SeqmnistError):  # on a full disk, keep the original error
            update_info(status=status, error=str(error), val=scores)
        if isinstance(error, DivergenceError):
            raise DivergenceError(f"{error} The last good checkpoint is {run.last_path}.") from None
        raise
    return TrainingResult.from_run(run, train_state.log_rows)


def _run_loop(loop: TrainingLoop, run: Run, progress: Callback, last_step: int) -> None:
    """Run `loop` with its callbacks. Raises TrainingInterrupted after SIGINT or SIGTERM."""
    log_callback = LogCallback()
    checkpoint_callback = CheckpointCallback()
    callbacks = (log_callback, checkpoint_callback, progress)
    with _defer_stop_signals() as received_signals, contextlib.ExitStack() as exit_stack:
        for callback in callbacks:
            callback.on_train_begin(loop, run)
            exit_stack.callback(callback.on_train_end)
        for event in loop.run_until(last_step):
            for callback in callbacks:
                callback.on_step_end(event)
            if received_signals:
                break
        if loop.is_finished or not loop.train_state.diverged_step_count:
            checkpoint_callback.save_checkpoints()
    for path in log_callback.writer.get_incomplete_files(loop.train_state.log_rows):
        progress.on_warning(f"{path} lacks the last rows, because another program has locked it.")
    if received_signals:
        raise TrainingInterrupted(
            f"Stopped at step {loop.train_state.step:,} of {loop.total_steps:,}. "
            f"Continue with: seqmnist train --resume {quote_for_shell(run.path)}"
        )


@contextlib.contextmanager
def _defer_stop_signals() -> Iterator[list[int]]:
    """Append SIGINT and SIGTERM to the yielded list, so that the current step can be saved.

    Only the main thread can set signal handlers. In other threads the list stays empty.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
