"""The base class of the `keras` and `cells` engines. A training step is one TensorFlow graph."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from seqmnist.cells import Cell
from seqmnist.compiler.interpreter import evaluate_graph
from seqmnist.compiler.ir import make_input
from seqmnist.compiler.step import Arrays
from seqmnist.config import Config
from seqmnist.data.examples import Batch
from seqmnist.engines.base import Engine
from seqmnist.engines.tensorflow.interpreter import BoundStep, States, Tensors
from seqmnist.engines.tensorflow.optimizer import TensorFlowOptimizer
from seqmnist.engines.tensorflow.setup import configure_tensorflow
from seqmnist.engines.tensorflow.stateless_random import StatelessRandom
from seqmnist.integrations.tensorflow.operations import TENSORFLOW_OPERATIONS
from seqmnist.integrations.tensorflow.tf_import import tf
from seqmnist.model.architecture import Architecture, LayerDirection
from seqmnist.model.forward_pass import embed_tokens

type NumpyFunction = Callable[..., list[np.ndarray]]


class _ModelInputs(NamedTuple):
    inputs: tf.Tensor  # [B, T, I]
    lengths: tf.Tensor  # [B], each at least 1
    state: tf.Tensor  # [B, state_size]
    reset_state: tf.Tensor  # if true, the cells' initial states replace `state`


class _ModelOutputs(NamedTuple):
    head_outputs: tf.Tensor  # [N, outputs], one row per sequence or per unpadded time step
    final_state: tf.Tensor  # [B, state_size]
    bound_steps: dict[str, BoundStep]  # by direction name


def trace_function(function: Callable[..., Any], *specs: tf.TensorSpec) -> NumpyFunction:
    """Trace `function` once for `specs`. The result takes and returns NumPy arrays."""
    concrete_function = tf.function(function, autograph=False).get_concrete_function(*specs)

    def run_graph(*arrays: Any) -> list[np.ndarray]:
        tensors = [
            tf.constant(np.asarray(array, spec.dtype.as_numpy_dtype))
            for array, spec in zip(arrays, specs, strict=True)
        ]
        return [result.numpy() for result in concrete_function(*tensors)]

    return run_graph


class TensorFlowEngine(Engine):
    """Implements everything but the recurrent layers, which a subclass runs in `run_layers`."""

    def __init__(
        self, architecture: Architecture, config: Config, weights: Arrays, cell: Cell | None = None
    ) -> None:
        super().__init__(architecture, config, weights, cell)
        configure_tensorflow(config.threads)
        self.variables = {
            name: tf.Variable(weights[name], dtype=tf.float32) for name in architecture.weight_specs
        }
        objective = architecture.objective
        self._outputs_node = make_input("outputs", objective.output_width)
        self._target_node = make_input("target", objective.target_width)
        self._metric_nodes = objective.compute_training_metrics(
            self._outputs_node, self._target_node
        )

    @abstractmethod
    def run_layers(
        self,
        bound_steps: Mapping[str, BoundStep],
        initial_states: Mapping[str, States],
        inputs: tf.Tensor,
        lengths: tf.Tensor,
        rng: StatelessRandom,
    ) -> tuple[list[tf.Tensor], States]:
        """Run all recurrent layers on `inputs` [B, T, I].

        `bound_steps` and `initial_states` are keyed by direction name. Return the top layer's
        outputs, [B, T, H] for each direction, and the final states of all layers.
        """

    def bind_step(
        self,
        direction: LayerDirection,
        weights: Tensors,
        batch_size: tf.Tensor,
        rng: StatelessRandom,
    ) -> BoundStep:
        return BoundStep(direction.step, weights, batch_size, rng)

    def get_direction_weights(self, direction: LayerDirection) -> dict[str, tf.Tensor]:
        """Return one direction's weights, under the names that its step uses."""
        variables = direction.select_weights(self.variables)
        return {name: tf.convert_to_tensor(variable) for name, variable in variables.items()}

    def get_weights(self) -> dict[str, np.ndarray]:
        return {
            name: np.array(variable.numpy(), np.float32)
            for name, variable in self.variables.items()
        }

    def set_weights(self, weights: Arrays) -> None:
        for name, variable in self.variables.items():
            variable.assign(np.asarray(weights[name], variable.dtype.as_numpy_dtype))

    def get_optimizer_state(self) -> dict[str, np.ndarray]:
        return {name: np.array(moment.numpy()) for name, moment in self._optimizer.moments.items()}

    def set_optimizer_state(self, moments: Arrays) -> None:
        for name, moment in self._optimizer.moments.items():
            moment.assign(moments[name])

    def predict(
        self, inputs: np.ndarray, lengths: np.ndarray, state: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        model_inputs = self._make_model_inputs(inputs, lengths, state)
        predictions, final_state = self._predict_function(*model_inputs)
        return predictions, final_state

    def warm_up(self) -> None:
        _ = self._train_function

    def _update_weights(
        self, batch: Batch, state: np.ndarray | None, step: int, learning_rate: float
    ) -> tuple[dict[str, np.ndarray], float, np.ndarray]:
        model_inputs = self._make_model_inputs(batch.inputs, batch.lengths, state)
        *metrics, gradient_norm, final_state = self._train_function(
            *model_inputs, batch.targets, batch.loss_weights, step, learning_rate
        )
        named_metrics = dict(zip(self._metric_nodes, metrics, strict=True))
        return named_metrics, float(gradient_norm), final_state

    def _make_model_inputs(
        self, inputs: np.ndarray, lengths: np.ndarray, state: np.ndarray | None
    ) -> _ModelInputs:
        if state is None:
            unused_state = np.zeros((len(lengths), self.architecture.state_size))
            return _ModelInputs(inputs, lengths, unused_state, reset_state=True)
        return _ModelInputs(inputs, lengths, state, reset_state=False)

    def _make_input_specs(self) -> _ModelInputs:
        """Return the TensorSpec of each model input. B and T are dynamic."""
        if embedding_count := len(self.architecture.embedding_shapes):
            inputs = tf.TensorSpec((None, None, embedding_count), tf.int32)
        else:
            inputs = tf.TensorSpec(
                (None, None, self.architecture.input_dimensions.feature_count), tf.float32
            )
        return _ModelInputs(
            inputs,
            lengths=tf.TensorSpec((None,), tf.int32),
            state=tf.TensorSpec((None, self.architecture.state_size)),
            reset_state=tf.TensorSpec((), tf.bool),
        )

    def _get_trainable_variables(self) -> dict[str, tf.Variable]:
        return {name: self.variables[name] for name in self.architecture.trainable_weight_names}

    @functools.cached_property
    def _optimizer(self) -> TensorFlowOptimizer:
        return TensorFlowOptimizer(self, self._get_trainable_variables())

    @functools.cached_property
    def _predict_function(self) -> NumpyFunction:
        def predict_batch(*model_inputs: tf.Tensor) -> list[tf.Tensor]:
            rng = StatelessRandom(tf.constant([self.config.seed, 0], tf.int64), training=False)
            outputs = self._run_model(_ModelInputs(*model_inputs), rng)
            prediction_node = self.architecture.objective.compute_prediction(self._outputs_node)
            bindings = {self._outputs_node: outputs.head_outputs}
            (predictions,) = evaluate_graph([prediction_node], bindings, TENSORFLOW_OPERATIONS)
            return [predictions, outputs.final_state]

        return trace_function(predict_batch, *self._make_input_specs())

    @functools.cached_property
    def _train_function(self) -> NumpyFunction:
        optimizer = self._optimizer  # its variables cannot be created during tracing
        objective = self.architecture.objective
        loss_node = objective.compute_loss(self._outputs_node, self._target_node)
        nodes = [loss_node, *self._metric_nodes.values()]

        def train_batch(*tensors: tf.Tensor) -> list[tf.Tensor]:
            *model_inputs, targets, loss_weights, step, learning_rate = tensors
            seed = tf.stack([tf.constant(self.config.seed, tf.int64), step])
            rng = StatelessRandom(seed, training=True)
            with tf.GradientTape() as tape:
                outputs = self._run_model(_ModelInputs(*model_inputs), rng)
                bindings = {self._outputs_node: outputs.head_outputs, self._target_node: targets}
                columns = evaluate_graph(nodes, bindings, TENSORFLOW_OPERATIONS)  # each [N, 1]
                losses, *metrics = (column[:, 0] for column in columns)
                penalties = [bound.compute_penalty() for bound in outputs.bound_steps.values()]
                loss = tf.reduce_sum(loss_weights * losses) + tf.add_n(penalties)
            variables = self._get_trainable_variables()
            gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
            norm = optimizer.apply_gradients(gradients, tf.cast(step, tf.float32), learning_rate)
            self._apply_constraints(outputs.bound_steps)
            return [*metrics, norm, outputs.final_state]

        return trace_function(
            train_batch,
            *self._make_input_specs(),
            tf.TensorSpec((None, objective.target_width)),  # targets
            tf.TensorSpec((None,)),  # loss_weights
            tf.TensorSpec((), tf.int64),  # step
            tf.TensorSpec(()),  # learning_rate
        )

    def _run_model(self, model_inputs: _ModelInputs, rng: StatelessRandom) -> _ModelOutputs:
        """Run the embeddings, the recurrent layers and the head."""
        lengths = model_inputs.lengths
        x = self._embed_tokens(model_inputs.inputs)
        bound_steps = {}
        initial_states: dict[str, States] = {}
        offset = 0
        for direction in self.architecture.directions:
            name = direction.name
            weights = self.get_direction_weights(direction)
            bound_steps[name] = self.bind_step(direction, weights, tf.size(lengths), rng)
            initial_states[name] = []
            for default_state in bound_steps[name].make_initial_states():
                width = default_state.shape[1]
                carried_state = model_inputs.state[:, offset : offset + width]
                state = tf.where(model_inputs.reset_state, default_state, carried_state)
                initial_states[name].append(state)
                offset += width

        x = rng.apply_dropout(x, self.config.input_dropout)
        outputs, final_states = self.run_layers(bound_steps, initial_states, x, lengths, rng)
        features = self._select_head_inputs(outputs, lengths, step_count=tf.shape(x)[1])
        head = BoundStep(self.architecture.head, self.variables, tf.shape(features)[0], rng)
        # `final_states` is empty for a stateless cell.
        final_state = tf.concat(final_states, axis=1) if final_states else model_inputs.state
        return _ModelOutputs(head(features, [])[0], final_state, bound_steps)

    def _embed_tokens(self, inputs: tf.Tensor) -> tf.Tensor:
        """Concatenate the embeddings of each token feature. Float inputs are returned unchanged."""
        if not self.architecture.embedding_shapes:
            return inputs
        return embed_tokens(
            self.architecture,
            self.variables,
            lambda table, channel_index: tf.gather(table, inputs[..., channel_index]),
            lambda embeddings: tf.concat(embeddings, axis=2),
        )

    def _select_head_inputs(
        self, outputs: list[tf.Tensor], lengths: tf.Tensor, step_count: tf.Tensor
    ) -> tf.Tensor:
        """Return a row for each unpadded time step, or each direction's last output."""
        if self.architecture.per_step:
            indices = tf.where(tf.sequence_mask(lengths, step_count))
            return tf.gather_nd(tf.concat(outputs, axis=2), indices)
        forward_output, *backward_outputs = outputs
        last_outputs = [tf.gather(forward_output, lengths - 1, batch_dims=1)]
        last_outputs += [output[:, 0] for output in backward_outputs]
        return tf.concat(last_outputs, axis=1)

    def _apply_constraints(self, bound_steps: Mapping[str, BoundStep]) -> None:
        for direction in self.architecture.directions:
            weights = self.get_direction_weights(direction)
            constrained_weights = bound_steps[direction.name].apply_constraints(weights)
            for weight_name, value in constrained_weights.items():
                name = direction.get_stored_name(weight_name)
                if name in self.architecture.trainable_weight_names:
                    self.variables[name].assign(value)
