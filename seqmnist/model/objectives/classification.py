"""The cross-entropy objective over C classes. A target is a class index."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np

from seqmnist.compiler.ir import Value
from seqmnist.compiler.ops import (
    equal,
    exp,
    log,
    log_softmax,
    mean,
    row_max,
    row_sum,
    stop_gradient,
)
from seqmnist.data.examples import UNSEEN_LABEL, Examples, select_unmasked
from seqmnist.model.objectives.base import (
    LOSS,
    FittedState,
    Metric,
    Objective,
    PerExampleResults,
    Scores,
)
from seqmnist.model.objectives.calibration import (
    compute_calibration_error,
    fit_prior_correction,
    fit_temperature,
)
from seqmnist.model.objectives.confidence_intervals import compute_proportion_interval
from seqmnist.utils.serialization import Key

_MIN_CLASS_COUNT = 5  # class weights treat a smaller class as having this many examples
_METRICS = {
    "loss": LOSS,
    "accuracy": Metric("accuracy", 1, ".2%", count_template="of {:,}"),
    "balanced_accuracy": Metric("balanced accuracy", 1, ".2%", required_score="per_class"),
    "macro_f1": Metric("macro F1", 1, ".2%", required_score="per_class"),
    "calibration_error": Metric("calibration error", -1, ".2%"),
    "f1": Metric("F1", 1, ".2%"),
    "precision": Metric("precision", 1, ".2%"),
    "recall": Metric("recall", 1, ".2%"),
    "unseen_recall": Metric("recall of unseen words", 1, ".2%"),
    "perplexity": Metric("perplexity", -1, ".1f", count_template="on {:,} tokens"),
    "bits_per_token": Metric("bits per token", -1, ".3f"),
}


class _SoftmaxTerms(NamedTuple):
    shifted_logits: Value  # [N, C], with the maximum 0 in each row
    log_normalizer: Value  # [N, 1]: log(sum(exp(shifted_logits)))
    target_logit: Value  # [N, 1]: `shifted_logits` at the target class

    def compute_cross_entropy(self) -> Value:
        return self.log_normalizer - self.target_logit


class _ClassCounts(NamedTuple):
    """Each is [C]."""

    support: np.ndarray  # how often the class is the target
    predicted: np.ndarray
    true_positives: np.ndarray


@dataclass(frozen=True)
class ClassificationObjective(Objective):
    """Softmax cross-entropy. Its predictions are log probabilities.

    Attributes:
        output_width: the number of classes, C.
        label_smoothing: the fraction of each target that is spread uniformly over all classes.
        temperature: the calibrated divisor of the logits.
        balanced: weight each class's loss by its inverse frequency.
        corrects_prior: remove the bias of the class weights from the probabilities, but keep it in
            the decisions. It is False in formats 1 and 2.
        prior_exponent: the factor of the log prior in the calibrated logits.
        counts: the number of training targets of each class.
    """

    output_width: int
    label_smoothing: float = 0.0
    temperature: Annotated[float, Key("temperature")] = 1.0
    balanced: Annotated[bool, Key("balanced")] = False
    corrects_prior: Annotated[bool, Key("corrects_prior")] = False
    prior_exponent: Annotated[float, Key("prior_exponent")] = 1.0
    counts: Annotated[list[int], Key("counts")] = field(
        default_factory=list, compare=False, repr=False
    )

    metric_specs = _METRICS

    def compute_loss(self, outputs: Value, target: Value) -> Value:
        terms = self._compute_softmax_terms(outputs, target)
        if not self.label_smoothing:
            return terms.compute_cross_entropy()
        return (
            terms.log_normalizer
            - (1 - self.label_smoothing) * terms.target_logit
            - self.label_smoothing * mean(terms.shifted_logits)
        )

    def compute_training_metrics(self, outputs: Value, target: Value) -> dict[str, Value]:
        terms = self._compute_softmax_terms(outputs, target)
        accuracy = equal(terms.target_logit, 0)
        if self.corrects_prior:
            terms = self._compute_softmax_terms(outputs + self._log_prior, target)
        return {"loss": terms.compute_cross_entropy(), "accuracy": accuracy}

    def compute_prediction(self, outputs: Value) -> Value:
        logits = outputs * (1 / self.temperature)
        return log_softmax(logits + self._logit_offsets if self.corrects_prior else logits)

    def get_decision_scores(self, predictions: np.ndarray) -> np.ndarray:
        """Return the network's logits / temperature, up to a constant in each row."""
        return predictions - self._logit_offsets if self.corrects_prior else predictions

    @cached_property
    def _log_prior(self) -> np.ndarray:
        """[C]: the log class frequencies that the class weights cancel, with the maximum 0."""
        return np.log(self._class_weights.min() / self._class_weights)

    @cached_property
    def _logit_offsets(self) -> np.ndarray:
        return self.prior_exponent * self._log_prior

    def _compute_softmax_terms(self, logits: Value, target: Value) -> _SoftmaxTerms:
        shifted_logits = logits - stop_gradient(row_max(logits))
        is_target = equal(np.arange(self.output_width), target)
        return _SoftmaxTerms(
            shifted_logits=shifted_logits,
            log_normalizer=log(row_sum(exp(shifted_logits))),
            target_logit=row_sum(shifted_logits * is_target),
        )

    def fit(self, train: Examples) -> FittedState:
        targets = select_unmasked(train.targets, train.mask)
        return {"counts": self._count_classes(targets).tolist()}

    def get_target_weights(self, targets: np.ndarray) -> np.ndarray | float:
        return self._class_weights[targets] if self.balanced else 1.0

    @cached_property
    def _class_weights(self) -> np.ndarray:
        """[C]: inverse class frequencies, scaled to the mean 1 over the training targets."""
        weights = 1 / np.maximum(self.counts, _MIN_CLASS_COUNT)
        return (weights / np.average(weights, weights=self.counts)).astype(np.float32)

    def needs_balancing(self, primary_metric: str) -> bool:
        """Return whether one class has 80% of the targets, or one of at most 5 classes is rare."""
        max_count = max(self.counts)
        min_count = min(count for count in self.counts if count)
        has_dominant_class = max_count >= 0.8 * sum(self.counts)
        has_rare_class = self.output_width <= 5 and _MIN_CLASS_COUNT <= min_count <= max_count / 10
        return primary_metric == "accuracy" and (has_dominant_class or has_rare_class)

    def fit_calibration(self, predictions: np.ndarray, targets: np.ndarray) -> FittedState:
        has_known_label = targets != UNSEEN_LABEL
        predictions = predictions[has_known_label]
        targets = targets[has_known_label]
        if not self.corrects_prior:
            return {"temperature": self.temperature * fit_temperature(predictions, targets)}
        logits = self.get_decision_scores(predictions)
        temperature, exponent = fit_prior_correction(logits, self._log_prior, targets)
        return {"temperature": self.temperature * temperature, "prior_exponent": exponent}

    def apply_calibration(self, predictions: np.ndarray) -> np.ndarray:
        if self.temperature == self.prior_exponent == 1:
            return predictions
        logits = predictions / np.float32(self.temperature)
        if self.corrects_prior:  # `predictions` include the log prior with the exponent 1
            logits += self._logit_offsets - self._log_prior / self.temperature
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return logits

    @property
    def baseline_loss(self) -> float:
        return math.log(max(self.output_width, 2))

    def select_primary_metric(self, task_metric: str) -> str:
        return "balanced_accuracy" if self.balanced and task_metric == "accuracy" else task_metric

    def compute_example_results(
        self, predictions: np.ndarray, predicted: np.ndarray, targets: np.ndarray
    ) -> PerExampleResults:
        rows = np.arange(len(targets))
        return PerExampleResults(
            targets=targets,
            predicted=predicted,
            losses=-predictions[rows, targets],
            confidence=np.exp(predictions[rows, predicted]),
        )

    def compute_scores(self, example_results: PerExampleResults) -> Scores:
        """A label that is absent from the training data is an error, but has no loss."""
        targets = example_results.targets
        losses = example_results.losses[targets != UNSEEN_LABEL]
        has_unseen_labels = len(targets) > len(losses)
        counts = self._count_outcomes(targets, example_results.predicted)
        return {
            "accuracy": float(counts.true_positives.sum() / len(targets)),
            "loss": float(losses.sum(dtype=np.float64)) / max(len(losses), 1),
            "balanced_accuracy": _compute_macro_average(
                counts.true_positives, counts.support, has_unseen_labels
            ),
            "macro_f1": _compute_macro_average(
                2 * counts.true_positives, counts.support + counts.predicted, has_unseen_labels
            ),
        }

    def compute_detailed_scores(
        self, example_results: PerExampleResults, group_ids: np.ndarray, labels: list[str]
    ) -> Scores:
        targets = example_results.targets
        predicted = example_results.predicted
        is_correct = targets == predicted
        _, class_indices, class_sizes = np.unique(targets, return_inverse=True, return_counts=True)
        uniform_weights = np.ones(len(targets))
        balanced_weights = 1 / class_sizes[class_indices]
        scores: Scores = {
            "accuracy_interval": compute_proportion_interval(
                is_correct, group_ids, uniform_weights
            ),
            "balanced_accuracy_interval": compute_proportion_interval(
                is_correct, group_ids, balanced_weights
            ),
            "calibration_error": compute_calibration_error(example_results.confidence, is_correct),
        }
        if labels:
            scores["per_class"] = self.compute_per_class_scores(targets, predicted, labels)
        return scores

    def compute_per_class_scores(
        self, targets: np.ndarray, predicted: np.ndarray, labels: list[str]
    ) -> list[Scores]:
        columns = [counts.tolist() for counts in self._count_outcomes(targets, predicted)]
        return [
            {
                "label": label,
                "count": support,
                "precision": true_positives / predicted_count if predicted_count else None,
                "recall": true_positives / support if support else None,
            }
            for label, support, predicted_count, true_positives in zip(
                labels, *columns, strict=True
            )
        ]

    def compute_baseline_results(self, targets: np.ndarray) -> PerExampleResults:
        """Predict the training frequencies. Format 1 stores none, so it uses those of `targets`."""
        counts = np.maximum(self.counts or self._count_classes(targets), 0.5)
        probabilities = counts / counts.sum()
        return PerExampleResults(
            targets=targets,
            predicted=np.full(len(targets), probabilities.argmax()),
            losses=-np.log(probabilities)[targets],
            confidence=np.full(len(targets), probabilities.max()),
        )

    def describe_baseline(self, primary_metric: str) -> str:
        if primary_metric == "perplexity":
            return "predicting the training token frequencies"
        return "always predicting the most frequent class"

    def _count_classes(self, class_indices: np.ndarray) -> np.ndarray:
        known_indices = class_indices[class_indices != UNSEEN_LABEL]
        return np.bincount(known_indices, minlength=self.output_width)

    def _count_outcomes(self, targets: np.ndarray, predicted: np.ndarray) -> _ClassCounts:
        return _ClassCounts(
            support=self._count_classes(targets),
            predicted=self._count_classes(predicted),
            true_positives=self._count_classes(targets[targets == predicted]),
        )


def _compute_macro_average(
    numerators: np.ndarray, denominators: np.ndarray, has_unseen_labels: bool
) -> float:
    """Average the defined per-class ratios. Unseen labels are one more class, with the ratio 0."""
    is_defined = denominators > 0
    ratios = numerators[is_defined] / denominators[is_defined]
    return float(ratios.sum() / (len(ratios) + has_unseen_labels))
