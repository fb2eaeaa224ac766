"""The `keras` engine. The plain LSTM and GRU run as Keras's layers, which use cuDNN on a GPU."""

import warnings
from collections.abc import Mapping

from seqmnist.cells import Cell
from seqmnist.compiler.step import Arrays
from seqmnist.config import Config
from seqmnist.engines.tensorflow.engine import TensorFlowEngine
from seqmnist.engines.tensorflow.interpreter import BoundStep, States, Tensors, evaluate_invariants
from seqmnist.engines.tensorflow.stateless_random import StatelessRandom
from seqmnist.engines.tensorflow.uncompiled_step import UncompiledStep
from seqmnist.errors import InputError
from seqmnist.integrations.keras import KerasCell
from seqmnist.integrations.keras.built_cell import BuiltCell
from seqmnist.integrations.tensorflow.keras_import import check_keras_backend, keras
from seqmnist.integrations.tensorflow.tf_import import tf
from seqmnist.model.architecture import Architecture, LayerDirection
from seqmnist.model.builtin_matching import BuiltinLayer, match_builtin_layer
from seqmnist.model.forward_pass import run_layer_stack


class KerasEngine(TensorFlowEngine):
    name = "keras"

    def __init__(
        self, architecture: Architecture, config: Config, weights: Arrays, cell: Cell | None = None
    ) -> None:
        super().__init__(architecture, config, weights, cell)
        check_keras_backend()
        self._builtin_layers = {
            direction.name: _StatelessKerasLayer(match)
            for direction in architecture.directions
            if (match := match_builtin_layer(direction.step))
        }
        self._uncompiled_cells: dict[str, BuiltCell] = {}
        for direction in architecture.directions:
            if direction.cell_step.unsupported_operation:
                self._build_uncompiled_cell(direction, cell)
        if self._uncompiled_cells:
            self.set_weights(weights)

    def _build_uncompiled_cell(self, direction: LayerDirection, cell: Cell | None) -> None:
        """Build the user's cell for `direction`, and put its variables in `self.variables`."""
        if not isinstance(cell, KerasCell):
            raise InputError(f"this model needs its cell's code: pass --cell {self.config.cell}.")
        built_cell = cell.build(
            direction.cell_step.inputs, self.config.layer_widths[direction.layer_index]
        )
        stored_shapes = [weight.shape for weight in direction.cell_step.weights.values()]
        cell_shapes = [tuple(weight.shape) for weight in built_cell.weights]
        if cell_shapes != stored_shapes:
            raise InputError(
                f"the stored weights do not match --cell {self.config.cell}: it expects the shapes "
                f"{cell_shapes}, got {stored_shapes}."
            )
        self._uncompiled_cells[direction.name] = built_cell
        for name, weight in zip(direction.cell_step.weights, built_cell.weights, strict=True):
            self.variables[direction.get_stored_name(name)] = weight.value

    def bind_step(
        self,
        direction: LayerDirection,
        weights: Tensors,
        batch_size: tf.Tensor,
        rng: StatelessRandom,
    ) -> BoundStep:
        if direction.name in self._uncompiled_cells:
            built_cell = self._uncompiled_cells[direction.name]
            return UncompiledStep(built_cell, direction, weights, batch_size, rng)
        return super().bind_step(direction, weights, batch_size, rng)

    def run_layers(
        self,
        bound_steps: Mapping[str, BoundStep],
        initial_states: Mapping[str, States],
        inputs: tf.Tensor,
        lengths: tf.Tensor,
        rng: StatelessRandom,
    ) -> tuple[list[tf.Tensor], States]:
        final_states: States = []

        def run_direction(direction: LayerDirection, x: tf.Tensor) -> tf.Tensor:
            name = direction.name
            scan = self._builtin_layers.get(name, BoundStep.scan_sequences)
            x = _reverse_if_backward(direction, x, lengths)
            output, *states = scan(bound_steps[name], x, lengths, initial_states[name])
            final_states.extend(states)
            output = _reverse_if_backward(direction, output, lengths)
            return rng.apply_dropout(output, self.config.dropout)

        stack = run_layer_stack(
            self.architecture, inputs, run_direction, lambda outputs: tf.concat(outputs, axis=2)
        )
        return stack.layer_results[-1], final_states


def _reverse_if_backward(
    direction: LayerDirection, values: tf.Tensor, lengths: tf.Tensor
) -> tf.Tensor:
    """Reverse only the first `lengths` time steps, so that the padding stays on the right."""
    return tf.reverse_sequence(values, lengths, seq_axis=1) if direction.is_backward else values


class _StatelessKerasLayer:
    """A keras.layers.LSTM or GRU with the signature of `BoundStep.scan_sequences`."""

    def __init__(self, match: BuiltinLayer) -> None:
        self._weight_nodes = [match.kernel, match.recurrent_kernel, match.bias]
        self._layer = getattr(keras.layers, match.layer_type)(
            units=match.recurrent_kernel.shape[0],
            kernel_initializer="zeros",
            recurrent_initializer="zeros",
            return_sequences=True,
            return_state=True,
            zero_output_for_mask=True,
        )
        self._layer.build((None, None, match.kernel.shape[0]))

    def __call__(
        self, bound_step: BoundStep, inputs: tf.Tensor, lengths: tf.Tensor, initial_states: States
    ) -> list[tf.Tensor]:
        layer = self._layer
        matrices = evaluate_invariants(self._weight_nodes, bound_step.step, bound_step.weights)
        weights = [
            tf.reshape(matrix, variable.shape)
            for matrix, variable in zip(matrices, layer.weights, strict=True)
        ]
        mask = tf.sequence_mask(lengths, tf.shape(inputs)[1])
        with warnings.catch_warnings():  # no later layer needs the mask
            warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask attached")
            results, _ = layer.stateless_call(
                weights,
                layer.non_trainable_variables,
                inputs,
                initial_state=initial_states,
                mask=mask,
            )
        return list(results)
