"""Run a model on examples and score it, in bounded memory. No result depends on the batch size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seqmnist.data.batching import group_by_length, split_into_chunks
from seqmnist.data.examples import Batch, Examples, select_unmasked
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.engines.base import Engine
from seqmnist.evaluation.result import EncodedSplit, Evaluation
from seqmnist.model.memory_estimate import MAX_CHUNK_FLOATS, check_evaluation_memory
from seqmnist.model.objectives.base import Objective, PerExampleResults, Scores
from seqmnist.tasks.base import Task

DEFAULT_BATCH_SIZE = 768
_MIN_PREFIX_SHARING_BATCH_SIZE = 32  # smaller batches do not repay the extra forward pass
_MAX_BATCH_FLOATS = 1 << 23  # in any one array of a batch


@dataclass(frozen=True)
class Evaluator:
    engine: Engine
    task: Task
    preprocessor: Preprocessor
    calibration: Objective | None = None  # if set, it calibrates the engine's predictions

    @property
    def objective(self) -> Objective:
        return self.calibration or self.engine.architecture.objective

    @property
    def primary_metric(self) -> str:
        return self.objective.select_primary_metric(
            self.task.scorer.get_primary_metric(self.preprocessor)
        )

    def predict(self, examples: Examples, batch_size: int = DEFAULT_BATCH_SIZE) -> np.ndarray:
        """Return log probabilities [N, C], or values [N, K] in the data's units, in input order."""
        check_evaluation_memory(self.engine.architecture, examples)
        predictions = np.empty((examples.target_count, self.objective.output_width), np.float32)
        prefix_lengths = self._get_zero_prefix_lengths(examples, batch_size)
        for indices in self._iterate_batch_indices(examples, batch_size, prefix_lengths):
            batch = examples.make_batch(indices, skip=prefix_lengths[indices])
            preprocessed = self.task.preprocess_batch(batch, self.preprocessor, None)
            state = self._compute_prefix_states(batch, prefix_lengths[indices])
            outputs, _ = self.engine.predict(preprocessed.inputs, preprocessed.lengths, state)
            if self.calibration:
                outputs = self.calibration.apply_calibration(outputs)
            outputs = self.task.decoder.postprocess_outputs(outputs, batch, self.preprocessor)
            predictions[examples.get_target_indices(indices)] = outputs
        return predictions

    def evaluate(
        self, split: EncodedSplit, batch_size: int = DEFAULT_BATCH_SIZE, detailed: bool = True
    ) -> Evaluation:
        outputs = self.compute_outputs(split.examples, batch_size)
        return self.compute_metrics(split, outputs, detailed)

    def compute_outputs(
        self, examples: Examples, batch_size: int = DEFAULT_BATCH_SIZE
    ) -> np.ndarray | PerExampleResults:
        """Return the predictions [N, C], or only the per-example results if those are too large.

        That is so for a language model, and for `examples` that are more than one chunk.
        """
        if self.task.is_single_sequence:
            results = [
                self.objective.compute_example_results(
                    predictions, predictions.argmax(axis=1), batch.targets
                )
                for batch, predictions in self._predict_windows(examples, batch_size)
            ]
        elif len(chunks := self.split_into_chunks(examples)) == 1:
            return self.predict(examples, batch_size)
        else:
            results = [
                self._compute_results(chunk, self.predict(chunk, batch_size))
                for chunk in map(examples.take, chunks)
            ]
        return PerExampleResults(*map(np.concatenate, zip(*results, strict=True)))

    def split_into_chunks(self, examples: Examples) -> list[np.ndarray]:
        """Return the sequence indices of each chunk. Numeric targets are always one chunk."""
        if not self.preprocessor.labels:
            return [np.arange(len(examples))]
        return list(split_into_chunks(examples, MAX_CHUNK_FLOATS // self.objective.output_width))

    def compute_metrics(
        self, split: EncodedSplit, outputs: np.ndarray | PerExampleResults, detailed: bool = True
    ) -> Evaluation:
        """Score the result of `compute_outputs`.

        `detailed` adds the baseline, the confidence intervals and the per-class scores.
        """
        examples = split.examples
        if isinstance(outputs, PerExampleResults):
            results = outputs
        else:
            results = self._compute_results(examples, outputs)
        scores = self._compute_scores(split, results)
        if detailed:
            for name, value in self._compute_detailed_scores(split, results).items():
                scores.setdefault(name, value)  # the task may have set its own baseline
        unmasked_results = _select_unmasked_results(results, examples)
        return Evaluation(
            metrics=scores,
            primary_metric=self.primary_metric,
            objective=self.objective,
            labels=self.preprocessor.labels or self.preprocessor.target_names,
            split=split,
            targets=unmasked_results.targets,
            predicted=unmasked_results.predicted,
            confidence=unmasked_results.confidence,
        )

    @property
    def _max_batch_steps(self) -> int:
        """The maximum of B * T in one batch."""
        return max(1, _MAX_BATCH_FLOATS // self.engine.architecture.max_width)

    def _get_zero_prefix_lengths(self, examples: Examples, batch_size: int) -> np.ndarray:
        """Return how many leading all-zero steps of each sequence can be skipped.

        The state after such a prefix depends only on its length, so it is computed once per batch.
        Nearly every MNIST digit has one.
        """
        is_bidirectional = len(self.engine.architecture.layers[0]) > 1
        if is_bidirectional or min(batch_size, len(examples)) < _MIN_PREFIX_SHARING_BATCH_SIZE:
            return np.zeros(len(examples), np.int64)
        return examples.count_leading_zero_steps()

    def _iterate_batch_indices(
        self, examples: Examples, batch_size: int, prefix_lengths: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield each batch's sequence indices. Either all or none of them have a zero prefix."""
        groups = group_by_length(
            examples, batch_size, self._max_batch_steps, tie_breaker=prefix_lengths
        )
        for indices in groups:
            has_prefix = prefix_lengths[indices] > 0
            for batch_indices in (indices[~has_prefix], indices[has_prefix]):
                if len(batch_indices):
                    yield batch_indices

    def _compute_prefix_states(self, batch: Batch, prefix_lengths: np.ndarray) -> np.ndarray | None:
        """Return the states [B, state_size] after `prefix_lengths` zero steps, if there are any."""
        if not prefix_lengths.any():
            return None
        lengths, length_indices = np.unique_inverse(prefix_lengths.astype(np.int32))
        zeros = np.zeros((len(lengths), lengths.max(), batch.inputs.shape[2]), np.uint8)
        zero_batch = batch._replace(inputs=zeros, lengths=lengths)
        preprocessed = self.task.preprocess_batch(zero_batch, self.preprocessor, None)
        _, states = self.engine.predict(preprocessed.inputs, lengths)
        return states[length_indices]

    def _predict_windows(
        self, examples: Examples, window_length: int
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield consecutive windows of one sequence with their predictions, carrying the state."""
        step_count = examples.target_count
        window_length = min(window_length, self._max_batch_steps)
        state = None
        for start in range(0, step_count, window_length):
            length = min(window_length, step_count - start)
            batch = examples.make_span_batch(np.array([start]), length)
            predictions, state = self.engine.predict(batch.inputs, batch.lengths, state)
            yield batch, predictions

    def _compute_results(self, examples: Examples, predictions: np.ndarray) -> PerExampleResults:
        decision_scores = self.objective.get_decision_scores(predictions)
        predicted = self.task.decoder.decode_outputs(decision_scores, examples.lengths)
        return self.objective.compute_example_results(predictions, predicted, examples.targets)

    def _compute_scores(self, split: EncodedSplit, results: PerExampleResults) -> Scores:
        unmasked_results = _select_unmasked_results(results, split.examples)
        scores = self.objective.compute_scores(unmasked_results)
        scores["count"] = len(unmasked_results.targets)
        return scores | self.task.scorer.compute_scores(
            split.records, split.examples, self.preprocessor, results
        )

    def _compute_detailed_scores(self, split: EncodedSplit, results: PerExampleResults) -> Scores:
        examples = split.examples
        baseline_results = self.objective.compute_baseline_results(examples.targets)
        scores = {
            "baseline": self._compute_scores(split, baseline_results)[self.primary_metric],
            "baseline_name": self.objective.describe_baseline(self.primary_metric),
        }
        group_ids = self.task.splitter.get_group_ids(split.records, examples)
        scores |= self.objective.compute_detailed_scores(
            _select_unmasked_results(results, examples),
            select_unmasked(group_ids, examples.mask),
            [] if self.task.is_single_sequence else self.preprocessor.labels,
        )
        interval_key = f"{self.primary_metric}_interval"
        if interval_key not in scores:
            scores[interval_key] = self.task.scorer.compute_interval(
                split.records, self.preprocessor, results, group_ids
            )
        return scores | self._compute_overlap_scores(split, results)

    def _compute_overlap_scores(self, split: EncodedSplit, results: PerExampleResults) -> Scores:
        """Count the targets that overlap the training data, and score the others separately."""
        if split.overlap_mask is None:
            return {}
        examples = split.examples
        is_overlapping = examples.expand_to_targets(split.overlap_mask)
        overlap_count = int(select_unmasked(is_overlapping, examples.mask).sum())
        remaining_scores = None
        if select_unmasked(~is_overlapping, examples.mask).any():
            indices = np.flatnonzero(~split.overlap_mask)
            records = self.task.splitter.select_records(split.records, indices)
            remaining_split = EncodedSplit(records, examples.take(indices))
            remaining_scores = self._compute_scores(remaining_split, results.take(~is_overlapping))
        return {"trained_on": overlap_count, "without_trained_on": remaining_scores}


def _select_unmasked_results(results: PerExampleResults, examples: Examples) -> PerExampleResults:
    return results if examples.mask is None else results.take(examples.mask)
