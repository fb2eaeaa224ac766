import numpy as np
import pytest

import seqmnist
from seqmnist.config.presets import collect_settings
from seqmnist.data.datasets import synthetic
from seqmnist.training.plan import make_plan

SMALL_MODEL_OPTIONS = {"layers": 1, "hidden": 16, "threads": 1}


def write_regression_data(per_sequence, column_count):
    """Write a.npz with `column_count` of two targets of very different scale: cumsum and input."""
    x = np.random.default_rng(0).normal(size=(200, 8, 1))
    y = np.concatenate([5000 + 300 * x.cumsum(axis=1), 0.01 * x], axis=2)[..., :column_count]
    y = y[:, -1] if per_sequence else y
    np.savez("a.npz", x=x, y=y)
    return x, y


@pytest.mark.parametrize("column_count", [1, 2])
@pytest.mark.parametrize("per_sequence", [False, True])
def test_regression_reports_metrics_in_target_units(per_sequence, column_count):
    x, y = write_regression_data(per_sequence, column_count)
    options = {"data": "a.npz", "per_sequence": per_sequence, "steps": 300}
    result = seqmnist.train(task="frames", **options, **SMALL_MODEL_OPTIONS)
    assert result["val"]["scaled_mse"] < 0.03
    model = seqmnist.load(result["run"])
    key = "value" if per_sequence and column_count == 1 else "values"
    errors = np.reshape([prediction[key] for prediction in model.predict(list(x))], y.shape) - y
    metrics = model.evaluate("a.npz").metrics
    assert metrics["mse"] == pytest.approx((errors**2).mean(), rel=1e-3)
    assert metrics["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    variance = y.reshape(-1, column_count).var(axis=0)
    assert metrics["scaled_mse"] == pytest.approx((errors**2 / variance).mean(), rel=0.1)
    assert metrics["baseline"] == pytest.approx(variance.mean(), rel=0.02)


def test_adding_marks_one_number_in_each_half():
    inputs, targets = synthetic.generate_adding_batch(np.random.default_rng(0), 5000, 9)
    numbers = inputs[..., 0]
    markers = inputs[..., 1]
    assert (markers[:, :4].sum(axis=1) == 1).all()
    assert (markers[:, 4:].sum(axis=1) == 1).all()
    np.testing.assert_allclose(targets[:, 0], (numbers * markers).sum(axis=1))
    assert targets.var() == pytest.approx(1 / 6, rel=0.05)


def test_copying_targets_are_ten_symbols_after_delay():
    inputs, targets = synthetic.generate_copying_batch(np.random.default_rng(0), 50, 5)
    for tokens, sequence_targets in zip(
        inputs.argmax(axis=2).tolist(), targets.tolist(), strict=True
    ):
        assert tokens[10:] == [0] * 4 + [9] + [0] * 10
        assert sequence_targets == [0] * 15 + tokens[:10]
    assert set(targets[:, -10:].ravel()) == set(range(1, 9))


@pytest.mark.parametrize("data", ["adding:12", "copying:12"])
def test_synthetic_training_batches_are_unique_and_evaluation_data_is_fixed(data):
    plan, other_plan = (
        make_plan(collect_settings({"data": data, "seed": seed})) for seed in (0, 1)
    )
    assert plan.fingerprints == other_plan.fingerprints
    sampler = plan.task.make_sampler(plan.splits["train"].examples)
    training_inputs = [x.tobytes() for step in range(300) for x in sampler[step].inputs]
    evaluation_inputs = [
        x.tobytes() for split in ("val", "test") for x in plan.splits[split].records.items
    ]
    assert len({*training_inputs, *evaluation_inputs}) == len(training_inputs) + len(
        evaluation_inputs
    )
    np.testing.assert_array_equal(sampler[7].inputs, sampler[7].inputs)


def test_adding_is_solved_and_baseline_is_target_variance():
    scores = seqmnist.train(data="adding:20", steps=500, **SMALL_MODEL_OPTIONS)["test"]
    assert scores["mse"] < 0.01
    assert scores["baseline"] == pytest.approx(1 / 6, rel=0.1)


def test_copying_scores_only_recalled_symbols():
    scores = seqmnist.train(data="copying:50", steps=30, **SMALL_MODEL_OPTIONS)["test"]
    assert scores["count"] == 10 * 1000
    assert scores["accuracy"] < 0.2
    assert scores["baseline"] == pytest.approx(1 / 8, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "adding:x"}, "an integer from 2 to 10,000"),
        ({"data": "copying:1000000"}, "an integer from 2 to 10,000"),
        ({"data": "adding:9", "task": "text"}, "is for --task frames"),
        ({"data": "copying:9", "patch": 2}, "every frame has its own"),
    ],
)
def test_invalid_synthetic_options_are_rejected(options, message):
    with pytest.raises(seqmnist.InputError, match=message):
        seqmnist.train(**options)
