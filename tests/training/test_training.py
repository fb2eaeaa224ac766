"""Complete training runs: convergence, reproducibility, divergence and early stopping."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import seqmnist
from seqmnist.config.presets import PRESETS, collect_settings
from seqmnist.data.batching import group_by_length
from seqmnist.data.examples import Examples
from seqmnist.evaluation.evaluator import Evaluator
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.training.plan import make_plan
from tests.helpers import (
    EXAMPLE_FILES,
    format_cli_flags,
    load_mnist_test,
    make_task_options,
    read_metrics_log,
    read_weight_bytes,
    write_file,
)


def load_last_weights(result):
    return Checkpoint.load(Path(result["run"], "last.safetensors")).weights


def test_mnist_reaches_expected_accuracy_on_full_splits(mnist_run):
    assert mnist_run["steps"] == 2 * math.ceil(55_000 / 32)
    assert mnist_run["val"]["count"] == 5000
    assert mnist_run["test"]["count"] == 10_000
    assert mnist_run["test"]["accuracy"] > 0.975
    assert len(read_metrics_log(mnist_run["run"])) > 10


@pytest.mark.parametrize("task", ["text", "tag", "segment", "frames"])
def test_classification_task_converges(get_trained_run, task):
    scores = get_trained_run(task)["val"]
    assert scores["accuracy"] > 0.95
    assert scores["baseline"] < 0.95


def test_image_model_beats_baseline(get_trained_run):
    scores = get_trained_run("image")["val"]
    assert scores["accuracy"] > 3 * scores["baseline"]


def test_language_model_beats_baseline(get_trained_run):
    scores = get_trained_run("lm", steps=600)["val"]
    assert scores["perplexity"] < 0.7 * scores["baseline"]


@pytest.mark.parametrize("engine", ["keras", "cells"])
@pytest.mark.parametrize("task", ["text", "lm"])
def test_tensorflow_engine_matches_fused_engine(get_trained_run, task, engine):
    options = {
        "steps": 6,
        "hidden": (9, 12),
        "dense": 12,
        "optimizer": "sgd",
        "precision": "float32",
        "dropout": 0,  # engines draw different dropout masks
        "input_dropout": 0,
    }
    fused_result = get_trained_run(task, **options)
    actual_weights = load_last_weights(get_trained_run(task, engine=engine, **options))
    for name, expected in load_last_weights(fused_result).items():
        np.testing.assert_allclose(actual_weights[name], expected, atol=1e-5)
    evaluation = seqmnist.load(fused_result["run"], engine=engine).evaluate()
    assert evaluation.metrics["loss"] == pytest.approx(fused_result["val"]["loss"], rel=1e-5)


def test_seed_determines_weights(get_trained_run):
    default_run = get_trained_run("image", steps=20)["run"]
    same_seed_run = get_trained_run("image", steps=20, seed=0)["run"]
    other_seed_run = get_trained_run("image", steps=20, seed=1)["run"]
    assert same_seed_run != default_run
    assert read_weight_bytes(same_seed_run) == read_weight_bytes(default_run)
    assert read_weight_bytes(other_seed_run) != read_weight_bytes(default_run)


@pytest.mark.parametrize("task", EXAMPLE_FILES)
def test_stored_config_reproduces_run(get_trained_run, task):
    original_run = get_trained_run(task)["run"]
    repeated = seqmnist.train(config=Path(original_run) / "config.toml", progress=False)
    assert read_weight_bytes(repeated["run"]) == read_weight_bytes(original_run)


@pytest.mark.parametrize("seed", [0, 1])
def test_stored_permutation_is_independent_of_seed(get_trained_run, seed):
    result = get_trained_run("image", sequence="permuted", steps=1, seed=seed)
    actual = seqmnist.load(result["run"]).preprocessor.transforms[0].order
    assert actual == np.random.RandomState(92916).permutation(784).tolist()


def test_diverged_run_fails_early_and_is_never_selected(run_cli, data_directory):
    flags = format_cli_flags(
        {"preset": "tutorial", "hidden": 32, "data": data_directory / "digits.csv", "threads": 1}
    )
    result = run_cli("train", *flags, "--lr", "1e3", "--name", "bad", exit_code=1)
    assert "--lr is 1000; did you mean 0.001?" in result.stderr
    info = json.loads(Path("runs/bad/run.json").read_text())
    assert info["status"] == "failed"
    assert info["steps"] < 10
    assert seqmnist.load("runs/bad/last.safetensors").evaluate().metrics["loss"] < 5
    assert "diverged" in run_cli("eval", "--checkpoint", exit_code=2).stderr
    assert "diverged" in run_cli("eval", "--checkpoint", "runs/bad", exit_code=2).stderr

    run_cli("train", *flags, "--steps", 2, "--name", "good")
    run_cli("train", *flags, "--lr", "1e3", "--name", "newer", exit_code=1)
    assert "runs/good" in run_cli("eval", "--checkpoint").stderr.replace("\\", "/")


@pytest.mark.parametrize("task", EXAMPLE_FILES)
def test_scores_are_independent_of_batch_size(get_trained_run, task):
    result = get_trained_run(task)
    model = seqmnist.load(result["run"])
    expected = model.evaluate().metrics
    assert expected == result["val"]
    assert model.evaluate().metrics == expected
    for batch_size in (1, 7, 1000):
        actual = model.evaluate(batch_size=batch_size).metrics
        assert actual["accuracy"] == expected["accuracy"]
        assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_is_applied_and_lowers_loss(data_directory, preset):
    """Trains at a small width. benchmarks/ measures the scores of the full presets."""
    preset_settings = collect_settings({}, preset)
    task = preset_settings.get("task", "image")
    plan = make_plan(collect_settings({"data": data_directory / EXAMPLE_FILES[task]}, preset))
    resolved_settings = plan.config.to_settings()
    assert {name: resolved_settings[name] for name in preset_settings} == preset_settings

    options = make_task_options(task, data_directory)
    options |= {"train_size": 8, "batch_size": 8, "steps": 60}
    history = seqmnist.train(preset=preset, progress=False, **options).history
    assert np.mean([row["train_loss"] for row in history[-3:]]) < history[0]["train_loss"]


def test_early_stopping_keeps_best_model(data_directory):
    rows = [f"{'ab'[index * index % 7 % 2]}\tword{index} w{index % 9}\n" for index in range(200)]
    options = make_task_options("text", data_directory)
    options |= {"data": write_file("a.tsv", "".join(rows)), "steps": 10**9}
    result = seqmnist.train(patience=3, eval_every=1, warmup=0, **options)
    history = result.history
    best_row = max(history, key=lambda row: (row["val_accuracy"], -row["val_loss"]))
    assert result["status"] == "done"
    assert len(history) < 50
    assert history.index(best_row) == len(history) - 4
    assert result["val"]["accuracy"] == best_row["val_accuracy"]


def test_logged_gradient_norm_matches_sgd_update(get_trained_run):
    options = {"steps": 1, "optimizer": "sgd", "clip": 0}
    learning_rate = 0.5
    initial_weights = load_last_weights(get_trained_run("image", lr=1e-9, **options))
    result = get_trained_run("image", lr=learning_rate, **options)
    updates = [value - initial_weights[name] for name, value in load_last_weights(result).items()]
    update_norm = math.sqrt(sum(np.square(update).sum() for update in updates))
    expected = update_norm / learning_rate
    assert result.history[0]["gradient_norm"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("task", ["text", "lm"])
def test_finalization_reuses_validation_outputs(data_directory, task, monkeypatch):
    compute_outputs = Evaluator.compute_outputs
    call_count = 0

    def count_calls(*arguments):
        nonlocal call_count
        call_count += 1
        return compute_outputs(*arguments)

    monkeypatch.setattr(Evaluator, "compute_outputs", count_calls)
    result = seqmnist.train(steps=5, **make_task_options(task, data_directory))
    assert call_count == len(result.history)


def test_vocabulary_is_fitted_to_training_split_only():
    rows = [f"{'ab'[index % 2]}\tword{index} shared\n" for index in range(50)]
    plan = make_plan(collect_settings({"task": "text", "data": write_file("a.tsv", "".join(rows))}))
    validation_words = {text.split()[0] for text in plan.splits["val"].records.items}
    assert validation_words.isdisjoint(plan.preprocessor.vocabularies["token"])


def test_normalization_is_fitted_to_training_split_only():
    plan = make_plan({})
    pixels = plan.splits["train"].records.items
    normalization = plan.preprocessor.transforms[-1]
    assert normalization.mean[0] == pytest.approx(pixels.mean(), rel=1e-9)
    assert normalization.std[0] == pytest.approx(pixels[:20_000].std(), rel=0.01)


@pytest.mark.parametrize("sequence", ["rows", "columns", "permuted"])
def test_augmentation_applies_only_in_training_and_scales_with_strength(data_directory, sequence):
    def preprocess_inputs(strength, step):
        """`step` is None for evaluation."""
        options = make_task_options("image", data_directory)
        plan = make_plan(collect_settings(options | {"sequence": sequence, "augment": strength}))
        batch = plan.splits["train"].examples.make_batch(np.arange(8))
        return plan.task.preprocess_batch(batch, plan.preprocessor, step).inputs

    unaugmented = preprocess_inputs(strength=0, step=3)
    np.testing.assert_array_equal(preprocess_inputs(strength=1, step=None), unaugmented)
    np.testing.assert_allclose(preprocess_inputs(strength=1e-5, step=3), unaugmented, atol=1e-2)
    difference = preprocess_inputs(strength=1, step=3) - preprocess_inputs(strength=1, step=4)
    assert np.abs(difference).mean() > 0.1


@pytest.mark.parametrize("sequence", ["rows", "pixels"])
def test_shared_zero_prefix_does_not_change_predictions(get_trained_run, sequence):
    model = seqmnist.load(get_trained_run("image", sequence=sequence, steps=2)["run"])
    images = np.concatenate([load_mnist_test().items[:99], np.zeros((1, 28, 28, 1), np.uint8)])
    examples = model.task.encode(model.read_inputs(images), model.preprocessor)
    batched = model.evaluator.predict(examples, batch_size=40)
    unbatched = model.evaluator.predict(examples, batch_size=1)
    np.testing.assert_allclose(batched, unbatched, atol=1e-6)


def test_evaluation_batches_are_bounded_by_step_count():
    examples = Examples(np.zeros((0, 1)), np.array([784] * 500 + [90_000]), np.zeros(501), False)
    batches = list(group_by_length(examples, 10**6, 80_000, tie_breaker=np.zeros(501)))
    assert [len(batch) for batch in batches] == [1, 102, 102, 102, 102, 92]
