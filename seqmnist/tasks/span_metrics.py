"""F1 over spans of steps, such as words or entities. A span counts only if it matches exactly."""

from typing import NamedTuple

import numpy as np

from seqmnist.model.objectives.confidence_intervals import (
    ConfidenceInterval,
    compute_proportion_interval,
)


class Span(NamedTuple):
    """The steps from `start` up to `end`, counted from the first step of the first sequence."""

    start: int
    end: int
    entity_type: str = ""


def compute_f1_scores(true_spans: set[Span], predicted_spans: set[Span]) -> dict[str, float]:
    match_count = len(true_spans & predicted_spans)
    return {
        "f1": 2 * match_count / max(len(true_spans) + len(predicted_spans), 1),
        "precision": match_count / max(len(predicted_spans), 1),
        "recall": match_count / max(len(true_spans), 1),
    }


def compute_f1_interval(
    true_spans: set[Span], predicted_spans: set[Span], group_ids: np.ndarray
) -> ConfidenceInterval:
    """Return the confidence interval of F1, given the `group_ids` of the steps.

    F1 is a proportion: that of matching spans among the true and predicted spans combined.
    """
    spans = sorted([*true_spans, *predicted_spans])
    if not spans:
        return None
    matches = true_spans & predicted_spans
    is_match = np.array([span in matches for span in spans])
    span_group_ids = group_ids[[span.start for span in spans]]
    return compute_proportion_interval(is_match, span_group_ids, np.ones(len(spans)))
