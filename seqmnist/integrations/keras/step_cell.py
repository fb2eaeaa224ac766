"""A seqmnist `Cell` as a Keras cell, for `seqmnist.layers.RNN`."""

import functools
import json
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from seqmnist.cells import BUILTIN_CELLS, Cell, get_builtin_cell
from seqmnist.cells.initializers import InitializerContext
from seqmnist.compiler.interpreter import evaluate_graph
from seqmnist.compiler.ir import Value
from seqmnist.compiler.serialization import deserialize_step, serialize_step
from seqmnist.compiler.step import Step
from seqmnist.integrations.tensorflow.operations import TENSORFLOW_OPERATIONS

_DEFAULT_SEQUENCE_LENGTH = 100  # the T of initializers, if the time axis has no fixed size
# Keras copies a layer through its JSON config, in which a Cell object is a key of this dict.
_custom_cells: dict[str, Cell] = {}


def register_cell(cell: str | Cell | type[Cell]) -> str:
    """Return the key of a built-in cell's name, a Cell, or a Cell class with default options."""
    if isinstance(cell, str):
        if cell not in BUILTIN_CELLS:
            raise ValueError(f"unknown cell {cell!r}; expected one of {', '.join(BUILTIN_CELLS)}")
        return cell
    instance = cell() if isinstance(cell, type) else cell
    key = f"{type(instance).__name__}-{uuid.uuid4().hex}"
    _custom_cells[key] = instance
    return key


@keras.saving.register_keras_serializable(package="seqmnist")
class StepCell(keras.layers.Layer):
    """Its config holds the traced `equations`, so a saved model loads without the cell's code."""

    def __init__(self, key: str, units: int, equations: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.key = key
        self.units = units
        self.sequence_length = _DEFAULT_SEQUENCE_LENGTH
        self.state_size = [units]  # replaced by `build`, since it may depend on the input width
        self._equations = equations
        self._get_sequence_noise: Callable[[], dict[Value, Any]] = dict

    def build(self, input_shape: Sequence[int]) -> None:
        sizes = input_shape[-1], self.units, self.sequence_length
        is_builtin = self.key in BUILTIN_CELLS
        cell = get_builtin_cell(self.key)() if is_builtin else _custom_cells.get(self.key)
        if self._equations:
            step = deserialize_step(json.loads(self._equations))
        elif cell is None:
            raise ValueError(f"the cell {self.key} was saved before it was built")
        else:
            step = cell.trace(*sizes)
            self._equations = json.dumps(serialize_step(step))
        self.get_step = lambda: step  # not an attribute: Keras would wrap the step's containers
        self.state_size = [state.width for state in step.state_inputs.values()]
        self.output_size = step.output.width
        initial_weights = {}
        if cell is not None:
            rng = np.random.default_rng(int(keras.random.randint((), 0, 2**31 - 1)))
            initial_weights = cell.initialize_weights(*sizes, InitializerContext(rng))
        self.step_weights = []
        for name, weight in step.weights.items():
            # Without the cell's initializers, a weight is NaN until the saved one is loaded.
            array = np.array(initial_weights.get(name, np.full(weight.shape, np.nan)), np.float32)
            constraint = functools.partial(self._apply_constraint, name)
            variable = self.add_weight(
                shape=weight.shape,
                initializer=keras.initializers.Constant(array),
                trainable=weight.trainable,
                constraint=constraint if name in step.constraints else None,
                name=name,
            )
            self.step_weights.append(variable)

    def get_initial_state(self, batch_size: Any) -> list[tf.Tensor]:
        rows = self._evaluate_results(
            [state.initial for state in self.get_step().states.values()], {}
        )
        return [tf.tile(row, [batch_size, 1]) for row in rows]

    def draw_sequence_noise(self, batch_size: Any) -> None:
        """Draw the random values that are constant over a sequence. Call it before the loop."""
        noise = self._draw_noise(self.get_step(), batch_size, per_sequence=True)
        self._get_sequence_noise = lambda: noise

    def call(self, inputs: tf.Tensor, states: Sequence[tf.Tensor], training: Any = False) -> Any:
        step = self.get_step().specialize_mode(bool(training))
        bindings = self._get_sequence_noise() | self._draw_noise(step, tf.shape(inputs)[0], False)
        placeholders = [step.x, *step.state_inputs.values()]
        for placeholder, tensor in zip(placeholders, [inputs, *states], strict=True):
            bindings[placeholder] = tf.cast(tensor, tf.float32)
        results = self._evaluate_results(step.results, bindings)
        output, *next_states = (tf.cast(result, self.compute_dtype) for result in results)
        return output, next_states

    def get_config(self) -> dict[str, Any]:
        config = {"key": self.key, "units": self.units, "equations": self._equations}
        return super().get_config() | config

    def _draw_noise(self, step: Step, batch_size: Any, per_sequence: bool) -> dict[Value, Any]:
        return {
            value: tf.random.uniform([batch_size, value.width])
            for value in step.values
            if value.operation == "uniform" and value.attributes.per_sequence == per_sequence
        }

    def _apply_constraint(self, name: str, variable: Any) -> tf.Tensor:
        (constrained,) = self._evaluate_results([self.get_step().constraints[name]], {})
        return tf.reshape(constrained, variable.shape)

    def _evaluate_results(
        self, results: list[Value], bindings: dict[Value, Any]
    ) -> list[tf.Tensor]:
        pairs = zip(self.get_step().weight_values.values(), self.step_weights, strict=True)
        weights = {
            value: tf.reshape(tf.cast(variable.value, tf.float32), value.shape)
            for value, variable in pairs
        }
        return evaluate_graph(results, weights | bindings, TENSORFLOW_OPERATIONS)
