"""Progress display: a live bar in a terminal or a notebook, otherwise plain lines on stderr."""

import html
import sys
import time
from collections import Counter
from typing import Any

from seqmnist.data.summary import describe_roles
from seqmnist.engines import uses_gpu
from seqmnist.storage.run import Run
from seqmnist.training.callbacks import Callback, format_log_row
from seqmnist.training.loop import StepEvent, TrainingLoop
from seqmnist.training.plan import TrainingPlan
from seqmnist.utils.terminal import escape_control_characters, print_progress

_NOTE_PREFIX = "Note: "


class PlainDisplay:
    """Prints lines to stderr, for a file or a pipe. The base class of the other displays."""

    refresh_seconds = 30.0  # the minimum interval between calls of `update`

    def write_line(self, line: str) -> None:
        print_progress(line)

    def update(self, step: int, total_steps: int, status: str) -> None:
        self.write_line(f"step {status}")

    def close(self) -> None:
        pass


class QuietDisplay(PlainDisplay):
    def write_line(self, line: str) -> None:
        if line.startswith(_NOTE_PREFIX):
            super().write_line(line)


class TerminalDisplay(PlainDisplay):
    refresh_seconds = 0.25

    def __init__(self, console: Any) -> None:
        from rich.progress import BarColumn, Progress, TextColumn

        columns = (BarColumn(bar_width=None), TextColumn("{task.description}", markup=False))
        self._bar = Progress(
            *columns, console=console, auto_refresh=False, transient=True, expand=True
        )
        self._task_id = self._bar.add_task("starting")
        self._bar.start()

    def write_line(self, line: str) -> None:
        self._bar.console.print(escape_control_characters(line), soft_wrap=True)

    def update(self, step: int, total_steps: int, status: str) -> None:
        self._bar.update(
            self._task_id, completed=step, total=total_steps, description=status, refresh=True
        )

    def close(self) -> None:
        self._bar.stop()


class NotebookDisplay(PlainDisplay):
    """Redraws one HTML output. It uses no widgets, so it works in every notebook front end."""

    refresh_seconds = 0.25

    def __init__(self) -> None:
        self._messages: list[str] = []
        self._latest_log_line = ""
        self._bar_html = "<progress></progress>"
        display = sys.modules["IPython"].display.display
        self._handle = display({"text/html": self._bar_html}, raw=True, display_id=True)

    def write_line(self, line: str) -> None:
        """Append `line`. A line of the metrics log replaces the previous one."""
        if line.startswith("step "):
            self._latest_log_line = line
        else:
            self._messages.append(line)
            self._redraw_output()

    def update(self, step: int, total_steps: int, status: str) -> None:
        bar = f'<progress value="{step}" max="{total_steps}"></progress>'
        self._bar_html = f"{bar} {html.escape(status)}"
        self._redraw_output()

    def close(self) -> None:
        self._bar_html = ""
        self._redraw_output()

    def _redraw_output(self) -> None:
        text = escape_control_characters("\n".join([*self._messages, self._latest_log_line]))
        markup = f"<pre>{html.escape(text)}</pre>{self._bar_html}"
        self._handle.update({"text/html": markup, "text/plain": text}, raw=True)


def _choose_display() -> PlainDisplay:
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return NotebookDisplay()
    if sys.stderr and sys.stderr.isatty():
        from rich.console import Console

        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        if not console.is_dumb_terminal:
            return TerminalDisplay(console)
    return PlainDisplay()


class ProgressCallback(Callback):
    """Shows the run's header, its log rows, its warnings, and a periodic status line."""

    def __init__(self, shows_only_notes: bool = False) -> None:
        self._shows_only_notes = shows_only_notes
        self._display = PlainDisplay()

    def on_train_begin(self, loop: TrainingLoop, run: Run) -> None:
        self._display = QuietDisplay() if self._shows_only_notes else _choose_display()
        self._loop = loop
        for line in _format_header(loop, run):
            self._display.write_line(line)
        self._reset_interval()

    def on_step_end(self, event: StepEvent) -> None:
        if event.log_row:
            metric_specs = self._loop.objective.metric_specs
            self._display.write_line(format_log_row(event.log_row, metric_specs))
        self._metric_sums.update(event.metrics)
        self._sequence_count += event.sequence_count
        self._step_count += 1
        interval_seconds = time.perf_counter() - self._interval_start_time
        if interval_seconds >= self._display.refresh_seconds:
            status = self._format_status(event.step, interval_seconds)
            self._display.update(event.step, self._loop.total_steps, status)
            self._reset_interval()

    def on_train_end(self) -> None:
        self._display.close()

    def on_warning(self, text: str) -> None:
        self._display.write_line(_NOTE_PREFIX + text)

    def _reset_interval(self) -> None:
        self._metric_sums = Counter[str]()
        self._sequence_count = 0
        self._step_count = 0
        self._interval_start_time = time.perf_counter()

    def _format_status(self, step: int, interval_seconds: float) -> str:
        """Format `step`, the interval's mean metrics and throughput, and the remaining time."""
        total_steps = self._loop.total_steps
        parts = [f"{step:,}/{total_steps:,}"]
        for name, total in self._metric_sums.items():
            metric = self._loop.objective.metric_specs[name]
            parts.append(f"{metric.label} {metric.format_value(total / self._step_count)}")
        parts.append(f"{self._sequence_count / interval_seconds:,.0f} examples/s")
        remaining_seconds = round((total_steps - step) * interval_seconds / self._step_count)
        minutes, seconds = divmod(remaining_seconds, 60)
        parts.append(f"{minutes}:{seconds:02} left")
        return "  ".join(parts)


def _format_header(loop: TrainingLoop, run: Run) -> list[str]:
    """Return the lines shown before the first step: warnings, data sizes and the model."""
    plan = loop.plan
    lines = [_NOTE_PREFIX + warning for warning in plan.warnings]
    if plan.config.bidirectional and plan.task.per_step:
        lines.append(
            "Bidirectional: each output reads later steps and the distance to the sequence's end. "
            "If those are unknown at prediction time, give --no-bidirectional."
        )
    if plan.dataset.read_spec and (files := plan.dataset.read_spec.format_summary()):
        lines.append(f"Files: {files}")
    if roles := describe_roles(plan.splits["train"].records):
        lines.append(f"Columns: {roles}")
    lines.append(f"{run.path}: {_format_split_sizes(plan)}")
    lines.append(_format_model_line(loop))
    return lines


def _format_split_sizes(plan: TrainingPlan) -> str:
    counts_tokens = plan.task.is_single_sequence
    sizes = []
    for name, split in plan.splits.items():
        size = split.examples.target_count if counts_tokens else len(split.examples)
        sizes.append(f"{size:,} {name}")
    unit = "tokens" if counts_tokens else "examples"
    return f"{', '.join(sizes)} {unit}"


def _format_model_line(loop: TrainingLoop) -> str:
    config = loop.plan.config
    parts = [f"{config.layers} x {','.join(map(str, config.hidden))} {config.cell}"]
    if config.bidirectional:
        parts.append("bidirectional")
    parts += [
        f"{loop.plan.architecture.parameter_count:,} parameters",
        f"{config.engine} engine" + (" on the GPU" if uses_gpu(config) else ""),
        config.precision,
        "1 thread" if config.threads == 1 else f"{config.threads} threads",
        f"{loop.total_steps:,} steps",
    ]
    if loop.train_state.step:
        parts.append(f"resuming after step {loop.train_state.step:,}")
    return ", ".join(parts)
