"""--test-lengths in train, eval and sweep, and its columns and plot in compare."""

import csv
import io
import json

import pytest

import seqmnist
from seqmnist.experiments.compare.curves import build_panels, draw_curves
from tests.experiments.fake_runs import write_run

SMALL_RUN_FLAGS = ("--hidden", "4", "--steps", "2", "--threads", "1")


@pytest.mark.parametrize("problem", ["parity", "adding", "copying"])
def test_scores_at_each_length_equal_evaluation_on_data_of_that_length(problem, run_cli):
    def run_json(*arguments):
        return json.loads(run_cli(*arguments, "--json").stdout)

    result = run_json("train", f"--data={problem}:6", "--test-lengths=30,6", *SMALL_RUN_FLAGS)
    test_by_length = result["test_by_length"]
    assert list(test_by_length) == ["6", "30"]
    assert test_by_length["6"] == result["test"]
    assert test_by_length["30"] != result["test"]
    evaluation = ("eval", "--checkpoint", result["run"])
    assert test_by_length["30"] == run_json(*evaluation, f"--data={problem}:30")
    assert test_by_length == run_json(*evaluation, "--test-lengths=6,30")["test_by_length"]
    assert "\nT=30 " in run_cli(*evaluation, "--test-lengths=30").stdout
    assert list(seqmnist.compare("runs").groups[0]["test_by_length"]) == ["6", "30"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "parity:8", "test_lengths": "8,x"}, "lengths from 2 to 10,000"),
        ({"data": "parity:8", "test_lengths": [10_001]}, "lengths from 2 to 10,000"),
        ({"data": "mqar:16", "test_lengths": 8}, "at least 16 for mqar:16, not 8"),
    ],
)
def test_invalid_lengths_are_rejected_before_training(options, message):
    with pytest.raises(seqmnist.InputError, match=message):
        seqmnist.train(**options)


def test_lengths_are_rejected_for_data_that_is_not_generated(get_trained_run):
    model = seqmnist.load(get_trained_run("tag")["run"])
    with pytest.raises(seqmnist.InputError, match="only with generated data"):
        seqmnist.train(task="tag", data=model.config.data, test_lengths=8)


@pytest.fixture
def length_runs():
    """Write an LSTM that generalizes, and an RNN with only one seed tested at length 256."""
    accuracies = {
        ("lstm", 0): {"64": 0.98, "256": 0.96},
        ("lstm", 1): {"64": 0.96, "256": 0.90},
        ("rnn", 0): {"64": 0.70, "256": 0.52},
        ("rnn", 1): {"64": 0.60},
    }
    for (cell, seed), by_length in accuracies.items():
        scores = {key: {"accuracy": value, "baseline": 0.5} for key, value in by_length.items()}
        options = {"task": "tag", "data": "parity:40", "cell": cell, "seed": seed}
        info = {"test_by_length": scores}
        write_run(f"{cell}{seed}", 0.99, 1.0, info=info, test_lengths=list(by_length), **options)


@pytest.mark.usefixtures("length_runs")
@pytest.mark.parametrize("pivot", [None, "cell"])
def test_compare_has_column_per_length_in_every_format(pivot):
    comparison = seqmnist.compare("runs", pivot=pivot)
    for text in [*map(comparison.render, ("text", "md", "latex")), comparison._repr_html_()]:
        for expected in ("T=64", "T=256", "97.00", "93.00", "65.00", "52.00", "1 of 2 seeds"):
            assert expected in " ".join(text.split())
    rows = list(csv.DictReader(io.StringIO(comparison.render("csv"))))
    column = "parity:40: test_256_mean" if pivot else "test_256_mean"
    assert [float(row[column]) for row in rows] == pytest.approx([0.93, 0.52])
    expected = {"mean": 0.52, "std": None, "baseline": 0.5, "n": 1}
    assert comparison.groups[1]["test_by_length"]["256"] == expected


@pytest.mark.usefixtures("length_runs")
def test_plot_shows_accuracy_against_length_and_marks_training_length():
    panels = build_panels(seqmnist.compare("runs").rankings, None, None)
    with draw_curves(panels, "steps") as figure:
        mean_line, *_, training_length_line = figure.axes[1].lines
        assert list(mean_line.get_xdata()) == [40, 64, 256]
        assert list(mean_line.get_ydata()) == pytest.approx([100, 97, 93])
        assert list(training_length_line.get_xdata()) == [40, 40]
