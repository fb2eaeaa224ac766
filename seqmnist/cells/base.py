"""The base class of cells, which traces a cell's equations into a `Step`."""

import annotationlib
import contextlib
import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from seqmnist.cells.initializers import Initializer, InitializerContext
from seqmnist.compiler.capture_locals import call_and_capture_locals
from seqmnist.compiler.ir import (
    EquationError,
    Operand,
    Value,
    as_value,
    get_matrix_shape,
    make_input,
    make_value,
    make_weight,
)
from seqmnist.compiler.ops import broadcast_batch, reshape
from seqmnist.compiler.step import State, Step, Weight, make_state_input
from seqmnist.compiler.tensor import Dims, Tensor, TransposedTensor, expand_to


class Weights:
    """The argument `w` of a step: each weight is an attribute, such as `w.kernel`."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Value:
        declared = ", ".join(vars(self)) or "none"
        raise AttributeError(f"there is no weight {name!r}; weights() declares {declared}")


@dataclass
class Cell:
    """Subclass this, and define `weights` and `step`. The dataclass fields are the cell's options.

    `step(self, w, x, h, ...)` takes the weights, the input, and one parameter for each state. It
    returns the next states, of which the first is also the output. An output that is not a state
    is returned first, followed by all the states.

    I is the input width, H is --hidden, and T is the length of a typical sequence.
    """

    step: ClassVar[Callable[..., Any]]

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        """Return the initializer, which includes the shape, of each weight."""
        raise NotImplementedError("the cell has no method weights(self, I, H, T)")

    def state_widths(self, I: int, H: int) -> Mapping[str, int | Dims]:
        """Return the width, or a shape such as (heads, K, V), of each state that is not H wide."""
        return {}

    def first_states(self, w: Weights) -> dict[str, Operand]:
        """Return each nonzero initial state: a number, or a row computed from the weights."""
        return {}

    def constraints(self, w: Weights) -> dict[str, Value]:
        """Return the value that replaces a weight after each update, such as clip(w.a, 0, 1)."""
        return {}

    def defaults(self, T: int) -> dict[str, Any]:
        """Return training options for this cell, such as {"lr": 1e-3}. A user's override them.

        The key "tasks" holds options for one task only: {"tasks": {"image": {"pool": "mean"}}}.
        """
        return {}

    def trace(self, I: int, H: int, T: int) -> Step:
        """Run `step` on placeholders. An EquationError names the cell's source file and line."""
        with _locate_errors(self.weights):
            initializers = self.weights(I, H, T)
            w = Weights(_make_weight_values(initializers))
        # STRING leaves annotations unevaluated: they may name imports under TYPE_CHECKING.
        signature = inspect.signature(self.step, annotation_format=annotationlib.Format.STRING)
        state_names = list(signature.parameters)[2:]
        with _locate_errors(self.state_widths):
            state_dims = _resolve_state_dims(self.state_widths(I, H), state_names, H)
        with _locate_errors(self.first_states):
            initial_values = self.first_states(w)
            initial_states = {
                name: _broadcast_initial_state(initial_values.get(name, 0.0), dims)
                for name, dims in state_dims.items()
            }
        with _locate_errors(self.constraints):
            constraints = {
                name: _view_as_matrix(value) for name, value in self.constraints(w).items()
            }

        x = make_input("x", I)
        placeholders = [
            make_state_input(name, math.prod(dims)) for name, dims in state_dims.items()
        ]
        states = list(map(Value.reshape, placeholders, state_dims.values(), strict=True))
        with _locate_errors(self.step):
            returned, variables = call_and_capture_locals(
                self.step, lambda: self.step(w, x, *states)
            )
            output, next_states = _unpack_results(returned, state_dims, x)
            return Step(
                inputs=I,
                weights={
                    name: Weight(initializer.shape, initializer.trainable)
                    for name, initializer in initializers.items()
                },
                states={
                    name: State(initial_states[name], next_states[name]) for name in state_names
                },
                output=output,
                signals=select_signals(variables, [x, *placeholders]) | next_states,
                constraints=constraints,
            )

    def initialize_weights(
        self, I: int, H: int, T: int, context: InitializerContext
    ) -> dict[str, np.ndarray]:
        """Draw the initial value of each weight."""
        with _locate_errors(self.weights):
            return {
                name: np.reshape(initializer.draw(context), initializer.shape)
                for name, initializer in self.weights(I, H, T).items()
            }

    def get_initializer_options(self) -> set[str]:
        """Return which of init, init_scale and forget_bias affect this cell."""
        initializers = self.weights(4, 8, 10).values()
        return {option for initializer in initializers for option in initializer.options}


def make_initial_state(initial: Operand, width: int) -> Value:
    """Broadcast a number or a row to shape [1, width]."""
    value = as_value(initial)
    return value if value.width == width else make_value("broadcast", value, attributes=(1, width))


def _broadcast_initial_state(initial: Operand, dims: Dims) -> Value:
    value = as_value(initial)
    if len(dims) > 1 and value.dims != (math.prod(dims),):
        value = expand_to(value, dims)
    return make_initial_state(value, math.prod(dims))


def select_signals(variables: Mapping[str, Any], placeholders: list[Value]) -> dict[str, Value]:
    """Return the public local `variables` that hold a batched value other than `placeholders`."""
    return {
        name: value.flatten()
        for name, value in variables.items()
        if isinstance(value, Value)
        and not isinstance(value, TransposedTensor)
        and not value.is_batch_invariant
        and value.flatten() not in placeholders
        and not name.startswith("_")
    }


@contextlib.contextmanager
def _locate_errors(method: Callable[..., Any]) -> Iterator[None]:
    """Reraise any exception as an EquationError with a line of the file that defines `method`.

    That is the innermost line of the traceback in that file, or else the line of the definition.
    """
    try:
        yield
    except Exception as error:  # the cell's code may raise anything
        code = inspect.unwrap(method).__code__
        if code.co_filename == __file__:  # the cell does not override `method`
            raise
        line_number = code.co_firstlineno
        for frame, frame_line_number in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename == code.co_filename:
                line_number = frame_line_number
        prefix = "" if isinstance(error, EquationError) else f"{type(error).__name__}: "
        location = f"{Path(code.co_filename).name}, line {line_number}"
        raise EquationError(f"{location}: {prefix}{error}") from error


def _make_weight_values(initializers: Mapping[str, Any]) -> dict[str, Value]:
    for name, initializer in initializers.items():
        if not isinstance(initializer, Initializer):
            raise EquationError(
                f"weights() gave a {type(initializer).__name__} for {name!r}; expected an "
                "initializer, such as zeros(H) or constant(array)"
            )
    matrices = {name: make_weight(name, entry.shape) for name, entry in initializers.items()}
    return {
        name: matrix.reshape(shape) if len(shape := initializers[name].shape) > 2 else matrix
        for name, matrix in matrices.items()
    }


def _view_as_matrix(value: Value) -> Value:
    """Return a `Tensor` of weights as the matrix that a `Step` holds, and any other value as is."""
    if isinstance(value, Tensor):
        return reshape(value.flatten(), *get_matrix_shape(value.dims))
    return value


def _resolve_state_dims(
    declared: Mapping[str, Any], state_names: list[str], hidden_size: int
) -> dict[str, Dims]:
    state_dims = {}
    for name in state_names:
        shape = declared.get(name, hidden_size)
        dims = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        if not dims or not all(isinstance(size, int) and size > 0 for size in dims):
            raise EquationError(
                f"state_widths() gave {shape!r} for state {name!r}; expected a positive integer, "
                "or a tuple of them"
            )
        state_dims[name] = dims
    return state_dims


def _unpack_results(
    returned: Any, state_dims: Mapping[str, Dims], x: Value
) -> tuple[Value, dict[str, Value]]:
    """Return the output and {state name: next value} from the return value of `step`."""
    if returned is None:
        raise EquationError("step() returned None; expected the next states")
    values = returned if isinstance(returned, tuple | list) else [returned]
    state_count = len(state_dims)
    if len(values) not in (state_count, state_count + 1):
        raise EquationError(
            f"step() returned {len(values)} values; expected {state_count}, one for each state, "
            f"or {state_count + 1} with the output first"
        )
    results = list(map(as_value, values))
    next_states = dict(zip(state_dims, results[len(results) - state_count :], strict=True))
    for name, value in next_states.items():
        if len(value.dims) > 1 and value.dims != state_dims[name]:
            raise EquationError(
                f"step() returned shape {value.dims} for {name!r}; expected {state_dims[name]}"
            )
    rows = {name: broadcast_batch(value.flatten(), x) for name, value in next_states.items()}
    return broadcast_batch(results[0].flatten(), x), rows
