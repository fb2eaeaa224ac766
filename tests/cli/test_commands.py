"""The commands' options, output and error messages."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from seqmnist.cli import main
from seqmnist.config import OPTIONS
from tests.helpers import EXAMPLE_FILES, format_cli_flags, make_task_options, write_file

IMPORT_CHECK_SCRIPT = """
import json
import sys

from click.testing import CliRunner

from seqmnist.cli import main

CliRunner().invoke(main, ["--help"])
assert "numpy" not in sys.modules
commands = sys.argv[1:]
exit_codes = {command: CliRunner().invoke(main, command.split()).exit_code for command in commands}
assert "tensorflow" not in sys.modules
assert "torch" not in sys.modules
print(json.dumps(exit_codes))
"""


@pytest.fixture
def run_cli_json(run_cli):
    """A function that runs a command with --json and returns its parsed output."""
    return lambda *arguments: json.loads(run_cli(*arguments, "--json").stdout)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--hidden 1000000", "--hidden must be a width"),
        ("--hidden 8192 --layers 4", "the limit is 500,000,000"),
        ("--hidden 4000 --sequence pixels --batch-size 50000", "Lower --batch-size"),
        ("--dropout 1", "--dropout must be a number at least 0 and below 1"),
        ("--lr nan", "--lr must be"),
        ("--batch-size 0", "--batch-size must be an integer from 1 to 1,000,000, not '0'"),
        ("--layers 3 --hidden 8,4", "2 widths but --layers is 3"),
        ("--epochs 1 --steps 5", "not both"),
        ("--task lm --bidirectional", "would see the token"),
        ("--task text", "give --data"),
        ("--task text --data adding:10", "is for --task frames, not text"),
        ("--embedding 8", "--embedding belongs to --task text"),
        ("--cell nothing", "there is no cell"),
        ("--cell-option dt", "KEY=VALUE"),
        ("--params 5", "no width gives"),
        ("--data nowhere.csv", "nowhere.csv does not exist"),
        ("--config nowhere.toml", "nowhere.toml: No such file"),
        ("--name ../up", "plain directory name"),
        ("--resume nowhere", "not a run directory"),
    ],
)
def test_invalid_options_fail_before_creating_a_directory(run_cli, arguments, expected_message):
    result = run_cli("train", *arguments.split(), exit_code=2)
    assert expected_message in result.stderr
    assert not os.listdir()


def test_existing_run_name_is_rejected(run_cli):
    write_file("runs/mine/notes.txt", "keep me")
    assert "exists" in run_cli("train", "--name", "mine", exit_code=2).stderr
    assert os.listdir("runs/mine") == ["notes.txt"]


def test_option_precedence_is_flags_file_preset_task(run_cli_json, data_directory):
    write_file("mine.toml", "lr = 0.5\nbatch-size = 7\nepochs = 2\n")
    flags = "--sequence pixels --preset tutorial --config mine.toml --lr 0.25 --print-config"
    config = run_cli_json("train", "--data", data_directory / "digits.csv", *flags.split())
    assert config["lr"] == 0.25
    assert config["batch_size"] == 7
    assert config["hidden"] == [256]
    assert config["epochs"] == 2
    assert "steps" not in config


def test_misspelled_config_key_gets_a_suggestion(run_cli):
    write_file("mine.toml", "hiden = 3")
    assert "Did you mean hidden?" in run_cli("train", "--config", "mine.toml", exit_code=2).stderr


def test_lightweight_commands_import_no_framework(get_trained_run):
    run_directory = get_trained_run("image")["run"]
    expected_exit_codes = {
        "--help": 0,
        "train --help": 0,
        "inspect": 0,
        f"inspect --checkpoint {run_directory}": 0,
        f"compare {run_directory}": 0,
        "train --lr 0": 2,
        "train --data nowhere": 2,
        "eval": 2,
        "sweep --grid x=1": 2,
        "import nowhere": 2,
    }
    command = [sys.executable, "-c", IMPORT_CHECK_SCRIPT, *expected_exit_codes]
    assert json.loads(subprocess.check_output(command)) == expected_exit_codes


def test_train_prints_its_score_and_eval_selects_the_newest_run(run_cli, data_directory):
    flags = format_cli_flags(make_task_options("image", data_directory) | {"steps": 5})
    run_cli("train", *flags, "--name", "zebra")
    train_output = run_cli("train", *flags, "--name", "apple").stdout
    assert train_output.endswith("Next: seqmnist eval --checkpoint runs/apple\n")
    expected_files = {
        "config.toml",
        "run.json",
        "metrics.csv",
        "train.log",
        "best.safetensors",
        "last.safetensors",
    }
    assert expected_files <= set(os.listdir("runs/apple"))

    eval_result = run_cli("eval", "--checkpoint")
    assert "runs/apple" in eval_result.stderr
    assert eval_result.stdout.splitlines()[0] in train_output


def test_eval_matches_train_and_its_confusion_matrix(run_cli, run_cli_json, mnist_run):
    command = ("eval", "--checkpoint", Path(mnist_run["run"]) / "best.safetensors")
    metrics = run_cli_json(*command, "--threads", 1)
    assert metrics == mnist_run["test"]
    lower_bound, upper_bound = metrics["accuracy_interval"]
    assert lower_bound < metrics["accuracy"] < upper_bound
    assert upper_bound - lower_bound < 0.007

    matrix = []
    for line in run_cli(*command).stdout.splitlines()[-10:]:
        _label, *counts = line.replace(".", "0").split()
        matrix.append([int(count) for count in counts])
    correct_count = sum(row[index] for index, row in enumerate(matrix))
    assert sum(map(sum, matrix)) == 10_000
    assert correct_count == round(metrics["accuracy"] * 10_000)


def test_predict_writes_kaggle_columns_and_never_overwrites_its_input(
    run_cli, run_cli_json, mnist_run, data_directory
):
    input_path = shutil.copy(data_directory / "unlabelled.csv", "test.csv")
    command = ("predict", "--checkpoint", mnist_run["run"], input_path)
    run_cli(*command, "--output", "submission.csv")
    labels = [prediction["label"] for prediction in run_cli_json(*command)]
    expected_rows = [f"{image_id},{label}" for image_id, label in enumerate(labels, 1)]
    assert Path("submission.csv").read_text().splitlines() == ["ImageId,Label", *expected_rows]
    assert len(labels) == 20
    assert "would be lost" in run_cli(*command, "--output", input_path, exit_code=2).stderr


def test_predict_rejects_plot_for_a_text_model(run_cli, get_trained_run):
    command = ("predict", "--checkpoint", get_trained_run("text")["run"], "A fine film.")
    result = run_cli(*command, "--plot", "plot.png", exit_code=2)
    assert "this model's task is text" in result.stderr


def test_eval_rejects_unlabeled_data(run_cli, mnist_run, data_directory):
    data_path = data_directory / "unlabelled.csv"
    result = run_cli("eval", "--checkpoint", mnist_run["run"], "--data", data_path, exit_code=2)
    assert "no labels" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_count"),
    [("--layers 2 --hidden 256", 819_722), ("--preset text-classic", 5_428_704)],
)
def test_inspect_counts_parameters_of_classic_models(
    run_cli, run_cli_json, arguments, expected_count
):
    assert run_cli_json("inspect", *arguments.split())["parameters"] == expected_count
    assert f"{expected_count:,}" in run_cli("inspect", *arguments.split()).stdout


@pytest.mark.parametrize("task", EXAMPLE_FILES)
def test_inspect_parameter_count_matches_training(run_cli_json, get_trained_run, task):
    result = get_trained_run(task)
    summary = run_cli_json("inspect", "--checkpoint", result["run"])
    assert summary["parameters"] == result["parameters"]


def test_inspect_reports_data_summary_and_layers_of_any_cell(run_cli, run_cli_json, data_directory):
    data_path = data_directory / "motion.csv"
    flags = format_cli_flags({"task": "frames", "data": data_path, "cell": "lem", "hidden": 4})
    header, *rows = data_path.read_text().splitlines()
    summary = run_cli_json("inspect", *flags)
    assert summary["data"]["steps"] == len(rows)
    assert list(summary["data"]["columns"]) == header.split(",")
    assert f"Steps       {len(rows):,}" in run_cli("inspect", *flags).stdout

    result = run_cli_json("train", *flags, "--steps", 1, "--threads", 1)
    assert sum(layer["parameters"] for layer in summary["layers"]) == result["parameters"]


def test_inspect_reports_state_size_of_each_layer(run_cli, run_cli_json):
    flags = ["--cell", "gla", "--cell-option", "heads=2", "--layers", "2", "--hidden", "64"]
    flags += ["--pool", "last"]  # a running mean has a state of its own
    summary = run_cli_json("inspect", *flags)
    layer_sizes = [layer["state_size"] for layer in summary["layers"] if "state_size" in layer]
    matrix_size = 2 * 16 * 32
    history_size = 3 * (32 + 32 + 64)  # of the convolution over q, k and v
    assert layer_sizes == [matrix_size + history_size] * 2
    assert summary["state_size"] == 2816
    assert run_cli("inspect", *flags).stdout.split()[-1] == "2,816"


@pytest.mark.parametrize(
    ("partial_command", "expected"),
    [
        ("tr", "train"),
        ("train --hid", "--hidden"),
        ("train --sequence per", "permuted"),
        ("train --preset tu", "tutorial"),
    ],
)
def test_shell_completion_of_commands_flags_and_values(partial_command, expected):
    environment = {
        "_SEQMNIST_COMPLETE": "bash_complete",
        "COMP_WORDS": f"seqmnist {partial_command}",
        "COMP_CWORD": str(len(partial_command.split())),
    }
    result = CliRunner().invoke(main, env=environment, prog_name="seqmnist")
    assert result.stdout == f"plain,{expected}\n"


def test_option_of_another_task_does_not_affect_the_model(run_cli, data_directory):
    write_file("mine.toml", "deltas = true")
    assert "--deltas belongs to" in run_cli("train", "--config", "mine.toml", exit_code=2).stderr
    data_path = data_directory / "digits.csv"
    result = run_cli("inspect", "--config", "mine.toml", "--task", "image", "--data", data_path)
    assert "819,722" in result.stdout


def test_help_lists_common_options_first_and_filters_by_task(run_cli):
    full_help = run_cli("train", "--help").stdout
    text_help = run_cli("train", "--task=TEXT", "--help").stdout
    assert full_help.index("--hidden N") < full_help.index("Regularization:")
    assert full_help.index("Regularization:") < full_help.index("--patience")
    for option in OPTIONS.values():
        entry_pattern = re.compile(rf"\n  --(\[no-\])?{option.flag.removeprefix('--')} ")
        assert entry_pattern.search(full_help)
        assert bool(entry_pattern.search(text_help)) == option.applies_to("text")
    assert text_help.index("Only for --task text:") < text_help.index("--max-length")
    assert text_help.index("--max-length") < text_help.index("--lr")
