"""The scorer: a task's primary metric, and any metrics that its objective does not compute."""

from typing import Any

import numpy as np

from seqmnist.config import Config
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.model.objectives.base import PerExampleResults, Scores
from seqmnist.model.objectives.confidence_intervals import ConfidenceInterval


class Scorer:
    """Ranks by accuracy, and adds no metrics."""

    default_primary_metric = "accuracy"

    def __init__(self, config: Config) -> None:
        self.config = config

    def get_primary_metric(self, preprocessor: Preprocessor) -> str:
        """Return the name of the metric that selects checkpoints and ranks runs."""
        return self.default_primary_metric

    def compute_scores(
        self,
        records: Records,
        examples: Any,
        preprocessor: Preprocessor,
        example_results: PerExampleResults,
    ) -> Scores:
        """Return metrics that extend or replace the objective's. `examples` is from `encode`."""
        return {}

    def compute_interval(
        self,
        records: Records,
        preprocessor: Preprocessor,
        example_results: PerExampleResults,
        group_ids: np.ndarray,
    ) -> ConfidenceInterval:
        """Return the primary metric's confidence interval, if the objective does not compute it."""
        return None
