"""Interruption, resumption, and failures of the disk, the data files and the output pipes."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import seqmnist
from seqmnist.config import Config
from seqmnist.config.presets import collect_settings
from seqmnist.errors import TrainingInterrupted
from seqmnist.storage.run import Run
from seqmnist.training import callbacks, finalization, trainer
from seqmnist.training.callbacks import Callback
from tests.helpers import (
    CLI_COMMAND,
    EXAMPLE_FILES,
    format_cli_flags,
    make_task_options,
    read_metrics_log,
    read_weight_bytes,
    wait_until,
)

STEP_COUNT = 150  # as in get_trained_run


class StepHook(Callback):
    """Tracks the current step, and calls `action` after `trigger_step`."""

    def __init__(self, trigger_step=None, action=None):
        self.trigger_step = trigger_step
        self.action = action
        self.current_step = 0

    def on_step_end(self, event):
        self.current_step = event.step
        if event.step == self.trigger_step:
            self.action()


def make_interrupt_hook(step):
    return StepHook(step, lambda: signal.raise_signal(signal.SIGINT))


def make_interrupted_run(options, step=37):
    settings = collect_settings(options | {"steps": STEP_COUNT})
    with pytest.raises(TrainingInterrupted, match="--resume runs/partial"):
        trainer.start_run(settings, Path("runs"), "partial", make_interrupt_hook(step))
    return Path("runs/partial")


def assert_same_weights(actual_run, expected_run, checkpoint_name="last"):
    actual = read_weight_bytes(actual_run, checkpoint_name)
    assert actual == read_weight_bytes(expected_run, checkpoint_name)


@pytest.fixture
def main_thread():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread receives signals")


@pytest.fixture
def text_options(data_directory):
    return make_task_options("text", data_directory)


@pytest.mark.parametrize("task", EXAMPLE_FILES)
def test_resume_mid_epoch_reproduces_weights_and_log(
    get_trained_run, data_directory, task, main_thread
):
    run_directory = make_interrupted_run(make_task_options(task, data_directory))
    assert Run(run_directory).read_info()["status"] == "interrupted"
    moved_directory = run_directory.rename("moved 数据")
    actual = seqmnist.resume(moved_directory, progress=False)
    expected = get_trained_run(task)
    assert actual["val"] == expected["val"]
    assert read_metrics_log(moved_directory) == read_metrics_log(expected["run"])
    assert_same_weights(moved_directory, expected["run"], "last")
    assert_same_weights(moved_directory, expected["run"], "best")


@pytest.mark.parametrize(
    ("signal_number", "exit_code", "status"),
    [
        (signal.SIGKILL, -9, "killed"),
        (signal.SIGTERM, 130, "interrupted"),
        (signal.SIGINT, 130, "interrupted"),
    ],
)
def test_resume_after_signal_reproduces_weights_and_log(
    run_cli, get_trained_run, data_directory, signal_number, exit_code, status
):
    options = make_task_options("lm", data_directory) | {"steps": 600}
    process = subprocess.Popen(
        [*CLI_COMMAND, "train", *format_cli_flags(options), "--name", "a"],
        stderr=subprocess.PIPE,
        text=True,
    )
    wait_until(Path("runs/a/best.safetensors").exists)
    process.send_signal(signal.SIGSTOP)
    assert "running" in run_cli("compare").stdout
    assert "another process" in run_cli("train", "--resume", "runs/a", exit_code=2).stderr

    process.send_signal(signal_number)
    process.send_signal(signal.SIGCONT)
    _, stderr = process.communicate()
    assert process.returncode == exit_code
    assert "Traceback" not in stderr
    assert "tensorflow" not in stderr.lower()
    assert status in run_cli("compare").stdout

    run_cli("train", "--resume", "runs/a")
    expected_run = get_trained_run("lm", steps=600)["run"]
    assert_same_weights("runs/a", expected_run)
    assert read_metrics_log("runs/a") == read_metrics_log(expected_run)


def test_resume_without_last_checkpoint_restarts_training(
    get_trained_run, data_directory, main_thread
):
    run_directory = make_interrupted_run(make_task_options("tag", data_directory), step=1)
    (run_directory / "last.safetensors").unlink()
    seqmnist.resume(run_directory)
    assert_same_weights(run_directory, get_trained_run("tag")["run"])


def test_checkpoint_is_saved_after_save_interval(text_options, monkeypatch):
    monkeypatch.setattr(callbacks, "SAVE_INTERVAL_SECONDS", 0)
    saved_steps = []

    def record_saved_step():
        saved_steps.append(seqmnist.load("runs/a/last.safetensors").checkpoint.step)

    settings = collect_settings(text_options | {"steps": 5})
    trainer.start_run(settings, Path("runs"), "a", StepHook(4, record_saved_step))
    assert saved_steps == [3]


def test_full_disk_raises_error_and_leaves_resumable_run(
    get_trained_run, data_directory, monkeypatch
):
    def raise_no_space(file_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    settings = collect_settings(make_task_options("frames", data_directory) | {"steps": STEP_COUNT})
    with monkeypatch.context() as patch, pytest.raises(seqmnist.SeqmnistError, match="No space"):
        hook = StepHook(40, lambda: patch.setattr(os, "fsync", raise_no_space))
        trainer.start_run(settings, Path("runs"), "a", hook)
    assert not list(Path("runs/a").glob("*.partial"))
    seqmnist.resume("runs/a")
    assert_same_weights("runs/a", get_trained_run("frames")["run"])


def test_unwritable_runs_directory_is_named_in_error(run_cli, text_options):
    Path("file").touch()
    flags = format_cli_flags(text_options)
    result = run_cli("train", *flags, "--runs-dir", "file/runs", exit_code=1)
    assert "cannot create a run in file/runs" in result.stderr


def test_resume_rejects_changed_or_missing_data_and_accepts_moved_data(
    run_cli, data_directory, text_options, main_thread
):
    data_path = Path(shutil.copy(data_directory / "reviews.csv", "我的 reviews.csv"))
    run_directory = make_interrupted_run(text_options | {"data": data_path})

    data_path.write_text(data_path.read_text().replace("good,", "bad,", 30))
    assert "has changed" in run_cli("train", "--resume", run_directory, exit_code=2).stderr
    assert "has changed" in run_cli("eval", "--split", "train", exit_code=2).stderr

    data_path.unlink()
    result = run_cli("train", "--resume", run_directory, exit_code=2)
    assert "我的 reviews.csv does not exist" in result.stderr
    run_cli("predict", "--checkpoint", run_directory, "a fine film")

    run_cli("train", "--resume", run_directory, "--data", data_directory / "reviews.csv")
    assert json.loads(run_cli("eval", "--json").stdout)["count"] == 30


@pytest.mark.parametrize("is_finished", [False, True])
def test_eval_uses_data_path_given_to_resume(
    run_cli, data_directory, text_options, is_finished, main_thread
):
    options = text_options | {"data": shutil.copy(data_directory / "reviews.csv", "old.csv")}
    run_directory = make_interrupted_run(options, step=STEP_COUNT - 1)  # after the best step
    if is_finished:
        seqmnist.resume(run_directory)
    Path("old.csv").rename("new.csv")
    result = seqmnist.resume(run_directory, data="new.csv")
    assert json.loads(run_cli("eval", "--json").stdout) == result["val"]
    assert "new.csv" in (run_directory / "config.toml").read_text()


def test_paused_run_skips_test_split_and_resumes_to_same_weights(
    get_trained_run, data_directory, text_options
):
    options = text_options | {"steps": STEP_COUNT, "test_data": data_directory / "reviews.csv"}
    settings = collect_settings(options)
    paused = trainer.start_run(settings, Path("runs"), "a", Callback(), pause_at=0.25)
    assert paused["status"] == "paused"
    assert paused["steps"] == 38
    assert paused["test"] is None
    assert paused["val"]["loss"] == paused.history[-1]["val_loss"]

    paused_again = trainer.resume_run(Path("runs/a"), {}, Callback(), pause_at=0.25)
    assert paused_again["val"] == paused["val"]
    seqmnist.resume("runs/a")
    assert_same_weights("runs/a", get_trained_run("text")["run"])


def test_interrupted_refit_keeps_validation_scores_of_first_model(monkeypatch):
    frames = np.random.default_rng(0).standard_normal((30, 40, 1))
    options = {
        "task": "frames",
        "per_sequence": True,
        "data": (frames, np.arange(30) % 2),
        "hidden": 8,
        "steps": 60,
        "threads": 1,
        "progress": False,
    }
    expected = seqmnist.train(**options)
    evaluate_splits = finalization.evaluate_splits

    def interrupt_after_refit(plan, checkpoint, *arguments):
        if checkpoint.preprocessor.is_refit:
            raise KeyboardInterrupt
        return evaluate_splits(plan, checkpoint, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(finalization, "evaluate_splits", interrupt_after_refit)
        seqmnist.train(name="partial", **options)
    assert seqmnist.resume("runs/partial")["val"] == expected["val"]
    assert_same_weights("runs/partial", expected["run"], "best")


@pytest.mark.parametrize("precision", ["auto", "float32", "bfloat16"])
def test_resume_keeps_resolved_precision_unless_overridden(data_directory, precision):
    options = make_task_options("image", data_directory) | {"steps": 4, "precision": precision}
    started = trainer.start_run(collect_settings(options), Path(), "a", Callback(), pause_at=0.25)
    assert started["precision"] != "auto"
    assert Run(Path("a")).read_config().precision == started["precision"]
    resumed = trainer.resume_run(Path("a"), {}, Callback(), pause_at=0.5)
    assert resumed["precision"] == started["precision"]
    assert seqmnist.resume("a", precision="float32")["precision"] == "float32"


def test_open_tensorboard_reads_each_step_once_across_resumes(text_options, main_thread):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_directory = make_interrupted_run(text_options | {"tensorboard": True})
    shutil.copy(run_directory / "last.safetensors", "early_checkpoint")
    accumulator = EventAccumulator(str(run_directory), purge_orphaned_data=False)
    early_event_count = len(accumulator.Reload().Scalars("val/loss"))
    with pytest.raises(TrainingInterrupted):
        trainer.resume_run(run_directory, {}, make_interrupt_hook(90))
    # Simulate a process that was killed long after its last checkpoint.
    shutil.copy("early_checkpoint", run_directory / "last.safetensors")

    history = seqmnist.resume(run_directory).history
    events = accumulator.Reload().Scalars("val/loss")
    assert 0 < early_event_count < len(events)
    assert [event.step for event in events] == [row["step"] for row in history]
    assert events[-1].value == pytest.approx(history[-1]["val_loss"])


def test_training_survives_windows_file_locks(get_trained_run, text_options, monkeypatch):
    original_open = Path.open
    original_replace = os.replace
    replace_failures = itertools.cycle([True, True, False])
    hook = StepHook()

    def open_unless_locked(path, *arguments, **keywords):
        if path.name == "metrics.csv" and 20 < hook.current_step < 100:
            raise PermissionError(errno.EACCES, "used by another process")
        return original_open(path, *arguments, **keywords)

    def replace_unless_locked(source, destination):
        if Path(destination).name == "run.json" and next(replace_failures):
            raise PermissionError(errno.EACCES, "used by another process")
        original_replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_unless_locked)
        patch.setattr(os, "replace", replace_unless_locked)
        trainer.start_run(collect_settings(text_options | {"steps": STEP_COUNT}), Path(), "a", hook)
    assert read_metrics_log("a") == read_metrics_log(get_trained_run("text")["run"])


def test_checkpoints_are_throttled_for_short_epochs(text_options, monkeypatch):
    """Every checkpoint holds the full log, so saving after each epoch would take quadratic time."""
    milliseconds = itertools.count()
    fake_time = types.SimpleNamespace(perf_counter=lambda: next(milliseconds) / 1e3)
    fsync_calls = []
    monkeypatch.setattr(callbacks, "time", fake_time)
    monkeypatch.setattr(os, "fsync", fsync_calls.append)
    result = seqmnist.train(train_size=8, epochs=400, eval_every=1, progress=False, **text_options)
    assert len(result.history) == 400
    assert len(fsync_calls) < 100


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
def test_data_path_may_be_invalid_utf8(run_cli, data_directory, text_options):
    data_path = shutil.copy(data_directory / "reviews.csv", os.fsdecode(b"caf\xe9.csv"))
    result = seqmnist.train(**text_options | {"data": data_path, "steps": 2})
    assert Run(Path(result["run"])).read_config().data == os.path.abspath(data_path)
    assert not json.loads(run_cli("compare", "--json").stdout)["unreadable"]
    run_cli("eval")


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_forked_worker_trains_after_parent_process(data_directory):
    options = make_task_options("image", data_directory) | {"threads": 2, "steps": 5, "hidden": 64}
    script = f"""
import multiprocessing
import seqmnist

def compute_loss():
    return seqmnist.train(progress=False, **{options})["val"]["loss"]

expected = compute_loss()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(compute_loss).get(300) == expected
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_resume_of_finished_run_rejects_new_options_and_returns_result(run_cli, get_trained_run):
    expected = get_trained_run("text")
    assert "--lr" in run_cli("train", "--resume", expected["run"], "--lr", 1, exit_code=2).stderr
    assert json.loads(run_cli("train", "--resume", expected["run"], "--json").stdout) == expected


def test_concurrent_runs_get_distinct_directories():
    run_count = 12
    with ThreadPoolExecutor(run_count) as executor:
        futures = [
            executor.submit(Run.create, Path("runs"), None, Config(), {}) for _ in range(run_count)
        ]
    assert len({future.result().path for future in futures}) == run_count
    assert len(os.listdir("runs")) == run_count


def test_closed_pipe_does_not_stop_training(text_options):
    flags = format_cli_flags(text_options | {"steps": 20, "name": "a"})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([*CLI_COMMAND, "train", *flags], **pipes)
    process.stdout.close()
    process.stderr.close()
    process.wait()
    assert Run(Path("runs/a")).read_info()["status"] == "done"

    process = subprocess.Popen([*CLI_COMMAND, "compare"], **pipes)
    process.stdout.close()
    assert process.stderr.read() == b""
