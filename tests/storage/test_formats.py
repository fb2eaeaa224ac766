"""Runs written by earlier releases, which every release must read. The fixtures never change."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import seqmnist
from seqmnist.config.presets import collect_settings
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.training.data_loading import read_checkpoint_splits
from seqmnist.training.plan import make_plan
from tests.helpers import EXAMPLE_FILES, REPOSITORY_ROOT

FORMAT_1 = Path(__file__).parent / "format-1"
LATER_FORMATS = [Path(__file__).parent / f"format-{version}" for version in (2, 3)]
STORED_RUNS = [
    pytest.param(directory, name, expected, id=f"{directory.name}-{name}")
    for directory in LATER_FORMATS
    for name, expected in json.loads((directory / "expected.json").read_text("utf-8")).items()
]
# The models in readings.zip whose data release 0.1 misread, and how.
FORMAT_1_MISREADS = {
    "frames-frames_seq_restarts.csv": "two subjects' recordings were joined",
    "frames-frames_sub": "the test file was trained on",
    "frames-frames_thousands.csv": "1,250 became 1.25",
    "frames-newest_first.csv": "time ran backwards",
    "image-pic_deep12": "12-bit pixels were scaled as 16-bit pixels",
    "image-pic_jfif": ".jfif files were skipped",
    "image-pixels_overshoot.csv": "one value of 1.002 made all images black",
    "lm-lm.csv": "the header and the labels became text",
    "lm-lm_sub": "the test file was trained on",
    "segment-big5.txt": "Big5 was decoded as GB18030",
    "segment-segment_sub": "the test file was trained on",
    "segment-word_slash_tag.txt": "the tags became part of the words",
    "tag-tag_numbered.conll": "the word numbers became the words",
    "tag-tag_sub": "the test file was trained on",
    "text-text_2sub": "the test file was trained on",
    "text-text_cp1252_apostrophe.csv": "Windows-1252 was decoded as GB18030",
    "text-text_sub": "the test file was trained on",
    "text-text_utf8_one_cp1252_line.csv": "UTF-8 was decoded as Windows-1252",
}


def is_close(actual, expected, tolerance):
    """Return whether `actual` contains `expected`. It may have additional keys."""
    if isinstance(expected, dict):
        return all(is_close(actual[key], value, tolerance) for key, value in expected.items())
    if isinstance(expected, list):
        return all(is_close(*pair, tolerance) for pair in zip(actual, expected, strict=True))
    if isinstance(expected, float):
        return actual == pytest.approx(expected, rel=tolerance, abs=1e-6)
    return actual == expected


@pytest.mark.parametrize("name", [*EXAMPLE_FILES, "gru", "rnn", "own-cell"])
def test_format_1_runs_open_and_resume(name, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT)
    monkeypatch.chdir(shutil.copytree(FORMAT_1, "copy"))
    expected = json.loads(Path("expected.json").read_text())[name]
    assert seqmnist.compare(name).groups[0]["status"] == "interrupted"
    load_options = {"cell": "examples.minimal_gated:MinimalGated"} if name == "own-cell" else {}
    if load_options:
        with pytest.raises(seqmnist.InputError, match="add --cell examples"):
            seqmnist.load(name)
    loss = seqmnist.load(f"{name}/last.safetensors", **load_options).evaluate().metrics["loss"]
    assert loss == pytest.approx(expected["stopped_loss"], rel=1e-4)
    result = seqmnist.resume(name, progress=False, **load_options)
    assert (result["steps"], result["precision"]) == (expected["steps"], "float32")
    assert result["val"]["loss"] == pytest.approx(expected["final_loss"], rel=1e-3)
    model = seqmnist.load(
        name, engine=result["engine"]
    )  # the checkpoint now stores its step functions
    assert model.evaluate().metrics == result["val"]
    assert result.history[-1]["gradient_norm"] > 0
    assert "gradient_norm" not in result.history[0]


def test_format_1_models_find_correctly_read_data():
    zipfile.ZipFile(FORMAT_1 / "readings.zip").extractall()
    expected = json.loads(Path("expected.json").read_text())
    assert len(expected) > 50
    for name in expected.keys() - FORMAT_1_MISREADS.keys():
        Checkpoint.load(Path(f"{name}.safetensors")).save(Path("again"))  # as a resume does
        checkpoint = Checkpoint.load(Path("again"))
        read_checkpoint_splits(
            checkpoint, list(checkpoint.fingerprints)
        )  # raises if a fingerprint differs
    for name in ("text-t_id.csv", "frames-f_cols", "image-digits"):
        for split, loss in expected[name].items():
            actual = seqmnist.load(f"{name}.safetensors").evaluate(split=split).metrics
            assert actual["loss"] == pytest.approx(loss, rel=1e-4)


def test_format_1_models_report_misread_data():
    zipfile.ZipFile(FORMAT_1 / "readings.zip").extractall()
    for name in FORMAT_1_MISREADS:
        checkpoint = Checkpoint.load(Path(f"{name}.safetensors"))
        with pytest.raises(seqmnist.InputError, match="misread it.*--init-from.*eval --data"):
            read_checkpoint_splits(checkpoint, list(checkpoint.fingerprints))


def test_format_1_model_of_misread_data_predicts_evaluates_and_fine_tunes():
    zipfile.ZipFile(FORMAT_1 / "readings.zip").extractall()
    checkpoint_path = "text-text_cp1252_apostrophe.csv.safetensors"
    data = "data/text_cp1252_apostrophe.csv"
    model = seqmnist.load(checkpoint_path)
    assert len(model.predict(Path(data))) == 20
    assert model.evaluate(data).metrics["count"] == 20
    result = seqmnist.train(init_from=checkpoint_path, data=data, steps=1, progress=False)
    assert result["status"] == "done"


@pytest.mark.parametrize("content", ["", "label,text\ngood,new\nbad,rows\n", "\0\0"])
def test_format_1_model_rejects_changed_data(content, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, "copy"))
    Path("data/reviews.csv").write_text(content)
    with pytest.raises(seqmnist.InputError, match="reviews.csv.* has changed"):
        seqmnist.resume("text")


def test_format_1_config_loads_outside_its_run():
    shutil.copytree(FORMAT_1 / "data", "data")
    config = make_plan(
        collect_settings({}, file=shutil.copy(FORMAT_1 / "text/config.toml", "."))
    ).config
    assert (config.task, config.steps) == ("text", 12)


@pytest.mark.parametrize(("directory", "name", "expected"), STORED_RUNS)
def test_stored_runs_score_predict_resume_and_compare(directory, name, expected, monkeypatch):
    """Only the cell that could not be compiled is importable."""
    monkeypatch.chdir(shutil.copytree(directory, "copy"))
    load_options = {"threads": 1}
    if name == "uncompiled":
        monkeypatch.syspath_prepend(Path.cwd())
        load_options["cell"] = "uncompiled:Sorted"
    finished = seqmnist.load(f"{name}.safetensors", **load_options)
    assert is_close(finished.evaluate().metrics, expected["scores"], 1e-4)
    inputs = Path(expected["file"]) if "file" in expected else expected.get("text")
    prediction = finished.predict(inputs or np.array(expected["array"]))[0]
    assert is_close(prediction, expected["prediction"], 1e-4)

    stopped = seqmnist.load(f"{name}/last.safetensors", **load_options).evaluate().metrics
    assert is_close(stopped["loss"], expected["stopped_loss"], 1e-4)
    assert seqmnist.compare(name).groups[0]["status"] == "interrupted"
    result = seqmnist.resume(name, progress=False, **load_options)
    assert is_close(result, expected["resumed"], 1e-3)
    assert seqmnist.compare(name).groups[0]["mean"] == result["val"][result.primary_metric]


@pytest.mark.parametrize("directory", LATER_FORMATS, ids=lambda directory: directory.name)
def test_stored_sweep_continues_without_retraining(directory):
    sweep_directory = shutil.copytree(directory / "sweep", Path("runs/sweep"))
    checkpoints = {path: path.read_bytes() for path in sweep_directory.rglob("*.safetensors")}
    options = {"data": "adding:4", "cell": "rnn", "hidden": 2, "steps": 12, "optimizer": "sgd"}
    options |= {"precision": "float32", "tune": {"lr": (0.01, 0.3)}, "trials": 4, "seeds": 1}
    comparison = seqmnist.sweep(name="sweep", progress=False, **options)
    assert checkpoints == {
        path: path.read_bytes() for path in sweep_directory.rglob("*.safetensors")
    }
    assert [group["n"] for group in comparison.groups] == [1]
    assert len(comparison.searches[0]["trials"]) == 4
