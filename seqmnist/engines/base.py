"""The engine interface: an engine holds a model's weights, trains them and runs inference."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from seqmnist.cells import Cell
from seqmnist.compiler.step import Arrays
from seqmnist.config import Config
from seqmnist.data.examples import Batch
from seqmnist.errors import InputError
from seqmnist.model.architecture import Architecture
from seqmnist.model.objectives.base import Objective


class TrainStepResult(NamedTuple):
    metric_sums: dict[str, float]  # each of the objective's metrics, summed with the loss weights
    weight_sum: float  # the sum of the loss weights
    gradient_norm: float  # before clipping
    final_state: np.ndarray  # [B, state_size], after each sequence's last step


class Engine(ABC):
    """Inputs are [B, T, I], padded on the right. A state of None means the cells' initial state.

    Training uses Adam, RMSprop or SGD, with global-norm clipping and decoupled weight decay.
    Embedding updates are sparse: only the rows that a batch reads, and their moments, change. So
    the cost of a step does not depend on the vocabulary size.
    """

    name: ClassVar[str]
    precision = "float32"  # the dtype of matmul operands in training

    def __init__(
        self, architecture: Architecture, config: Config, weights: Arrays, cell: Cell | None = None
    ) -> None:
        """`cell` is needed only if it could not be traced."""
        expected_shapes = architecture.get_weight_shapes()
        actual_shapes = {name: value.shape for name, value in weights.items()}
        for name in expected_shapes | actual_shapes:
            if expected_shapes.get(name) != actual_shapes.get(name):
                raise InputError(
                    f"the stored weights do not match --cell {config.cell}. For {name!r}, expected "
                    f"{expected_shapes.get(name, 'no weight')}, got "
                    f"{actual_shapes.get(name, 'no weight')}."
                )
        self.architecture = architecture
        self.config = config

    @abstractmethod
    def get_weights(self) -> dict[str, np.ndarray]:
        """Return a copy of each weight, by its stored name."""

    @abstractmethod
    def set_weights(self, weights: Arrays) -> None: ...

    @abstractmethod
    def get_optimizer_state(self) -> dict[str, np.ndarray]:
        """Return a copy of each moment of each trainable weight, by the key `moment/weight`."""

    @abstractmethod
    def set_optimizer_state(self, moments: Arrays) -> None: ...

    @abstractmethod
    def predict(
        self, inputs: np.ndarray, lengths: np.ndarray, state: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the objective's predictions and the final state, in float32 and without dropout.

        The predictions have a row for each sequence or, for a per-step model, for each unpadded
        step of each sequence in turn.
        """

    def create_stepper(self, objective: Objective) -> Stepper:
        """Return a stepper over this engine's weights. Override this if there is a faster one.

        `objective` is the architecture's, with any calibration. The stepper applies that.
        """
        return GenericStepper(self, objective)

    @abstractmethod
    def warm_up(self) -> None:
        """Compile or load the training code, so that no timed step includes compilation."""

    def train_step(
        self, batch: Batch, state: np.ndarray | None, step: int, rate: float
    ) -> TrainStepResult:
        """Apply one update with the learning rate `rate`.

        `step` counts from 0. Dropout is a function of it and of the seed.
        """
        weight_sum = float(batch.loss_weights.sum())
        divisor = len(batch.lengths) if self.config.sum_over_time else weight_sum or 1
        target_weights = self.architecture.objective.get_target_weights(batch.targets)
        loss_weights = batch.loss_weights * target_weights / divisor
        targets = batch.targets.reshape(len(loss_weights), -1).astype(np.float32)
        metrics, gradient_norm, final_state = self._update_weights(
            batch._replace(targets=targets, loss_weights=loss_weights), state, step, rate
        )
        metric_sums = {
            name: float((values * batch.loss_weights).sum()) for name, values in metrics.items()
        }
        return TrainStepResult(metric_sums, weight_sum, gradient_norm, final_state)

    @abstractmethod
    def _update_weights(
        self, batch: Batch, state: np.ndarray | None, step: int, rate: float
    ) -> tuple[dict[str, np.ndarray], float, np.ndarray]:
        """Take an optimizer step, and then apply the cells' constraints.

        The step minimizes `sum(batch.loss_weights * loss)` plus the cells' penalties. Return each
        metric as [N], the gradient norm, and the final state.
        """

    def get_learning_rate_multiplier(self, name: str) -> float:
        """Return the learning rate of the weight `name`, as a multiple of --lr."""
        if self.config.recurrent_lr and name in self.architecture.recurrent_weight_names:
            return self.config.recurrent_lr / self.config.lr
        return 1.0

    def get_weight_decay(self, name: str) -> float:
        return self.config.weight_decay if name in self.architecture.decayed_weight_names else 0.0


def remove_padding(inputs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[B, T, I] -> [N, I]: the sequences, concatenated."""
    batch_size, step_count, width = inputs.shape
    x = inputs.reshape(-1, width)
    if lengths.sum() == batch_size * step_count:
        return x
    return x.compress((np.arange(step_count) < lengths[:, None]).ravel(), axis=0)


class Stepper(Protocol):
    """Runs a unidirectional model on one sequence, one step at a time.

    Write a step's features to `inputs`, or call `set_tokens`. Then `advance()` fills `output`.
    """

    inputs: np.ndarray  # [I]
    output: np.ndarray  # [output_width]

    def reset(self, state: np.ndarray | None = None) -> None:
        """Restore a result of `get_state`. None means the initial state."""

    def get_state(self) -> np.ndarray | None: ...

    def set_tokens(self, token_ids: np.ndarray) -> None:
        """Set the next step's input to one token for each channel."""

    def advance(self) -> None: ...


class GenericStepper:
    """A `Stepper` for any engine: each step calls `predict` on a sequence of length 1."""

    def __init__(self, engine: Engine, objective: Objective) -> None:
        self._engine = engine
        self._objective = objective
        self._state: np.ndarray | None = None
        self.inputs = np.zeros(engine.architecture.input_dimensions.feature_count, np.float32)
        self.output = np.zeros(objective.output_width, np.float32)

    def reset(self, state: np.ndarray | None = None) -> None:
        self._state = state

    def get_state(self) -> np.ndarray | None:
        return self._state

    def set_tokens(self, token_ids: np.ndarray) -> None:
        self.inputs = token_ids.astype(np.int32)

    def advance(self) -> None:
        lengths = np.ones(1, np.int32)
        outputs, self._state = self._engine.predict(self.inputs[None, None], lengths, self._state)
        self.output[:] = self._objective.apply_calibration(outputs)[0]
