"""The forward and backward passes of a whole model, as one command queue."""

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from seqmnist.backends.cpu.executable import Launch
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime.batch_partition import (
    BatchPartition,
    partition_rows,
    partition_sequences,
)
from seqmnist.backends.cpu.runtime.buffers import GrowableBuffer
from seqmnist.backends.cpu.runtime.command_queue import (
    CommandQueue,
    allocate_workspace,
    choose_thread_count,
)
from seqmnist.backends.cpu.runtime.thread_autotuner import ThreadAutotuner
from seqmnist.backends.cpu.runtime.thread_pool import DEFAULT_SPIN_SECONDS, get_thread_pool
from seqmnist.compiler.ir import make_input
from seqmnist.compiler.scan_graph import build_head_graphs
from seqmnist.compiler.step import Arrays
from seqmnist.engines.fused.layer_stack import BoundExecutable, LayerStack
from seqmnist.model.architecture import Architecture

_HEAD_LAYER_INDEX = -1  # selects the head's random values
_MAX_CACHED_PLANS = 1024  # about 20 kB each
_MAX_CACHED_ROWS = 1 << 20  # a plan has up to two indices for each row
_MAX_CACHED_LENGTH_RANGE = 2

type _PlanKey = tuple[bytes, int, int]  # the lengths, and the maximum and active thread counts


class StepPlan(NamedTuple):
    """A training step for given sequence lengths. Fill the first four arrays before it runs."""

    x: np.ndarray  # [N, I]
    state: np.ndarray  # [B, state_size]; replaced by the final state
    targets: np.ndarray  # [targets, target_width]
    loss_weights: np.ndarray  # [targets]
    launch: Callable[[], None]
    metrics: dict[str, np.ndarray]  # each [targets]
    d_x_terms: list[np.ndarray]  # their sum is the gradient of x, if the model has embeddings
    pass_arguments: list[bytes]  # a copy of each pass's argument buffer
    partitions: tuple[BatchPartition, ...]  # keeps the jobs' addresses valid


class TrainStep:
    """Computes `gradients`. The head is one fused pass, so a large softmax is never stored."""

    def __init__(
        self,
        architecture: Architecture,
        options: CpuOptions,
        weights: Arrays,
        gradients: Arrays,
        input_dropout: float,
        dropout: float,
    ) -> None:
        self._architecture = architecture
        self._autotuner = ThreadAutotuner(options.max_threads)
        self.stack = LayerStack(architecture, options, weights, gradients, input_dropout, dropout)
        head = architecture.head
        objective = architecture.objective
        target = make_input("target", objective.target_width)
        loss = objective.compute_loss(head.output, target)
        metrics = objective.compute_training_metrics(head.output, target)
        graphs = build_head_graphs(head, loss, metrics.values(), dropout)
        self._head = BoundExecutable(head, graphs, options, weights, gradients)
        self._metric_names = list(metrics)
        self._buffers: dict[str, GrowableBuffer] = defaultdict(GrowableBuffer)
        self._workspace = allocate_workspace()
        self._passes = [
            compiled
            for executable in (*self.stack.executables, self._head)
            for compiled in executable.passes
        ]
        self._plan: StepPlan  # valid only while `_plan_key` is set
        self._plan_key: _PlanKey | None = None
        self._cached_plans: dict[_PlanKey, StepPlan] = {}
        self._cached_row_count = 0
        self._growth_count = GrowableBuffer.growth_count

    def get_plan(self, lengths: np.ndarray) -> StepPlan:
        """Return the plan for a batch. Only the plan that was returned last may run."""
        thread_count = self._autotuner.thread_count
        active_count = get_thread_pool(thread_count, DEFAULT_SPIN_SECONDS).active_thread_count
        key = lengths.tobytes(), thread_count, active_count
        if key == self._plan_key:
            return self._plan
        # The executables keep views that have the previous plan's batch size.
        is_same_size = self._plan_key is not None and len(lengths) == len(self._plan.state)
        self._plan_key = None  # the old plan is invalid even if `_build_plan` raises
        if is_same_size and key in self._cached_plans:
            self._plan = self._cached_plans[key]
            for compiled, words in zip(self._passes, self._plan.pass_arguments, strict=True):
                ctypes.memmove(compiled.arguments, words, len(words))
        else:
            self._plan = self._build_plan(lengths, thread_count, active_count)
            self._cache_plan(key, lengths)
        self._plan_key = key
        return self._plan

    def _cache_plan(self, key: _PlanKey, lengths: np.ndarray) -> None:
        """Keep the new plan if its `lengths` are likely to recur, as in buckets of short texts."""
        if self._growth_count != GrowableBuffer.growth_count:
            self._growth_count = GrowableBuffer.growth_count
            self._cached_plans.clear()
            self._cached_row_count = 0
        is_full = (
            len(self._cached_plans) >= _MAX_CACHED_PLANS
            or self._cached_row_count >= _MAX_CACHED_ROWS
        )
        if not is_full and np.ptp(lengths) <= _MAX_CACHED_LENGTH_RANGE:
            self._cached_plans[key] = self._plan
            self._cached_row_count += len(self._plan.x)

    def compute_gradients(self, seed: int, uses_initial_state: bool) -> None:
        """Run the latest plan."""
        self.stack.seed[0] = seed
        for executable in (*self.stack.executables, self._head):
            executable.update_invariants()
        start_time = time.perf_counter()
        self._plan.launch()
        self._autotuner.record_step((time.perf_counter() - start_time) / len(self._plan.x))
        self.stack.finish_gradients(uses_initial_state)
        self._head.finish_gradients(self._head.weights, None)

    def _build_plan(self, lengths: np.ndarray, thread_count: int, active_count: int) -> StepPlan:
        architecture = self._architecture
        stack = self.stack
        row_count = int(lengths.sum())
        target_count = row_count if architecture.per_step else len(lengths)
        stack_cost = row_count * stack.cost
        head_cost = target_count * self._head.cost
        queue = CommandQueue(thread_count, stack_cost + head_cost)
        stack_threads = choose_thread_count(active_count, stack_cost)
        head_threads = choose_thread_count(active_count, head_cost)
        partition = partition_sequences(
            lengths, stack_threads, True, stack.direction_count, stack.block_steps
        )
        x = self._buffers["x"].reserve(row_count, architecture.layers[0][0].step.inputs)
        state = self._buffers["state"].reserve(len(lengths), architecture.state_size)
        targets = self._buffers["target"].reserve(target_count, architecture.objective.target_width)
        loss_weights = self._buffers["loss_weight"].reserve(target_count, 1)
        metrics = self._buffers["metrics"].reserve(target_count, len(self._metric_names))

        queue.enqueue_phase(*stack.pack_tables, self._head.pack_jobs)
        y = stack.enqueue_forward(queue, partition, x, state)
        d_y = self._buffers["d_y"].reserve(*y.shape)
        buffers = {"x": y, "target": targets, "loss_weight": loss_weights, "y": metrics, "d_x": d_y}
        head_partition = partition_rows(target_count, head_threads)
        head_launch = Launch(head_partition, stack.seed, layer_index=_HEAD_LAYER_INDEX)
        queue.enqueue_backward_jobs(self._head.create_backward_jobs(head_launch, buffers))
        d_x_terms = stack.enqueue_backward(queue, partition, d_y)
        return StepPlan(
            x=x,
            state=state,
            targets=targets,
            loss_weights=loss_weights[:, 0],
            launch=queue.build_launcher(self._workspace),
            metrics=dict(zip(self._metric_names, metrics.T, strict=True)),
            d_x_terms=d_x_terms,
            pass_arguments=[bytes(compiled.arguments) for compiled in self._passes],
            partitions=(partition, head_partition),
        )
