"""A summary of a model's layers: their output shapes, weights and parameter counts."""

import math
from typing import Any

from seqmnist.compiler.ir import Value
from seqmnist.compiler.step import Step
from seqmnist.config import Config
from seqmnist.data.input_spec import ImageSpec, TokenSpec
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.model.architecture import Architecture

type LayerSummary = dict[str, Any]  # name, output, weights, parameters[, state_size, gates]
type Shape = list[int | str]  # a letter stands for a dynamic axis

_MAX_WEIGHTS_LINE_LENGTH = 50


def describe_model(
    config: Config, preprocessor: Preprocessor, architecture: Architecture
) -> dict[str, Any]:
    """Return the total `parameters` and `state_size`, and the `layers` from input to readout."""
    layers: list[LayerSummary] = []

    def add_layer(name: str, output_shape: Shape, weight_prefix: str = "") -> LayerSummary:
        """The layer's weights are those named `weight_prefix` or `weight_prefix/...`."""
        specs = {
            weight_name: spec
            for weight_name, spec in architecture.weight_specs.items()
            if f"{weight_name}/".startswith(f"{weight_prefix}/")
        }
        layer = {
            "name": name,
            "output": output_shape,
            "weights": {weight_name: list(spec.shape) for weight_name, spec in specs.items()},
            "parameters": sum(math.prod(spec.shape) for spec in specs.values() if spec.trainable),
        }
        layers.append(layer)
        return layer

    sequence_axes: Shape = ["B", "T"]
    match input_spec := preprocessor.input_spec:
        case ImageSpec():
            sequence_axes = ["B", preprocessor.typical_length]
            add_layer("image", ["B", *input_spec.shape])
            add_layer(config.sequence, [*sequence_axes, preprocessor.input_width])
        case TokenSpec():
            add_layer("tokens", [*sequence_axes, len(architecture.embedding_shapes)])
            for channel, (_, width) in architecture.embedding_shapes.items():
                add_layer(
                    f"embedding of {channel}", [*sequence_axes, width], f"embedding/{channel}"
                )
        case _:
            add_layer("frames", [*sequence_axes, preprocessor.input_width])

    for directions in architecture.layers:
        width = directions[0].step.output.width
        for direction in directions:
            name = f"{config.cell} {direction.layer_index + 1}"
            if config.bidirectional:
                name += " backward" if direction.is_backward else " forward"
            layer = add_layer(name, [*sequence_axes, width], direction.name)
            layer["state_size"] = direction.step.state_size
            if gates := _describe_gates(direction.cell_step):
                layer["gates"] = gates
        if config.bidirectional:
            add_layer("both directions", [*sequence_axes, 2 * width])

    head_axes = sequence_axes if architecture.per_step else sequence_axes[:1]
    if not architecture.per_step:
        name = "last hidden state" if config.pool == "last" else f"{config.pool} over the steps"
        add_layer(name, [*head_axes, architecture.head.inputs])
    if config.dense:
        add_layer("dense, ReLU", [*head_axes, config.dense], "dense")
    name = "readout, tied" if architecture.has_tied_embeddings else "readout"
    add_layer(name, [*head_axes, architecture.objective.output_width], "readout")
    return {
        "parameters": architecture.parameter_count,
        "state_size": architecture.state_size,
        "layers": layers,
    }


def _describe_gates(step: Step) -> dict[str, Any]:
    """Describe each signal of the form `activation((concat(x, h) @ kernel + bias)[start:stop])`.

    The gates are in the order of their columns in the kernel.
    """
    gates = {}
    column_ranges = {}
    for name, signal in step.signals.items():
        chain = _follow_first_arguments(signal, depth=4)
        if [value.operation for value in chain] != ["slice", "add", "matmul", "concat"]:
            continue
        gate_slice, _, _, concatenation = chain
        if concatenation.arguments[0] is not step.x:
            continue
        column_ranges[name] = gate_slice.attributes
        gates[name] = {
            "input": [step.inputs, signal.width],
            "recurrent": [concatenation.width - step.inputs, signal.width],
            "bias": [signal.width],
            "parameters": (concatenation.width + 1) * signal.width,
            "signal": name,
        }
    names = sorted(gates, key=column_ranges.__getitem__)
    return {name.removesuffix("_gate"): gates[name] for name in names}


def _follow_first_arguments(value: Value, depth: int) -> list[Value]:
    """Return the first argument of `value`, the first argument of that, and so on to `depth`."""
    chain: list[Value] = []
    while len(chain) < depth and value.arguments:
        value = value.arguments[0]
        chain.append(value)
    return chain


def format_layer_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Format the result of `describe_model` as table rows: a header, the layers and a total."""
    rows = [["layer", "output", "weights", "parameters", "state"]]
    for layer in summary["layers"]:
        first_line, *other_lines = _wrap_weight_shapes(layer["weights"])
        parameter_count = f"{layer['parameters']:,}" if layer["parameters"] else ""
        state_size = f"{layer['state_size']:,}" if "state_size" in layer else ""
        output_shape = _format_shape(layer["output"])
        rows.append([layer["name"], output_shape, first_line, parameter_count, state_size])
        rows += [["", "", line, "", ""] for line in other_lines]
        for gate in layer.get("gates", {}).values():
            shapes = "  ".join(
                f"{key} {_format_shape(gate[key])}" for key in ("input", "recurrent", "bias")
            )
            title = gate["signal"].replace("_", " ")
            rows.append([f"  {title}", "", f"  {shapes}", f"({gate['parameters']:,})", ""])
    return [*rows, ["total", "", "", f"{summary['parameters']:,}", f"{summary['state_size']:,}"]]


def _wrap_weight_shapes(weight_shapes: dict[str, Shape]) -> list[str]:
    """Return at least one line of `name [shape]` entries."""
    lines = [""]
    for name, shape in weight_shapes.items():
        entry = f"{name.split('/', 2)[-1]} {_format_shape(shape)}"
        if lines[-1] and len(lines[-1] + entry) > _MAX_WEIGHTS_LINE_LENGTH:
            lines.append("")
        lines[-1] = f"{lines[-1]}  {entry}".strip()
    return lines


def _format_shape(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"
