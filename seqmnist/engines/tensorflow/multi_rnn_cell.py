"""The `cells` engine: TensorFlow 1's MultiRNNCell([DropoutWrapper(LSTMCell(H)), ...]).

Any other step replaces the LSTMCell, wrapped as an RNNCell.
"""

from collections.abc import Mapping
from typing import Any

from seqmnist.engines.tensorflow.engine import TensorFlowEngine
from seqmnist.engines.tensorflow.interpreter import BoundStep, States
from seqmnist.engines.tensorflow.stateless_random import StatelessRandom
from seqmnist.engines.tensorflow.tf_keras_import import legacy_cell_wrappers, legacy_cells
from seqmnist.integrations.tensorflow.tf_import import tf
from seqmnist.model.builtin_matching import match_builtin_layer


class CellsEngine(TensorFlowEngine):
    name = "cells"

    def run_layers(
        self,
        bound_steps: Mapping[str, BoundStep],
        initial_states: Mapping[str, States],
        inputs: tf.Tensor,
        lengths: tf.Tensor,
        rng: StatelessRandom,
    ) -> tuple[list[tf.Tensor], States]:
        keep_probability = 1.0 - self.config.dropout if rng.training else 1.0

        def build_multi_rnn_cell(*direction_names: str) -> tuple[Any, Any]:
            """Stack these directions, bottom first. Return the cell and its initial state."""
            cells = []
            states = []
            for name in direction_names:
                cell, state = _build_rnn_cell(bound_steps[name], initial_states[name])
                cells.append(_StatelessDropoutWrapper(cell, rng, keep_probability))
                states.append(state)
            time_steps = tf.zeros([tf.size(lengths), 1])
            stack = _TimeStepWrapper(legacy_cells.MultiRNNCell(cells), rng)
            return stack, (time_steps, tuple(states))

        if not self.config.bidirectional:
            cell, initial_state = build_multi_rnn_cell(*bound_steps)
            output, final_state = tf.compat.v1.nn.dynamic_rnn(cell, inputs, lengths, initial_state)
            return [output], _flatten_state(final_state)

        final_states = []
        for forward, backward in self.architecture.layers:
            forward_cell, forward_state = build_multi_rnn_cell(forward.name)
            backward_cell, backward_state = build_multi_rnn_cell(backward.name)
            outputs, layer_states = tf.compat.v1.nn.bidirectional_dynamic_rnn(
                forward_cell, backward_cell, inputs, lengths, forward_state, backward_state
            )
            inputs = tf.concat(outputs, axis=2)
            for state in layer_states:
                final_states += _flatten_state(state)
        return list(outputs), final_states


def _build_rnn_cell(bound_step: BoundStep, states: States) -> tuple[Any, Any]:
    """Return an RNNCell for `bound_step`, and `states` in the structure that the cell expects."""
    match = match_builtin_layer(bound_step.step)
    if match is None or match.layer_type != "LSTM":
        return _StepCell(bound_step), tuple(states)
    lstm = legacy_cells.LSTMCell(bound_step.step.output.width, forget_bias=0.0, dtype=tf.float32)
    lstm._kernel = _reorder_gates(bound_step.weights["kernel"])
    lstm._bias = _reorder_gates(bound_step.weights["bias"])
    lstm.built = True
    h, c = states
    return lstm, legacy_cells.LSTMStateTuple(h=h, c=c)


def _reorder_gates(weight: tf.Tensor) -> tf.Tensor:
    """Convert `weight` [..., 4 * H] to the gate order of TensorFlow's LSTMCell."""
    input_gate, forget_gate, candidate, output_gate = tf.split(weight, 4, axis=-1)
    return tf.concat([input_gate, candidate, forget_gate, output_gate], axis=-1)


def _flatten_state(wrapper_state: Any) -> States:
    """Convert a _TimeStepWrapper's state to a flat list, with each LSTM's h before its c."""
    _, layer_states = wrapper_state
    states: States = []
    for state in layer_states:
        states += [state.h, state.c] if isinstance(state, legacy_cells.LSTMStateTuple) else state
    return states


class _StepCell(legacy_cells.RNNCell):
    """Adapts a BoundStep to the RNNCell interface."""

    def __init__(self, bound_step: BoundStep) -> None:
        super().__init__(dtype=tf.float32)
        self._bound_step = bound_step

    @property
    def state_size(self) -> tuple[int, ...]:
        return tuple(state.width for state in self._bound_step.step.state_inputs.values())

    @property
    def output_size(self) -> int:
        return self._bound_step.step.output.width

    def call(self, inputs: tf.Tensor, state: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, Any]:
        output, *next_states = self._bound_step(inputs, state)
        return output, tuple(next_states)


class _StatelessDropoutWrapper(legacy_cell_wrappers.DropoutWrapper):
    """A DropoutWrapper that uses stateless dropout, so that a resumed run samples the same masks.

    The base class calls tf.nn.dropout, whose generator state cannot be saved or restored.
    """

    def __init__(self, cell: Any, rng: StatelessRandom, output_keep_prob: float) -> None:
        super().__init__(cell, output_keep_prob=output_keep_prob)
        self._rng = rng

    def _dropout(
        self, values: tf.Tensor, _salt_prefix: str, _recurrent_noise: None, keep_prob: float
    ) -> tf.Tensor:
        seed = self._rng.make_seed()
        return tf.nn.experimental.stateless_dropout(values, 1 - keep_prob, seed, "philox")


class _TimeStepWrapper(legacy_cells.RNNCell):
    """Counts time steps in an extra state: `rng` needs the index, and dynamic_rnn passes none."""

    def __init__(self, cell: Any, rng: StatelessRandom) -> None:
        super().__init__(dtype=tf.float32)
        self._cell = cell
        self._rng = rng

    @property
    def state_size(self) -> tuple[int, Any]:
        return 1, self._cell.state_size

    @property
    def output_size(self) -> int:
        return self._cell.output_size

    def call(self, inputs: tf.Tensor, state: tuple[tf.Tensor, Any]) -> tuple[tf.Tensor, Any]:
        time_steps, cell_state = state  # time_steps is [B, 1], and stops at each sequence's length
        with self._rng.use_time_step(tf.cast(tf.reduce_max(time_steps), tf.int32)):
            output, next_state = self._cell(inputs, cell_state)
        return output, (time_steps + 1, next_state)
