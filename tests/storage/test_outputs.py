"""No output replaces an input, a model's data or a file of a run."""

import os
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

import seqmnist
from seqmnist.utils.output_files import write_output
from tests.helpers import make_task_options, write_file

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs symlinks and file modes")


@pytest.fixture
def run_directory(data_directory):
    """A run in runs/a, trained on a copy of the data at data/train.csv."""
    write_file("data/train.csv", (data_directory / "reviews.csv").read_bytes())
    options = make_task_options("text", data_directory) | {"data": "data/train.csv", "steps": 1}
    return Path(seqmnist.train(name="a", progress=False, **options)["run"])


def assert_output_is_rejected(run_cli, path, *arguments):
    content = Path(path).read_bytes()
    assert "would be lost" in run_cli(*arguments, exit_code=2).stderr
    assert Path(path).read_bytes() == content


def test_predict_protects_run_files_and_training_data(run_cli, run_directory):
    other_run = shutil.copytree(run_directory, Path("other"))
    for path in [*run_directory.glob("[!.]*"), other_run / "metrics.csv", "data/train.csv"]:
        assert_output_is_rejected(run_cli, path, "predict", "a film", "--output", path)


def test_predict_protects_standalone_checkpoint_and_its_data(run_cli, run_directory):
    shutil.copy(run_directory / "best.safetensors", "model")
    for path in ("model", "data/train.csv"):
        arguments = ("predict", "--checkpoint", "model", "a film", "--output", path)
        assert_output_is_rejected(run_cli, path, *arguments)


def test_predict_protects_files_in_input_directory(run_cli, run_directory):
    path = write_file("inputs/nested/a.txt", "a film")
    assert_output_is_rejected(run_cli, path, "predict", "./inputs/", "--output", path)


def test_predict_replaces_its_earlier_output_in_run_directory(run_cli, run_directory):
    path = write_file(run_directory / "predictions.csv", "old")
    run_cli("predict", "a film", "--output", path)
    assert "Probability" in path.read_text()


def test_eval_and_probe_protect_their_inputs(run_cli, run_directory):
    path = write_file("images/7/a.png", "an image")
    assert_output_is_rejected(run_cli, path, "eval", "--data", "images", "--plot", path)
    assert_output_is_rejected(run_cli, "data/train.csv", "probe", "--html", "data/train.csv")


def test_export_protects_its_checkpoint(run_cli, run_directory):
    path = shutil.copy(run_directory / "best.safetensors", "model.onnx")
    assert_output_is_rejected(run_cli, path, "export", "--checkpoint", path, "--output", path)


def test_compare_protects_run_files(run_cli, run_directory):
    path = run_directory / "run.json"
    assert_output_is_rejected(run_cli, path, "compare", "--html", path)


def test_probe_save_protects_its_input(get_trained_run):
    model = seqmnist.load(get_trained_run("frames")["run"], threads=1)
    np.savez("input.npz", x=np.ones((1, 5, model.preprocessor.feature_count)))
    with pytest.raises(seqmnist.InputError, match="would be lost"):
        model.probe(Path("input.npz")).save("input.npz")


def test_standard_input_is_protected(monkeypatch):
    path = write_file("input.txt", "a film")
    with path.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        with pytest.raises(seqmnist.InputError, match="standard input"):
            write_output(path, "new")


def test_redirected_standard_output_is_appended_to(monkeypatch):
    path = write_file("log.txt", "old ")
    with path.open("a") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        write_output(path, "new")
    assert path.read_text() == "old new"


def test_idx_labels_are_protected_with_their_images():
    images = write_file("train-images-idx3-ubyte", "images")
    with pytest.raises(seqmnist.InputError, match="would be lost"):
        write_output(write_file("train-labels-idx1-ubyte", "labels"), "new", [images])


@posix_only
def test_symlinks_do_not_hide_a_conflict():
    write_file("run/run.json", "{}")
    Path("to_run.csv").symlink_to(write_file("run/metrics.csv", "old"))
    Path("inputs").mkdir()
    Path("inputs/link.txt").symlink_to(write_file("target.txt", "old").absolute())
    for name in ("to_run.csv", "target.txt", "inputs/link.txt"):
        with pytest.raises(seqmnist.InputError, match="would be lost"):
            write_output(Path(name), "new", ["inputs"])


@posix_only
def test_output_is_written_through_symlink_and_keeps_its_mode():
    target = write_file("private/answers.csv", "old")
    target.chmod(0o600)
    link = Path("link.csv")
    link.symlink_to(target)
    write_output(link, "new")
    assert link.is_symlink()
    assert target.read_text() == "new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
