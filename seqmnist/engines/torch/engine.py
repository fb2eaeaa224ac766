"""The `torch` engine: the layers of `seqmnist.torch`, with the head and the loss in PyTorch.

A call copies its batch to the device first, and its results to the host last. In between, the host
never waits for the device.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqmnist.cells import Cell
from seqmnist.compiler.interpreter import evaluate_graph
from seqmnist.compiler.ir import Value, make_input, topological_sort
from seqmnist.compiler.step import Arrays, Step
from seqmnist.config import Config
from seqmnist.data.examples import Batch
from seqmnist.engines.base import Engine, remove_padding
from seqmnist.engines.flat_parameters import FlatParameters, get_moment_views
from seqmnist.engines.torch.optimizer import TorchOptimizer
from seqmnist.errors import InputError
from seqmnist.integrations.torch.interpreter import (
    TORCH_OPERATIONS,
    assign_weights,
    bind_weights,
    make_constant,
)
from seqmnist.integrations.torch.layer import Layer
from seqmnist.model.architecture import Architecture, LayerDirection
from seqmnist.model.forward_pass import run_layer_stack
from seqmnist.model.head import TIED_EMBEDDING_NAME
from seqmnist.utils.allocator import configure_malloc
from seqmnist.utils.locks import ForkSafeLock


class _DeviceBatch(NamedTuple):
    inputs: Tensor  # features [N, I], or indices [N, channels] into `embeddings`
    embeddings: Tensor | None  # the embedding table, or its `row_indices`
    row_indices: Tensor | None  # distinct; set only in training with sparse embeddings
    lengths: np.ndarray  # [B]
    end_rows: Tensor  # [2, B]: the row at which each direction of each sequence ends
    state: Tensor | None  # [B, state_size]


class TorchEngine(Engine):
    name = "torch"

    def __init__(
        self, architecture: Architecture, config: Config, weights: Arrays, cell: Cell | None = None
    ) -> None:
        super().__init__(architecture, config, weights)
        self._device = _select_device(config.device)
        configure_malloc()
        allocate_zeros = functools.partial(torch.zeros, dtype=torch.float32, device=self._device)
        self._parameters = FlatParameters(architecture, allocate_zeros)
        self.set_weights(weights)
        self._dense_names = [
            name
            for name in architecture.trainable_weight_names
            if architecture.has_tied_embeddings or name not in architecture.embedding_weight_names
        ]
        # These autograd leaves share their memory with `_parameters`.
        self._weights = {
            name: view.detach().requires_grad_(name in self._dense_names)
            for name, view in self._parameters.views.items()
        }
        self._layers = {
            (direction.name, training): Layer(direction.step, training)
            for direction in architecture.directions
            for training in (False, True)
        }
        objective = architecture.objective
        self._training_head = architecture.head.specialize_mode(training=True)
        self._inference_head = architecture.head.specialize_mode(training=False)
        self._prediction_node = objective.compute_prediction(self._inference_head.output)
        self._target_node = make_input("target", objective.target_width)
        loss_arguments = self._training_head.output, self._target_node
        self._loss_node = objective.compute_loss(*loss_arguments)
        self._metric_nodes = objective.compute_training_metrics(*loss_arguments)
        self._constants: dict[Value, Tensor] = {}
        self._lock = ForkSafeLock()

    def get_weights(self) -> dict[str, np.ndarray]:
        return _download_tensors(self._parameters.views)

    def set_weights(self, weights: Arrays) -> None:
        for name, view in self._parameters.views.items():
            view.copy_(self._upload_array(weights[name]))

    def get_optimizer_state(self) -> dict[str, np.ndarray]:
        return _download_tensors(self._get_moment_views())

    def set_optimizer_state(self, moments: Arrays) -> None:
        for name, view in self._get_moment_views().items():
            view.copy_(self._upload_array(moments[name]))

    def predict(
        self, inputs: np.ndarray, lengths: np.ndarray, state: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        with self._configure_torch(training=False):
            batch = self._upload_batch(inputs, lengths, state, training=False)
            features, final_state = self._run_layers(batch, None)
            head = self._inference_head
            (predictions,) = self._evaluate_nodes(
                [self._prediction_node], head, self._weights, {head.x: features}
            )
            return predictions.contiguous().numpy(force=True), final_state.numpy(force=True)

    def warm_up(self) -> None:
        architecture = self.architecture
        width = architecture.input_dimensions.feature_count or len(architecture.embedding_shapes)
        inputs = np.zeros((1, 1, width), np.int32)
        lengths = np.ones(1, np.int32)
        targets = np.zeros((1, architecture.objective.target_width))
        self.predict(inputs, lengths)
        with self._configure_torch(training=True):
            batch = self._upload_batch(inputs, lengths, None, training=True)
            loss_weights = self._upload_array(np.ones(1))
            self._compute_gradients(batch, self._upload_array(targets), loss_weights, 0)

    def _update_weights(
        self, batch: Batch, state: np.ndarray | None, step: int, rate: float
    ) -> tuple[dict[str, np.ndarray], float, np.ndarray]:
        with self._configure_torch(training=True):
            targets = self._upload_array(batch.targets)
            loss_weights = self._upload_array(batch.loss_weights)
            device_batch = self._upload_batch(batch.inputs, batch.lengths, state, training=True)
            gradients, metrics, final_state = self._compute_gradients(
                device_batch, targets, loss_weights, step
            )
            norm = self._optimizer.apply_gradients(gradients, device_batch.row_indices, step, rate)
            self._apply_constraints()
            named_metrics = dict(zip(self._metric_nodes, metrics.numpy(force=True).T, strict=True))
            return named_metrics, float(norm), final_state.numpy(force=True)

    def _compute_gradients(
        self, batch: _DeviceBatch, targets: Tensor, loss_weights: Tensor, step: int
    ) -> tuple[Sequence[Tensor], Tensor, Tensor]:
        """Return the optimizer's `gradients`, a column for each metric, and the final state."""
        rng = _StepRandom(self.config.seed, step, self._device)
        features, final_state = self._run_layers(batch, rng)
        head = self._training_head
        bindings = {head.x: rng.apply_dropout(features, self.config.dropout)}
        bindings[self._target_node] = targets
        for value in head.values:
            if value.operation == "uniform":
                bindings[value] = rng.sample_uniform(len(features), value.width)
        nodes = [self._loss_node, *self._metric_nodes.values()]
        losses, *metrics = self._evaluate_nodes(nodes, head, self._weights, bindings)
        loss = loss_weights.dot(losses[:, 0])
        for direction in self.architecture.directions:
            if (penalty := direction.step.penalty) is not None:
                loss = loss + self._evaluate_invariants([penalty], direction)[0].sum()
        sources = [self._weights[name] for name in self._dense_names]
        if batch.row_indices is not None and batch.embeddings is not None:
            sources.append(batch.embeddings)
        gradients = torch.autograd.grad(loss, sources, materialize_grads=True)
        return gradients, torch.cat(metrics, 1), final_state

    def _run_layers(self, batch: _DeviceBatch, rng: _StepRandom | None) -> tuple[Tensor, Tensor]:
        """Return the head's input and the final state. With `rng`, run in training mode."""
        batch_size = len(batch.lengths)
        x = batch.inputs
        if batch.embeddings is not None:
            x = torch.nn.functional.embedding(x, batch.embeddings).flatten(1)
        lengths = None
        if (batch.lengths == batch.lengths[0]).all():
            x = x.unflatten(0, (batch_size, -1))
        else:
            lengths = torch.from_numpy(batch.lengths.astype(np.int64))
        layer_input = x
        final_states = []

        def run_direction(direction: LayerDirection, x: Tensor) -> Tensor:
            nonlocal layer_input
            if not direction.is_backward:  # both directions share one dropout mask
                rate = self.config.dropout if direction.layer_index else self.config.input_dropout
                layer_input = rng.apply_dropout(x, rate) if rng else x
            y, final_state = self._layers[direction.name, rng is not None].run_scan(
                layer_input,
                lengths,
                self._get_initial_state(batch, direction),
                list(direction.select_weights(self._weights).values()),
                reverse=direction.is_backward,
                time_major=False,
                seed=rng.make_seed() if rng else None,
            )
            final_states.append(final_state.detach())
            if self.architecture.returns_sequences(direction.layer_index):
                return y
            return y.flatten(0, -2).index_select(0, batch.end_rows[int(direction.is_backward)])

        def concatenate(outputs: list[Tensor]) -> Tensor:
            return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]

        output = run_layer_stack(self.architecture, x, run_direction, concatenate).output
        return output.flatten(0, -2), concatenate(final_states)

    def _get_initial_state(self, batch: _DeviceBatch, direction: LayerDirection) -> Tensor | None:
        if batch.state is not None:
            return batch.state[:, direction.state_slice]
        if direction.step.has_zero_initial_state:
            return None
        initial_values = [state.initial for state in direction.step.states.values()]
        rows = self._evaluate_invariants(initial_values, direction)
        return torch.cat(rows, 1).expand(len(batch.lengths), -1)

    @torch.no_grad()
    def _apply_constraints(self) -> None:
        for direction in self.architecture.directions:
            if constraints := direction.step.constraints:
                results = self._evaluate_invariants(list(constraints.values()), direction)
                weights = direction.select_weights(self._weights)
                assign_weights([weights[name] for name in constraints], results)

    def _evaluate_invariants(self, nodes: list[Value], direction: LayerDirection) -> list[Tensor]:
        weights = direction.select_weights(self._weights)
        return self._evaluate_nodes(nodes, direction.step, weights, {})

    def _evaluate_nodes(
        self,
        nodes: list[Value],
        step: Step,
        weights: Mapping[str, Tensor],
        inputs: Mapping[Value, Tensor],
    ) -> list[Tensor]:
        """Evaluate `nodes` on the `weights` of `step`. A constant is copied to the device once."""
        for value in topological_sort(nodes):
            if value.operation == "constant" and value not in self._constants:
                self._constants[value] = make_constant(self._parameters.array, *value.attributes)
        bindings = bind_weights(step, [weights[name] for name in step.weights])
        return evaluate_graph(nodes, {**self._constants, **bindings, **inputs}, TORCH_OPERATIONS)

    def _upload_batch(
        self, inputs: np.ndarray, lengths: np.ndarray, state: np.ndarray | None, training: bool
    ) -> _DeviceBatch:
        """Copy a batch to the device. `torch.unique` would synchronize, so NumPy's is used."""
        stop_rows = lengths.cumsum()
        end_rows = self._upload_array(np.stack([stop_rows - 1, stop_rows - lengths]), np.int64)
        device_state = None if state is None else self._upload_array(state)
        rows = remove_padding(inputs, lengths)
        if not self.architecture.embedding_shapes:
            x = self._upload_array(rows)
            return _DeviceBatch(x, None, None, lengths, end_rows, device_state)
        indices = self._parameters.get_table_rows(rows)
        embeddings = self._parameters.embedding_table
        row_indices = None
        if self.architecture.has_tied_embeddings:
            embeddings = self._weights[TIED_EMBEDDING_NAME]
        elif training:
            distinct_rows, indices = np.unique(indices, return_inverse=True)
            row_indices = self._upload_array(distinct_rows, np.int64)
            embeddings = embeddings[row_indices].requires_grad_()
        x = self._upload_array(indices.reshape(rows.shape), np.int64)
        return _DeviceBatch(x, embeddings, row_indices, lengths, end_rows, device_state)

    def _upload_array(self, array: np.ndarray, dtype: type = np.float32) -> Tensor:
        return torch.from_numpy(np.array(array, dtype, order="C")).to(self._device)

    @contextlib.contextmanager
    def _configure_torch(self, training: bool) -> Iterator[None]:
        """Set the thread count and the autograd mode within the block, and report a full GPU."""
        with self._lock, contextlib.ExitStack() as exit_stack:
            thread_count = torch.get_num_threads()
            if self.config.threads not in (0, thread_count):
                exit_stack.callback(torch.set_num_threads, thread_count)
                torch.set_num_threads(self.config.threads)
            if self._device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision != "tf32":
                rnn: Any = torch.backends.cudnn.rnn  # it would use TF32 by default
                exit_stack.callback(setattr, rnn, "fp32_precision", rnn.fp32_precision)
                rnn.fp32_precision = "ieee"
            exit_stack.enter_context(torch.set_grad_enabled(training))
            exit_stack.enter_context(torch.autocast(self._device.type, enabled=False))
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise InputError(
                    f"--device {self.config.device} is out of memory. Lower --batch-size, --hidden "
                    "or --layers."
                ) from error

    @functools.cached_property
    def _optimizer(self) -> TorchOptimizer:
        return TorchOptimizer(self, self._parameters, self._dense_names)

    def _get_moment_views(self) -> dict[str, Tensor]:
        return get_moment_views(self._optimizer.moments, self.architecture.trainable_weight_names)


class _StepRandom:
    """The random values of one training step. PyTorch's global generators are not used."""

    def __init__(self, seed: int, step: int, device: torch.device) -> None:
        self._seed_rng = np.random.default_rng([seed, step])
        self._generator = torch.Generator(device).manual_seed(int(self.make_seed()))

    def make_seed(self) -> Tensor:
        return torch.tensor(int(self._seed_rng.integers(2**62)), device="cpu")

    def sample_uniform(self, *shape: int) -> Tensor:
        device = self._generator.device
        return torch.rand(shape, generator=self._generator, dtype=torch.float32, device=device)

    def apply_dropout(self, x: Tensor, rate: float) -> Tensor:
        return x * self.sample_uniform(*x.shape).ge_(rate).div_(1 - rate) if rate else x


def _select_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        cause = "finds none" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"--device cuda needs an NVIDIA GPU, and PyTorch {torch.__version__} {cause}. "
            "Use --device cpu."
        )
    return torch.device(name)


def _download_tensors(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in tensors.items()}
