"""`CpuScan`: the CPU implementation of `backends.base.Scan`."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from seqmnist.backends.base import ScanGradients, ScanResult
from seqmnist.backends.cpu.arrays import view_memory
from seqmnist.backends.cpu.executable import CompiledPass, Executable, Launch
from seqmnist.backends.cpu.gradient_buffers import GradientBuffers
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.packed_weights import WeightArrays
from seqmnist.backends.cpu.runtime.batch_partition import (
    BatchPartition,
    BatchSizes,
    partition_sequences,
)
from seqmnist.backends.cpu.runtime.buffers import RecyclingAllocator
from seqmnist.backends.cpu.runtime.command_queue import (
    CommandQueue,
    allocate_workspace,
    choose_thread_count,
)
from seqmnist.backends.cpu.runtime.thread_pool import SHORT_SPIN_SECONDS
from seqmnist.compiler.scan_graph import GradientSpec, ScanOptions, build_layer_graphs
from seqmnist.compiler.step import Step
from seqmnist.utils.locks import ForkSafeLock

_MAX_PLANS = 32  # equal layers and directions of a model share one scan


class CpuTape(NamedTuple):
    """Only `activations` is new data, so a framework can keep a tape in tensors of its own."""

    activations: Any  # flat float32, with a private layout
    lengths: np.ndarray
    weights: Mapping[str, Any]
    seed: int
    reverse: bool
    uses_own_initial_state: bool
    time_major: bool = False


class _Plan(NamedTuple):
    """A pass, enqueued for given addresses of the weights and the tape. It owns neither."""

    weights: WeightArrays
    pass_arguments: list[int]
    launch: Callable[[], None]


class _Batch(NamedTuple):
    """What calls with equal lengths share. Other lengths may reallocate the working memory."""

    key: tuple[int, int, bytes]
    partition: BatchPartition
    cost: int
    tape_size: int
    zero_states: np.ndarray  # [B, state_size]
    plans: dict[tuple[Any, ...], _Plan]


class CpuScan:
    """Runs `step` on `cpu_options.arrays`. Without a `gradient_spec`, it has no backward pass.

    Python runs slowly after a pass has evicted it from the caches. So the jobs of a pass are
    enqueued once, and later calls replace only the addresses of the I/O buffers.
    """

    def __init__(
        self,
        step: Step,
        options: ScanOptions | None = None,
        gradient_spec: GradientSpec | None = None,
        cpu_options: CpuOptions | None = None,
    ) -> None:
        self.step = step
        self._options = options or ScanOptions()
        self._spec = gradient_spec
        self._cpu_options = cpu_options or CpuOptions()
        self._arrays = self._cpu_options.arrays
        graphs = build_layer_graphs(step, self._options, gradient_spec)
        if gradient_spec:
            self._gradients = GradientBuffers(step, graphs, self._cpu_options)
            graphs = self._gradients.graphs
        destinations = self._gradients.arrays if gradient_spec else None
        self._executable = Executable(step, graphs, self._cpu_options, destinations)
        self._workspace = allocate_workspace()
        self._tape_allocator = RecyclingAllocator(self._cpu_options.zero_new_tapes)
        self._seed = np.zeros(1, np.int64)
        self._batch: _Batch | None = None
        self._lock = ForkSafeLock()  # guards the working memory

    def forward(
        self,
        x: Any,
        lengths: np.ndarray,
        state: Any,
        weights: Mapping[str, Any],
        seed: int = 0,
        reverse: bool = False,
        time_major: bool = False,
    ) -> ScanResult[Any]:
        """With `time_major`, the rows of x and y are [T, B], and all `lengths` must be equal."""
        arrays = self._arrays
        output_rows = x.shape[:-1] if self._options.return_sequences else [len(lengths)]
        y = arrays.allocate(*output_rows, self.step.output.width)
        final_state = arrays.allocate(len(lengths), self.step.state_size)
        with self._lock:
            batch = self._get_batch(lengths)
            activations = None
            if self._spec:
                activations = arrays.wrap_array(self._tape_allocator.allocate(batch.tape_size))
            tape = CpuTape(activations, lengths, weights, seed, reverse, state is None, time_major)
            if state is None:
                state = self._compute_initial_states(batch, weights)
            buffers = {"x": x, "y": y, "initial_state": state, "final_state": final_state}
            self._run_pass(self._executable.forward, batch, tape, buffers)
        return ScanResult(y, final_state, tape if self._spec else None)

    def backward(self, tape: CpuTape, d_y: Any, d_final_state: Any = None) -> ScanGradients[Any]:
        if self._spec is None:
            raise ValueError("backward() needs a scan that was compiled with a gradient_spec")
        arrays = self._arrays
        d_initial_state = arrays.allocate(len(tape.lengths), self.step.state_size)
        with self._lock:
            batch = self._get_batch(tape.lengths)
            d_x = None
            if self._spec.inputs:
                has_all_steps = self._options.return_sequences
                input_rows = d_y.shape[:-1] if has_all_steps else [batch.partition.row_count]
                d_x = arrays.allocate(*input_rows, self.step.inputs)
            buffers = {
                "d_y0": d_y,
                "d_x": d_x,
                "d_initial_state": d_initial_state,
                "d_final_state": batch.zero_states if d_final_state is None else d_final_state,
            }
            plan = self._run_pass(self._executable.passes[-1], batch, tape, buffers)
            self._executable.finish_gradients(
                plan.weights, d_initial_state if tape.uses_own_initial_state else None
            )
            d_weights = self._gradients.copy_gradients()
        return ScanGradients(d_x, d_initial_state if self._spec.states else None, d_weights)

    def count_tape_floats(self, sizes: BatchSizes) -> int:
        """Return the size of `CpuTape.activations` for a batch of these `sizes`."""
        return self._executable.count_tape_floats(sizes)

    def _get_batch(self, lengths: np.ndarray) -> _Batch:
        """The partition depends only on `lengths`, so both passes agree on the tape's layout."""
        key = os.getpid(), len(lengths), lengths.tobytes()  # a forked child has its own threads
        if self._batch is None or self._batch.key != key:
            cost = int(lengths.sum()) * self._executable.cost
            thread_count = choose_thread_count(self._cpu_options.max_threads, cost)
            block_steps = self._executable.forward.program.block_steps
            partition = partition_sequences(
                lengths, thread_count, self._spec is not None, block_steps=block_steps
            )
            tape_size = self._executable.count_tape_floats(partition)
            zero_row = np.zeros(self.step.state_size, np.float32)
            zero_states = np.broadcast_to(zero_row, (len(lengths), len(zero_row)))
            self._batch = _Batch(key, partition, cost, tape_size, zero_states, {})
        return self._batch

    def _compute_initial_states(self, batch: _Batch, weights: Mapping[str, Any]) -> np.ndarray:
        """Return the step's own initial state, [B, state_size]."""
        if self.step.has_zero_initial_state:
            return batch.zero_states
        views = self._view_weights(self._locate_weights(weights))
        row = self._executable.compute_initial_state(views)
        return np.broadcast_to(row, batch.zero_states.shape)

    def _run_pass(
        self, compiled: CompiledPass, batch: _Batch, tape: CpuTape, buffers: dict[str, Any]
    ) -> _Plan:
        weight_addresses = self._locate_weights(tape.weights)
        tape_address = 0
        if self._spec:
            tape_shape = (batch.tape_size,)
            tape_address = self._arrays.locate_contiguous("the tape", tape.activations, tape_shape)
        key = compiled, tape.reverse, tape.time_major, tape_address, *weight_addresses
        if plan := batch.plans.get(key):
            compiled.arguments[:] = plan.pass_arguments
            compiled.bind_buffers(batch.partition, buffers)
        else:
            if len(batch.plans) == _MAX_PLANS:
                batch.plans.clear()
            launch = Launch(
                batch.partition,
                self._seed,
                view_memory(tape_address, batch.tape_size) if tape_address else None,
                reverse=tape.reverse,
                time_major=tape.time_major,
            )
            weights = self._view_weights(weight_addresses)
            plan = self._build_plan(compiled, launch, batch.cost, weights, buffers)
            batch.plans[key] = plan
        self._seed[0] = tape.seed
        compiled.packed_weights.update_invariants(plan.weights)
        plan.launch()
        return plan

    def _build_plan(
        self,
        compiled: CompiledPass,
        launch: Launch,
        cost: int,
        weights: WeightArrays,
        buffers: dict[str, Any],
    ) -> _Plan:
        options = self._cpu_options
        queue = CommandQueue(options.max_threads, cost, SHORT_SPIN_SECONDS, options.openmp)
        queue.enqueue_phase(compiled.packed_weights.create_pack_jobs(weights))
        if compiled is self._executable.forward:
            queue.enqueue_phase(compiled.create_jobs(launch, buffers))
        else:
            queue.enqueue_backward_jobs(self._executable.create_backward_jobs(launch, buffers))
        compiled.release_arrays()
        return _Plan(weights, compiled.arguments[:], queue.build_launcher(self._workspace))

    def _locate_weights(self, weights: Mapping[str, Any]) -> list[int]:
        locate = self._arrays.locate_contiguous
        return [locate(name, weights[name], spec.shape) for name, spec in self.step.weights.items()]

    def _view_weights(self, addresses: list[int]) -> WeightArrays:
        pairs = zip(self.step.weight_values.values(), addresses, strict=True)
        return {value: view_memory(address, *value.shape) for value, address in pairs}
