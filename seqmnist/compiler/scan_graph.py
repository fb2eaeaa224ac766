"""Scan graphs: the forward and backward loops over time of a layer. Back ends compile these.

A scan reads and writes named buffers. Per-step buffers have one row for each step of each sequence,
and per-sequence buffers have one row for each sequence.

| Pass     | Reads                            | Writes                 |
|----------|----------------------------------|------------------------|
| forward  | x, initial_state                 | y, final_state         |
| backward | d_y0, d_y1, ..., d_final_state   | d_x, d_initial_state   |
| head     | x, target, loss_weight           | y (the metrics), d_x   |
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from seqmnist.compiler.autodiff import compute_gradients, find_differentiable, make_full
from seqmnist.compiler.ir import (
    BATCH,
    Value,
    as_value,
    make_input,
    make_value,
    make_weight,
    rewrite_graph,
    topological_sort,
)
from seqmnist.compiler.matmul_fusion import simplify_and_fuse, split_matmul
from seqmnist.compiler.ops import add_all, concat, make_dropout_mask
from seqmnist.compiler.step import Step, fold_training_flag

INPUT_DROPOUT_STREAM = -1
"""The random stream of the input dropout mask, which both directions of a layer share."""


class ScanOptions(NamedTuple):
    training: bool = False  # selects the branches of `in_training`, such as dropout
    input_dropout: float = 0.0
    return_sequences: bool = True  # if False, y has only each sequence's last output


class GradientSpec(NamedTuple):
    """The inputs of a backward pass, and what it computes beside the weight gradients."""

    output_count: int = 1  # the gradient of y is the sum of this many buffers d_y0, d_y1, ...
    inputs: bool = False  # compute d_x
    states: bool = False  # read d_final_state, and compute d_initial_state


class Carry(NamedTuple):
    """A loop-carried value: a state, or its gradient."""

    initial: Value
    next: Value


@dataclass(frozen=True)
class ScanGraph:
    """One pass. An `input` value that is not a key of `carries` reads the buffer of its name."""

    outputs: dict[str, Value]  # per-step buffers, written at each step
    carries: dict[Value, Carry] = field(default_factory=dict)
    final_outputs: dict[str, Value] = field(default_factory=dict)  # per-sequence buffers

    @property
    def results(self) -> list[Value]:
        """The values that each step computes."""
        return [*self.outputs.values(), *(carry.next for carry in self.carries.values())]

    def replace_results(self, replacements: Mapping[Value, Value]) -> ScanGraph:
        outputs = {name: replacements[value] for name, value in self.outputs.items()}
        carries = {
            placeholder: carry._replace(next=replacements[carry.next])
            for placeholder, carry in self.carries.items()
        }
        return ScanGraph(outputs, carries, self.final_outputs)


class ScanGraphs(NamedTuple):
    """The passes of one layer.

    `backward` runs through the steps in reverse, and may use any value of `forward` at the same
    step. The batch reductions in `weight_gradients` are summed over all steps. Without `backward`,
    they use the values of `forward` alone.
    """

    forward: ScanGraph
    backward: ScanGraph | None
    weight_gradients: dict[str, Value]


def make_initial_state_gradient(step: Step) -> Value:
    """Return the placeholder for d_initial_state summed over the batch: [1, state_size].

    The weight gradients of a learned initial state depend on it.
    """
    return make_weight("d_initial_state/", (step.state_size,))


def build_layer_graphs(step: Step, options: ScanOptions, spec: GradientSpec | None) -> ScanGraphs:
    """Return the scan graphs of a recurrent layer. Without `spec`, there is no backward pass."""
    output, *next_values = _specialize_results(step.results, step.x, options)
    next_states = dict(zip(step.state_inputs.values(), next_values, strict=True))
    initial_states = _split_state(step, "initial_state")
    outputs = {}
    final_outputs = {"final_state": concat(*next_states)} if next_states else {}
    last_output = None
    if options.return_sequences:
        outputs["y"] = output
    else:  # a carry keeps its value when its sequence ends
        matching_states = (state for state, value in next_states.items() if value is output)
        last_output = next(matching_states, make_input("last_output", output.width))
        next_states[last_output] = output
        final_outputs["y"] = last_output
    carries = {
        state: Carry(initial_states.get(state, _make_zeros_like(state)), value)
        for state, value in next_states.items()
    }
    forward = ScanGraph(outputs, carries, final_outputs)
    if spec is None:
        return _optimize_graphs(forward, None, {})
    backward, gradients = _differentiate_scan(step, forward, last_output, spec)
    return _optimize_graphs(forward, backward, gradients)


def build_head_graphs(
    head: Step, loss: Value, metrics: Iterable[Value], input_dropout: float
) -> ScanGraphs:
    """Return one stateless pass that computes the `metrics` and the gradients of `loss`."""
    options = ScanOptions(training=True, input_dropout=input_dropout)
    loss, *metrics = _specialize_results([loss, *metrics], head.x, options)
    seeds = [(loss, make_input("loss_weight", 1))]
    gradients = compute_gradients(seeds, [head.x, *_list_trainable_weights(head)])
    d_x = gradients.get(head.x, _make_zeros_like(head.x))
    return _optimize_graphs(ScanGraph({"y": concat(*metrics), "d_x": d_x}), None, gradients)


def _differentiate_scan(
    step: Step, forward: ScanGraph, last_output: Value | None, spec: GradientSpec
) -> tuple[ScanGraph, dict[Value, Value]]:
    """Return the backward scan of `forward`, and {leaf: gradient} for one step.

    `last_output` is the carry that holds y, if only the last output is returned.
    """
    leaves = _list_trainable_weights(step) + ([step.x] if spec.inputs else [])
    states = list(step.state_inputs.values())
    initial_values = [state.initial for state in step.states.values()]
    learned = find_differentiable(leaves, topological_sort(initial_values))
    required_states = [
        state
        for state, initial in zip(states, initial_values, strict=True)
        if spec.states or initial in learned
    ]
    d_states = {
        state: make_input(f"d_{state.attributes.name}", state.width)
        for state in _find_live_carries(forward, leaves, required_states)
    }

    d_final_states = _split_state(step, "d_final_state") if spec.states else {}
    d_y = add_all(
        make_input(f"d_y{index}", step.output.width) for index in range(spec.output_count)
    )
    seeds = [(forward.carries[state].next, d_state) for state, d_state in d_states.items()]
    if last_output is None:
        seeds.append((forward.outputs["y"], d_y))
    elif last_output in d_final_states:
        d_final_states[last_output] += d_y
    else:
        d_final_states[last_output] = d_y
    if required_states and not spec.states:
        d_initial = make_initial_state_gradient(step)
        d_initial_parts = (d_initial[:, columns] for columns in step.state_slices.values())
        seeds += zip(initial_values, d_initial_parts, strict=True)
    if step.penalty is not None:
        seeds.append((step.penalty, as_value(1.0)))
    gradients = compute_gradients(seeds, [*leaves, *d_states])

    def get_or_zeros(values: Mapping[Value, Value], key: Value) -> Value:
        return values.get(key, _make_zeros_like(key))

    outputs = {"d_x": get_or_zeros(gradients, step.x)} if spec.inputs else {}
    carries = {
        d_state: Carry(get_or_zeros(d_final_states, state), get_or_zeros(gradients, state))
        for state, d_state in d_states.items()
    }
    final_outputs = {}
    if required_states:
        final_outputs["d_initial_state"] = concat(
            *(get_or_zeros(d_states, state) for state in states)
        )
    return ScanGraph(outputs, carries, final_outputs), gradients


def _optimize_graphs(
    forward: ScanGraph, backward: ScanGraph | None, gradients: Mapping[Value, Value]
) -> ScanGraphs:
    """Simplify all results together, so that the passes keep sharing their common values."""
    weight_gradients = {
        leaf.attributes.name: gradient
        for leaf, gradient in gradients.items()
        if leaf.is_batch_invariant
    }
    backward_results = backward.results if backward else []
    replacements = simplify_and_fuse(
        [*forward.results, *backward_results, *weight_gradients.values()]
    )
    return ScanGraphs(
        forward.replace_results(replacements),
        backward.replace_results(replacements) if backward else None,
        {name: replacements[gradient] for name, gradient in weight_gradients.items()},
    )


def _specialize_results(results: list[Value], x: Value, options: ScanOptions) -> list[Value]:
    """Apply `options` to `results`, and split their matmuls for differentiation.

    Random streams are renumbered in graph order, so a loaded step draws the same samples.
    """
    stream_ids = itertools.count()

    def specialize_value(value: Value) -> Value:
        if value is x and options.input_dropout:
            noise = make_value("uniform", attributes=(INPUT_DROPOUT_STREAM, x.width, False))
            return x * make_dropout_mask(noise, options.input_dropout)
        if value.operation == "uniform":
            attributes = value.attributes._replace(stream=next(stream_ids))
            return make_value("uniform", attributes=attributes)
        return split_matmul(fold_training_flag(value, options.training))

    replacements = rewrite_graph(results, specialize_value)
    return [replacements[result] for result in results]


def _split_state(step: Step, buffer_name: str) -> dict[Value, Value]:
    """Return {state placeholder: its columns of the flat state buffer `buffer_name`}."""
    return {
        step.state_inputs[name]: make_input(buffer_name, step.state_size)[:, columns]
        for name, columns in step.state_slices.items()
    }


def _list_trainable_weights(step: Step) -> list[Value]:
    return [value for name, value in step.weight_values.items() if step.weights[name].trainable]


def _find_live_carries(graph: ScanGraph, leaves: list[Value], required: list[Value]) -> list[Value]:
    """Return the carries that need a gradient: `required`, and those that depend on `leaves`."""
    values = topological_sort(carry.next for carry in graph.carries.values())
    live = required
    while True:
        differentiable = find_differentiable(leaves + live, values)
        expanded = [
            state
            for state, carry in graph.carries.items()
            if state in live or carry.next in differentiable
        ]
        if expanded == live:
            return live
        live = expanded


def _make_zeros_like(value: Value) -> Value:
    return make_full(0.0, BATCH, value.width)
