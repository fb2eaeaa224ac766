"""Runs a Keras cell that could not be compiled, behind the interface of BoundStep."""

from collections.abc import Sequence

from seqmnist.compiler.interpreter import evaluate_graph
from seqmnist.engines.tensorflow.interpreter import BoundStep, States, Tensors
from seqmnist.engines.tensorflow.stateless_random import StatelessRandom
from seqmnist.integrations.keras.built_cell import BuiltCell
from seqmnist.integrations.tensorflow.keras_import import keras
from seqmnist.integrations.tensorflow.operations import TENSORFLOW_OPERATIONS
from seqmnist.integrations.tensorflow.tf_import import tf
from seqmnist.model.architecture import LayerDirection


class UncompiledStep(BoundStep):
    """Calls the Keras cell on its own variables, and interprets only the wrappers around it."""

    def __init__(
        self,
        built_cell: BuiltCell,
        direction: LayerDirection,
        weights: Tensors,
        batch_size: tf.Tensor,
        rng: StatelessRandom,
    ) -> None:
        super().__init__(direction.step, weights, batch_size, rng)
        self._built_cell = built_cell
        self._placeholder_step = direction.cell_step
        built_cell.reset_dropout_masks()
        self._reseed_generators()
        # This call samples the per-sequence dropout masks, outside the loop over time.
        with keras.StatelessScope():
            x = tf.zeros([batch_size, built_cell.input_width])
            built_cell(x, built_cell.make_initial_states(batch_size), rng.training)
        self._reseed_generators()

    def _reseed_generators(self) -> None:
        """Overwrite the state of each SeedGenerator of the cell with values from `self.rng`."""
        weight_ids = {id(weight) for weight in self._built_cell.weights}
        for variable in self._built_cell.cell.variables:
            if id(variable) not in weight_ids and variable.shape == (2,):
                seed = self.rng.sample_uniform([2]) * 2**30
                variable.assign(tf.cast(seed, variable.dtype))

    def make_initial_states(self) -> States:
        cell_states = self._built_cell.make_initial_states(self.batch_size)
        wrapper_states = super().make_initial_states()[len(cell_states) :]
        return [*cell_states, *wrapper_states]

    def compute_penalty(self) -> tf.Tensor:
        return sum(self._built_cell.compute_penalties(), tf.constant(0.0))

    def apply_constraints(self, weights: Tensors) -> dict[str, tf.Tensor]:
        return self._built_cell.apply_constraints()

    def __call__(self, x: tf.Tensor, states: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        cell_states = states[: len(self._placeholder_step.states)]
        cell_results = self._built_cell(x, cell_states, self.rng.training)
        bindings = self.bind_inputs(x, states)
        bindings.update(zip(self._placeholder_step.results, cell_results, strict=True))
        return evaluate_graph(self.step.results, bindings, TENSORFLOW_OPERATIONS)
