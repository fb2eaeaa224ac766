"""Fixtures shared by all tests."""

import gc
import os
import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

import seqmnist
from examples import make_data
from seqmnist.cli import main
from tests.helpers import REPOSITORY_ROOT, make_task_options

# onnxruntime sends telemetry unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# pytest's workers inherit this. Each has one core, on which idle BLAS threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# TensorFlow keeps millions of objects alive, so each garbage collection is slow.
gc.set_threshold(100_000)

_LOOPBACK_HOSTS = (None, "127.0.0.1", "localhost", "::1")


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Run each test in an empty directory, and fail it if it resolves a non-loopback host."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    original_getaddrinfo = socket.getaddrinfo

    def resolve_loopback_host(host, *args, **kwargs):
        assert host in _LOOPBACK_HOSTS, f"expected a loopback host, got {host!r}"
        return original_getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_host)


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """The directory of the generated example datasets."""
    directory = tmp_path_factory.mktemp("data")
    make_data.main(directory)
    return directory


@pytest.fixture(scope="session")
def corpora_directory():
    """The directory in SEQMNIST_CORPORA. The test is skipped if that is not set."""
    if not os.environ.get("SEQMNIST_CORPORA"):
        pytest.skip("SEQMNIST_CORPORA is not set")
    return Path(os.environ["SEQMNIST_CORPORA"])


@pytest.fixture(scope="session")
def get_trained_run(data_directory, tmp_path_factory):
    """A function that trains `task` on the example data and returns the `TrainingResult`.

    Runs are cached for the session, so tests must not modify them.
    """
    runs_directory = tmp_path_factory.mktemp("trained")
    cached_results = {}

    def get_or_train(task, **overrides):
        key = repr((task, overrides))
        if key not in cached_results:
            options = make_task_options(task, data_directory) | {"steps": 150} | overrides
            cached_results[key] = seqmnist.train(runs_dir=runs_directory, progress=False, **options)
        return cached_results[key]

    return get_or_train


@pytest.fixture(scope="session")
def mnist_run(tmp_path_factory):
    """The `TrainingResult` of a small LSTM trained on the full MNIST dataset."""
    runs_directory = tmp_path_factory.mktemp("mnist")
    return seqmnist.train(
        runs_dir=runs_directory, progress=False, layers=1, hidden=96, epochs=2, threads=1
    )


@pytest.fixture
def run_cli():
    """A function that runs a command in-process, asserts `exit_code` and returns the result."""

    def run_command(*arguments, exit_code=0, stdin=None):
        command_line = [str(argument) for argument in arguments]
        result = CliRunner().invoke(main, command_line, stdin, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run_command
