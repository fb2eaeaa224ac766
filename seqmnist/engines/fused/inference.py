"""The forward pass of a whole model in float32, on batches or one step at a time."""

import dataclasses
from collections.abc import Callable

import numpy as np

from seqmnist.backends.cpu.executable import Launch
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime.batch_partition import partition_rows, partition_sequences
from seqmnist.backends.cpu.runtime.command_queue import CommandQueue, choose_thread_count
from seqmnist.compiler.scan_graph import ScanOptions, build_layer_graphs
from seqmnist.compiler.step import Arrays
from seqmnist.engines.fused.layer_stack import BoundExecutable, LayerStack
from seqmnist.model.architecture import Architecture

_PACKING_COST_ROWS = 16  # packing the weights takes about as long as this many rows


class InferenceRunner:
    def __init__(self, architecture: Architecture, weights: Arrays, max_threads: int) -> None:
        self._max_threads = max_threads
        self._is_per_step = architecture.per_step
        options = CpuOptions(max_threads)
        self.stack = LayerStack(architecture, options, weights)
        prediction = architecture.objective.compute_prediction(architecture.head.output)
        head = dataclasses.replace(architecture.head, output=prediction)
        graphs = build_layer_graphs(head, ScanOptions(), None)
        self._head = BoundExecutable(head, graphs, options, weights)

    def pack_weights(self) -> None:
        """Call this before the first launch, and after the weights have changed."""
        for executable in (*self.stack.executables, self._head):
            executable.update_invariants()
        cost = _PACKING_COST_ROWS * (self.stack.cost + self._head.cost)
        queue = CommandQueue(self._max_threads, cost)
        queue.enqueue_phase(*self.stack.pack_tables, self._head.pack_jobs).build_launcher()()

    def build_launcher(
        self, x: np.ndarray, lengths: np.ndarray, state: np.ndarray
    ) -> tuple[Callable[[], None], np.ndarray]:
        """Return a function, and the predictions that it writes. It updates `state` in place."""
        prediction_count = len(x) if self._is_per_step else len(lengths)
        stack_cost = len(x) * self.stack.cost
        head_cost = prediction_count * self._head.cost
        stack_threads = choose_thread_count(self._max_threads, stack_cost)
        head_threads = choose_thread_count(self._max_threads, head_cost)
        queue = CommandQueue(self._max_threads, stack_cost + head_cost)
        partition = partition_sequences(lengths, stack_threads, False, self.stack.direction_count)
        y = self.stack.enqueue_forward(queue, partition, x, state)
        predictions = np.empty((prediction_count, self._head.step.output.width), np.float32)
        launch = Launch(partition_rows(prediction_count, head_threads), self.stack.seed)
        queue.enqueue_phase(self._head.forward.create_jobs(launch, {"x": y, "y": predictions}))
        return queue.build_launcher(), predictions


class Stepper:
    """Runs a unidirectional model on one sequence, one step at a time.

    Write a step's features to `inputs`, or call `set_tokens`. Then `advance()` fills `answer`.
    """

    def __init__(self, architecture: Architecture, weights: Arrays) -> None:
        if len(architecture.layers[0]) > 1:
            raise ValueError("a bidirectional model cannot run one step at a time")
        self._runner = InferenceRunner(architecture, weights, 1)
        self._runner.pack_weights()
        self.inputs = np.zeros(architecture.layers[0][0].step.inputs, np.float32)
        self._state = self._runner.stack.compute_initial_state()
        self.advance, predictions = self._runner.build_launcher(
            self.inputs[None], np.ones(1, np.int64), self._state
        )
        self.output = predictions[0]
        self._tables = [weights[f"embedding/{name}"] for name in architecture.embedding_shapes]
        self._channel_inputs = list(self.inputs.reshape(len(self._tables) or 1, -1))

    def reset(self, state: np.ndarray | None = None) -> None:
        """Set the [1, state_size] state. None means the initial state."""
        self._state[...] = self._runner.stack.compute_initial_state() if state is None else state

    def get_state(self) -> np.ndarray:
        return self._state.copy()

    def set_tokens(self, token_ids: np.ndarray) -> None:
        """Embed one token for each channel into `inputs`."""
        for inputs, table, token_id in zip(
            self._channel_inputs, self._tables, token_ids, strict=True
        ):
            inputs[:] = table[token_id]
