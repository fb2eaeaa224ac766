"""`keras.layers.RNN` on seqmnist's kernel, for use in any Keras model.

Importing this module changes none of TensorFlow's or Keras's settings.
"""

import concurrent.futures
import functools
import warnings
from typing import Any

# These come first: seqmnist configures TensorFlow only if it is the first to import it.
import keras
import tensorflow as tf
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from seqmnist.cells import Cell
from seqmnist.integrations.keras.built_cell import BuiltCell
from seqmnist.integrations.keras.custom_op import KernelOp
from seqmnist.integrations.keras.step_cell import StepCell, register_cell
from seqmnist.integrations.keras.verification import trace_cell
from seqmnist.utils.resource_limits import count_usable_cpus


@keras.saving.register_keras_serializable(package="seqmnist")
class RNN(keras.layers.RNN):
    """A replacement for `keras.layers.RNN`, with the same arguments and results.

    `cell` is a Keras cell; or a built-in cell's name or a `seqmnist.Cell`, followed by `units`:
    `RNN("lem", 64)`. It is compiled at the first call. Keras's own loop runs instead on a GPU, for
    dtypes other than float32, and, with a warning, for a cell that cannot be compiled.
    """

    def __init__(self, cell: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(cell, str | Cell) or (isinstance(cell, type) and issubclass(cell, Cell)):
            units = arguments[0] if arguments else options.pop("units", None)
            if type(units) is not int or units < 1:
                raise ValueError(
                    f"units is {units!r}; expected a positive integer, as in RNN('gru', units=64)"
                )
            arguments = arguments[1:]
            cell = StepCell(register_cell(cell), units, dtype=options.get("dtype"))
        super().__init__(cell, *arguments, **options)
        self.supports_jit = bool(tf.config.get_visible_devices("GPU"))  # XLA cannot call the kernel
        self._get_kernel = functools.cache(functools.partial(_compile_cell, self.cell))

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        if isinstance(self.cell, StepCell):
            if not self.cell.built:
                self.cell.sequence_length = sequences_shape[1] or self.cell.sequence_length
                self.cell.build((sequences_shape[0], sequences_shape[-1]))
            self.state_size = list(self.cell.state_size)
        super().build(sequences_shape, initial_state_shape)

    @tf.autograph.experimental.do_not_convert
    def inner_loop(
        self, sequences: Any, initial_state: Any, mask: Any, training: Any = False
    ) -> Any:
        """Return the last output, all outputs and the final states, for Keras's `call`."""
        kernel = self._get_kernel(sequences.shape[-1]) if self._can_use_kernel(sequences) else None
        if kernel is None:
            if isinstance(self.cell, StepCell):
                self.cell.draw_sequence_noise(tf.shape(sequences)[0])
            return super().inner_loop(sequences, initial_state, mask, training)

        batch_size = tf.shape(sequences)[0]
        step_count = tf.shape(sequences)[1]
        if mask is not None:
            mask = tf.reshape(tf.cast(tf.nest.flatten(mask)[0], tf.bool), [batch_size, step_count])
        if self.go_backwards:
            sequences = sequences[:, ::-1]
            mask = None if mask is None else mask[:, ::-1]
        if mask is None:
            x = tf.reshape(sequences, [-1, sequences.shape[2]])
            lengths = tf.fill([batch_size], step_count)
        else:
            x = tf.boolean_mask(sequences, mask)
            lengths = tf.math.count_nonzero(mask, 1)
        initial_states = tf.nest.flatten(initial_state)
        flat_states = [tf.reshape(state, [batch_size, -1]) for state in initial_states]
        variables = self.cell.step_weights if isinstance(self.cell, StepCell) else self.cell.weights
        weights = [tf.convert_to_tensor(variable) for variable in variables]
        y, *final_states = kernel(
            x, lengths, flat_states, weights, bool(training), self.return_sequences
        )

        if not self.return_sequences:
            if mask is not None and self.zero_output_for_mask:
                y = tf.where(mask[:, -1:], y, 0.0)
            outputs = y[:, None]
        elif mask is None:
            outputs = tf.reshape(y, [batch_size, step_count, y.shape[1]])
        else:
            outputs = self._pad_outputs(y, mask)
        final_states = [
            tf.reshape(final, tf.shape(initial))
            for final, initial in zip(final_states, initial_states, strict=True)
        ]
        return outputs[:, -1], outputs, tf.nest.pack_sequence_as(initial_state, final_states)

    def _can_use_kernel(self, sequences: Any) -> bool:
        is_on_cpu = keras.backend.backend() == "tensorflow" and not self.supports_jit
        is_float32 = self.compute_dtype == self.cell.compute_dtype == "float32"
        return is_on_cpu and is_float32 and len(sequences.shape) == 3 and not in_symbolic_scope()

    def _pad_outputs(self, y: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """[N, H] -> [B, T, H]. As in Keras, a masked step has zeros or the previous output."""
        is_valid = tf.cast(mask, tf.int32)
        row_numbers = tf.reshape(tf.cumsum(tf.reshape(is_valid, [-1])), tf.shape(mask))  # from 1
        has_output = mask if self.zero_output_for_mask else tf.cumsum(is_valid, axis=1) > 0
        return tf.gather(tf.pad(y, [[1, 0], [0, 0]]), tf.where(has_output, row_numbers, 0))


def _compile_cell(cell: Any, input_size: int) -> KernelOp | None:
    if isinstance(cell, StepCell):
        step = cell.get_step()
    else:
        # Another thread is outside any graph, gradient tape and Keras scope of the caller.
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            step = executor.submit(lambda: trace_cell(BuiltCell(cell, input_size))).result()
    if operation := step.unsupported_operation:
        message = f"{type(cell).__name__} uses {operation}, so it falls back to Keras's loop."
        warnings.warn(message, stacklevel=2)
        return None
    thread_count = tf.config.threading.get_intra_op_parallelism_threads() or count_usable_cpus()
    return KernelOp(step, thread_count)
