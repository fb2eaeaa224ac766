import numpy as np
import pytest

from seqmnist.engines.tensorflow.engine import trace_function
from seqmnist.engines.tensorflow.stateless_random import StatelessRandom
from seqmnist.integrations.tensorflow.tf_import import tf
from tests.engines.engine_fixtures import (
    assert_arrays_close,
    make_batch,
    make_small_engine,
    record_training,
)

# SGD's weight updates expose each gradient directly. With Adam, the first moment does.
SGD = {"optimizer": "sgd"}
TOKENS = {"tokens": True, "embedding": 6}
MODELS = {
    "stacked-lstm": {"hidden": (17, 5), "weight_decay": 0.5, "clip": 0.1} | SGD,
    "tagger": {"bidirectional": True, "per_step": True, "dense": 4} | TOKENS,
    "language-model": {"per_step": True, "tie_embeddings": True, "layers": 1} | TOKENS | SGD,
    "gru": {"cell": "gru", "layers": 1, "bidirectional": True, "recurrent_lr": 0.02} | SGD,
    "wrappers": {"cell": "indrnn", "residual": True, "norm": True, "pool": "max"} | SGD,
    "matrix-state": {"cell": "mamba2", "layers": 1, "bidirectional": True} | SGD,
}


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_engines_match_multi_rnn_cell(options):
    learning_rate = 0.5 if "optimizer" in options else 1e-4
    expected = record_training(make_small_engine("cells", **options), learning_rate)
    for engine_name in ("fused", "keras"):
        actual = record_training(make_small_engine(engine_name, **options), learning_rate)
        assert_arrays_close(actual, expected)


@pytest.mark.parametrize("engine_name", ["fused", "keras", "cells"])
def test_dropout_depends_on_step_and_affects_neither_state_nor_predictions(engine_name):
    engine = make_small_engine(engine_name, layers=1, dropout=0.5, **SGD)
    batch = make_batch(engine)
    predictions, final_state = engine.predict(batch.inputs, batch.lengths)
    first_result = engine.train_step(batch, None, 0, 0.0)
    second_result = engine.train_step(batch, None, 1, 0.0)
    assert abs(first_result.metric_sums["loss"] - second_result.metric_sums["loss"]) > 1e-4
    np.testing.assert_allclose(second_result.final_state, final_state, atol=1e-6)
    np.testing.assert_array_equal(engine.predict(batch.inputs, batch.lengths)[0], predictions)
    assert engine.train_step(batch, None, 0, 0.0).metric_sums == first_result.metric_sums


def test_cells_engine_resumes_exactly_with_dropout():
    options = {"layers": 1, "dropout": 0.5, "input_dropout": 0.2}
    original = make_small_engine("cells", **options)
    batch = make_batch(original)
    original.train_step(batch, None, 0, 0.01)
    resumed = make_small_engine("cells", **options)
    resumed.set_weights(original.get_weights())
    resumed.set_optimizer_state(original.get_optimizer_state())
    for engine in (original, resumed):
        engine.train_step(batch, None, 1, 0.01)
    np.testing.assert_equal(resumed.get_weights(), original.get_weights())


def test_dropout_wrapper_samples_mask_per_time_step_and_direction():
    engine = make_small_engine("cells", layers=1, hidden=(50,), bidirectional=True, dropout=0.25)
    rng = StatelessRandom(tf.constant([0, 0], tf.int64), training=True)

    def compute_outputs(x):
        bound_steps = {}
        for direction in engine.architecture.directions:
            weights = engine.get_direction_weights(direction)
            bound_steps[direction.name] = engine.bind_step(direction, weights, 2, rng)
        states = {name: step.make_initial_states() for name, step in bound_steps.items()}
        return engine.run_layers(bound_steps, states, x, tf.constant([1, 6]), rng)[0]

    outputs = trace_function(compute_outputs, tf.TensorSpec((2, 6, 3)))(np.ones((2, 6, 3)))
    drop_masks = np.concatenate([output[1] == 0 for output in outputs])  # [2 * T, H]
    assert len(np.unique(drop_masks, axis=0)) == 12
    assert drop_masks.mean() == pytest.approx(0.25, abs=0.06)
