"""Most of these tests inspect the Matplotlib figure instead of the saved image."""

from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

import seqmnist
from seqmnist.evaluation import classification_plots, regression_plots
from seqmnist.experiments.compare import curves, heatmap
from tests.experiments.fake_runs import (
    HOSTILE_NAME,
    write_bimodal_groups,
    write_run,
    write_three_groups,
)


@pytest.fixture
def figures(monkeypatch):
    """Collects the figures that would be saved."""
    captured = []
    for module in (curves, heatmap, classification_plots, regression_plots):
        monkeypatch.setattr(module, "save_figure", lambda figure, *_: captured.append(figure))
    return captured


def get_line_values(axes, line_style):
    return [line.get_ydata() for line in axes.lines if line.get_linestyle() == line_style]


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_curves_show_each_group_mean_on_validation(run_cli, figures):
    write_three_groups()
    run_cli("compare", "--plot", "a.png")
    axes = figures[0].axes[0]
    expected = np.outer([99, 98.95, 95], [0.25, 0.5, 0.75, 1])
    assert np.allclose(get_line_values(axes, "-"), expected)
    assert not get_line_values(axes, "--")
    assert get_legend_labels(figures[0])[0] == "hidden=256 (n=3)"


def test_legend_shows_solved_seeds_for_bimodal_scores(run_cli, figures):
    write_bimodal_groups()
    run_cli("compare", "--plot", "a.png")
    assert get_legend_labels(figures[0])[:2] == ["cell=lstm (solved 3/3)", "cell=gru (solved 2/3)"]


def test_pivot_with_more_rows_than_colors_is_a_heatmap_of_test_scores(run_cli, figures):
    parity = {"task": "tag", "data": "parity:40", "baseline": 0.5}
    info = {"test_by_length": {"256": {"accuracy": 0.6, "baseline": 0.5}}}
    for index in range(15):
        write_run(f"parity{index}", 0.99, 0.9, info=info, hidden=index + 1, **parity)
    adding = {"task": "frames", "data": "adding:50", "metric": "custom_error", "fingerprint": "b"}
    write_run("adding", 0.2, 0.1, baseline=0.4, hidden=2, **adding)
    run_cli("compare", "--pivot", "hidden", "--plot", "a.png")
    axes_by_title = {axes.get_title(): axes for axes in figures[0].axes}

    axes = axes_by_title["parity:40"]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["T=40", "T=256"]
    assert [text.get_text() for text in axes.texts] == ["90.00", "60.00"] * 15 + ["50.00"] * 2
    np.testing.assert_allclose(axes.collections[0].get_array()[0], [0.8, 0.2])
    shades = axes_by_title["adding:50"].collections[0].get_array()
    assert shades.ravel().tolist() == [None, pytest.approx(0.75), *[None] * 13, 0]


def test_heatmap_orders_cells_by_state_size(figures):
    for cell, state_size in (("gla", 1000), ("gru", 10), ("lstm", 20)):
        write_run(cell, 0.9, cell=cell, info={"state_size": state_size})
    heatmap.plot_heatmap(seqmnist.compare(pivot="cell").pivot, Path("a.png"))
    labels = [label.get_text() for label in figures[0].axes[0].get_yticklabels()]
    assert labels == ["gru", "lstm", "gla", "baseline"]


def test_band_stays_within_the_range_of_the_seeds(run_cli, figures):
    write_bimodal_groups()
    run_cli("compare", "--plot", "a.png", "--where", "cell=gru")
    (band,) = figures[0].axes[0].collections
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(99.1)


def test_curve_does_not_join_sampled_and_full_validation_scores(run_cli, figures):
    header = "step,epoch,seconds,val_count,val_perplexity"
    sampled_rows = [f"{step},{step},{step},400,{560 - 10 * step}" for step in range(1, 7)]
    log_path = write_run("a", 725, task="lm", metric="perplexity").path / "metrics.csv"
    log_path.write_text("\n".join([header, *sampled_rows, "7,7,7,70000,725", ""]))
    assert "█▇▅▄▂▁" in run_cli("compare", "--plot", "a.png").stdout
    line, markers = figures[0].axes[0].lines
    assert list(line.get_ydata()) == [550, 540, 530, 520, 510, 500]
    assert list(markers.get_ydata()) == [725]
    assert markers.get_linestyle() == "None"


def test_loss_plot_shows_training_and_validation(run_cli, figures):
    write_run("a", 0.9)
    run_cli("compare", "--plot", "a.png", "--metric", "loss")
    axes = figures[0].axes[0]
    assert np.allclose(get_line_values(axes, "-"), [0.6, 0.7, 0.8, 0.9])
    assert np.allclose(get_line_values(axes, "--"), 1 / np.arange(1, 5))
    assert (
        "accuracy, loss"
        in run_cli("compare", "--plot", "a.png", "--metric", "x", exit_code=2).stderr
    )


@pytest.mark.parametrize(
    ("name", "signature"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_plot_format_follows_the_suffix(run_cli, name, signature):
    write_run(HOSTILE_NAME, 0.9)
    run_cli("compare", "--plot", name, "--x-axis", "seconds")
    assert Path(name).read_bytes().startswith(signature)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (HOSTILE_NAME, "=1+<img src=x onerror=alert(1)>|$x_$[red]\\input%\\x1b[2J"),
        ("$x_1$", "$x_1$"),  # valid mathtext
        ("_hidden", "_hidden"),  # Matplotlib omits such labels from automatic legends
    ],
)
def test_legend_shows_run_names_literally(run_cli, name, expected):
    write_run(name, 0.9)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # writes text elements, not outlines
        run_cli("compare", "--plot", "a.svg")
    elements = ElementTree.parse("a.svg").iterfind(".//{*}text")
    assert f"{expected} (n=1)" in [element.text for element in elements]


def test_confusion_matrix_plot_shows_the_evaluation_counts(run_cli, get_trained_run, figures):
    run = get_trained_run("text", steps=3)["run"]
    run_cli("eval", "--checkpoint", run, "--plot", "a.png", "--threads", 1)
    counts = seqmnist.load(run, threads=1).evaluate().confusion()
    expected = {tuple(index): counts[tuple(index)] for index in np.argwhere(counts)}
    actual = {text.get_position()[::-1]: int(text.get_text()) for text in figures[0].axes[0].texts}
    assert actual == expected


def test_regression_plot_shows_predictions_against_targets(run_cli, figures):
    run = seqmnist.train(data="adding:10", hidden=8, steps=30, threads=1, progress=False)["run"]
    run_cli("eval", "--checkpoint", run, "--plot", "a.png", "--threads", 1)
    evaluation = seqmnist.load(run, threads=1).evaluate()
    all_points = np.column_stack([evaluation.targets, evaluation.predicted]).tolist()
    plotted_points = figures[0].axes[0].collections[0].get_offsets().tolist()
    assert len(plotted_points) > 100
    assert set(map(tuple, plotted_points)) <= set(map(tuple, all_points))


def test_class_probability_curves_end_at_the_predicted_probability(
    run_cli, data_directory, get_trained_run, figures
):
    run = get_trained_run("image")["run"]
    run_cli(
        "predict",
        "--checkpoint",
        run,
        data_directory / "digits.csv",
        "--plot",
        "a.png",
        "--threads",
        1,
    )
    prediction = seqmnist.load(run, threads=1).predict(data_directory / "digits.csv")[0]
    final_probabilities = [line.get_ydata()[-1] for line in figures[0].axes[1].lines]
    assert max(final_probabilities) == pytest.approx(prediction["probability"], abs=1e-3)
