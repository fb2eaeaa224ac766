"""The interface of a training objective. Its equations are IR graphs, which every engine runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from seqmnist.compiler.ir import Value
from seqmnist.data.examples import Examples
from seqmnist.utils.serialization import Key

Scores = dict[str, Any]
FittedState = dict[str, Any]
"""New values for an objective's fields, by the `Key` that each declares. Checkpoints store them."""

_DIVERGENCE_FACTOR = 20  # times the initial or baseline loss


@dataclass(frozen=True)
class Metric:
    """How a score is ranked and printed.

    Attributes:
        label: the metric's name inside a sentence.
        direction: 1 if higher is better, -1 if lower is better.
        format_spec: for Python's `format`.
        count_template: follows the value, with the number of targets in its placeholder.
        required_score: if not empty, the metric is printed only if this score is also present.
    """

    label: Annotated[str, Key("label")]
    direction: Annotated[int, Key("direction")]
    format_spec: Annotated[str, Key("format")]
    count_template: Annotated[str, Key("counted")] = field(default="on {:,} targets", kw_only=True)
    required_score: Annotated[str, Key("needs")] = field(default="", kw_only=True)

    def format_value(self, value: float) -> str:
        return format(value, self.format_spec)


LOSS = Metric("loss", -1, ".4f")


class PerExampleResults(NamedTuple):
    """The result for each of N targets. All scores are computed from these arrays."""

    targets: np.ndarray  # [N] class indices, or [N, K] values in the data's units
    predicted: np.ndarray  # the shape of `targets`
    losses: np.ndarray  # [N], on the scale of the training metric "loss"
    confidence: np.ndarray  # [N]: the probability of the predicted class; 1 in regression

    def take(self, selection: np.ndarray) -> PerExampleResults:
        """Return the rows at `selection`, an index array or a boolean mask."""
        return PerExampleResults(*(column[selection] for column in self))


class Objective(ABC):
    """A loss with its predictions and metrics. A subclass is a frozen dataclass.

    In the methods, `outputs` [N, output_width] are the head's outputs, and `predictions` are the
    values of `compute_prediction`, with the same shape.
    """

    output_width: int
    target_width: int = 1  # floats per target
    # The metrics of the objective and of its tasks, in print order.
    metric_specs: ClassVar[Mapping[str, Metric]]

    # Equations

    @abstractmethod
    def compute_loss(self, outputs: Value, target: Value) -> Value:
        """Return the loss [N, 1] that training minimizes."""

    @abstractmethod
    def compute_training_metrics(self, outputs: Value, target: Value) -> dict[str, Value]:
        """Return the metrics, each [N, 1], that the training log averages. The first is "loss"."""

    @abstractmethod
    def compute_prediction(self, outputs: Value) -> Value:
        """Return the predictions, as `Engine.predict` and exported models compute them."""

    def get_decision_scores(self, predictions: np.ndarray) -> np.ndarray:
        """Return the values that a task decodes, with the shape of `predictions`."""
        return predictions

    # Training

    def fit(self, train: Examples) -> FittedState:
        """Return the statistics of the training data that this objective needs."""
        return {}

    def needs_balancing(self, primary_metric: str) -> bool:
        """Return whether `--class-weights auto` balances the classes. Requires the fitted state."""
        return False

    def get_target_weights(self, targets: np.ndarray) -> np.ndarray | float:
        """Return the factor of each target's training loss: [N], or one for all."""
        return 1.0

    def fit_calibration(self, predictions: np.ndarray, targets: np.ndarray) -> FittedState:
        """Return the calibration parameters fitted to `predictions` on the validation data."""
        return {}

    def apply_calibration(self, predictions: np.ndarray) -> np.ndarray:
        """Convert an uncalibrated model's `predictions` to those of this calibrated objective."""
        return predictions

    @property
    def baseline_loss(self) -> float:
        """The approximate loss of a model that ignores its input."""
        return 1.0

    def has_diverged(self, loss: float, initial_loss: float) -> bool:
        """Return whether `loss` is NaN, or far above both `initial_loss` and the baseline."""
        return not loss <= _DIVERGENCE_FACTOR * max(initial_loss, self.baseline_loss)

    # Evaluation

    def select_primary_metric(self, task_metric: str) -> str:
        """Return the metric that selects checkpoints and ranks runs, given the task's default."""
        return task_metric

    @abstractmethod
    def compute_example_results(
        self, predictions: np.ndarray, predicted: np.ndarray, targets: np.ndarray
    ) -> PerExampleResults:
        """`predicted` holds the classes or values that the task decoded from `predictions`."""

    @abstractmethod
    def compute_scores(self, example_results: PerExampleResults) -> Scores:
        """Return the loss and the other metrics that every validation reports."""

    def compute_detailed_scores(
        self, example_results: PerExampleResults, group_ids: np.ndarray, labels: list[str]
    ) -> Scores:
        """Return the scores that only a final evaluation reports, such as METRIC_interval.

        Targets with equal `group_ids` [N] are not statistically independent.
        """
        return {}

    def compute_per_class_scores(
        self, targets: np.ndarray, predicted: np.ndarray, labels: list[str]
    ) -> list[Scores]:
        """Return the label, count, precision and recall of each class, if there are classes."""
        return []

    @abstractmethod
    def compute_baseline_results(self, targets: np.ndarray) -> PerExampleResults:
        """Return the results of the best constant prediction."""

    @abstractmethod
    def describe_baseline(self, primary_metric: str) -> str:
        """Return the phrase that names the baseline in reports: the score `baseline_name`."""
