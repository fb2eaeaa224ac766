"""The fused engine: the whole model on the CPU back end, without TensorFlow."""

import dataclasses
import functools
import zlib
from collections import defaultdict

import numpy as np

from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.precision_selection import choose_precision
from seqmnist.backends.cpu.runtime.buffers import allocate_aligned
from seqmnist.cells import Cell
from seqmnist.compiler.step import Arrays
from seqmnist.config import Config
from seqmnist.data.examples import Batch
from seqmnist.engines.base import Engine, remove_padding
from seqmnist.engines.flat_parameters import FlatParameters, get_moment_views
from seqmnist.engines.fused.inference import InferenceRunner, Stepper
from seqmnist.engines.fused.optimizer_kernel import (
    FusedOptimizer,
    make_row_spans,
    make_weight_spans,
)
from seqmnist.engines.fused.train_step import TrainStep
from seqmnist.model.architecture import Architecture
from seqmnist.model.objectives.base import Objective
from seqmnist.model.optimizer import MOMENT_NAMES, make_hyperparameters
from seqmnist.utils.allocator import configure_malloc
from seqmnist.utils.locks import ForkSafeLock
from seqmnist.utils.resource_limits import count_usable_cpus

_allocate_zeros = functools.partial(allocate_aligned, zeros=True)


class FusedEngine(Engine):
    """The code and buffers for training and for inference are each created on first use."""

    name = "fused"

    def __init__(
        self, architecture: Architecture, config: Config, weights: Arrays, cell: Cell | None = None
    ) -> None:
        super().__init__(architecture, config, weights)
        configure_malloc()
        cpu_count = count_usable_cpus()
        self._max_threads = min(config.threads or cpu_count, cpu_count)
        self.precision = choose_precision(config.precision, architecture.cell_steps)
        self._parameters = FlatParameters(architecture, _allocate_zeros)
        self.set_weights(weights)
        self._has_sparse_embeddings = (
            bool(architecture.embedding_shapes) and not architecture.has_tied_embeddings
        )
        self._lock = ForkSafeLock()  # guards the working memory

    def get_weights(self) -> dict[str, np.ndarray]:
        return {name: view.copy() for name, view in self._parameters.views.items()}

    def set_weights(self, weights: Arrays) -> None:
        for name, view in self._parameters.views.items():
            view[...] = weights[name]
        self._needs_repacking = True

    def get_optimizer_state(self) -> dict[str, np.ndarray]:
        return {name: view.copy() for name, view in self._get_moment_views().items()}

    def set_optimizer_state(self, moments: Arrays) -> None:
        for name, view in self._get_moment_views().items():
            view[...] = moments[name]

    # Inference

    def predict(
        self, inputs: np.ndarray, lengths: np.ndarray, state: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        x = remove_padding(inputs, lengths)
        if self.architecture.embedding_shapes:
            x = self._embed_tokens(x)
        x = np.ascontiguousarray(x, np.float32)
        final_state = np.empty((len(lengths), self.architecture.state_size), np.float32)
        with self._lock:
            runner = self._inference_runner
            if self._needs_repacking:
                runner.pack_weights()
                self._needs_repacking = False
            final_state[...] = runner.stack.compute_initial_state() if state is None else state
            launch, predictions = runner.build_launcher(x, lengths, final_state)
            launch()
        return predictions, final_state

    def create_stepper(self, objective: Objective) -> Stepper:
        architecture = dataclasses.replace(self.architecture, objective=objective)
        return Stepper(architecture, self._parameters.views)

    @functools.cached_property
    def _inference_runner(self) -> InferenceRunner:
        return InferenceRunner(self.architecture, self._parameters.views, self._max_threads)

    def _embed_tokens(self, token_ids: np.ndarray) -> np.ndarray:
        """[N, channels] -> [N, channels * width]."""
        rows = self._parameters.embedding_table.take(
            self._parameters.get_table_rows(token_ids), axis=0
        )
        return rows.reshape(len(token_ids), -1)

    # Training

    def warm_up(self) -> None:
        _ = self._train_step, self._optimizer, self._inference_runner

    def _update_weights(
        self, batch: Batch, state: np.ndarray | None, step: int, rate: float
    ) -> tuple[dict[str, np.ndarray], float, np.ndarray]:
        config = self.config
        train_step = self._train_step
        inputs = remove_padding(batch.inputs, batch.lengths)
        with self._lock:
            plan = train_step.get_plan(batch.lengths)
            plan.x[...] = (
                self._embed_tokens(inputs) if self.architecture.embedding_shapes else inputs
            )
            plan.state[...] = train_step.stack.compute_initial_state() if state is None else state
            plan.targets[...] = batch.targets
            plan.loss_weights[...] = batch.loss_weights
            seed = zlib.crc32(b"%d %d" % (config.seed, step))
            train_step.compute_gradients(seed, uses_initial_state=state is None)
            row_spans = None
            if self.architecture.embedding_shapes:
                row_spans = self._accumulate_embedding_gradients(inputs, plan.d_x_terms)
            hyperparameters = make_hyperparameters(config.beta2, step, rate)
            gradient_norm = self._optimizer.update_weights(hyperparameters, config.clip, row_spans)
            train_step.stack.apply_constraints()
            self._needs_repacking = True
            return plan.metrics, gradient_norm, plan.state.copy()

    def _accumulate_embedding_gradients(
        self, token_ids: np.ndarray, d_x_terms: list[np.ndarray]
    ) -> np.ndarray | None:
        """Return the spans of the rows to update, or None for a tied table, which is dense.

        The gradient of a tied table already holds the readout's term.
        """
        table = self._gradients.embedding_table
        row_indices = self._parameters.get_table_rows(token_ids)
        spans = None
        if self._has_sparse_embeddings:
            used_rows = np.unique(row_indices)
            table[used_rows] = 0
            spans = make_row_spans(used_rows, table.shape[1], self.config.weight_decay)
        self._optimizer.scatter_add(table, row_indices, d_x_terms)
        return spans

    @functools.cached_property
    def _gradients(self) -> FlatParameters:
        return FlatParameters(self.architecture, _allocate_zeros)

    @functools.cached_property
    def _train_step(self) -> TrainStep:
        return TrainStep(
            self.architecture,
            CpuOptions(self._max_threads, self.precision),
            self._parameters.views,
            self._gradients.views,
            self.config.input_dropout,
            self.config.dropout,
        )

    @functools.cached_property
    def _moments(self) -> dict[str, FlatParameters]:
        return {
            name: FlatParameters(self.architecture, _allocate_zeros)
            for name in MOMENT_NAMES[self.config.optimizer]
        }

    def _get_moment_views(self) -> dict[str, np.ndarray]:
        return get_moment_views(self._moments, self.architecture.trainable_weight_names)

    @functools.cached_property
    def _optimizer(self) -> FusedOptimizer:
        spans_by_module: dict[str, list[np.ndarray]] = defaultdict(list)
        for name in self.architecture.trainable_weight_names:
            module = name.split("/")[0]  # such as "layer1"
            if self._has_sparse_embeddings and module == "embedding":
                continue
            offset = self._parameters.offsets[name]
            size = self._parameters.views[name].size
            spans = make_weight_spans(
                offset, size, self.get_weight_decay(name), self.get_learning_rate_multiplier(name)
            )
            spans_by_module[module].append(spans)
        return FusedOptimizer(
            self._parameters.array,
            self._gradients.array,
            {name: moment.array for name, moment in self._moments.items()},
            list(map(np.concatenate, spans_by_module.values())),
            self._max_threads,
        )
