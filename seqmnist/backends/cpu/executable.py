"""Compiled scan graphs with their working memory, and the jobs that run them on given arrays."""

import ctypes
import itertools
from typing import NamedTuple

import numpy as np

from seqmnist.backends.cpu.codegen.gemm import emit_gemm
from seqmnist.backends.cpu.codegen.scan import PassArguments, ShardArguments, emit_scan
from seqmnist.backends.cpu.lowering import GRADIENT_SUMS, LoweredPass, lower_graphs
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.packed_weights import PackedWeights, WeightArrays
from seqmnist.backends.cpu.program import (
    BLOCK,
    CHECKPOINT,
    FLOAT32_BYTES,
    RING,
    SCRATCH,
    TAPE,
    list_io_buffers,
)
from seqmnist.backends.cpu.quantized_layout import quantize_matmuls
from seqmnist.backends.cpu.runtime.batch_partition import BatchPartition, BatchSizes
from seqmnist.backends.cpu.runtime.buffers import GrowableBuffer, get_address
from seqmnist.backends.cpu.runtime.command_queue import BackwardJobs
from seqmnist.backends.cpu.runtime.thread_pool import make_argument_buffer
from seqmnist.backends.cpu.weight_gradients import WeightGradients
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, evaluate_graph
from seqmnist.compiler.ir import topological_sort
from seqmnist.compiler.scan_graph import ScanGraphs, make_initial_state_gradient
from seqmnist.compiler.step import Arrays, Step

_get_field_index = ShardArguments._fields.index
_FUNCTION = _get_field_index("function")
_PASS_ARGUMENTS = _get_field_index("pass_arguments")
_RING = _get_field_index("ring")
_START_STEP = _get_field_index("start_step")
_STOP_STEP = _get_field_index("stop_step")


class Launch(NamedTuple):
    """The arguments that a forward pass and its backward pass share."""

    partition: BatchPartition
    seed: np.ndarray  # one int64, which the jobs read when they run
    tape: np.ndarray | None = None  # `Executable.count_tape_floats` aligned floats
    layer_index: int = 0  # gives each layer its own random values
    reverse: bool = False
    time_major: bool = False  # whether the I/O rows are [T, B]; the lengths must then be equal


class CompiledPass:
    """The machine code, the packed weights and the scratch of one pass."""

    def __init__(self, lowered: LoweredPass, options: CpuOptions) -> None:
        if options.dtype.is_quantized:
            lowered = quantize_matmuls(lowered)
        self.program = lowered.program
        self.packed_weights = PackedWeights(lowered.invariants, options)
        self._function = options.compile_kernel(emit_scan, self.program)
        self._gemm_function = options.compile_kernel(emit_gemm)
        self._buffer_widths = lowered.buffer_widths
        self._per_step_buffers = set(list_io_buffers(self.program.body))
        self._scratch = GrowableBuffer()
        self._history = GrowableBuffer()
        self._block = GrowableBuffer()
        word_count = len(PassArguments._fields) + 2 * len(self.program.io_buffers)
        self.arguments = make_argument_buffer([0] * word_count)  # of all jobs
        self._locate_rows = options.arrays.locate_rows
        self._referenced_memory: object = None  # keeps the jobs' addresses valid

    def create_jobs(self, launch: Launch, buffers: Arrays) -> np.ndarray:
        """Return one job per shard, on the I/O `buffers`. This invalidates earlier jobs."""
        partition = launch.partition
        scratch_width = self.program.row_strides[SCRATCH] // FLOAT32_BYTES
        self._scratch.reserve(partition.scratch_row_count, scratch_width)
        block_rows = partition.batch_size * min(self.program.block_steps, partition.step_count)
        if len(self.program.segments) > 1:
            self._block.reserve(block_rows, self.program.row_strides[BLOCK] // FLOAT32_BYTES)
        if self.program.is_backward and self.program.has_checkpoints:
            self._history.reserve(block_rows, self.program.row_strides[CHECKPOINT] // FLOAT32_BYTES)
        tape_address = 0 if launch.tape is None else get_address(launch.tape)
        direction = -1 if launch.reverse else 1
        start_rows = partition.start_rows[direction]
        if launch.time_major:
            start_rows = partition.time_major_start_rows[direction]
            direction *= partition.batch_size
        words = list(
            PassArguments(
                gemm=self._gemm_function,
                matrices=self.packed_weights.matrices_address,
                invariants=self.packed_weights.row_address,
                scratch=self._scratch.address,
                tape=tape_address,
                checkpoints=tape_address + partition.row_count * self.program.row_strides[TAPE],
                history=self._history.address,
                block=self._block.address,
                batch_size=partition.batch_size,
                step_count=partition.step_count,
                active_counts=partition.active_counts_address,
                tape_starts=partition.tape_starts_address,
                order=get_address(partition.order),
                start_rows=get_address(start_rows),
                direction=direction,
                seed=get_address(launch.seed),
                layer_index=launch.layer_index,
            )
        )
        self.arguments[: len(words)] = words
        self.bind_buffers(partition, {name: buffers[name] for name in self.program.io_buffers})
        self._referenced_memory = launch, buffers
        jobs = partition.jobs.copy()
        jobs[:, _FUNCTION] = self._function
        jobs[:, _PASS_ARGUMENTS] = ctypes.addressof(self.arguments)
        return jobs

    def bind_buffers(self, partition: BatchPartition, buffers: Arrays) -> None:
        """Write the addresses of `buffers` to `arguments`. Other I/O buffers keep theirs."""
        for index, name in enumerate(self.program.io_buffers):
            if name in buffers:
                is_per_step = name in self._per_step_buffers
                row_count = partition.row_count if is_per_step else partition.batch_size
                shape = row_count, self._buffer_widths[name]
                start = len(PassArguments._fields) + 2 * index
                self.arguments[start : start + 2] = self._locate_rows(name, buffers[name], shape)

    def release_arrays(self) -> None:
        """Drop the references to the arrays of the latest jobs. The caller then owns them."""
        self._referenced_memory = None


class Executable:
    """The compiled `graphs` of `step`. Weight gradients are written to `gradients`, by name.

    Attributes:
        passes: the forward pass, followed by the backward pass if there is one.
        cost: the approximate multiply-adds of all passes, for one row.
    """

    def __init__(
        self, step: Step, graphs: ScanGraphs, options: CpuOptions, gradients: Arrays | None = None
    ) -> None:
        self.step = step
        lowered = lower_graphs(graphs, options.dtype.itemsize)
        self.forward = CompiledPass(lowered.forward, options)
        self.passes = [self.forward]
        if lowered.backward:
            self.passes.append(CompiledPass(lowered.backward, options))
        self.cost = sum(compiled.program.cost for compiled in self.passes)
        if gradients is not None:
            self._weight_gradients = WeightGradients(lowered, gradients, options)
        self._carried_sums = lowered.carried_sums
        self._gradient_sums = GrowableBuffer()
        self._rings = GrowableBuffer(), GrowableBuffer()
        self._initial_values = [state.initial for state in step.states.values()]
        initial_dependencies = topological_sort(self._initial_values)
        self._has_learned_state = any(value.operation == "weight" for value in initial_dependencies)
        self._initial_state: np.ndarray | None = None

    def bind_weights(self, weights: Arrays) -> WeightArrays:
        """Return matrix views of `weights`, keyed by the step's placeholders."""
        views = {}
        for name, placeholder in self.step.weight_values.items():
            array = weights[name]
            if array.dtype != np.float32 or not array.flags.c_contiguous:
                raise ValueError(
                    f"weight {name!r}: expected a contiguous float32 array, got {array.dtype} with "
                    f"strides {array.strides}"
                )
            views[placeholder] = array.reshape(placeholder.shape)
        return views

    def compute_initial_state(self, weights: WeightArrays) -> np.ndarray:
        """Return the step's own initial state, [1, state_size]. The caller must not modify it."""
        if self._initial_state is None or self._has_learned_state:
            rows = evaluate_graph(self._initial_values, weights, NUMPY_OPERATIONS)
            self._initial_state = np.concatenate([np.empty((1, 0), np.float32), *rows], axis=1)
        return self._initial_state

    def count_tape_floats(self, partition: BatchPartition | BatchSizes) -> int:
        """The tape holds a row for each step, followed by the checkpoints."""
        program = self.forward.program
        tape_bytes = partition.row_count * program.row_strides[TAPE]
        if program.has_checkpoints:
            checkpoint_count = -(-partition.step_count // program.block_steps)
            tape_bytes += checkpoint_count * partition.batch_size * program.row_strides[CHECKPOINT]
        return tape_bytes // FLOAT32_BYTES

    def create_backward_jobs(self, launch: Launch, buffers: Arrays) -> BackwardJobs:
        """Return the jobs of the last pass, chunk by chunk, with those of the weight gradients.

        Chunks alternate between two rings: one is accumulated while the next is computed.
        """
        partition = launch.partition
        last_pass = self.passes[-1]
        if self._carried_sums:
            width = sum(value.width for value in self._carried_sums)
            self._sequence_sums = self._gradient_sums.reserve(partition.batch_size, width)
            buffers = {**buffers, GRADIENT_SUMS: self._sequence_sums}
        template = last_pass.create_jobs(launch, buffers)
        ring_stride = last_pass.program.row_strides[RING]
        max_chunk_rows = max(chunk.row_count for chunk in partition.chunks)
        for ring in self._rings[: len(partition.chunks)]:
            ring.reserve(max_chunk_rows, ring_stride // FLOAT32_BYTES)
        chunk_indices = range(len(partition.chunks))[:: -1 if last_pass.program.is_backward else 1]
        scans = []
        chunk_rings = []
        for chunk_index, ring in zip(chunk_indices, itertools.cycle(self._rings)):
            chunk = partition.chunks[chunk_index]
            ring_address = ring.address - chunk.start_row * ring_stride
            jobs = template.copy()
            jobs[:, _RING] = ring_address
            jobs[:, _START_STEP] = chunk.start_step
            jobs[:, _STOP_STEP] = chunk.stop_step
            scans.append(jobs)
            chunk_rings.append((chunk_index, ring_address))
        tape_address = 0 if launch.tape is None else get_address(launch.tape)
        gradient_jobs = self._weight_gradients.create_jobs(partition, chunk_rings, tape_address)
        return BackwardJobs(scans, *gradient_jobs)

    def finish_gradients(self, weights: WeightArrays, d_initial_state: np.ndarray | None) -> None:
        """Complete the weight gradients, after the backward jobs have run.

        `d_initial_state` is that I/O buffer, or None if the step's own initial state was not used.
        """
        if self._has_learned_state:
            if d_initial_state is None:
                d_initial_state = np.zeros((1, self.step.state_size), np.float32)
            summed = d_initial_state.sum(axis=0, keepdims=True)
            weights = {**weights, make_initial_state_gradient(self.step): summed}
        if self._carried_sums:
            bounds = list(itertools.accumulate(value.width for value in self._carried_sums))
            with np.errstate(all="ignore"):  # divergence is reported through the loss
                sums = np.split(self._sequence_sums.sum(axis=0, keepdims=True), bounds[:-1], axis=1)
            weights = {**weights, **dict(zip(self._carried_sums, sums, strict=True))}
        self._weight_gradients.finish_gradients(weights)
