"""The training loop for every task, cell and engine. It yields events, and performs no I/O."""

import dataclasses
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import numpy as np

from seqmnist.data.examples import select_unmasked
from seqmnist.engines import make_engine
from seqmnist.engines.base import TrainStepResult
from seqmnist.errors import DivergenceError
from seqmnist.evaluation.evaluator import Evaluator
from seqmnist.evaluation.result import EncodedSplit
from seqmnist.model.objectives.base import PerExampleResults, Scores
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.storage.run import MetricsRow
from seqmnist.training.plan import TrainingPlan
from seqmnist.training.schedules import ValidationSchedule, compute_learning_rate, plan_validations
from seqmnist.utils.serialization import Key, deserialize_fields, serialize_fields

_MAX_CONSECUTIVE_DIVERGED_STEPS = 3
_DIVERGENCE_CHECK_TARGET_COUNT = 200
# Keys of `Checkpoint.resume_tensors`, besides the optimizer's. They are part of the file format.
_INITIAL_WEIGHTS_PREFIX = "first/"
_CARRIED_STATE_KEY = "state"

type EvaluationOutputs = np.ndarray | PerExampleResults  # see Evaluator.compute_outputs


class StepEvent(NamedTuple):
    step: int  # counted from 1
    metrics: dict[str, float]  # the objective's metrics, as means over the batch
    sequence_count: int
    log_row: MetricsRow | None  # the new row of the log, if a validation followed the step


@dataclass
class TrainState:
    """The loop's progress. With the weights and the optimizer state, it suffices to resume."""

    step: Annotated[int, Key("step")] = 0
    elapsed_seconds: Annotated[float, Key("seconds")] = 0.0
    validation_seconds: Annotated[float, Key("validation_seconds")] = 0.0
    log_rows: Annotated[list[MetricsRow], Key("rows")] = field(default_factory=list)
    # Sums over the steps since the last log row.
    metric_sums: Annotated[dict[str, float], Key("totals")] = field(default_factory=dict)
    # The next three fields count only full validations, not those on a sample.
    best_scores: Annotated[Scores | None, Key("best")] = None
    best_step: Annotated[int, Key("best_step")] = 0
    validations_since_best: Annotated[int, Key("stale")] = 0
    initial_loss: Annotated[float | None, Key("first_loss")] = None
    diverged_step_count: Annotated[int, Key("blown_steps")] = 0  # consecutive


class TrainingLoop:
    """Trains the model of `plan`, from its initial weights or from a resumable `checkpoint`."""

    def __init__(self, plan: TrainingPlan, checkpoint: Checkpoint | None = None) -> None:
        plan.check_resource_limits()
        weights = checkpoint.weights if checkpoint else plan.initialize_weights()
        self.engine = make_engine(plan.architecture, plan.config, weights, plan.cell)
        self.engine.warm_up()
        config = dataclasses.replace(plan.config, precision=self.engine.precision)
        plan = dataclasses.replace(plan, config=config)
        self.plan = plan
        self.objective = plan.architecture.objective
        self.evaluator = Evaluator(self.engine, plan.task, plan.preprocessor)
        self.sampler = plan.task.make_sampler(plan.splits["train"].examples)
        self.total_steps = config.get_total_steps(self.sampler.steps_per_epoch)

        self.train_state = TrainState()
        # The refit in finalization.py starts from the same weights.
        self.initial_weights = weights if plan.dataset.refit_records else {}
        self._carried_state: np.ndarray | None = None
        if checkpoint:
            self._restore_checkpoint(checkpoint)

        # These are None until a full validation of this process sets them.
        self.best_checkpoint: Checkpoint | None = None
        self.best_outputs: EvaluationOutputs | None = None
        self.last_outputs: EvaluationOutputs | None = None

        self._schedule = self._plan_validations()
        self._validation_sample = plan.splits["val"]
        if self._schedule.sampled_steps:
            self._validation_sample = self._sample_split("val", self._schedule.sample_fraction)

    @property
    def is_finished(self) -> bool:
        stops_early = 0 < self.plan.config.patience <= self.train_state.validations_since_best
        return stops_early or self.train_state.step >= self.total_steps

    def run_until(self, last_step: int) -> Iterator[StepEvent]:
        """Train until `last_step`, which ends with a full validation, or until `is_finished`."""
        train_state = self.train_state
        start_time = time.perf_counter() - train_state.elapsed_seconds
        while train_state.step < last_step and not self.is_finished:
            result = self.run_step()
            metrics = {
                name: total / (result.weight_sum or 1) for name, total in result.metric_sums.items()
            }
            self._check_divergence(metrics["loss"])
            train_state.elapsed_seconds = time.perf_counter() - start_time

            log_row = None
            is_full = self._schedule.is_full(train_state.step) or train_state.step == last_step
            if is_full or train_state.step in self._schedule.sampled_steps:
                log_row = self._append_log_row(self._run_validation(is_full))
                elapsed_seconds = time.perf_counter() - start_time
                train_state.validation_seconds += elapsed_seconds - train_state.elapsed_seconds
                train_state.elapsed_seconds = elapsed_seconds
            yield StepEvent(train_state.step, metrics, len(result.final_state), log_row)

    def run_step(self) -> TrainStepResult:
        """Update the weights on one batch, with no validation or divergence check."""
        train_state = self.train_state
        step = train_state.step
        batch = self.plan.task.preprocess_batch(self.sampler[step], self.plan.preprocessor, step)
        state = self._carried_state if self.sampler.carries_state(step) else None
        result = self.engine.train_step(batch, state, step, self._compute_learning_rate(step))
        self._carried_state = result.final_state
        train_state.step += 1
        increments = result.metric_sums | {
            "weight": result.weight_sum,
            "gradient_norm": result.gradient_norm,
            "steps": 1,
        }
        for name, increment in increments.items():
            train_state.metric_sums[name] = train_state.metric_sums.get(name, 0) + increment
        return result

    def make_checkpoint(self) -> Checkpoint:
        """Return a checkpoint of the current weights. Raises DivergenceError if not finite."""
        weights = self.engine.get_weights()
        if not all(np.isfinite(value).all() for value in weights.values()):
            raise self._make_divergence_error(math.nan)
        return self.plan.make_checkpoint(weights, self.train_state.step)

    def make_resumable_checkpoint(self) -> Checkpoint:
        """Return a checkpoint that also holds copies of the train state and optimizer state."""
        train_state = dataclasses.replace(
            self.train_state,
            log_rows=list(self.train_state.log_rows),
            metric_sums=dict(self.train_state.metric_sums),
        )
        tensors = self.engine.get_optimizer_state() | {
            _INITIAL_WEIGHTS_PREFIX + name: value for name, value in self.initial_weights.items()
        }
        if self._carried_state is not None:
            tensors[_CARRIED_STATE_KEY] = self._carried_state.copy()
        return dataclasses.replace(
            self.make_checkpoint(),
            train_state=serialize_fields(train_state),
            resume_tensors=tensors,
        )

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.train_state = TrainState(**deserialize_fields(TrainState, checkpoint.train_state))
        initial_weights = {}
        optimizer_state = {}
        for name, tensor in checkpoint.resume_tensors.items():
            if name == _CARRIED_STATE_KEY:
                self._carried_state = tensor
            elif name.startswith(_INITIAL_WEIGHTS_PREFIX):
                initial_weights[name.removeprefix(_INITIAL_WEIGHTS_PREFIX)] = tensor
            else:
                optimizer_state[name] = tensor
        self.initial_weights = initial_weights
        self.engine.set_optimizer_state(optimizer_state)

    def _compute_learning_rate(self, step: int) -> float:
        return compute_learning_rate(
            self.plan.config, step, self.total_steps, self.sampler.steps_per_epoch
        )

    def _plan_validations(self) -> ValidationSchedule:
        train = self.plan.splits["train"].examples
        validation = self.plan.splits["val"].examples
        relative_cost = validation.transformed_lengths.sum() / train.transformed_lengths.sum()
        if self.plan.task.is_single_sequence:  # evaluated with batch size 1, which is slower
            relative_cost *= 2
        return plan_validations(
            self.plan.config,
            self.total_steps,
            self.sampler.steps_per_epoch,
            relative_cost,
            len(select_unmasked(validation.targets, validation.mask)),
        )

    def _sample_split(self, split: str, fraction: float) -> EncodedSplit:
        """Return `fraction` of `split`, or all of it if the sample's targets are all masked."""
        task = self.plan.task
        records = task.splitter.sample_records(self.plan.splits[split].records, fraction)
        examples = task.encode(records, self.plan.preprocessor)
        if examples.mask is not None and not examples.mask.any():
            return self.plan.splits[split]
        return EncodedSplit(records, examples)

    def _run_validation(self, is_full: bool) -> Scores:
        """Score the validation split or its sample. Only the full split selects the best model."""
        split = self.plan.splits["val"] if is_full else self._validation_sample
        outputs = self.evaluator.compute_outputs(split.examples)
        scores = self.evaluator.compute_metrics(split, outputs, detailed=False).metrics
        # Outliers in the validation data alone can also cause a huge loss.
        if self._has_diverged(scores["loss"]) and self._has_diverged_on_training_sample():
            raise self._make_divergence_error(scores["loss"])
        if is_full:
            self.last_outputs = outputs
            self._update_best(scores)
        return scores

    def _append_log_row(self, validation_scores: Scores) -> MetricsRow:
        """Append a row with the training means since the previous row, and reset their sums."""
        train_state = self.train_state
        metric_sums = train_state.metric_sums
        train_state.metric_sums = {}
        weight_sum = metric_sums.pop("weight")
        step_count = metric_sums.pop("steps")
        gradient_norm_sum = metric_sums.pop("gradient_norm")
        validation_names = (*metric_sums, "count", self.plan.primary_metric)
        row = {
            "step": train_state.step,
            "epoch": round(train_state.step / self.sampler.steps_per_epoch, 4),
            "seconds": round(train_state.elapsed_seconds, 3),
            "lr": self._compute_learning_rate(train_state.step - 1),
            **{f"train_{name}": total / (weight_sum or 1) for name, total in metric_sums.items()},
            **{f"val_{name}": validation_scores[name] for name in validation_names},
            "gradient_norm": gradient_norm_sum / step_count,
        }
        train_state.log_rows.append(row)
        return row

    def _update_best(self, scores: Scores) -> None:
        train_state = self.train_state
        best_scores = train_state.best_scores
        train_state.validations_since_best += 1
        if not best_scores or self._get_sort_key(scores) > self._get_sort_key(best_scores):
            train_state.best_scores = scores
            train_state.best_step = train_state.step
            train_state.validations_since_best = 0
            self.best_checkpoint = self.make_checkpoint()
            self.best_outputs = self.last_outputs

    def _get_sort_key(self, scores: Scores) -> tuple[float, float]:
        """Return a key that is larger for better `scores`. The loss breaks ties."""
        name = self.plan.primary_metric
        return self.objective.metric_specs[name].direction * scores[name], -scores["loss"]

    def _check_divergence(self, loss: float) -> None:
        """Raise DivergenceError if `loss` is not finite, or was huge for several steps in a row."""
        train_state = self.train_state
        if train_state.initial_loss is None:
            train_state.initial_loss = loss
        if self._has_diverged(loss):
            train_state.diverged_step_count += 1
        else:
            train_state.diverged_step_count = 0
        exceeds_limit = train_state.diverged_step_count >= _MAX_CONSECUTIVE_DIVERGED_STEPS
        if exceeds_limit or not math.isfinite(loss):
            raise self._make_divergence_error(loss)

    def _has_diverged(self, loss: float) -> bool:
        return self.objective.has_diverged(loss, self.train_state.initial_loss or 0.0)

    def _has_diverged_on_training_sample(self) -> bool:
        target_count = self.plan.splits["train"].examples.target_count
        sample = self._sample_split("train", min(1, _DIVERGENCE_CHECK_TARGET_COUNT / target_count))
        return self._has_diverged(self.evaluator.evaluate(sample, detailed=False).metrics["loss"])

    def _make_divergence_error(self, loss: float) -> DivergenceError:
        learning_rate = self.plan.config.lr
        if learning_rate >= 10:
            hint = f"did you mean {1 / learning_rate:g}?"
        else:
            hint = f"try {learning_rate / 10:g}."
        return DivergenceError(
            f"training diverged at step {self.train_state.step} (loss {loss:.2g}, from "
            f"{self.train_state.initial_loss or 0:.2g}). The learning rate --lr is "
            f"{learning_rate:g}; {hint}"
        )
