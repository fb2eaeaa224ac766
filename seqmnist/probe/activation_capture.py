"""Runs one sequence forward and backward through the layers, and records every signal.

A scan returns only its outputs and the gradient with respect to its inputs, so each step is
instrumented. Its signals are appended to its output. Its input gains a zero perturbation that is
added to the state, so the gradient of the perturbation is the gradient of the state.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.compiler.ir import Value, make_input, make_value, topological_sort
from seqmnist.compiler.ops import concat, split
from seqmnist.compiler.scan_graph import GradientSpec
from seqmnist.compiler.step import Arrays, State, Step, Weight
from seqmnist.model.architecture import Architecture, LayerDirection
from seqmnist.model.forward_pass import embed_tokens, run_layer_stack


class SequenceGradients(NamedTuple):
    inputs: np.ndarray  # [T, I]
    states: np.ndarray  # [T, total width of the perturbed states]


def get_cell_signals(cell_step: Step) -> dict[str, Value]:
    """Return the states and named local variables of `cell_step`, by name.

    The key "h" defaults to the output. An output that has no other name gets the key "output".
    """
    states = {name: state.next for name, state in cell_step.states.items()}
    signals = {"h": cell_step.output} | states | dict(cell_step.signals)
    if cell_step.output not in signals.values():
        signals["output"] = cell_step.output
    return signals


def make_instrumented_step(step: Step, signals: list[Value], states: list[Value]) -> Step:
    """Return a copy of `step` with frozen weights, and a wider input and output.

    Its input is `step.x`, then a perturbation that is added to each node in `states`. Its output
    is `step.output`, then each node in `signals`.
    """
    input_widths = [step.inputs, *(state.width for state in states)]
    x, *perturbations = split(make_input("x", sum(input_widths)), input_widths)
    perturbation_by_state = dict(zip(states, perturbations, strict=True))
    copies = {step.x: x}
    for node in topological_sort([*step.results, *signals]):
        if node not in copies:
            arguments = [copies[argument] for argument in node.arguments]
            copies[node] = make_value(node.operation, *arguments, attributes=node.attributes)
        if node in perturbation_by_state:
            copies[node] = copies[node] + perturbation_by_state[node]
    return Step(
        sum(input_widths),
        {name: Weight(weight.shape, trainable=False) for name, weight in step.weights.items()},
        {name: State(state.initial, copies[state.next]) for name, state in step.states.items()},
        concat(*(copies[node] for node in (step.output, *signals))),
    )


class CapturedDirection:
    """The forward pass of one layer direction on `inputs` [T, I].

    `outputs`, `signals` and all gradients have shape [T, width]. They are in the time order of
    `inputs`, also for a backward direction.
    """

    def __init__(self, direction: LayerDirection, weights: Arrays, inputs: np.ndarray) -> None:
        step = direction.step
        signals = get_cell_signals(direction.cell_step)
        instrumented_step = make_instrumented_step(
            step, list(signals.values()), _get_computed_states(direction.cell_step)
        )
        self._time_order = slice(None, None, -1 if direction.is_backward else 1)
        self._input_width = step.inputs
        self._signal_width = instrumented_step.output.width - step.output.width
        self._scan = CpuScan(instrumented_step, gradient_spec=GradientSpec(inputs=True))

        perturbation_width = instrumented_step.inputs - step.inputs
        scan_inputs = self._make_scan_argument(inputs.astype(np.float32), perturbation_width)
        lengths = np.array([len(inputs)])
        scan_outputs, _, self._tape = self._scan.forward(
            scan_inputs, lengths, None, direction.select_weights(weights)
        )
        widths = [step.output.width, *(signal.width for signal in signals.values())]
        offsets = np.cumsum(widths)[:-1]
        self.outputs, *signal_values = np.split(scan_outputs[self._time_order], offsets, axis=1)
        self.signals = dict(zip(signals, signal_values, strict=True))

    def backward(self, output_gradient: np.ndarray) -> SequenceGradients:
        """Backpropagate the gradient with respect to `outputs`."""
        padded_gradient = self._make_scan_argument(output_gradient, self._signal_width)
        gradient = self._scan.backward(self._tape, padded_gradient).x
        assert gradient is not None
        return SequenceGradients(*np.split(gradient[self._time_order], [self._input_width], axis=1))

    def _make_scan_argument(self, array: np.ndarray, padding_width: int) -> np.ndarray:
        """Return a contiguous copy of `array` in scan order, with zero columns appended."""
        return np.pad(array, [(0, 0), (0, padding_width)])[self._time_order].copy()


def _get_computed_states(cell_step: Step) -> list[Value]:
    """Return the distinct next-state nodes, except copies of the input or of a previous state."""
    nodes = dict.fromkeys(state.next for state in cell_step.states.values())
    return [node for node in nodes if node.operation != "input"]


@dataclass(frozen=True)
class CapturedActivations:
    """The forward pass of all layers on one sequence. Directions concatenate forward first."""

    inputs: np.ndarray  # [T, I]: the first layer's input, so tokens are embedded
    outputs: np.ndarray  # [T, width]: the top layer's output
    layers: list[list[CapturedDirection]]

    @staticmethod
    def capture(
        architecture: Architecture, weights: Arrays, inputs: np.ndarray
    ) -> CapturedActivations:
        """Run the layers on `inputs`: floats [T, I], or token ids [T, channels]."""
        features = inputs
        if architecture.embedding_shapes:
            features = embed_tokens(
                architecture, weights, lambda table, channel: table[inputs[:, channel]], np.hstack
            )
        stack = run_layer_stack(
            architecture,
            features,
            lambda direction, layer_inputs: CapturedDirection(direction, weights, layer_inputs),
            lambda directions: np.hstack([direction.outputs for direction in directions]),
        )
        return CapturedActivations(features, stack.output, stack.layer_results)

    @property
    def signals(self) -> dict[str, np.ndarray]:
        """The values [T, width] of every signal, by "layerN/NAME"."""
        return {
            f"layer{number}/{name}": np.hstack([direction.signals[name] for direction in layer])
            for number, layer in enumerate(self.layers, start=1)
            for name in layer[0].signals
        }

    def backward(self, output_gradient: np.ndarray) -> SequenceGradients:
        """Backpropagate the gradient of `outputs` to `inputs` and to the top layer's states."""
        *lower_layers, top_layer = self.layers
        top_gradients = _backpropagate_layer(top_layer, output_gradient)
        input_gradient = top_gradients.inputs
        for layer in reversed(lower_layers):
            input_gradient = _backpropagate_layer(layer, input_gradient).inputs
        return SequenceGradients(input_gradient, top_gradients.states)


def _backpropagate_layer(
    layer: list[CapturedDirection], output_gradient: np.ndarray
) -> SequenceGradients:
    output_gradients = np.split(output_gradient, len(layer), axis=1)
    results = [
        direction.backward(gradient)
        for direction, gradient in zip(layer, output_gradients, strict=True)
    ]
    return SequenceGradients(
        inputs=np.sum([result.inputs for result in results], axis=0),
        states=np.hstack([result.states for result in results]),
    )
