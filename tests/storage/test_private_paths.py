"""A checkpoint or an export reveals no directory, and a run still finds its data."""

import json
import shutil
from pathlib import Path

import pytest

import seqmnist
from seqmnist.storage.private_paths import redact_paths, restore_paths
from tests.helpers import EXAMPLE_FILES, make_task_options, write_file


@pytest.mark.parametrize("task", EXAMPLE_FILES)
def test_checkpoints_and_exports_contain_no_directory(task, data_directory, run_cli):
    path = write_file(
        f"secret/{EXAMPLE_FILES[task]}", (data_directory / EXAMPLE_FILES[task]).read_bytes()
    )
    options = make_task_options(task, data_directory) | {
        "data": path,
        "test_data": path,
        "steps": 1,
    }
    parent = seqmnist.train(name="secret-parent", progress=False, **options)["run"]
    child = seqmnist.train(name="child", progress=False, init_from=parent, **options)["run"]
    run_cli("export", "--checkpoint", child, "--output", "model.onnx")
    paths = [Path("model.onnx"), *Path("runs").glob("*/*.safetensors")]
    assert len(paths) == 5
    for path in paths:
        assert b"secret" not in path.read_bytes()
        assert Path.cwd().name.encode() not in path.read_bytes()


def test_moved_run_finds_its_data(get_trained_run):
    shutil.copytree(get_trained_run("text")["run"], "elsewhere/renamed")
    assert seqmnist.load("elsewhere/renamed").evaluate().metrics == get_trained_run("text")["val"]


def test_standalone_checkpoint_needs_data_flag(get_trained_run, data_directory, run_cli):
    shutil.copy(Path(get_trained_run("text")["run"], "best.safetensors"), "model")
    assert "Give --data" in run_cli("eval", "--checkpoint", "model", exit_code=2).stderr
    arguments = ("--data", data_directory / "reviews.csv", "--split", "val", "--json")
    stdout = run_cli("eval", "--checkpoint", "model", *arguments).stdout
    assert json.loads(stdout) == get_trained_run("text")["val"]


def test_path_in_cell_option_is_redacted_and_restored():
    path = write_file("secret/table.npy", "").absolute()
    settings = {"cell_option": ("separator=/", f"table={path}")}
    redacted = redact_paths(settings)
    assert redacted == {"cell_option": ("separator=/", "table=.../table.npy")}
    write_file("run/run.json", "{}")
    write_file("run/config.toml", f"cell_option = {json.dumps(settings['cell_option'])}")
    assert restore_paths(redacted, Path("run/best.safetensors")) == settings
