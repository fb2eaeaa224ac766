"""The Python API: in-memory data, results and notebook output."""

import json
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd

import seqmnist
from seqmnist.training.progress import NotebookDisplay
from tests.helpers import make_task_options

SMALL_MODEL_OPTIONS = {"task": "frames", "hidden": 8, "layers": 1, "threads": 1, "steps": 150}


def make_labeled_sequences(count, seed=0):
    """Return inputs [count, 5, 2], and labels [count] for the sign of the first feature's sum."""
    inputs = np.random.default_rng(seed).standard_normal((count, 5, 2))
    return inputs, np.where(inputs[:, :, 0].sum(axis=1) > 0, "up", "down")


def test_array_data_supports_train_compare_and_evaluate():
    test_data = make_labeled_sequences(100, seed=1)
    options = {"data": make_labeled_sequences(300), "test_data": test_data, "per_sequence": True}
    result = seqmnist.train(seed=0, **options, **SMALL_MODEL_OPTIONS)
    seqmnist.train(seed=1, **options, **SMALL_MODEL_OPTIONS)
    assert result["test"]["accuracy"] > 0.85
    assert [group["n"] for group in seqmnist.compare().groups] == [2]
    model = seqmnist.load(result["run"])
    assert model.evaluate().metrics == result["test"]
    assert model.evaluate(test_data).metrics == result["test"]


def test_dataframe_columns_are_matched_by_name(data_directory):
    csv_path = data_directory / "motion.csv"
    dataframe = pd.read_csv(csv_path)
    model = seqmnist.load(seqmnist.train(data=dataframe, **SMALL_MODEL_OPTIONS)["run"])
    reversed_dataframe = dataframe[dataframe.columns[::-1]]
    accuracy = model.evaluate(reversed_dataframe).metrics["accuracy"]
    assert accuracy == model.evaluate(csv_path).metrics["accuracy"]
    assert accuracy > 0.9


def test_training_result_is_serializable_and_has_a_history(get_trained_run):
    result = get_trained_run("text")
    assert json.loads(json.dumps(result)) == result
    assert pickle.loads(pickle.dumps(result)) == result
    assert result.history[-1]["step"] == result["steps"]
    assert result.history[-1]["train_loss"] < result.history[0]["train_loss"]


def test_reprs_are_short_and_html_reprs_escape_user_text(get_trained_run, data_directory):
    result = seqmnist.train(name="<b>", steps=40, **make_task_options("image", data_directory))
    model = seqmnist.load(result["run"])
    language_model = seqmnist.load(get_trained_run("lm")["run"])
    for value in (result, model, model.evaluate(), language_model.evaluate()):
        assert len(repr(value)) < 1000
        assert "<table>" in value._repr_html_()
    result_html = result._repr_html_()
    assert "&lt;b&gt;" in result_html
    assert f"{result['val']['accuracy']:.2%}" in result_html
    assert "<img" in result_html


def test_notebook_progress_updates_a_single_display(data_directory, monkeypatch, capsys):
    from IPython import display

    html_updates = []
    handle = SimpleNamespace(update=lambda bundle, raw: html_updates.append(bundle["text/html"]))
    monkeypatch.setattr(sys.modules["IPython"], "get_ipython", lambda: SimpleNamespace(kernel=1))
    monkeypatch.setattr(display, "display", lambda *args, **kwargs: handle)
    monkeypatch.setattr(NotebookDisplay, "refresh_seconds", 0)
    seqmnist.train(steps=9, **make_task_options("text", data_directory))
    for step in range(1, 10):
        assert any(f'value="{step}" max="9"' in html for html in html_updates)
    assert "<progress" not in html_updates[-1]
    assert "step      9" in html_updates[-1]
    assert not capsys.readouterr().err
