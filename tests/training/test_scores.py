"""Calibration, confidence intervals, and the scores of imbalanced or overlapping data."""

import json

import numpy as np
import pytest

import seqmnist
from seqmnist.config import Config
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.model.objectives.base import PerExampleResults
from seqmnist.model.objectives.calibration import compute_calibration_error, fit_temperature
from seqmnist.model.objectives.confidence_intervals import (
    compute_mean_interval,
    compute_proportion_interval,
)
from seqmnist.tasks import make_task
from tests.helpers import format_cli_flags, load_mnist_test, make_task_options, write_file

IMBALANCED_OPTIONS = {
    "task": "frames",
    "per_sequence": True,
    "hidden": 8,
    "layers": 1,
    "threads": 1,
}


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def make_imbalanced_data(count, shift, seed=0):
    """Return sequences of normal values. 3% are labeled "fault", and are raised by `shift`."""
    is_fault = np.arange(count) % 33 == 0
    noise = np.random.default_rng(seed).standard_normal((count, 6, 1))
    frames = noise + shift * is_fault[:, None, None]
    return frames.astype(np.float32), np.where(is_fault, "fault", "fine")


def test_mnist_probabilities_are_calibrated(mnist_run):
    assert mnist_run["test"]["calibration_error"] < 0.01
    records = load_mnist_test()
    predictions = seqmnist.load(mnist_run["run"], threads=1).predict(records.items[:3000])
    pairs = zip(predictions, records.labels[:3000], strict=True)
    accuracy = np.mean([prediction["label"] == label for prediction, label in pairs])
    mean_probability = np.mean([prediction["probability"] for prediction in predictions])
    assert mean_probability == pytest.approx(accuracy, abs=0.015)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 3.0])
def test_fit_recovers_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((20_000, 6)) * 2
    targets = (logits / temperature + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(log_softmax(logits), targets) == pytest.approx(temperature, rel=0.04)


@pytest.mark.parametrize(("count", "expected_probability"), [(10, 0.9), (28, 29 / 30)])
def test_few_correct_predictions_bound_calibrated_probability(count, expected_probability):
    log_probabilities = np.log(np.tile([0.9, 0.1], (count, 1)))
    temperature = fit_temperature(log_probabilities, np.zeros(count, int))
    probabilities = np.exp(log_softmax(log_probabilities / temperature))
    assert probabilities[0, 0] == pytest.approx(expected_probability, abs=1e-3)


def test_calibration_errors_of_opposite_sign_do_not_cancel():
    confidence = np.repeat([0.6, 0.9], 10)
    is_correct = np.array([1] * 9 + [0] + [1] * 6 + [0] * 4)
    assert compute_calibration_error(confidence, is_correct) == pytest.approx(0.3)


@pytest.mark.parametrize("group_count", [10, 40])
@pytest.mark.parametrize(("alpha", "beta"), [(2, 2), (9, 1), (0.9, 0.1), (300, 100)])
def test_grouped_proportion_interval_coverage(group_count, alpha, beta):
    """Each group has a random size, and an accuracy drawn from Beta(alpha, beta)."""
    rng = np.random.default_rng(0)
    true_accuracy = alpha / (alpha + beta)
    is_covered = []
    widths = []
    for _ in range(400):
        group_ids = np.repeat(np.arange(group_count), rng.integers(50, 150, group_count))
        is_correct = rng.random(len(group_ids)) < rng.beta(alpha, beta, group_count)[group_ids]
        low, high = compute_proportion_interval(is_correct, group_ids, np.ones(len(group_ids)))
        is_covered.append(low <= true_accuracy <= high)
        widths.append(high - low)
    assert np.mean(is_covered) >= 0.92
    assert np.mean(widths) < 1.5 / group_count**0.5


def test_grouped_mean_interval_coverage():
    rng = np.random.default_rng(0)
    group_ids = np.repeat(np.arange(30), 20)
    true_mse = 2
    is_covered = []
    for _ in range(400):
        errors = rng.standard_normal(30)[group_ids] + rng.standard_normal(len(group_ids))
        low, high = compute_mean_interval(errors**2, group_ids)
        is_covered.append(low <= true_mse <= high)
    assert 0.91 <= np.mean(is_covered) <= 0.99


@pytest.mark.parametrize("sentence_count", [15, 40])
@pytest.mark.parametrize(("alpha", "beta"), [(2, 8), (0.2, 5), (0.1, 20)])
def test_word_f1_interval_coverage(sentence_count, alpha, beta):
    """Each sentence has a random length, and a boundary error rate from Beta(alpha, beta)."""
    task = make_task(Config(task="segment"))
    rng = np.random.default_rng(0)

    def simulate_segmentation(count):
        """Return the arguments of `task.scorer.compute_interval` for `count` sentences."""
        sentences = [
            ["x" * word_length for word_length in rng.integers(1, 4, word_count)]
            for word_count in rng.integers(4, 30, count)
        ]
        records = Records("a", sentences)
        group_ids = np.repeat(np.arange(count), [len("".join(words)) for words in sentences])
        is_word_start = np.isin(list(task.target_encoder.get_target_labels(records)), ["B", "S"])
        is_error = rng.random(len(group_ids)) < rng.beta(alpha, beta, count)[group_ids]
        is_word_start ^= is_error & (np.diff(group_ids, prepend=-1) == 0)
        predicted_tags = np.where(is_word_start, 0, 1)  # B and M
        example_results = PerExampleResults(None, predicted_tags, None, None)
        return records, Preprocessor([], 0), example_results, group_ids

    records, preprocessor, example_results, group_ids = simulate_segmentation(4000)
    true_f1 = task.scorer.compute_scores(records, None, preprocessor, example_results)["f1"]
    low, high = task.scorer.compute_interval(records, preprocessor, example_results, group_ids)
    assert low < true_f1 < high
    assert high - low < 0.025

    intervals = [
        task.scorer.compute_interval(*simulate_segmentation(sentence_count)) for _ in range(200)
    ]
    lows, highs = np.array([interval for interval in intervals if interval]).T
    assert len(lows) > 190
    assert np.mean((lows <= true_f1) & (true_f1 <= highs)) >= 0.92
    assert np.mean(highs - lows) < 1.3 / sentence_count**0.5


def test_independent_examples_get_wilson_interval():
    interval = compute_proportion_interval(np.arange(100) < 90, np.arange(100), np.ones(100))
    assert interval == pytest.approx([0.8256, 0.9448], abs=1e-4)


@pytest.mark.parametrize("group_sizes", [[100] * 7, [1000] + [10] * 20])
def test_too_few_effective_groups_get_no_interval(group_sizes):
    group_ids = np.repeat(np.arange(len(group_sizes)), group_sizes)
    assert compute_proportion_interval(group_ids % 2, group_ids, np.ones(len(group_ids))) is None


@pytest.mark.parametrize(
    ("task", "metric_name", "file_name"),
    [("segment", "f1", "chinese.txt"), ("lm", "perplexity", "story.txt")],
)
def test_interval_contains_score(get_trained_run, data_directory, task, metric_name, file_name):
    model = seqmnist.load(get_trained_run(task, steps=8)["run"])
    scores = model.evaluate(data_directory / file_name).metrics
    score = scores[metric_name]
    low, high = scores[f"{metric_name}_interval"]
    assert 0.8 * score < low < score
    assert score < high < 1.25 * score


def test_imbalanced_data_is_weighted_by_default():
    options = IMBALANCED_OPTIONS | {
        "data": make_imbalanced_data(3000, shift=0.7),
        "test_data": make_imbalanced_data(3000, shift=0.7, seed=1),
        "steps": 300,
    }
    unweighted = seqmnist.train(class_weights="none", **options)
    assert unweighted.primary_metric == "accuracy"
    assert unweighted["test"]["baseline"] == pytest.approx(0.97, abs=0.001)
    assert unweighted["test"]["per_class"][0]["recall"] < 0.3

    weighted = seqmnist.train(**options)
    scores = weighted["test"]
    assert weighted.primary_metric == "balanced_accuracy"
    assert scores["baseline"] == 0.5
    recalls = np.array([row["recall"] for row in scores["per_class"]])
    precisions = np.array([row["precision"] for row in scores["per_class"]])
    assert recalls[0] > 0.6
    assert scores["balanced_accuracy"] == pytest.approx(recalls.mean())
    assert scores["macro_f1"] == pytest.approx(np.mean(2 / (1 / recalls + 1 / precisions)))


def test_eval_reports_constant_predictor(run_cli):
    data = make_imbalanced_data(1000, shift=0)
    scores = seqmnist.train(data=data, class_weights="none", steps=100, **IMBALANCED_OPTIONS)["val"]
    assert scores["accuracy"] == scores["baseline"]
    assert scores["baseline"] > 0.9
    stdout = run_cli("eval").stdout
    assert "no better than always predicting the most frequent class" in stdout
    assert "It predicts 'fine' for every input." in stdout


def test_training_overlap_is_counted_and_scored_separately(run_cli, data_directory):
    def write_rows(name, start, stop):
        rows = [
            f"{'ab'[index * index % 11 % 2]}\tword{index} again{index}\n"
            for index in range(start, stop)
        ]
        return write_file(name, "".join(rows))

    options = make_task_options("text", data_directory) | {
        "data": write_rows("train.tsv", 0, 200),
        "val_data": write_rows("val.tsv", 300, 400),
        "test_data": write_rows("t.tsv", 150, 300),
        "epochs": 8,
    }
    stdout = run_cli("train", *format_cli_flags(options)).stdout
    assert "50 of these are in the training or validation data" in stdout
    assert "of 100." in stdout

    test_scores = json.loads(run_cli("eval", "--json").stdout)
    unseen_scores = seqmnist.load().evaluate(write_rows("unseen.tsv", 200, 300)).metrics
    assert test_scores["trained_on"] == 50
    assert test_scores["without_trained_on"]["count"] == 100
    assert test_scores["without_trained_on"]["accuracy"] == unseen_scores["accuracy"]

    stdout = run_cli("eval", "--data", write_rows("seen.tsv", 0, 30)).stdout
    assert "All 30 of these are in the training or validation data" in stdout
