"""Runs a Step on TensorFlow, for one time step or for a batch of sequences."""

from collections.abc import Mapping, Sequence
from typing import Any

from seqmnist.compiler.interpreter import evaluate_graph
from seqmnist.compiler.ir import Value, topological_sort
from seqmnist.compiler.step import Step
from seqmnist.engines.tensorflow.stateless_random import StatelessRandom
from seqmnist.integrations.tensorflow.operations import TENSORFLOW_OPERATIONS
from seqmnist.integrations.tensorflow.tf_import import tf

type Tensors = Mapping[str, tf.Tensor]
type States = list[tf.Tensor]  # each [B, state width]


def evaluate_invariants(values: Sequence[Value], step: Step, weights: Tensors) -> list[tf.Tensor]:
    """Evaluate `values`, which must depend only on constants and on the `weights` of `step`."""
    bindings = {
        value: tf.reshape(weights[name], value.shape) for name, value in step.weight_values.items()
    }
    return evaluate_graph(values, bindings, TENSORFLOW_OPERATIONS)


class BoundStep:
    """A Step bound to its weights for one batch. The constructor evaluates the loop invariants."""

    def __init__(
        self, step: Step, weights: Tensors, batch_size: tf.Tensor, rng: StatelessRandom
    ) -> None:
        self.step = step.specialize_mode(rng.training)
        self.weights = weights
        self.batch_size = batch_size
        self.rng = rng

        values = topological_sort(self.step.results, lambda value: value.is_batch_invariant)
        invariants = [value for value in values if value.is_batch_invariant]
        tensors = evaluate_invariants(invariants, step, weights)
        self._invariant_bindings = dict(zip(invariants, tensors, strict=True))
        self._per_step_random_values = []
        for value in values:
            if value.operation != "uniform":
                continue
            is_per_sequence = value.attributes[2]
            if is_per_sequence:
                self._invariant_bindings[value] = rng.sample_uniform([batch_size, value.width])
            else:
                self._per_step_random_values.append(value)

    def make_initial_states(self) -> States:
        initial_values = [state.initial for state in self.step.states.values()]
        rows = evaluate_invariants(initial_values, self.step, self.weights)
        return [tf.tile(row, [self.batch_size, 1]) for row in rows]

    def compute_penalty(self) -> tf.Tensor:
        """Return the scalar that the step adds to the loss."""
        if self.step.penalty is None:
            return tf.constant(0.0)
        (penalty,) = evaluate_invariants([self.step.penalty], self.step, self.weights)
        return penalty[0, 0]

    def apply_constraints(self, weights: Tensors) -> dict[str, tf.Tensor]:
        """Return the new value of each of `weights` that has a constraint."""
        constraints = self.step.constraints
        tensors = evaluate_invariants(list(constraints.values()), self.step, weights)
        return {
            name: tf.reshape(tensor, weights[name].shape)
            for name, tensor in zip(constraints, tensors, strict=True)
        }

    def __call__(self, x: tf.Tensor, states: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Run one time step on `x` [B, I]. Return the output [B, H], then the next states."""
        results = evaluate_graph(
            self.step.results, self.bind_inputs(x, states), TENSORFLOW_OPERATIONS
        )
        return [
            tf.ensure_shape(result, [None, value.width])
            for result, value in zip(results, self.step.results, strict=True)
        ]

    def bind_inputs(self, x: tf.Tensor, states: Sequence[tf.Tensor]) -> dict[Value, Any]:
        """Return the tensor of each leaf of the step's graph, for one time step."""
        bindings = {self.step.x: x}
        bindings.update(zip(self.step.state_inputs.values(), states, strict=True))
        for value in self._per_step_random_values:
            bindings[value] = self.rng.sample_uniform([self.batch_size, value.width])
        return self._invariant_bindings | bindings

    def scan_sequences(
        self, inputs: tf.Tensor, lengths: tf.Tensor, initial_states: States
    ) -> list[tf.Tensor]:
        """Run on `inputs` [B, T, I]. Return the outputs [B, T, H], then the final states."""
        step_count = tf.shape(inputs)[1]
        time_major_inputs = tf.transpose(inputs, [1, 0, 2])
        input_array = tf.TensorArray(tf.float32, step_count).unstack(time_major_inputs)
        mask = tf.transpose(tf.sequence_mask(lengths, step_count))[..., None]  # [T, B, 1]

        def run_time_step(time_step: tf.Tensor, outputs: tf.TensorArray, states: States) -> Any:
            with self.rng.use_time_step(time_step):
                output, *next_states = self(input_array.read(time_step), states)
            masked_states = [
                tf.where(mask[time_step], next_state, state)
                for next_state, state in zip(next_states, states, strict=True)
            ]
            return time_step + 1, outputs.write(time_step, output), masked_states

        _, outputs, final_states = tf.while_loop(
            cond=lambda time_step, *_: time_step < step_count,
            body=run_time_step,
            loop_vars=(0, tf.TensorArray(tf.float32, step_count), list(initial_states)),
        )
        return [tf.transpose(outputs.stack(), [1, 0, 2]), *final_states]
