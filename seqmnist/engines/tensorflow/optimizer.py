"""The update rules of model/optimizer.py as TensorFlow operations."""

from collections.abc import Mapping
from typing import Any

from seqmnist.engines.base import Engine
from seqmnist.engines.tensorflow.interpreter import Tensors
from seqmnist.integrations.tensorflow.tf_import import tf
from seqmnist.model.optimizer import MOMENT_NAMES, apply_update, make_hyperparameters


class TensorFlowOptimizer:
    def __init__(self, engine: Engine, weights: Mapping[str, tf.Variable]) -> None:
        """`weights` are the trainable variables of `engine`."""
        self._engine = engine
        self._config = engine.config
        self._weights = weights
        self.moments = {
            f"{moment}/{name}": tf.Variable(tf.zeros(weight.shape))
            for name, weight in weights.items()
            for moment in MOMENT_NAMES[engine.config.optimizer]
        }

    def apply_gradients(
        self, gradients: dict[str, Any], step: tf.Tensor, learning_rate: tf.Tensor
    ) -> tf.Tensor:
        """Clip `gradients` and update the weights. Return the global norm before clipping."""
        # A tied embedding has a dense gradient, because the head reads all of its rows.
        head_weights = self._engine.architecture.head.weights
        sparse_gradients = {
            name: _sum_duplicate_rows(gradient)
            for name, gradient in gradients.items()
            if name.startswith("embedding/") and name not in head_weights
        }
        dense_gradients = {
            name: tf.convert_to_tensor(gradient)
            for name, gradient in gradients.items()
            if name not in sparse_gradients
        }
        sparse_values = [gradient.values for gradient in sparse_gradients.values()]
        norm = tf.linalg.global_norm([*dense_gradients.values(), *sparse_values])
        max_norm = self._config.clip
        scale = max_norm / tf.maximum(norm, max_norm) if max_norm else 1.0

        # XLA fuses each update into one pass. It needs static shapes, which sparse updates lack.
        @tf.function(jit_compile=True, autograph=False)
        def update_dense_weights(
            gradients: Tensors, scale: tf.Tensor, step: tf.Tensor, learning_rate: tf.Tensor
        ) -> None:
            for name, gradient in gradients.items():
                self._update_weight(name, gradient * scale, None, step, learning_rate)

        update_dense_weights(dense_gradients, scale, step, learning_rate)
        for name, gradient in sparse_gradients.items():
            values = gradient.values * scale
            self._update_weight(name, values, gradient.indices, step, learning_rate)
        return norm

    def _update_weight(
        self,
        name: str,
        gradient: tf.Tensor,
        row_indices: tf.Tensor | None,
        step: tf.Tensor,
        learning_rate: tf.Tensor,
    ) -> None:
        """Update the rows `row_indices` of the weight `name` and its moments; all rows if None."""

        def read_rows(variable: tf.Variable) -> tf.Tensor:
            return variable.value() if row_indices is None else tf.gather(variable, row_indices)

        def write_rows(variable: tf.Variable, value: tf.Tensor) -> None:
            if row_indices is None:
                variable.assign(value, read_value=False)
            else:
                variable.scatter_update(tf.IndexedSlices(value, row_indices))

        moment_variables = {
            moment: self.moments[f"{moment}/{name}"]
            for moment in MOMENT_NAMES[self._config.optimizer]
        }
        weight_learning_rate = learning_rate * self._engine.get_learning_rate_multiplier(name)
        hyperparameters = make_hyperparameters(self._config.beta2, step, weight_learning_rate)
        moments = {moment: read_rows(variable) for moment, variable in moment_variables.items()}
        weight = self._weights[name]
        new_weight, new_moments = apply_update(
            read_rows(weight),
            gradient,
            moments,
            hyperparameters,
            self._engine.get_weight_decay(name),
            tf.sqrt,
        )
        write_rows(weight, new_weight)
        for moment, variable in moment_variables.items():
            write_rows(variable, new_moments[moment])


def _sum_duplicate_rows(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    row_indices, segment_ids = tf.unique(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, segment_ids, tf.size(row_indices))
    return tf.IndexedSlices(values, row_indices)
