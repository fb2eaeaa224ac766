"""The decoder: how a task's network outputs become predictions. N is the number of targets."""

from typing import Any

import numpy as np

from seqmnist.config import Config
from seqmnist.data.examples import Batch, Examples
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records

Prediction = dict[str, Any]
"""The JSON object that `predict` returns for one input."""


class Decoder:
    """Decodes log probabilities to the class with the highest score."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def postprocess_outputs(
        self, outputs: np.ndarray, batch: Batch, preprocessor: Preprocessor
    ) -> np.ndarray:
        """Return `outputs` in the units of `batch.targets`. `batch` is not yet preprocessed."""
        return outputs

    def decode_outputs(self, outputs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the predicted targets, given `outputs` [N, C] and the sequences' `lengths`."""
        return outputs.argmax(axis=1)

    def make_predictions(
        self,
        records: Records,
        examples: Examples,
        preprocessor: Preprocessor,
        outputs: np.ndarray,
        decision_scores: np.ndarray,
    ) -> list[Prediction]:
        """Return one prediction per record.

        For classes, `outputs` [N, C] are log probabilities, and `decision_scores` [N, C] select
        the predicted class.
        """
        if not examples.per_step:
            return get_top_classes(outputs, decision_scores, preprocessor.labels)
        class_indices = self.decode_outputs(decision_scores, examples.lengths)
        log_probabilities = outputs[np.arange(len(class_indices)), class_indices]
        boundaries = examples.start_offsets[1:]
        label_rows = np.split(np.array(preprocessor.labels, object)[class_indices], boundaries)
        probability_rows = np.split(np.exp(log_probabilities.astype(float)), boundaries)
        return [
            {"labels": labels.tolist(), "probabilities": probabilities.tolist()}
            for labels, probabilities in zip(label_rows, probability_rows, strict=True)
        ]

    def make_empty_prediction(self) -> Prediction:
        """Return the prediction for an input with no steps, such as an empty line."""
        return {"labels": [], "probabilities": []}

    def list_column_names(self, prediction: Prediction) -> list[str]:
        """Return the header of the tab-separated fields of `format_prediction`, if it has any."""
        return ["label", "probability"] if "label" in prediction else []

    def format_prediction(self, prediction: Prediction) -> str:
        """Return `prediction` as the text that `seqmnist predict` prints."""
        if "labels" in prediction:
            return " ".join(prediction["labels"])
        if prediction["label"] is None:
            return ""
        return f"{prediction['label']}\t{prediction['probability']:.4f}"


def get_top_classes(
    log_probabilities: np.ndarray, decision_scores: np.ndarray, labels: list[str], count: int = 3
) -> list[Prediction]:
    """Return, for each row of `decision_scores` [N, C], the `count` highest-scoring classes."""
    # Repeated argmax is much faster than sorting a whole vocabulary.
    remaining_scores = decision_scores.copy()
    top_indices = np.empty((len(log_probabilities), min(count, len(labels))), np.int64)
    for rank in range(top_indices.shape[1]):
        top_indices[:, rank] = remaining_scores.argmax(axis=1)
        remaining_scores[np.arange(len(remaining_scores)), top_indices[:, rank]] = -np.inf
    top_log_probabilities = np.take_along_axis(log_probabilities, top_indices, axis=1)
    probability_rows = np.exp(top_log_probabilities.astype(float)).tolist()
    label_rows = np.array(labels, object)[top_indices].tolist()
    return [
        {
            "label": top_labels[0],
            "probability": probabilities[0],
            "top": dict(zip(top_labels, probabilities, strict=True)),
        }
        for top_labels, probabilities in zip(label_rows, probability_rows, strict=True)
    ]
