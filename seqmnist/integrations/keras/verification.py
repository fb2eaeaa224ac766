"""Converts a built Keras cell to a Step, and accepts it only if values and gradients match."""

from typing import Any

import numpy as np

from seqmnist.compiler.interpreter import evaluate_graph
from seqmnist.compiler.ir import make_input
from seqmnist.compiler.ops import broadcast_batch
from seqmnist.compiler.step import Step, Weight, make_state_input
from seqmnist.integrations.keras.built_cell import BuiltCell
from seqmnist.integrations.keras.fallback import make_placeholder_step
from seqmnist.integrations.keras.graph_capture import CapturedGraph
from seqmnist.integrations.keras.index_tensors import SAMPLE_BATCH_SIZE, UnsupportedOperationError
from seqmnist.integrations.keras.step_import import (
    ImportedGraph,
    assemble_step,
    import_modes,
    merge_modes,
)
from seqmnist.integrations.tensorflow.operations import TENSORFLOW_OPERATIONS
from seqmnist.integrations.tensorflow.tf_import import tf

_TOLERANCE = 2e-4  # relative to the largest magnitude in an array
_BATCH_SIZE = SAMPLE_BATCH_SIZE + 2  # a different size detects a dependence on the batch size


def trace_cell(built_cell: BuiltCell) -> Step:
    """Return the cell's verified Step, or a placeholder Step with `unsupported_operation` set."""
    inference = CapturedGraph(built_cell, training=False)
    training = CapturedGraph(built_cell, training=True)
    weights = {
        str(index): Weight(tuple(weight.shape), built_cell.trainable_mask[index])
        for index, weight in enumerate(built_cell.weights)
    }
    state_widths = {
        f"state{index}": width for index, width in enumerate(built_cell.state_widths, start=1)
    }
    try:
        with tf.device("CPU"):  # a GPU may round matmul operands by more than the tolerance
            return _import_verified_step(built_cell, weights, state_widths, inference, training)
    except UnsupportedOperationError as error:
        reason = str(error)
    except Exception as error:  # the cell ran during capture, so the importer is what failed
        first_line = str(error).partition("\n")[0]
        reason = f"something unforeseen ({first_line[:100]})"
    return make_placeholder_step(built_cell, weights, state_widths, training.function.graph, reason)


def _import_verified_step(
    built_cell: BuiltCell,
    weights: dict[str, Weight],
    state_widths: dict[str, int],
    captured_inference: CapturedGraph,
    captured_training: CapturedGraph,
) -> Step:
    if captured_inference.mutates_weights or captured_training.mutates_weights:
        raise UnsupportedOperationError(
            "a weight that changes while it runs, as in batch normalisation"
        )
    if any(weight.dtype != "float32" for weight in built_cell.weights):
        raise UnsupportedOperationError("a weight that is not float32")
    inputs = [make_input("x", built_cell.input_width)]
    inputs += [make_state_input(name, width) for name, width in state_widths.items()]
    inference, training = import_modes(
        [captured_inference, captured_training], inputs, weights, built_cell.output_width
    )
    results = merge_modes(inference, training)
    _verify_graph(inference, built_cell)
    _verify_graph(training, built_cell)
    return assemble_step(inference, results, weights, list(state_widths))


def _verify_graph(graph: ImportedGraph, built_cell: BuiltCell) -> None:
    """Compare `graph` with its captured function, on random inputs and perturbed weights."""
    rng = np.random.default_rng(0)
    input_arrays = [rng.standard_normal((_BATCH_SIZE, built_cell.input_width))]
    input_arrays += [rng.uniform(0.1, 1, (_BATCH_SIZE, width)) for width in built_cell.state_widths]
    weight_arrays = [
        _perturb_weight(np.array(weight.numpy()), rng) for weight in built_cell.weights
    ]
    inputs = [tf.constant(array, tf.float32) for array in input_arrays]
    weights = [tf.constant(array, tf.float32) for array in weight_arrays]
    previous_inputs = [tf.constant(array, tf.float32) for array in input_arrays]  # not watched
    sources = [*inputs, *weights]

    with tf.GradientTape(persistent=True) as tape:
        tape.watch(sources)
        reference = graph.captured.function(inputs, weights, previous_inputs)
        expected = [*reference.results, *reference.initial_states, *reference.penalties]
        expected += [reference.constraints[name] for name in graph.constraints]
        actual = _evaluate_outputs(graph, inputs, weights, reference.random_samples)
    if not _are_close(actual, expected):
        raise UnsupportedOperationError(
            "arithmetic whose translation gave other values than the cell"
        )

    differentiable_count = len(actual) - len(graph.constraints)
    actual = actual[:differentiable_count]
    expected = expected[:differentiable_count]
    cotangents = [rng.standard_normal(tensor.shape) for tensor in actual]
    actual_gradients = _compute_gradients(tape, actual, cotangents, sources)
    expected_gradients = _compute_gradients(tape, expected, cotangents, sources)
    if not _are_close(actual_gradients, expected_gradients):
        raise UnsupportedOperationError("a gradient of its own (tf.custom_gradient)")


def _evaluate_outputs(
    graph: ImportedGraph,
    inputs: list[tf.Tensor],
    weights: list[tf.Tensor],
    random_samples: dict[str, tf.Tensor],
) -> list[tf.Tensor]:
    """Interpret the results, initial states, penalties and constraints of `graph`, in order."""
    bindings = dict(zip(graph.inputs, inputs, strict=True))
    for value, weight in zip(graph.weights, weights, strict=True):
        bindings[value] = tf.reshape(weight, value.shape)
    for name, value in graph.random_values.items():
        bindings[value] = tf.reshape(tf.stop_gradient(random_samples[name]), [_BATCH_SIZE, -1])
    initial_states = [broadcast_batch(state, graph.inputs[0]) for state in graph.initial_states]
    outputs = [*graph.results, *initial_states, *graph.penalties, *graph.constraints.values()]
    return evaluate_graph(outputs, bindings, TENSORFLOW_OPERATIONS)


def _perturb_weight(weight: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move `weight` off zeros and ones, which hide errors. A non-negative weight stays so."""
    return weight * rng.uniform(0.8, 1, weight.shape) + rng.uniform(0, 0.02, weight.shape)


def _compute_gradients(
    tape: tf.GradientTape,
    outputs: list[tf.Tensor],
    cotangents: list[np.ndarray],
    sources: list[tf.Tensor],
) -> list[Any]:
    output_gradients = [
        tf.constant(cotangent, tf.float32, output.shape)
        for output, cotangent in zip(outputs, cotangents, strict=True)
    ]
    return tape.gradient(outputs, sources, output_gradients, unconnected_gradients="zero")


def _are_close(actual_tensors: list[Any], expected_tensors: list[Any]) -> bool:
    actual_arrays = [np.ravel(tf.convert_to_tensor(tensor)) for tensor in actual_tensors]
    expected_arrays = [np.ravel(tf.convert_to_tensor(tensor)) for tensor in expected_tensors]
    scales = [np.abs(array[np.isfinite(array)]).max(initial=0) for array in expected_arrays]
    # An array that is zero in exact arithmetic has rounding errors on the scale of the others.
    min_scale = 0.01 * max(scales)
    for actual, expected, scale in zip(actual_arrays, expected_arrays, scales, strict=True):
        if actual.shape != expected.shape:
            return False
        tolerance = _TOLERANCE * max(scale, min_scale)
        if not np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
            return False
    return True
