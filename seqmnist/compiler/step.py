"""`Step`: one time step of a cell, as data. Engines run it, and checkpoints store it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from seqmnist.compiler.ir import (
    PRIMITIVES,
    EquationError,
    Value,
    as_value,
    find_dependents,
    format_shape,
    make_input,
    make_weight,
    rewrite_graph,
    topological_sort,
)

Arrays = Mapping[str, np.ndarray]  # weights, gradients or states, by name

MAX_OPERATIONS = 5000
MAX_CONCAT_PARTS = 600  # counted through nested concats
MAX_WIDTH = 1 << 20  # columns of a batched value
MAX_INVARIANT_SIZE = 1 << 31  # elements of all batch-invariant values together
MAX_WEIGHT_RANK = 8


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]  # as stored; the equations see it as a matrix
    trainable: bool = True


@dataclass(frozen=True)
class State:
    initial: Value  # [1, width], batch-invariant: the state before the first step
    next: Value  # [B, width]: the state after this step


def make_state_input(name: str, width: int) -> Value:
    """Return the placeholder for the state `name` at the start of a step."""
    return make_input(f"state/{name}", width)


@dataclass(frozen=True)
class Step:
    """A graph from `x`, `state_inputs` and `weight_values` to the output and the next states.

    Construction validates it. Back ends rely on that, and check no bounds.
    """

    inputs: int  # I, the width of x
    weights: Mapping[str, Weight]
    states: Mapping[str, State]
    output: Value
    signals: Mapping[str, Value] = field(default_factory=dict)  # by local variable name
    penalty: Value | None = None  # [1, 1], batch-invariant: added to the loss
    constraints: Mapping[str, Value] = field(default_factory=dict)  # weights after each update
    unsupported_operation: str = ""  # if set, tracing failed and only the shapes are valid

    def __post_init__(self) -> None:
        _validate_sizes(self)
        _validate_operations(self)
        _validate_results(self)

    @property
    def x(self) -> Value:
        return make_input("x", self.inputs)

    @functools.cached_property
    def state_inputs(self) -> dict[str, Value]:
        return {
            name: make_state_input(name, state.next.width) for name, state in self.states.items()
        }

    @functools.cached_property
    def weight_values(self) -> dict[str, Value]:
        return {name: make_weight(name, weight.shape) for name, weight in self.weights.items()}

    @functools.cached_property
    def state_size(self) -> int:
        """The width of the flat state, which is all states concatenated in order."""
        return sum(state.next.width for state in self.states.values())

    @functools.cached_property
    def state_slices(self) -> dict[str, slice]:
        """The columns of each state in the flat state."""
        widths = (state.next.width for state in self.states.values())
        bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
        return dict(zip(self.states, itertools.starmap(slice, bounds), strict=True))

    @functools.cached_property
    def has_zero_initial_state(self) -> bool:
        return all(
            value.operation == "broadcast"
            or (value.operation == "constant" and not any(value.attributes.numbers))
            for value in topological_sort(state.initial for state in self.states.values())
        )

    @property
    def results(self) -> list[Value]:
        """The output, followed by the next states."""
        return [self.output, *(state.next for state in self.states.values())]

    @functools.cached_property
    def values(self) -> list[Value]:
        """Every value of the step, in topological order."""
        roots = self.results
        roots += [state.initial for state in self.states.values()]
        roots += self.signals.values()
        if self.penalty is not None:
            roots.append(self.penalty)
        roots += self.constraints.values()
        return topological_sort(roots)

    @functools.cached_property
    def matmul_weights(self) -> set[str]:
        """The names of the weights that a batched matmul reads. Weight decay applies to these."""
        matrices = [
            value.arguments[1]
            for value in self.values
            if value.operation == "matmul" and not value.is_batch_invariant
        ]
        return _find_weight_names(matrices)

    @functools.cached_property
    def recurrent_weights(self) -> set[str]:
        """The names of the weights that multiply a state on its path to the next state."""
        values = topological_sort(self.results[1:])
        state_dependent = find_dependents(self.state_inputs.values(), values)
        factors = [
            argument
            for value in values
            if value in state_dependent and value.operation in ("matmul", "multiply")
            for argument in value.arguments
            if argument.is_batch_invariant
        ]
        return _find_weight_names(factors)

    def rewrite_values(self, rule: Callable[[Value], Value]) -> Step:
        """Return the step with `rule` applied to every value, as in `rewrite_graph`."""
        replacements = rewrite_graph(self.values, rule)
        return dataclasses.replace(
            self,
            states={
                name: State(replacements[state.initial], replacements[state.next])
                for name, state in self.states.items()
            },
            output=replacements[self.output],
            signals={name: replacements[value] for name, value in self.signals.items()},
            penalty=None if self.penalty is None else replacements[self.penalty],
            constraints={name: replacements[value] for name, value in self.constraints.items()},
        )

    def specialize_mode(self, training: bool) -> Step:
        """Return the step with each `in_training` replaced by the branch for this mode."""
        return self.rewrite_values(functools.partial(fold_training_flag, training=training))


def fold_training_flag(value: Value, training: bool) -> Value:
    """Constant-fold `in_training`. This is a rule for `rewrite_graph`."""
    flag = as_value(float(training))
    if value.operation == "training":
        return flag
    if value.operation == "where" and value.arguments[0] is flag:
        branch = value.arguments[1 if training else 2]
        if branch.shape == value.shape:
            return branch
    return value


def check_operation_count(count: int) -> None:
    if count > MAX_OPERATIONS:
        raise EquationError(f"the step has {count:,} operations; the limit is {MAX_OPERATIONS:,}")


def _find_weight_names(roots: list[Value]) -> set[str]:
    values = topological_sort(roots)
    return {value.attributes.name for value in values if value.operation == "weight"}


def _list_placeholders(step: Step) -> list[Value]:
    return [step.x, *step.state_inputs.values(), *step.weight_values.values()]


def _validate_sizes(step: Step) -> None:
    check_operation_count(len(step.values))
    for name, weight in step.weights.items():
        has_valid_sizes = all(type(size) is int and size > 0 for size in weight.shape)
        if len(weight.shape) > MAX_WEIGHT_RANK or not has_valid_sizes:
            raise EquationError(
                f"weight {name!r} has shape {weight.shape}; expected at most {MAX_WEIGHT_RANK} "
                "positive integers"
            )
    part_counts: dict[Value, int] = {}
    invariant_size = 0
    for value in [*step.values, *_list_placeholders(step)]:
        if value.operation == "concat":
            part_counts[value] = sum(part_counts.get(part, 1) for part in value.arguments)
            if part_counts[value] > MAX_CONCAT_PARTS:
                raise EquationError(
                    f"a concat has {part_counts[value]:,} parts; the limit is {MAX_CONCAT_PARTS}"
                )
        if value.is_batch_invariant:
            invariant_size += math.prod(value.shape)
        elif value.width > MAX_WIDTH:
            raise EquationError(f"a value has width {value.width:,}; the limit is {MAX_WIDTH:,}")
    if invariant_size > MAX_INVARIANT_SIZE:
        raise EquationError(
            f"the weights and the values computed from them have {invariant_size:,} elements; "
            f"the limit is {MAX_INVARIANT_SIZE:,}"
        )


def _validate_operations(step: Step) -> None:
    placeholders = set(_list_placeholders(step))
    for name, state in step.states.items():
        if state.initial.shape != (1, state.next.width):
            raise EquationError(
                f"state {name!r} starts with shape {format_shape(state.initial.shape)}, and its "
                f"next value has shape {format_shape(state.next.shape)}; expected equal widths"
            )
    for value in step.values:
        if value.operation in ("input", "weight") and value not in placeholders:
            raise EquationError(
                f"{value.attributes.name!r} is not declared with shape {format_shape(value.shape)}"
            )
        if PRIMITIVES[value.operation].is_internal:
            raise EquationError(f"a step cannot use the internal operation {value.operation}")
        if is_batch_reduction(value):
            raise EquationError(f"a step cannot apply {value.operation} along the batch axis")


def _validate_results(step: Step) -> None:
    if any(value.is_batch_invariant for value in (*step.results, *step.signals.values())):
        raise EquationError("the output and each next state must depend on the input or a state")
    if step.penalty is not None and step.penalty.shape != (1, 1):
        raise EquationError(
            f"the penalty has shape {format_shape(step.penalty.shape)}; expected [1, 1]"
        )
    for name, value in step.constraints.items():
        if name not in step.weights:
            raise EquationError(f"there is a constraint on {name!r}, which is not a weight")
        expected_shape = step.weight_values[name].shape
        if value.shape != expected_shape:
            raise EquationError(
                f"the constraint on {name!r} has shape {format_shape(value.shape)}; expected "
                f"{format_shape(expected_shape)}"
            )


def is_batch_reduction(value: Value) -> bool:
    """Return whether `value` combines the rows of a batch, as a weight's gradient does."""
    return value.is_batch_invariant and not all(
        argument.is_batch_invariant for argument in value.arguments
    )
