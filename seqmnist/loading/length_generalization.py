"""Scoring a model on a synthetic problem at other lengths than it was trained on."""

import dataclasses
from collections.abc import Sequence

from seqmnist.config.synthetic_problems import get_problem_task, parse_problem_name
from seqmnist.errors import InputError
from seqmnist.evaluation.evaluator import DEFAULT_BATCH_SIZE, Evaluator
from seqmnist.evaluation.result import EncodedSplit
from seqmnist.loading.evaluation_data import read_evaluation_records
from seqmnist.model.objectives.base import Scores
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.tasks import make_task


def evaluate_test_lengths(
    checkpoint: Checkpoint,
    evaluator: Evaluator,
    source: str,
    lengths: Sequence[int],
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> dict[str, Scores]:
    """Return `test_by_length`: the test scores of the problem of `source` at each of `lengths`."""
    if get_problem_task(source) != checkpoint.config.task:
        raise InputError(
            f"--test-lengths needs generated data for this model, such as parity:40, not {source}."
        )
    scores = {}
    for length in lengths:
        data = f"{parse_problem_name(source)}:{length}"
        task = make_task(dataclasses.replace(checkpoint.config, data=data))
        records, _, overlap_mask = read_evaluation_records(checkpoint, task, "test")
        examples = evaluator.task.encode(records, checkpoint.preprocessor)
        split = EncodedSplit(records, examples, overlap_mask)
        scores[str(length)] = evaluator.evaluate(split, batch_size).metrics
    return scores
