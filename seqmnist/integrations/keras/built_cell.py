"""Calls a Keras cell as keras.layers.RNN does, with its states as a flat list of matrices."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from seqmnist.compiler.ir import EquationError
from seqmnist.integrations.tensorflow.keras_import import keras
from seqmnist.integrations.tensorflow.tf_import import tf


class BuiltCell:
    """A Keras cell whose weights all exist. Each state is flattened to [B, state width]."""

    def __init__(self, cell: Any, input_width: int) -> None:
        self.cell = cell
        self.input_width = input_width
        self._rnn_layer = keras.layers.RNN(cell)
        with warnings.catch_warnings():  # the call below builds the remaining sublayers
            warnings.filterwarnings("ignore", ".* it looks like it has unbuilt state")
            self._rnn_layer.build((None, None, input_width))

        batch_size = 2
        self._state_structure = self._rnn_layer.get_initial_state(batch_size)
        self._state_shapes = [
            tuple(state.shape[1:]) for state in tf.nest.flatten(self._state_structure)
        ]
        self.state_widths = [math.prod(shape) for shape in self._state_shapes]
        x = tf.zeros((batch_size, input_width))
        output, *_ = self(x, self.make_initial_states(batch_size), training=False)
        self.output_width = int(output.shape[1])
        self.reset_dropout_masks()

        self.weights = list(cell.weights)  # complete only after the first call
        trainable_ids = {id(weight) for weight in cell.trainable_weights}
        self.trainable_mask = [id(weight) in trainable_ids for weight in self.weights]
        if len(cell.losses) > len(self.compute_penalties()):
            raise EquationError("a cell cannot use add_loss or an activity regularizer")

    def make_initial_states(self, batch_size: Any) -> list[tf.Tensor]:
        return self._flatten_states(self._rnn_layer.get_initial_state(batch_size))

    def __call__(
        self, x: tf.Tensor, states: Sequence[tf.Tensor], training: bool
    ) -> list[tf.Tensor]:
        """Run one time step on `x` [B, I]. Return the output [B, H], then the next states."""
        shaped_states = [
            tf.reshape(state, [-1, *shape])
            for state, shape in zip(states, self._state_shapes, strict=True)
        ]
        nested_states = tf.nest.pack_sequence_as(self._state_structure, shaped_states)
        output, next_states = self.cell(x, nested_states, training=training)
        return [tf.convert_to_tensor(output), *self._flatten_states(next_states)]

    def reset_dropout_masks(self) -> None:
        """Clear the dropout masks that Keras's cells cache for the duration of a batch."""
        for layer in self.cell._flatten_layers():
            for method_name in ("reset_dropout_mask", "reset_recurrent_dropout_mask"):
                if hasattr(layer, method_name):
                    getattr(layer, method_name)()

    def compute_penalties(self) -> list[tf.Tensor]:
        """Return the regularization loss of each trainable weight that has a regularizer."""
        return [
            tf.convert_to_tensor(weight.regularizer(weight))
            for weight in self.cell.trainable_weights
            if weight.regularizer
        ]

    def apply_constraints(self) -> dict[str, tf.Tensor]:
        """Return the new value of each constrained trainable weight, keyed by its index."""
        return {
            str(index): weight.constraint(tf.convert_to_tensor(weight))
            for index, weight in enumerate(self.weights)
            if weight.constraint and self.trainable_mask[index]
        }

    def _flatten_states(self, nested_states: Any) -> list[tf.Tensor]:
        return [
            tf.reshape(state, [-1, width])
            for state, width in zip(tf.nest.flatten(nested_states), self.state_widths, strict=True)
        ]
