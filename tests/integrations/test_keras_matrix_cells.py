from unittest import mock

import numpy as np
import pytest

from seqmnist.compiler.ir import make_input, topological_sort
from seqmnist.compiler.step import Weight, make_state_input
from seqmnist.integrations.keras import KerasCell
from seqmnist.integrations.keras.graph_capture import CapturedGraph
from seqmnist.integrations.keras.step_import import import_modes
from seqmnist.integrations.tensorflow.tf_import import tf
from seqmnist.layers import RNN
from tests.integrations import keras_matrix_cells as cells
from tests.integrations.keras_matrix_cells import keras

MATRIX_CELLS = [cells.EinsumDeltaNet, cells.MatmulMLSTM, cells.BroadcastMamba]


def list_operations(factory, units, **options):
    """Import one step without verification, and return the sorted names of its operations."""
    cell = KerasCell(factory, options).build(3, units)
    weights = {str(index): Weight(tuple(weight.shape)) for index, weight in enumerate(cell.weights)}
    inputs = [make_input("x", 3)]
    inputs += [make_state_input(str(index), width) for index, width in enumerate(cell.state_widths)]
    (graph,) = import_modes([CapturedGraph(cell, training=False)], inputs, weights, units)
    values = topological_sort(graph.results)
    return sorted(value.operation for value in values if value.operation != "constant")


@pytest.mark.parametrize("factory", MATRIX_CELLS)
def test_layer_matches_keras_outputs_states_and_gradients(factory):
    keras.utils.set_random_seed(0)
    cell = factory(30, heads=3)
    rng = np.random.default_rng(0)
    x = tf.constant(rng.standard_normal((2, 5, 3)), tf.float32)

    def run_layer(layer_class):
        layer = layer_class(cell, return_sequences=True, return_state=True)
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = list(layer(x, training=True))
            loss = sum(tf.reduce_sum(tf.sin(result)) for result in results)
        return results + tape.gradient(loss, [x, *cell.weights])

    expected_tensors = run_layer(keras.layers.RNN)
    with mock.patch.object(keras.layers.RNN, "inner_loop", None):  # so the kernel must run
        actual_tensors = run_layer(RNN)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        np.testing.assert_allclose(actual, expected, 0, 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("factory", MATRIX_CELLS)
def test_operations_do_not_depend_on_heads_or_head_size(factory):
    operations = list_operations(factory, 30, heads=3)
    assert "reduce" in operations
    assert list_operations(factory, 512, heads=8) == operations


def test_transposing_a_state_and_back_adds_no_operation():
    expected = list_operations(cells.LinearAttention, 30, heads=3)
    assert list_operations(cells.TransposedLinearAttention, 30, heads=3) == expected


def test_small_matrix_state_stays_unrolled_to_keep_its_digest():
    assert "expand" not in list_operations(cells.LinearAttention, 16, heads=1)
