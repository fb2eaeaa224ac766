"""Captures one time step of a Keras cell as a TensorFlow graph."""

from typing import Any, NamedTuple

from seqmnist.compiler.capture_locals import call_and_capture_locals
from seqmnist.integrations.keras.built_cell import BuiltCell
from seqmnist.integrations.keras.graph_import import RANDOM_OPS
from seqmnist.integrations.tensorflow.keras_import import keras
from seqmnist.integrations.tensorflow.tf_import import tf


class CapturedOutputs(NamedTuple):
    results: list[tf.Tensor]  # the output, then the next states
    initial_states: list[tf.Tensor]
    penalties: list[tf.Tensor]
    constraints: dict[str, tf.Tensor]  # by weight name
    random_samples: dict[str, tf.Tensor]  # by op name


class CapturedGraph:
    """One time step in training or inference mode, as a concrete function.

    `function(inputs, weights, previous_inputs)` returns CapturedOutputs; `inputs` is x followed by
    the states. It calls the cell twice, first on `previous_inputs`. A random op of the first call
    that the second call reads is sampled once per sequence; all others are sampled per time step.
    """

    outputs: CapturedOutputs  # the symbolic tensors inside the graph
    first_call_ops: set[str]
    local_variables: dict[str, Any]  # of the cell's `call` method
    mutates_weights: bool

    def __init__(self, built_cell: BuiltCell, training: bool) -> None:
        self._built_cell = built_cell
        self._training = training
        input_widths = [built_cell.input_width, *built_cell.state_widths]
        input_specs = [tf.TensorSpec((None, width)) for width in input_widths]
        weight_specs = [tf.TensorSpec(weight.shape, weight.dtype) for weight in built_cell.weights]
        try:
            function = tf.function(self._call_cell_twice, autograph=False)
            self.function = function.get_concrete_function(input_specs, weight_specs, input_specs)
        finally:
            built_cell.reset_dropout_masks()

    def _call_cell_twice(
        self, inputs: list[tf.Tensor], weights: list[tf.Tensor], previous_inputs: list[tf.Tensor]
    ) -> CapturedOutputs:
        cell = self._built_cell
        graph = tf.compat.v1.get_default_graph()
        weight_mapping = list(zip(cell.weights, weights, strict=True))
        with keras.StatelessScope(weight_mapping, initialize_variables=False) as scope:
            original_weights = [scope.get_current_value(weight) for weight in cell.weights]
            initial_states = cell.make_initial_states(tf.shape(inputs[0])[0])
            penalties = cell.compute_penalties()
            constraints = cell.apply_constraints()
            cell(previous_inputs[0], previous_inputs[1:], self._training)
            self.first_call_ops = {op.name for op in graph.get_operations()}
            results, self.local_variables = call_and_capture_locals(
                type(cell.cell).call, lambda: cell(inputs[0], inputs[1:], self._training)
            )
            self.mutates_weights = any(
                scope.get_current_value(weight) is not original
                for weight, original in zip(cell.weights, original_weights, strict=True)
            )
        samples = {op.name: op.outputs[0] for op in graph.get_operations() if op.type in RANDOM_OPS}
        self.outputs = CapturedOutputs(results, initial_states, penalties, constraints, samples)
        return self.outputs
