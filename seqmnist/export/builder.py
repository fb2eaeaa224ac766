"""The interface that each export format implements."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, OperationTable, evaluate_graph
from seqmnist.compiler.ir import Value, topological_sort
from seqmnist.compiler.step import Step
from seqmnist.data.preprocessing.array_ops import Array, ArrayOps
from seqmnist.data.preprocessing.transforms import MaskedSequences

type Shape = Sequence[int | str]  # a string names a dynamic axis


class GraphOutput(NamedTuple):
    tensor: Array
    shape: Shape


class RnnOutput(NamedTuple):
    y: Array
    final_states: list[Array]


class BoundStep(NamedTuple):
    """A step in inference mode, and the values of its weights."""

    step: Step
    weights: Mapping[str, np.ndarray]

    def evaluate_constants(self, values: Sequence[Value]) -> list[np.ndarray]:
        """Evaluate the batch-invariant `values` in NumPy, as float32."""
        bindings = {
            value: self.weights[name].reshape(value.shape)
            for name, value in self.step.weight_values.items()
        }
        arrays = evaluate_graph(values, bindings, NUMPY_OPERATIONS)
        return [np.array(array, np.float32) for array in arrays]

    def apply_step(
        self, results: Sequence[Value], inputs: Sequence[Array], operations: OperationTable
    ) -> list[Array]:
        """Evaluate `results` with `operations`. `inputs` are x and then each state.

        Batch-invariant values are constant-folded, and reach `operations` as NumPy arrays.
        """
        invariants = [
            value
            for value in topological_sort(results, lambda value: value.is_batch_invariant)
            if value.is_batch_invariant
        ]
        bindings = dict(zip([self.step.x, *self.step.state_inputs.values()], inputs, strict=True))
        bindings |= zip(invariants, self.evaluate_constants(invariants), strict=True)
        return evaluate_graph(results, bindings, operations)


class GraphBuilder(ArrayOps, Protocol):
    """Builds a model's graph in one format. `ArrayOps` has the operations of the transforms."""

    operations: OperationTable  # the IR's operations, on the last axis of tensors of any rank

    def add_input(self, name: str, dtype: str, shape: Shape) -> Array: ...

    def add_mask_input(self, x: Array) -> Array:
        """Add the input that marks the padding of `x`. Return [B, T, 1]: 1.0, or 0.0 at padding."""

    def subtract_offsets(self, x: Array, offsets: np.ndarray) -> Array:
        """Subtract `offsets` [I] from `x` [B, T, I] in float64, and return float32."""

    def flatten_images(self, images: Array, channel_count: int) -> Array:
        """Return `images` as [B, height * width, channel_count]."""

    def add_time_axis(self, x: Array) -> Array:
        """[B, width] -> [B, 1, width]."""

    def embed_tokens(self, table: np.ndarray, token_ids: Array) -> Array:
        """Look up `token_ids`, [B, T], in `table`, [V, width]."""

    def apply_rnn(
        self,
        layer: BoundStep,
        inputs: MaskedSequences,
        initial_states: list[Array],
        is_backward: bool,
        return_sequences: bool,
    ) -> RnnOutput:
        """Scan `layer` over `inputs`.

        The output is [B, T, H] if `return_sequences`, and otherwise [B, H]: that of the last
        step in the scan's direction.
        """

    def serialize_model(self, outputs: Mapping[str, GraphOutput], metadata: str) -> bytes:
        """Return the contents of the model file. `metadata` is JSON."""
