from unittest import mock

import numpy as np
import pytest

from examples.own_cell import LeakyGated
from seqmnist.integrations.tensorflow.tf_import import tf
from seqmnist.layers import RNN
from tests.engines.engine_fixtures import run_python
from tests.engines.keras_cells import Contract, UncompiledContract, keras, layers

MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0]], bool)


def sample_normal(*shape):
    return tf.constant(np.random.default_rng(shape).standard_normal(shape), tf.float32)


def assert_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(tf.convert_to_tensor(a), tf.convert_to_tensor(b), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("options", "mask", "training"),
    [
        ({"return_sequences": True}, MASK, True),
        (
            {"return_sequences": True, "go_backwards": True, "zero_output_for_mask": True},
            MASK,
            False,
        ),
        ({}, MASK, True),
        ({"go_backwards": True}, None, False),
    ],
)
def test_layer_matches_keras_outputs_and_gradients(options, mask, training):
    cell = layers.LSTMCell(6)
    x = sample_normal(4, 5, 3)
    states = [sample_normal(4, 6), 2 * sample_normal(4, 6)]
    call_options = {"mask": None if mask is None else tf.constant(mask), "training": training}

    def run_twice(layer_class):
        layer = layer_class(cell, return_state=True, **options)
        with tf.GradientTape() as tape:
            tape.watch([x, states])
            first, *intermediate_states = layer(x, initial_state=states, **call_options)
            results = [first, *layer(-x, initial_state=intermediate_states, **call_options)]
        output_gradients = [sample_normal(*result.shape) for result in results]
        return results + tape.gradient(results, [x, *states, *cell.weights], output_gradients)

    expected = run_twice(keras.layers.RNN)
    with mock.patch.object(keras.layers.RNN, "inner_loop", None):  # so the kernel must do it
        assert_close(run_twice(RNN), expected)


def test_bidirectional_model_fits_like_keras_and_can_be_saved():
    def build_model(layer_class):
        recurrent = layers.Bidirectional(layer_class(layers.GRUCell(5), return_sequences=True))
        embedding = layers.Embedding(9, 4, mask_zero=True)
        stack = [embedding, recurrent, layer_class(layers.LSTMCell(3)), layers.Dense(1)]
        model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
        model.compile("sgd", "mse", jit_compile="auto" if layer_class is RNN else False)
        return model

    actual, reference = build_model(RNN), build_model(keras.layers.RNN)
    actual.set_weights(reference.get_weights())
    tokens = np.random.default_rng(0).integers(1, 9, (3, 5)) * MASK[:3]
    for model in (actual, reference):
        model.fit(tokens, np.array([3.0, -2, 1]), epochs=3, shuffle=False, verbose=0)
    assert_close(actual.get_weights(), reference.get_weights())
    actual.save("m.keras")
    loaded = keras.saving.load_model("m.keras")
    assert isinstance(loaded.layers[2], RNN)
    assert_close([loaded(tokens)], [reference(tokens)])


def test_learned_initial_state_gets_its_gradient():
    cell = Contract(4)
    x = sample_normal(3, 5, 2)

    def compute_gradients(layer):
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return tape.gradient(y, [cell.initial_h, cell.gain])

    assert_close(compute_gradients(RNN(cell)), compute_gradients(keras.layers.RNN(cell)))


def test_dropout_is_resampled_per_call_and_only_in_training():
    layer = RNN(layers.LSTMCell(4, dropout=0.5))
    x = sample_normal(3, 5, 8)
    assert np.abs(layer(x, training=True) - layer(x, training=True)).max() > 1e-3
    assert_close([layer(x)], [keras.layers.RNN(layer.cell)(x)])


def test_unsupported_cell_falls_back_with_a_warning():
    cell = UncompiledContract(4)
    x = sample_normal(3, 5, 2)
    with pytest.warns(UserWarning, match="uses Atan"):
        assert_close([RNN(cell)(x)], [keras.layers.RNN(cell)(x)])


def test_layer_changes_no_process_settings():
    script = """
import gc, logging, os, keras, tensorflow as tf
def get_settings():
    threads = tf.config.threading
    return (
        {k: v for k, v in os.environ.items() if k.startswith(("TF_", "KERAS_"))},
        logging.getLogger("tensorflow").level, gc.get_freeze_count(),
        threads.get_intra_op_parallelism_threads(), threads.get_inter_op_parallelism_threads(),
        tf.config.experimental.tensor_float_32_execution_enabled(),
    )
before = get_settings()
import seqmnist
seqmnist.layers.RNN(keras.layers.SimpleRNNCell(2))(tf.ones((1, 2, 3)))
assert get_settings() == before
"""
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("cell", ["lstm", "lmu", LeakyGated(leak=0.5)], ids=str)
def test_seqmnist_cell_matches_the_keras_loop(cell):
    layer = RNN(cell, 6, return_sequences=True, return_state=True)
    x = sample_normal(4, 5, 3)

    def run_layer(layer):
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = list(layer(x, mask=tf.constant(MASK), training=True))
        return results + tape.gradient(results, [x, *layer.trainable_weights])

    with mock.patch.object(keras.layers.RNN, "inner_loop", None):
        actual = run_layer(layer)
    reference = keras.layers.RNN(layer.cell, return_sequences=True, return_state=True)
    assert_close(actual, run_layer(reference))


def test_model_with_seqmnist_cells_trains_and_loads_without_their_code(monkeypatch):
    bidirectional = layers.Bidirectional(RNN(LeakyGated, units=5, return_sequences=True))
    indrnn = RNN("indrnn", units=4)
    model = keras.Sequential([keras.Input((7, 2)), bidirectional, indrnn, layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.03), "mse")
    x = sample_normal(32, 7, 2)
    losses = model.fit(x, x[:, 0, 0], epochs=60, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    forward, backward = bidirectional.forward_layer, bidirectional.backward_layer
    assert not np.array_equal(forward.weights[0], backward.weights[0])
    model.save("model.keras")
    monkeypatch.setattr("seqmnist.integrations.keras.step_cell._custom_cells", {})
    assert_close([keras.saving.load_model("model.keras")(x)], [model(x)])


def test_seqmnist_cell_constraints_apply_after_an_update():
    layer = RNN("indrnn", 4)
    layer(sample_normal(2, 7, 3))
    (weight,) = (weight for weight in layer.weights if weight.constraint)
    keras.optimizers.SGD(1.0).apply([tf.fill(weight.shape, -100.0)], [weight])
    assert 0.9 < np.max(weight) < 2


@pytest.mark.parametrize(
    ("arguments", "message"), [(["gru"], "units is None"), (["grue", 4], "unknown cell 'grue'")]
)
def test_invalid_seqmnist_cell_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        RNN(*arguments)
