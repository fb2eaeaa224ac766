"""The work after the last step: calibration, an optional refit, and the final evaluation."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from seqmnist.data.examples import select_unmasked
from seqmnist.data.records import Records
from seqmnist.evaluation.result import EncodedSplit
from seqmnist.loading.length_generalization import evaluate_test_lengths
from seqmnist.loading.model_builder import load_checkpoint_cell, make_evaluator
from seqmnist.model.objectives.base import Scores
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.storage.run import Run
from seqmnist.training.callbacks import Callback
from seqmnist.training.loop import EvaluationOutputs, TrainingLoop
from seqmnist.training.plan import TrainingPlan

REFIT_SIZE_KEY = "trained_again_on"  # in run.json from the moment that the refit starts


def finalize_run(
    loop: TrainingLoop, run: Run, is_refit_started: bool, progress: Callback
) -> Iterator[dict[str, Any]]:
    """Save the final model as the run's best checkpoint, and yield updates of run.json.

    It can be interrupted at any point and called again. If `is_refit_started`, run.json already
    has the validation scores, so only the refit and the test evaluation remain.
    """
    plan = loop.plan
    train_state = loop.train_state
    if train_state.step < loop.total_steps:
        progress.on_warning(
            f"stopped early, after {train_state.validations_since_best} validations without "
            f"improvement since step {train_state.best_step:,}."
        )
    refit_records = plan.dataset.refit_records if loop.initial_weights else None
    if not is_refit_started:
        best, validation_outputs = _get_best_model(loop, run)
        best = _calibrate_checkpoint(plan, best, validation_outputs)
        best.save(run.best_path)
        for warning in plan.task.get_model_warnings(best.preprocessor):
            progress.on_warning(f"{warning}.")
        if not refit_records:
            scores = evaluate_splits(plan, best, ("val", "test"), validation_outputs)
            yield scores | {"status": "done"}
            return
        # The refit trains on the validation data, so that must be scored first.
        scores = evaluate_splits(plan, best, ("val",), validation_outputs)
        yield scores | {REFIT_SIZE_KEY: len(refit_records)}

    assert refit_records
    calibration = Checkpoint.load(run.best_path).calibration
    best = _refit_model(loop, refit_records)
    if "prior_exponent" in calibration:  # without it, label smoothing understates rare classes
        best = dataclasses.replace(best, calibration=calibration)
    best.save(run.best_path)
    progress.on_warning(
        f"retrained on all {len(refit_records):,} examples, because the dataset is small. The "
        "validation score is that of the first model."
    )
    yield evaluate_splits(plan, best, ("test",)) | {"status": "done"}


def evaluate_splits(
    plan: TrainingPlan,
    checkpoint: Checkpoint,
    splits: Sequence[str],
    validation_outputs: EvaluationOutputs | None = None,
) -> dict[str, Scores]:
    """Return the scores of `checkpoint` on those of `splits` that exist, identical to `eval`'s.

    `validation_outputs` are the checkpoint's uncalibrated outputs on the validation split. They
    save a second forward pass, unless calibration has changed the preprocessor's transforms.
    """
    evaluator = make_evaluator(checkpoint, plan.config, plan.cell)
    scores = {}
    has_same_transforms = checkpoint.preprocessor.transforms == plan.preprocessor.transforms
    if validation_outputs is not None and has_same_transforms:
        val = plan.splits["val"]
        if plan.task.is_single_sequence:  # a language model is not calibrated
            scores["val"] = evaluator.compute_metrics(val, validation_outputs).metrics
        elif evaluator.calibration and isinstance(validation_outputs, np.ndarray):
            calibrated_outputs = evaluator.calibration.apply_calibration(validation_outputs)
            scores["val"] = evaluator.compute_metrics(val, calibrated_outputs).metrics
    for split in splits:
        if split in plan.splits and split not in scores:
            scores[split] = evaluator.evaluate(plan.splits[split]).metrics
    if "test" in scores and plan.config.test_lengths:  # a tuning trial has no test split
        scores["test_by_length"] = evaluate_test_lengths(
            checkpoint, evaluator, plan.config.data, plan.config.test_lengths
        )
    return scores


def evaluate_at_pause(loop: TrainingLoop) -> Scores:
    """Return the validation scores of the current weights.

    If the loop has run any step, its last step ended with a full validation, which is reused.
    """
    split = loop.plan.splits["val"]
    outputs = loop.last_outputs
    if outputs is None:
        outputs = loop.evaluator.compute_outputs(split.examples)
    return loop.evaluator.compute_metrics(split, outputs).metrics


def _get_best_model(loop: TrainingLoop, run: Run) -> tuple[Checkpoint, EvaluationOutputs]:
    """Return the best checkpoint without any calibration, and its validation outputs."""
    plan = loop.plan
    if loop.best_checkpoint and loop.best_outputs is not None:
        return loop.best_checkpoint, loop.best_outputs
    # The best step was before a resume.
    saved, _ = load_checkpoint_cell(Checkpoint.load(run.best_path), plan.config.cell)
    best = plan.make_checkpoint(saved.weights, saved.step)
    evaluator = make_evaluator(best, plan.config, plan.cell)
    return best, evaluator.compute_outputs(plan.splits["val"].examples)


def _calibrate_checkpoint(
    plan: TrainingPlan, checkpoint: Checkpoint, validation_outputs: EvaluationOutputs
) -> Checkpoint:
    """Fit the preprocessor's and the objective's calibration to `validation_outputs`.

    If the class probabilities were too large to keep, a sample of about one chunk is predicted
    again. A language model is returned unchanged, since it was selected by its validation loss.
    """
    if plan.task.is_single_sequence:
        return checkpoint
    split = plan.splits["val"]
    if isinstance(validation_outputs, np.ndarray):
        preprocessor = plan.task.calibrate_preprocessor(
            plan.preprocessor, split.records, validation_outputs
        )
        checkpoint = dataclasses.replace(checkpoint, preprocessor=preprocessor)
    if not plan.config.calibrate:
        return checkpoint
    examples = split.examples
    if not isinstance(validation_outputs, np.ndarray):
        evaluator = make_evaluator(checkpoint, plan.config, plan.cell)
        stride = len(evaluator.split_into_chunks(examples))
        examples = examples.take(np.arange(0, len(examples), stride))
        validation_outputs = evaluator.predict(examples)
    calibration = plan.architecture.objective.fit_calibration(
        select_unmasked(validation_outputs, examples.mask),
        select_unmasked(examples.targets, examples.mask),
    )
    return dataclasses.replace(checkpoint, calibration=calibration)


def _refit_model(loop: TrainingLoop, records: Records) -> Checkpoint:
    """Train on `records` from the initial weights of `loop`, for the same number of steps."""
    plan = loop.plan
    step_count = loop.train_state.step
    train_split = EncodedSplit(records, plan.task.encode(records, plan.preprocessor))
    refit_plan = dataclasses.replace(
        plan,
        config=dataclasses.replace(plan.config, steps=step_count),
        splits=plan.splits | {"train": train_split},
        parent=plan.make_checkpoint(loop.initial_weights, 0),
    )
    refit_loop = TrainingLoop(refit_plan)
    for _ in range(step_count):
        refit_loop.run_step()
    checkpoint = plan.make_checkpoint(refit_loop.make_checkpoint().weights, step_count)
    preprocessor = dataclasses.replace(plan.preprocessor, is_refit=True)
    return dataclasses.replace(checkpoint, preprocessor=preprocessor)
