"""The input and the result of an evaluation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from seqmnist.data.examples import UNSEEN_LABEL, Examples
from seqmnist.data.records import Records
from seqmnist.evaluation.formatting import format_scores, render_scores_html
from seqmnist.model.objectives.base import Objective, Scores


class EncodedSplit(NamedTuple):
    """A data split, both as it was read and as the model's input."""

    records: Records
    examples: Examples
    # For each sequence, whether it is in the training or validation data. None if no sequence is.
    overlap_mask: np.ndarray | None = None


class Confusion(NamedTuple):
    true_label: str
    predicted_label: str
    target_count: int


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The scores and predictions of a model on one split. The arrays omit masked targets."""

    metrics: Scores  # the fields that `eval --json` prints
    primary_metric: str
    objective: Objective
    labels: list[str]  # the class labels, or the names of the regression targets
    split: EncodedSplit
    targets: np.ndarray  # [N] class indices, or [N, K] values
    predicted: np.ndarray  # the shape of `targets`
    confidence: np.ndarray  # [N]: the probability of the predicted class
    split_name: str | None = None
    notes: Sequence[str] = ()  # warnings about the data

    def confusion(self, classes: np.ndarray | None = None) -> np.ndarray:
        """Return the confusion matrix [true, predicted] of the class indices `classes`, or all."""
        if classes is None:
            classes = np.arange(len(self.labels))
        size = len(classes)
        # The extra last entry maps UNSEEN_LABEL, which is -1, to no row.
        matrix_indices = np.full(len(self.labels) + 1, -1)
        matrix_indices[classes] = np.arange(size)
        rows = matrix_indices[self.targets]
        columns = matrix_indices[self.predicted]
        flat_indices = (rows * size + columns)[(rows >= 0) & (columns >= 0)]
        return np.bincount(flat_indices, minlength=size * size).reshape(size, size)

    def get_misclassified_indices(self) -> np.ndarray:
        """Return the indices of the wrong predictions, except those of unseen labels."""
        return np.flatnonzero((self.targets != UNSEEN_LABEL) & (self.targets != self.predicted))

    def get_top_confusions(self, max_count: int) -> list[Confusion]:
        """Return the `max_count` most frequent misclassifications."""
        indices = self.get_misclassified_indices()
        pairs = zip(self.targets[indices].tolist(), self.predicted[indices].tolist(), strict=True)
        return [
            Confusion(self.labels[target], self.labels[predicted], count)
            for (target, predicted), count in Counter(pairs).most_common(max_count)
        ]

    def per_class(self) -> list[dict[str, Any]]:
        """Return each class's label, count, precision and recall. An undefined ratio is None."""
        return self.objective.compute_per_class_scores(self.targets, self.predicted, self.labels)

    def format_lines(self) -> list[str]:
        return format_scores(
            self._title, self.metrics, self.primary_metric, self.objective.metric_specs
        )

    @property
    def _title(self) -> str:
        if self.split_name is None:
            return "Data"
        return "Validation" if self.split_name == "val" else self.split_name.title()

    def __repr__(self) -> str:
        return "\n".join(self.format_lines())

    def _repr_html_(self) -> str:
        splits = {self._title.lower(): self.metrics}
        return render_scores_html(
            " ".join(self.notes), splits, self.primary_metric, self.objective.metric_specs
        )
