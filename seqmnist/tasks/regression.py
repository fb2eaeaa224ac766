"""Predict numbers from a recording: at each frame, or for the whole recording."""

import dataclasses

import numpy as np

from seqmnist.data.examples import Examples
from seqmnist.data.masking import IGNORE_INDEX, IGNORE_LABEL, is_ignore_index_masked, mask_numbers
from seqmnist.data.preprocessing import transform_fitting
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.errors import InputError
from seqmnist.model.objectives.base import Objective
from seqmnist.model.objectives.regression import RegressionObjective
from seqmnist.tasks.decoding import Decoder, Prediction
from seqmnist.tasks.frames import FramesTask
from seqmnist.tasks.scoring import Scorer
from seqmnist.tasks.targets import TargetEncoder, make_all_masked_error, require_labels


class RegressionTargetEncoder(TargetEncoder):
    """Encodes labels as float32 targets of shape [N, target columns], NaN where masked."""

    def fit_labels(self, preprocessor: Preprocessor, train: Records) -> Preprocessor:
        values = np.vstack(require_labels(train))
        mask_labels = [IGNORE_LABEL] if self.per_step and is_ignore_index_masked(values) else []
        values = mask_numbers(values, mask_labels)
        if np.isnan(values).all(axis=0).any():
            raise make_all_masked_error(train)
        mean, std = transform_fitting.compute_mean_and_std([values])
        return dataclasses.replace(
            preprocessor, target_mean=mean, target_std=std, mask_labels=mask_labels
        )

    def attach_targets(
        self, examples: Examples, records: Records, preprocessor: Preprocessor
    ) -> Examples:
        if len(records.target_names) != len(preprocessor.target_names):
            raise InputError(
                f"{records.source} has {len(records.target_names)} target columns where the "
                f"model has {len(preprocessor.target_names)}. See --target-column."
            )
        values = np.vstack(require_labels(records)).astype(np.float32)
        targets = mask_numbers(values, preprocessor.mask_labels)
        mask = ~np.isnan(targets).all(axis=1)
        return dataclasses.replace(examples, targets=targets).with_mask(mask)

    def make_objective(self, preprocessor: Preprocessor) -> Objective:
        return RegressionObjective(tuple(preprocessor.target_mean), tuple(preprocessor.target_std))


class RegressionDecoder(Decoder):
    def decode_outputs(self, outputs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return outputs

    def make_predictions(
        self,
        records: Records,
        examples: Examples,
        preprocessor: Preprocessor,
        outputs: np.ndarray,
        decision_scores: np.ndarray,
    ) -> list[Prediction]:
        """Return a scalar "value", or "values" of shape [T], [columns] or [T, columns]."""
        values = outputs[:, 0] if len(preprocessor.target_names) == 1 else outputs
        if examples.per_step:
            sequences = np.split(values, examples.start_offsets[1:])
            return [{"values": sequence.tolist()} for sequence in sequences]
        key = "values" if values.ndim > 1 else "value"
        return [{key: row} for row in values.tolist()]

    def make_empty_prediction(self) -> Prediction:
        return {"values": []}

    def format_prediction(self, prediction: Prediction) -> str:
        rows = prediction["values"] if "values" in prediction else [prediction["value"]]
        return " ".join(",".join(f"{value:.6g}" for value in np.ravel(row)) for row in rows)


class RegressionScorer(Scorer):
    default_primary_metric = "mse"


class RegressionTask(FramesTask):
    target_encoder_class = RegressionTargetEncoder
    decoder_class = RegressionDecoder
    scorer_class = RegressionScorer

    def get_data_warnings(self, records: Records, preprocessor: Preprocessor) -> list[str]:
        if not self.per_step or IGNORE_LABEL in preprocessor.mask_labels:
            return []
        if not (count := int((np.vstack(require_labels(records)) == IGNORE_INDEX).sum())):
            return []
        return [f"{count:,} targets of -100 were read as measurements; NaN masks a target"]
