"""`predict` gives one prediction for each input, in input order, with the input's id."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd

import seqmnist
from tests.data.reader_helpers import write_csv


def run_predict(run_cli, run, *inputs):
    """Return the JSON predictions and the CSV table."""
    arguments = ["predict", "--checkpoint", run["run"], *inputs, "--output", "out.csv", "--json"]
    predictions = json.loads(run_cli(*arguments).stdout)
    return predictions, pd.read_csv("out.csv", dtype={"Id": str}, keep_default_na=False)


def test_text_predictions_keep_ids_and_include_probability(run_cli, get_trained_run):
    ids = ["0", "007", "x"]
    path = write_csv({"id": ids, "text": ["A fine film.", "A dull film.", "A warm film."]})
    predictions, table = run_predict(run_cli, get_trained_run("text"), path)
    assert table.Id.tolist() == ids
    assert [prediction["id"] for prediction in predictions] == ids
    assert table.Label.tolist() == ["good", "bad", "good"]
    probabilities = [prediction["probability"] for prediction in predictions]
    np.testing.assert_allclose(table.Probability, probabilities, rtol=1e-6)


def test_image_predictions_use_kaggle_format(run_cli, get_trained_run, data_directory):
    path = data_directory / "unlabelled.csv"
    predictions, table = run_predict(run_cli, get_trained_run("image"), path)
    assert list(table) == ["ImageId", "Label"]
    assert table.ImageId.tolist() == list(range(1, 21))
    assert table.Label.astype(str).tolist() == [prediction["label"] for prediction in predictions]


def test_tag_predictions_have_one_row_per_token(run_cli, get_trained_run):
    _, table = run_predict(run_cli, get_trained_run("tag"), "the river passes", "a garden")
    assert table.drop(columns="Probability").values.tolist() == [
        ["1", 1, "the", "DET"],
        ["1", 2, "river", "NOUN"],
        ["1", 3, "passes", "VERB"],
        ["2", 1, "a", "DET"],
        ["2", 2, "garden", "NOUN"],
    ]


def test_frames_are_read_in_time_order_and_written_in_file_order(
    run_cli, get_trained_run, data_directory
):
    run = get_trained_run("frames")
    frames = pd.read_csv(data_directory / "motion.csv").query("sequence in (4, 7)")
    frames = frames.drop(columns="label")
    frames["date"] = pd.date_range("2031-01-01", periods=len(frames)).astype(str)
    _, sorted_table = run_predict(run_cli, run, write_csv(frames))
    permutation = np.random.default_rng(0).permutation(len(frames))
    shuffled_frames = frames.iloc[permutation]
    predictions, table = run_predict(run_cli, run, write_csv(shuffled_frames))
    assert table.Id.tolist() == shuffled_frames.sequence.astype(str).tolist()
    assert table.Row.tolist() == shuffled_frames.date.tolist()
    expected_probabilities = sorted_table.Probability.iloc[permutation]
    np.testing.assert_allclose(table.Probability, expected_probabilities, rtol=1e-5)
    for prediction in predictions:
        assert prediction["labels"] == table.Label[table.Id == prediction["id"]].tolist()


def test_regression_column_has_target_name(run_cli, get_trained_run, data_directory):
    path = data_directory / "tank.csv"
    run = get_trained_run("frames", data=str(path), target_column="level", bidirectional=True)
    predictions, table = run_predict(run_cli, run, path)
    assert np.corrcoef(table.level, pd.read_csv(path).level)[0, 1] > 0.95
    np.testing.assert_allclose(table.level[:40], np.ravel(predictions[0]["values"]), rtol=1e-6)


def test_forecast_has_one_row_per_future_day(run_cli, data_directory):
    path = data_directory / "sales.csv"
    options = {"horizon": 3, "hidden": 8, "steps": 5, "threads": 1, "progress": False}
    run = seqmnist.train(task="forecast", data=path, **options)
    _, table = run_predict(run_cli, run, path)
    assert table.Time.tolist() == ["2024-12-31", "2025-01-01", "2025-01-02"]
    assert (table.sales_low < table.sales_high).all()
    assert table.sales.between(80, 200).all()


def test_text_model_reads_str_as_text_and_path_as_file(get_trained_run, data_directory):
    model = seqmnist.load(get_trained_run("text")["run"])
    path = data_directory / "reviews.csv"
    assert len(model.predict(str(path))) == 1
    assert len(model.predict(path)) == 300


def test_first_prediction_imports_no_module(get_trained_run):
    """A fork during an import would leave the child with a held module lock."""
    script = """
import sys
import numpy as np
import seqmnist
model = seqmnist.load(sys.argv[1])
images = np.zeros((2, 28, 28), np.uint8)
loaded_modules = set(sys.modules)
model.predict(images)
print(sorted(sys.modules.keys() - loaded_modules))
"""
    command = [sys.executable, "-c", script, get_trained_run("image")["run"]]
    assert subprocess.check_output(command, text=True).strip() == "[]"
