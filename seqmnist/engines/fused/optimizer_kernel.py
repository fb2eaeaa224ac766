"""The fused optimizer update: clipping and the update rule, in place, on flat arrays.

Work is divided into *spans*: contiguous parts of a weight, or rows of an embedding table.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqmnist.backends.cpu.codegen.ir_builder import (
    Address,
    IntField,
    PointerField,
    Variable,
    load_arguments,
    loop,
)
from seqmnist.backends.cpu.codegen.vector import (
    Vector,
    as_vector,
    load_splat,
    load_vector,
    loop_over_vectors,
    select,
    store_vector,
)
from seqmnist.backends.cpu.program import FLOAT32_BYTES
from seqmnist.backends.cpu.runtime.buffers import get_address
from seqmnist.backends.cpu.runtime.command_queue import CommandQueue
from seqmnist.backends.cpu.runtime.jit import compile_function
from seqmnist.backends.cpu.runtime.thread_pool import make_job_table
from seqmnist.backends.cpu.target import get_host_target
from seqmnist.model.optimizer import OptimizerHyperparameters, apply_update

SPAN = np.dtype(
    [
        ("start", "i8"),
        ("size", "i8"),
        ("weight_decay", "f4"),
        ("rate_factor", "f4"),  # multiplies the learning rate
        ("squared_norm", "f4"),  # of the span's gradient; written by the kernel
    ],
    align=True,
)

_SPAN_FLOATS = 2048
_SCALAR_COUNT = len(OptimizerHyperparameters._fields) + 2
_COST_PER_FLOAT = 100  # in GEMM multiply-adds


class UpdateArguments(NamedTuple):
    """The address of each moment array follows."""

    function: PointerField
    spans: PointerField
    span_count: IntField
    scalars: PointerField  # float32: the hyperparameters, the maximum norm, the gradient norm
    weights: PointerField
    gradients: PointerField


class ScatterAddArguments(NamedTuple):
    function: PointerField
    table: PointerField
    row_indices: PointerField
    values: PointerField
    row_count: IntField
    width: IntField


def _locate_field(job: UpdateArguments, span_index: Any, name: str) -> Address:
    return job.spans + (span_index * SPAN.itemsize + SPAN.fields[name][1])  # type: ignore[index]


def _loop_over_span(job: UpdateArguments, span_index: Any) -> Any:
    """Yield the byte offset and the lane count of each vector of a span."""
    start = _locate_field(job, span_index, "start")[0]
    for column, count in loop_over_vectors(_locate_field(job, span_index, "size")[0]):
        yield FLOAT32_BYTES * (start + column), count


def emit_span_norms(arguments: Address) -> None:
    job = load_arguments(UpdateArguments, arguments)
    for index in loop(job.span_count):
        accumulator = Variable(as_vector(0.0))
        for offset, count in _loop_over_span(job, index):
            gradient = load_vector(job.gradients + offset, count)
            accumulator.set(accumulator.get() + gradient * gradient)
        squared_norm = accumulator.get().reduce_lanes(Vector.__add__)
        store_vector(_locate_field(job, index, "squared_norm"), squared_norm, 1)


def emit_global_norm(arguments: Address) -> None:
    """One thread sums all spans, so that the order does not depend on the thread count."""
    job = load_arguments(UpdateArguments, arguments)
    total = Variable(as_vector(0.0))
    for index in loop(job.span_count):
        total.set(total.get() + load_splat(_locate_field(job, index, "squared_norm")))
    store_vector(job.scalars + FLOAT32_BYTES * (_SCALAR_COUNT - 1), total.get().sqrt(), 1)


def emit_update(
    arguments: Address, moment_names: tuple[str, ...], update_rule: Callable[..., Any]
) -> None:
    job = load_arguments(UpdateArguments, arguments)
    moment_arrays = {
        name: arguments[index].as_address()
        for index, name in enumerate(moment_names, len(UpdateArguments._fields))
    }
    *scalars, max_norm, norm = (
        load_splat(job.scalars + FLOAT32_BYTES * index) for index in range(_SCALAR_COUNT)
    )
    clip_scale = select(norm > max_norm, max_norm / norm, 1)
    shared = OptimizerHyperparameters(*scalars)
    for index in loop(job.span_count):
        rate = shared.learning_rate * load_splat(_locate_field(job, index, "rate_factor"))
        hyperparameters = shared._replace(learning_rate=rate)
        weight_decay = load_splat(_locate_field(job, index, "weight_decay"))
        for offset, count in _loop_over_span(job, index):
            moments = {
                name: load_vector(array + offset, count) for name, array in moment_arrays.items()
            }
            gradient = load_vector(job.gradients + offset, count) * clip_scale
            weight = load_vector(job.weights + offset, count)
            weight, moments = update_rule(
                weight, gradient, moments, hyperparameters, weight_decay, Vector.sqrt
            )
            store_vector(job.weights + offset, weight, count)
            for name, array in moment_arrays.items():
                store_vector(array + offset, moments[name], count)


def emit_scatter_add(arguments: Address) -> None:
    """table[row_indices[i]] += values[i], in the order of i."""
    job = load_arguments(ScatterAddArguments, arguments)
    row_bytes = FLOAT32_BYTES * job.width
    for index in loop(job.row_count):
        destination = job.table + job.row_indices[index] * row_bytes
        source = job.values + index * row_bytes
        for column, count in loop_over_vectors(job.width):
            offset = FLOAT32_BYTES * column
            total = load_vector(destination + offset, count) + load_vector(source + offset, count)
            store_vector(destination + offset, total, count)


def make_weight_spans(start: int, size: int, weight_decay: float, rate_factor: float) -> np.ndarray:
    """Return the spans of a weight that has `size` floats from the index `start`."""
    offsets = np.arange(0, size, _SPAN_FLOATS)
    spans = np.zeros(len(offsets), SPAN)
    spans["start"] = start + offsets
    spans["size"] = np.minimum(_SPAN_FLOATS, size - offsets)
    spans["weight_decay"] = weight_decay
    spans["rate_factor"] = rate_factor
    return spans


def make_row_spans(row_indices: np.ndarray, width: int, weight_decay: float) -> np.ndarray:
    """Return the spans of some rows of the embedding table, which starts the flat arrays."""
    spans = np.zeros(len(row_indices), SPAN)
    spans["start"] = row_indices * width
    spans["size"] = width
    spans["weight_decay"] = weight_decay
    spans["rate_factor"] = 1
    return spans


class FusedOptimizer:
    """Updates `weights` and `moments` from `gradients`, which are flat arrays of equal layout.

    Every step updates the spans in `span_groups`. Each group is divided among the threads
    separately, so that a thread updates the weights whose gradients it has just accumulated.
    """

    def __init__(
        self,
        weights: np.ndarray,
        gradients: np.ndarray,
        moments: Mapping[str, np.ndarray],
        span_groups: Sequence[np.ndarray],
        max_threads: int,
    ) -> None:
        target = get_host_target()
        self._max_threads = max_threads
        self._scalars = np.zeros(_SCALAR_COUNT, np.float32)
        arrays = self._scalars, weights, gradients, *moments.values()
        self._array_addresses = list(map(get_address, arrays))
        self._span_norms = compile_function(target, emit_span_norms)
        self._global_norm = compile_function(target, emit_global_norm)
        self._update = compile_function(target, emit_update, tuple(moments), apply_update)
        self._scatter_add = compile_function(target, emit_scatter_add)
        self._spans = np.concatenate(span_groups)
        self._group_bounds = list(itertools.accumulate(map(len, span_groups), initial=0))
        self._cost = int(self._spans["size"].sum()) * _COST_PER_FLOAT
        self._launch_dense_update = self._build_launcher(self._spans, self._group_bounds)

    def scatter_add(
        self, table: np.ndarray, row_indices: np.ndarray, terms: Sequence[np.ndarray]
    ) -> None:
        """Add each of `terms` to `table[row_indices]`. An index may occur many times."""
        jobs = make_job_table(
            ScatterAddArguments(
                self._scatter_add,
                get_address(table),
                get_address(row_indices),
                get_address(term),
                len(row_indices),
                table.shape[1],
            )
            for term in terms
        )
        CommandQueue().enqueue_phase(jobs).build_launcher()()

    def update_weights(
        self,
        hyperparameters: OptimizerHyperparameters,
        max_norm: float,
        extra_spans: np.ndarray | None = None,
    ) -> float:
        """Take one step, and return the gradient norm before clipping. `max_norm` 0 disables it."""
        self._scalars[:-1] = *hyperparameters, max_norm or math.inf
        if extra_spans is None:
            self._launch_dense_update()
        else:
            spans = np.concatenate([self._spans, extra_spans])
            self._build_launcher(spans, [*self._group_bounds, len(spans)])()
        return float(self._scalars[-1])

    def _build_launcher(self, spans: np.ndarray, group_bounds: list[int]) -> Callable[[], None]:
        queue = CommandQueue(self._max_threads, self._cost)
        thread_count = queue.thread_count
        spans_address = get_address(spans)
        parts = []
        for thread in range(thread_count):
            for group_start, group_stop in itertools.pairwise(group_bounds):
                size = group_stop - group_start
                start = group_start + size * thread // thread_count
                stop = group_start + size * (thread + 1) // thread_count
                parts.append((spans_address + start * SPAN.itemsize, stop - start))
        for function, phase_parts in (
            (self._span_norms, parts),
            (self._global_norm, [(spans_address, len(spans))]),
            (self._update, parts),
        ):
            jobs = ((function, *part, *self._array_addresses) for part in phase_parts)
            queue.enqueue_phase(make_job_table(jobs))
        return queue.build_launcher()
