"""The regression objective: the squared or absolute error of K target values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from seqmnist.compiler.ir import Value
from seqmnist.compiler.ops import equal, maximum, mean, where
from seqmnist.data.examples import MISSING_TARGET, Examples
from seqmnist.model.objectives.base import (
    LOSS,
    FittedState,
    Metric,
    Objective,
    PerExampleResults,
    Scores,
)
from seqmnist.model.objectives.confidence_intervals import compute_mse_interval
from seqmnist.utils.serialization import Key


@dataclass(frozen=True)
class RegressionObjective(Objective):
    """Targets and predictions are in the data's units. The head's outputs are standardized.

    Attributes:
        mean, std: of each target in the training data.
        use_absolute_error: minimize the absolute error, which is less sensitive to outliers.
        has_missing_targets: some training targets may be `MISSING_TARGET`, and have no loss.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    use_absolute_error: bool = False
    has_missing_targets: Annotated[bool, Key("has_gaps")] = False

    metric_specs: ClassVar[Mapping[str, Metric]] = {
        "mse": Metric("MSE", -1, ".5g"),
        "scaled_mse": Metric("scaled MSE", -1, ".4g"),
        "rmse": Metric("RMSE", -1, ".5g"),
        "mae": Metric("MAE", -1, ".5g"),
        "band_coverage": Metric("coverage of the 80% band", 1, ".1%"),
        "loss": LOSS,
    }

    def __post_init__(self) -> None:
        object.__setattr__(self, "output_width", len(self.mean))
        object.__setattr__(self, "target_width", len(self.mean))

    def compute_loss(self, outputs: Value, target: Value) -> Value:
        error = outputs - (target - np.array(self.mean)) / np.array(self.std)
        if self.has_missing_targets:
            error = where(equal(target, MISSING_TARGET), 0, error)
        return mean(maximum(error, -error) if self.use_absolute_error else error * error)

    def compute_training_metrics(self, outputs: Value, target: Value) -> dict[str, Value]:
        return {"loss": self.compute_loss(outputs, target)}

    def compute_prediction(self, outputs: Value) -> Value:
        return outputs * np.array(self.std) + np.array(self.mean)

    def fit(self, train: Examples) -> FittedState:
        return {} if self.has_missing_targets else {"has_gaps": bool(np.isnan(train.targets).any())}

    def compute_example_results(
        self, predictions: np.ndarray, predicted: np.ndarray, targets: np.ndarray
    ) -> PerExampleResults:
        errors = _compute_absolute_errors(predicted, targets) / np.array(self.std, np.float32)
        losses = (errors if self.use_absolute_error else errors**2).mean(axis=1, dtype=np.float64)
        confidence = np.ones(len(targets), np.float32)
        return PerExampleResults(targets, predicted, losses, confidence)

    def compute_scores(self, example_results: PerExampleResults) -> Scores:
        squared_errors, scaled_squared_errors = self._compute_squared_errors(example_results)
        errors = _compute_absolute_errors(example_results.predicted, example_results.targets)
        return {
            "loss": float(example_results.losses.mean()),
            "mse": float(squared_errors.mean()),
            "scaled_mse": float(scaled_squared_errors.mean()),
            "rmse": math.sqrt(squared_errors.mean()),
            "mae": float(errors.mean(dtype=np.float64)) / _get_unmasked_fraction(example_results),
        }

    def compute_detailed_scores(
        self, example_results: PerExampleResults, group_ids: np.ndarray, labels: list[str]
    ) -> Scores:
        squared_errors, scaled_squared_errors = self._compute_squared_errors(example_results)
        return {
            "mse_interval": compute_mse_interval(squared_errors, group_ids),
            "scaled_mse_interval": compute_mse_interval(scaled_squared_errors, group_ids),
        }

    def compute_baseline_results(self, targets: np.ndarray) -> PerExampleResults:
        means = np.broadcast_to(np.array(self.mean, np.float32), targets.shape)
        return self.compute_example_results(means, means, targets)

    def describe_baseline(self, primary_metric: str) -> str:
        return "always predicting the training mean"

    def _compute_squared_errors(
        self, example_results: PerExampleResults
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the squared errors [N] in the data's units, and divided by the variances."""
        errors = _compute_absolute_errors(example_results.predicted, example_results.targets)
        squares = np.square(errors, dtype=np.float64)
        squares /= _get_unmasked_fraction(example_results)  # means then cover only unmasked values
        return squares.mean(axis=1), squares @ (1 / np.square(self.std)) / self.output_width


def _compute_absolute_errors(predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the absolute errors [N, K], with 0 where the target is masked (NaN)."""
    return np.where(np.isnan(targets), 0, np.abs(predicted - targets))


def _get_unmasked_fraction(example_results: PerExampleResults) -> float:
    return 1 - float(np.isnan(example_results.targets).mean())
