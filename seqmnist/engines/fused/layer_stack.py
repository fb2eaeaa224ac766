"""Enqueue the forward and backward jobs of a model's recurrent layers."""

from typing import NamedTuple

import numpy as np

from seqmnist.backends.cpu.executable import Executable, Launch
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime.batch_partition import BatchPartition
from seqmnist.backends.cpu.runtime.buffers import GrowableBuffer
from seqmnist.backends.cpu.runtime.command_queue import BackwardJobs, CommandQueue
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, evaluate_graph
from seqmnist.compiler.scan_graph import ScanGraphs
from seqmnist.compiler.step import Arrays, Step
from seqmnist.model.architecture import Architecture, LayerDirection
from seqmnist.model.forward_pass import run_layer_stack
from seqmnist.model.scan_graphs import build_direction_graphs


class BoundExecutable(Executable):
    """An executable whose `weights` keep their addresses, so that its jobs can be reused."""

    def __init__(
        self,
        step: Step,
        graphs: ScanGraphs,
        options: CpuOptions,
        weights: Arrays,
        gradients: Arrays | None = None,
    ) -> None:
        super().__init__(step, graphs, options, gradients)
        self.weights = self.bind_weights(weights)
        self.pack_jobs = np.concatenate(
            [compiled.packed_weights.create_pack_jobs(self.weights) for compiled in self.passes]
        )

    def update_invariants(self) -> None:
        """Call this after the weights have changed, and before `pack_jobs` run."""
        for compiled in self.passes:
            compiled.packed_weights.update_invariants(self.weights)


class _CompiledDirection:
    """One direction of one layer, with the buffers that it keeps between training steps."""

    def __init__(
        self, direction: LayerDirection, executable: BoundExecutable, seed: np.ndarray
    ) -> None:
        self.executable = executable
        self.step = direction.step
        self._direction = direction
        self._seed = seed
        self._tape = GrowableBuffer()
        self._d_x = GrowableBuffer()
        self._d_initial_state = GrowableBuffer()

    def create_launch(self, partition: BatchPartition) -> Launch:
        tape = None
        if len(self.executable.passes) > 1:
            tape = self._tape.reserve(self.executable.count_tape_floats(partition))
        return Launch(
            partition, self._seed, tape, self._direction.layer_index, self._direction.is_backward
        )

    def create_backward_jobs(
        self, partition: BatchPartition, d_y_terms: list[np.ndarray], needs_d_x: bool
    ) -> tuple[BackwardJobs, np.ndarray]:
        """Return the jobs, and the array to which they write the gradient of the input."""
        d_x = self._d_x.reserve(partition.row_count if needs_d_x else 0, self.step.inputs)
        self.d_initial_state = self._d_initial_state.reserve(
            partition.batch_size, self.step.state_size
        )
        buffers = {f"d_y{index}": term for index, term in enumerate(d_y_terms)}
        buffers |= {"d_x": d_x, "d_initial_state": self.d_initial_state}
        return self.executable.create_backward_jobs(self.create_launch(partition), buffers), d_x


class _ForwardJobs(NamedTuple):
    jobs: np.ndarray
    layer_output: np.ndarray  # both directions of a layer write their columns of this array


class LayerStack:
    """All recurrent layers. The two directions of a layer run concurrently.

    Sequences are concatenated as [N, width]. Enqueueing a pass invalidates its earlier jobs. With
    `gradients`, the stack is compiled for training.
    """

    def __init__(
        self,
        architecture: Architecture,
        options: CpuOptions,
        weights: Arrays,
        gradients: Arrays | None = None,
        input_dropout: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        self._architecture = architecture
        self._has_embeddings = bool(architecture.embedding_shapes)
        self.seed = np.zeros(1, np.int64)
        self._layers: list[list[_CompiledDirection]] = []
        is_training = gradients is not None
        for layer in architecture.layers:
            self._layers.append([])
            for direction in layer:
                graphs = build_direction_graphs(
                    architecture, direction, is_training, input_dropout, dropout
                )
                executable = BoundExecutable(
                    direction.step,
                    graphs,
                    options,
                    direction.select_weights(weights),
                    None if gradients is None else direction.select_weights(gradients),
                )
                self._layers[-1].append(_CompiledDirection(direction, executable, self.seed))
        self._directions = [direction for layer in self._layers for direction in layer]
        self._outputs = [GrowableBuffer() for _ in self._layers]
        self.executables = [direction.executable for direction in self._directions]
        self.cost = sum(executable.cost for executable in self.executables)
        self.block_steps = max(
            executable.forward.program.block_steps for executable in self.executables
        )
        self.direction_count = len(self._layers[0])
        self.pack_tables = [
            np.concatenate([direction.executable.pack_jobs for direction in layer])
            for layer in self._layers
        ]

    def compute_initial_state(self) -> np.ndarray:
        """Return [1, state_size]."""
        states = [
            executable.compute_initial_state(executable.weights) for executable in self.executables
        ]
        return np.concatenate(states, axis=1)

    def enqueue_forward(
        self, queue: CommandQueue, partition: BatchPartition, x: np.ndarray, state: np.ndarray
    ) -> np.ndarray:
        """Return the array that will hold the top layer's outputs. `state` is updated in place."""

        def create_jobs(direction: LayerDirection, layer_input: np.ndarray) -> _ForwardJobs:
            direction_index = int(direction.is_backward)
            compiled = self._layers[direction.layer_index][direction_index]
            has_all_steps = self._architecture.returns_sequences(direction.layer_index)
            row_count = partition.row_count if has_all_steps else partition.batch_size
            width = direction.step.output.width * self.direction_count
            y = self._outputs[direction.layer_index].reserve(row_count, width)
            direction_state = state[:, direction.state_slice]
            buffers = {
                "x": layer_input,
                "y": _select_columns(y, direction_index, self.direction_count),
                "initial_state": direction_state,
                "final_state": direction_state,
            }
            launch = compiled.create_launch(partition)
            return _ForwardJobs(compiled.executable.forward.create_jobs(launch, buffers), y)

        def enqueue_layer(directions: list[_ForwardJobs]) -> np.ndarray:
            queue.enqueue_phase(np.concatenate([direction.jobs for direction in directions]))
            return directions[0].layer_output

        return run_layer_stack(self._architecture, x, create_jobs, enqueue_layer).output

    def enqueue_backward(
        self, queue: CommandQueue, partition: BatchPartition, d_y: np.ndarray
    ) -> list[np.ndarray]:
        """Return arrays whose sum will be the gradient of x, if the model has embeddings."""
        d_y_terms = [d_y]
        for layer in reversed(self._layers):
            needs_d_x = layer is not self._layers[0] or self._has_embeddings
            layer_jobs = []
            d_x_terms = []
            for index, direction in enumerate(layer):
                terms = [_select_columns(term, index, len(layer)) for term in d_y_terms]
                jobs, d_x = direction.create_backward_jobs(partition, terms, needs_d_x)
                layer_jobs.append(jobs)
                d_x_terms.append(d_x)
            queue.enqueue_backward_jobs(*layer_jobs)
            d_y_terms = d_x_terms
        return d_y_terms

    def finish_gradients(self, uses_initial_state: bool) -> None:
        """A learned initial state gets no gradient from a batch that continues a carried state."""
        for direction in self._directions:
            d_initial_state = direction.d_initial_state if uses_initial_state else None
            direction.executable.finish_gradients(direction.executable.weights, d_initial_state)

    def apply_constraints(self) -> None:
        """Replace each constrained weight, from the values that all had before."""
        for executable in self.executables:
            if constraints := executable.step.constraints:
                weights = executable.weights
                results = evaluate_graph(list(constraints.values()), weights, NUMPY_OPERATIONS)
                copies = [result.copy() for result in results]
                for name, result in zip(constraints, copies, strict=True):
                    weights[executable.step.weight_values[name]][...] = result


def _select_columns(array: np.ndarray, direction_index: int, direction_count: int) -> np.ndarray:
    width = array.shape[1] // direction_count
    return array[:, direction_index * width : (direction_index + 1) * width]
