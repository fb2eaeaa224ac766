"""A `CpuScan` as a differentiable TensorFlow operation. Its tape is a tensor of the graph."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from seqmnist.backends.cpu.backend import CpuScan, CpuTape
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.cells.base import make_initial_state
from seqmnist.compiler.scan_graph import GradientSpec, ScanOptions
from seqmnist.compiler.step import State, Step, Weight


class KernelOp:
    """Runs `step`. The caller handles initial states, penalty, constraints and frozen weights."""

    def __init__(self, step: Step, thread_count: int) -> None:
        self._step = Step(
            step.inputs,
            {name: Weight(weight.shape) for name, weight in step.weights.items()},
            {
                name: State(make_initial_state(0.0, state.next.width), state.next)
                for name, state in step.states.items()
            },
            step.output,
        )
        self._cpu_options = CpuOptions(thread_count)
        self._get_scan = functools.cache(self._compile_scan)

    def __call__(
        self,
        x: tf.Tensor,
        lengths: tf.Tensor,
        states: list[tf.Tensor],
        weights: list[tf.Tensor],
        training: bool,
        return_sequences: bool,
    ) -> list[tf.Tensor]:
        """Return the outputs, [N, H] or [B, H], followed by the final states.

        `x` is [N, I], the sequences concatenated. `lengths` is [B], and may contain zeros.
        """
        step = self._step
        options = ScanOptions(training=training, return_sequences=return_sequences)
        seed = tf.constant(0, tf.int64)
        if any(value.operation == "uniform" for value in step.specialize_mode(training).values):
            seed = tf.random.uniform((), 0, 2**62, tf.int64)

        @tf.custom_gradient
        def run_scan(*tensors: tf.Tensor) -> Any:
            inputs = [seed, lengths, *tensors]
            forward = functools.partial(self._run_forward, options)
            y, final_state, activations = tf.numpy_function(forward, inputs, [tf.float32] * 3)

            def compute_gradients(*output_gradients: tf.Tensor) -> list[tf.Tensor]:
                arguments = [activations, *map(tf.convert_to_tensor, output_gradients), *inputs]

                def backward(*values: tf.Tensor) -> list[np.ndarray]:
                    return self._run_backward(options, *map(np.asarray, values))

                # np.asarray views a tensor's memory, where tf.numpy_function would copy the tape.
                gradients = tf.py_function(backward, arguments, [tf.float32] * len(tensors))
                pairs = zip(gradients, tensors, strict=True)
                return [tf.ensure_shape(gradient, tensor.shape) for gradient, tensor in pairs]

            y = tf.ensure_shape(y, [None, step.output.width])
            return [y, tf.ensure_shape(final_state, [None, step.state_size])], compute_gradients

        y, final_state = run_scan(x, tf.concat(states, axis=1), *weights)
        return [y, *(final_state[:, columns] for columns in step.state_slices.values())]

    def _compile_scan(self, options: ScanOptions, has_backward: bool) -> CpuScan:
        spec = GradientSpec(inputs=True, states=True) if has_backward else None
        return CpuScan(self._step, options, spec, self._cpu_options)

    def _name_weights(self, weights: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(self._step.weights, map(np.asarray, weights), strict=True))

    def _run_forward(
        self,
        options: ScanOptions,
        seed: np.ndarray,
        lengths: np.ndarray,
        x: np.ndarray,
        state: np.ndarray,
        *weights: np.ndarray,
    ) -> list[np.ndarray]:
        """Return y, the final state and the activations, which are saved only in training."""
        is_nonempty = lengths > 0
        output_rows = len(x) if options.return_sequences else len(lengths)
        y = np.zeros((output_rows, self._step.output.width), np.float32)
        final_state = state.copy()
        activations = np.empty(0, np.float32)
        if is_nonempty.any():
            result = self._get_scan(options, options.training).forward(
                x, lengths[is_nonempty], state[is_nonempty], self._name_weights(weights), int(seed)
            )
            final_state[is_nonempty] = result.final_state
            if options.return_sequences:
                y = result.y
            else:
                y[is_nonempty] = result.y
            if result.tape:
                activations = result.tape.activations
        return [y, final_state, activations]

    def _run_backward(
        self,
        options: ScanOptions,
        activations: np.ndarray,
        d_y: np.ndarray,
        d_final_state: np.ndarray,
        seed: np.ndarray,
        lengths: np.ndarray,
        x: np.ndarray,
        state: np.ndarray,
        *weights: np.ndarray,
    ) -> list[Any]:
        """Return the gradients of x, of the initial state and of each weight."""
        is_nonempty = lengths > 0
        d_state = d_final_state.copy()
        if not is_nonempty.any():
            return [np.zeros_like(x), d_state, *map(np.zeros_like, weights)]
        scan = self._get_scan(options, True)
        named_weights = self._name_weights(weights)
        lengths = lengths[is_nonempty]
        if options.training:
            tape = CpuTape(activations, lengths, named_weights, int(seed), False, False)
        else:
            tape = scan.forward(x, lengths, state[is_nonempty], named_weights, int(seed)).tape
        if not options.return_sequences:
            d_y = d_y[is_nonempty]
        gradients = scan.backward(tape, d_y, d_final_state[is_nonempty])
        d_state[is_nonempty] = gradients.initial_state
        return [gradients.x, d_state, *gradients.weights.values()]
