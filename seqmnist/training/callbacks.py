"""The callback interface, and the callbacks that write a run's checkpoints and metrics log."""

import functools
import time
from collections.abc import Mapping

from seqmnist.model.objectives.base import Metric
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.storage.log import LogWriter
from seqmnist.storage.run import MetricsRow, Run
from seqmnist.training.loop import StepEvent, TrainingLoop

SAVE_INTERVAL_SECONDS = 45.0
_MIN_TRAIN_TO_SAVE_TIME_RATIO = 20


class Callback:
    """Base class whose hooks do nothing. An instance of it disables the progress display."""

    def on_train_begin(self, loop: TrainingLoop, run: Run) -> None:
        """Called before the first step."""

    def on_step_end(self, event: StepEvent) -> None:
        """Called after each step and any validation that follows it."""

    def on_train_end(self) -> None:
        """Called after the last step, also if an exception or a signal ended training."""

    def on_warning(self, text: str) -> None:
        """Called with a message for the user."""


class CheckpointCallback(Callback):
    """Saves after each epoch, unless epochs are so short that saving would slow training.

    It also saves every `SAVE_INTERVAL_SECONDS`. A checkpoint is written one step after it is made,
    once that step's loss has shown that its weights have not diverged.
    """

    def on_train_begin(self, loop: TrainingLoop, run: Run) -> None:
        self._loop = loop
        self._run = run
        self._saved_best: Checkpoint | None = None
        self._pending_checkpoint: Checkpoint | None = None
        self.save_checkpoints()

    def on_step_end(self, event: StepEvent) -> None:
        loop = self._loop
        if self._pending_checkpoint and not loop.train_state.diverged_step_count:
            self.save_checkpoints(self._pending_checkpoint)
        seconds_since_save = time.perf_counter() - self._last_save_time
        is_overhead_low = seconds_since_save > _MIN_TRAIN_TO_SAVE_TIME_RATIO * self._save_seconds
        if is_overhead_low or not self._saved_best:
            self._save_best()
        is_epoch_end = event.step % loop.sampler.steps_per_epoch == 0
        is_due = (is_epoch_end and is_overhead_low) or seconds_since_save > SAVE_INTERVAL_SECONDS
        self._pending_checkpoint = None
        if is_due and not loop.is_finished:
            self._pending_checkpoint = loop.make_resumable_checkpoint()

    def on_train_end(self) -> None:
        self._save_best()

    def save_checkpoints(self, last: Checkpoint | None = None) -> None:
        """Write the best checkpoint, then `last`, which defaults to the loop's current state.

        The order matters: the train state in `last` refers to the best checkpoint.
        """
        start_time = time.perf_counter()
        self._save_best()
        last = last or self._loop.make_resumable_checkpoint()
        last.save(self._run.last_path)
        self._last_save_time = time.perf_counter()
        self._save_seconds = self._last_save_time - start_time

    def _save_best(self) -> None:
        best = self._loop.best_checkpoint
        if best and best is not self._saved_best:
            self._saved_best = best
            best.save(self._run.best_path)


class LogCallback(Callback):
    """Writes the run's metrics log after each validation."""

    def on_train_begin(self, loop: TrainingLoop, run: Run) -> None:
        format_row = functools.partial(format_log_row, metric_specs=loop.objective.metric_specs)
        self.writer = LogWriter(run, format_row, loop.plan.config.tensorboard)
        self._rows = loop.train_state.log_rows
        self.writer.write(self._rows)

    def on_step_end(self, event: StepEvent) -> None:
        if event.log_row:
            self.writer.write(self._rows)

    def on_train_end(self) -> None:
        self.writer.write(self._rows)


def format_log_row(row: MetricsRow, metric_specs: Mapping[str, Metric]) -> str:
    """Format `row` as one line: position, training metrics, then validation metrics."""
    line = f"step {row['step']:>6.0f}  epoch {row['epoch']:5.2f}  {row['seconds']:6.1f} s"
    train_metric_names = [name for name in metric_specs if f"train_{name}" in row]
    for split in ("train", "val"):
        values = [
            metric_specs[name].format_value(row[f"{split}_{name}"]) for name in train_metric_names
        ]
        line += f"  {split} " + " ".join(f"{value:>6}" for value in values)
    for name, metric in metric_specs.items():
        if f"val_{name}" in row and name not in train_metric_names:
            line += f"  {metric.label} {metric.format_value(row[f'val_{name}'])}"
    return line
