"""Command lines that a newcomer types without reading the help."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import format_cli_flags, load_mnist_test, make_task_options


@pytest.fixture
def run_path(get_trained_run):
    """A run under runs/, beside the file seven.png."""
    Image.fromarray(load_mnist_test().items[0].reshape(28, 28)).save("seven.png")
    return shutil.copytree(get_trained_run("image")["run"], Path("runs/mine"))


@pytest.mark.parametrize("command", ["eval", "inspect"])
def test_run_is_accepted_as_positional_argument(run_cli, run_path, command):
    assert run_cli(command, run_path).stdout == run_cli(command, "--checkpoint", run_path).stdout
    assert "two models" in run_cli(command, run_path, "--checkpoint", "other", exit_code=2).stderr


def test_predict_tells_inputs_from_checkpoints(run_cli, run_path):
    expected = run_cli("predict", "--checkpoint", run_path, "seven.png").stdout
    assert run_cli("predict", "--checkpoint", "seven.png").stdout == expected
    assert run_cli("predict", run_path, "seven.png").stdout == expected
    assert run_cli("predict", run_path / "best.safetensors", "seven.png").stdout == expected


def test_other_file_as_checkpoint_is_refused(run_cli, run_path):
    error = run_cli("eval", "--checkpoint", "seven.png", exit_code=2).stderr
    assert "seven.png is not a checkpoint; expected a run directory" in error
    error = run_cli("predict", "--checkpoint", run_path / "config.toml", exit_code=2).stderr
    assert "config.toml is not a checkpoint" in error


def test_predict_header_names_each_field_and_stays_out_of_pipes(run_cli, run_path):
    result = run_cli("predict", run_path, "seven.png")
    header = result.stderr.splitlines()[-1].split("\t")
    (line,) = result.stdout.splitlines()
    assert header[:3] == ["file", "label", "probability"]
    assert len(header) == len(line.split("\t"))


def test_quiet_training_prints_only_the_result_with_accuracy_first(run_cli, data_directory):
    flags = format_cli_flags(make_task_options("image", data_directory) | {"steps": 2})
    result = run_cli("train", "--quiet", *flags)
    assert all(line.startswith("Note: ") for line in result.stderr.splitlines())
    assert "accuracy" in result.stdout.splitlines()[0]
