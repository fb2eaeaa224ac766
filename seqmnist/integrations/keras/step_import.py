"""Assembles a Step from a Keras cell's captured graphs."""

import contextlib
import functools
import operator
from collections.abc import Sequence

import numpy as np

from seqmnist.cells.base import select_signals
from seqmnist.compiler.ir import EquationError, Value, make_input, make_weight, topological_sort
from seqmnist.compiler.ops import broadcast_batch, in_training
from seqmnist.compiler.step import MAX_OPERATIONS, State, Step, Weight
from seqmnist.integrations.keras.graph_capture import CapturedGraph
from seqmnist.integrations.keras.graph_import import GraphImporter, SymbolicTensor
from seqmnist.integrations.keras.index_tensors import (
    TOO_MANY_OPERATIONS,
    UnsupportedOperationError,
    ValueTable,
)
from seqmnist.integrations.keras.matrix_table import MatrixTable, is_matrix_update
from seqmnist.integrations.tensorflow.tf_import import tf

# A cell's digest covers its step at 16 units, and stored runs have the digest of the unrolled step.
_MAX_UNROLLED_STATE_WIDTH = 16 * 16


class ImportedGraph:
    """The outputs of a CapturedGraph as IR Values. `inputs` is x followed by the states."""

    def __init__(
        self,
        captured: CapturedGraph,
        inputs: list[Value],
        weights: dict[str, Weight],
        table: ValueTable,
    ) -> None:
        self.captured = captured
        self.inputs = inputs
        self.weights = [make_weight(name, weight.shape) for name, weight in weights.items()]
        previous_inputs = [
            make_input(f"previous {index}", value.width) for index, value in enumerate(inputs)
        ]
        self._table = table
        arguments = [self._table.get_batch_indices(value, [value.width]) for value in inputs]
        for value, weight in zip(self.weights, weights.values(), strict=True):
            arguments.append(self._table.get_indices(value).reshape(weight.shape))
        for value in previous_inputs:
            arguments.append(self._table.get_batch_indices(value, [value.width]))
        self._importer = GraphImporter(
            captured.function.graph,
            [SymbolicTensor(indices) for indices in arguments],
            self._table,
            per_sequence_ops=captured.first_call_ops,
        )

        outputs = captured.outputs
        self.results = [
            broadcast_batch(self._import_batch(tensor), inputs[0]) for tensor in outputs.results
        ]
        self.initial_states = [self._import_batch(tensor) for tensor in outputs.initial_states]
        self.penalties = [self._import_matrix(tensor) for tensor in outputs.penalties]
        self.constraints = {
            name: self._import_matrix(tensor) for name, tensor in outputs.constraints.items()
        }
        if not set(previous_inputs).isdisjoint(topological_sort(self.results)):
            raise UnsupportedOperationError(
                "values that it keeps between steps, outside its states"
            )

    @property
    def random_values(self) -> dict[str, Value]:
        """The Value of each imported random op, by op name."""
        return self._importer.random_values

    def import_local_variables(self) -> dict[str, Value]:
        """Return the floating-point local variables of `call` that have a row per sequence."""
        variables = {}
        for name, tensor in self.captured.local_variables.items():
            if tf.is_symbolic_tensor(tensor) and tensor.dtype.is_floating:
                with contextlib.suppress(EquationError):  # it has no batch axis, like a weight
                    if self._table.is_signal(self._importer.import_tensor(tensor)):
                        variables[name] = self._import_batch(tensor)
        return variables

    def _import_batch(self, tensor: tf.Tensor) -> Value:
        return self._table.materialize_batch(self._importer.import_tensor(tensor))

    def _import_matrix(self, tensor: tf.Tensor) -> Value:
        indices = np.atleast_2d(self._importer.import_tensor(tensor))
        return self._table.materialize_value(indices.reshape(-1, indices.shape[-1]))


def import_modes(
    captured_graphs: Sequence[CapturedGraph],
    inputs: list[Value],
    weights: dict[str, Weight],
    output_width: int,
) -> list[ImportedGraph]:
    """Import each of `captured_graphs`, with a MatrixTable if the cell has a matrix state.

    That is a state that is wider than the output and is updated with a broadcast vector.
    """

    def import_graphs(table_class: type[ValueTable]) -> list[ImportedGraph]:
        return [ImportedGraph(graph, inputs, weights, table_class()) for graph in captured_graphs]

    max_vector_width = max(output_width, _MAX_UNROLLED_STATE_WIDTH)
    if any(state.width > max_vector_width for state in inputs[1:]):
        graphs = import_graphs(MatrixTable)
        wide_states = [state for state in graphs[0].results[1:] if state.width > max_vector_width]
        if any(map(is_matrix_update, wide_states)):
            return graphs
    return import_graphs(ValueTable)


def merge_modes(inference: ImportedGraph, training: ImportedGraph) -> list[Value]:
    """Return the output and the next states, with `in_training` where the two modes differ."""
    results = []
    for training_result, inference_result in zip(training.results, inference.results, strict=True):
        if training_result is inference_result:
            results.append(training_result)
        else:
            results.append(in_training(training_result, inference_result))
    if len(topological_sort(results)) > MAX_OPERATIONS:
        raise UnsupportedOperationError(TOO_MANY_OPERATIONS)
    if not all(state.is_batch_invariant for state in inference.initial_states):
        raise UnsupportedOperationError("a random first state")
    return results


def assemble_step(
    inference: ImportedGraph,
    results: list[Value],
    weights: dict[str, Weight],
    state_names: list[str],
) -> Step:
    """Return the Step that computes `results`. All its other parts come from `inference`."""
    output, *next_states = results
    states = {
        name: State(initial_state, next_state)
        for name, initial_state, next_state in zip(
            state_names, inference.initial_states, next_states, strict=True
        )
    }
    signals = _collect_signals(inference, state_names)
    penalty = functools.reduce(operator.add, inference.penalties) if inference.penalties else None
    input_width = inference.inputs[0].width
    return Step(input_width, weights, states, output, signals, penalty, inference.constraints)


def _collect_signals(graph: ImportedGraph, state_names: list[str]) -> dict[str, Value]:
    """Return the local variables, and under its own name each state that no variable holds."""
    signals = select_signals(graph.import_local_variables(), graph.inputs)
    named_values = set(signals.values())
    for name, next_state in zip(state_names, graph.results[1:], strict=True):
        if next_state not in named_values:
            signals[name] = next_state
    return signals
