"""The learning rate schedule and the validation schedule. Both depend only on the step."""

import math
from dataclasses import dataclass

from seqmnist.config import Config

# Budgets are sequences validated per sequence trained. Validating one costs about 40% of training.
_FULL_VALIDATION_BUDGET = 0.125
_CURVE_VALIDATION_BUDGET = 0.095  # sampled validations are added up to this total
_CURVE_POINT_COUNT = 12
_MIN_SAMPLE_TARGET_COUNT = 400


def compute_learning_rate(
    config: Config, step: int, total_steps: int, steps_per_epoch: int
) -> float:
    """Return the learning rate of `step` (from 0): linear warmup, then `config.schedule`."""
    warmup_steps = round(config.warmup * total_steps)
    if step < warmup_steps:
        return config.lr * (step + 1) / warmup_steps
    if config.schedule == "linear":
        return config.lr * (total_steps - step) / (total_steps - warmup_steps)
    if config.schedule == "step":
        epoch = step // steps_per_epoch + 1
        return config.lr * config.decay ** max(0, epoch - config.decay_after)
    return config.lr


@dataclass(frozen=True)
class ValidationSchedule:
    """The steps that are followed by a validation. Only full validations select the best model."""

    regular_steps: range  # full validations at a fixed interval
    extra_steps: set[int]  # other full validations, including the last step
    sampled_steps: set[int]  # validations on a fixed sample, which add points to the learning curve
    sample_fraction: float = 1.0  # the sample's size, relative to the validation split

    def is_full(self, step: int) -> bool:
        return step in self.regular_steps or step in self.extra_steps


def plan_validations(
    config: Config, total_steps: int, steps_per_epoch: int, relative_cost: float, target_count: int
) -> ValidationSchedule:
    """Schedule the validations of a run.

    `relative_cost` is the size of the validation split relative to the training split, and
    `target_count` is its number of targets. If full validations are too few for a learning curve,
    points are added between them, which score the largest sample that the budget allows.
    """
    interval_epochs = config.eval_every or math.ceil(relative_cost / _FULL_VALIDATION_BUDGET)
    interval = interval_epochs * steps_per_epoch
    regular_steps = range(interval, total_steps - steps_per_epoch // 2, interval)
    if config.eval_every or len(regular_steps) + 1 >= _CURVE_POINT_COUNT // 2:
        return ValidationSchedule(regular_steps, {total_steps}, set())

    full_steps = {*regular_steps, total_steps}
    evenly_spaced_steps = {
        round(total_steps * index / _CURVE_POINT_COUNT) for index in range(1, _CURVE_POINT_COUNT)
    }
    # Drop the points within half a spacing of a full validation.
    added_steps = {
        step
        for step in evenly_spaced_steps
        if all(abs(step - other) * 2 * _CURVE_POINT_COUNT > total_steps for other in full_steps)
    }
    # The budget, in full validations.
    budget = _CURVE_VALIDATION_BUDGET * total_steps / steps_per_epoch / relative_cost
    sample_fraction = max(
        (budget - len(full_steps)) / max(len(added_steps), 1),
        _MIN_SAMPLE_TARGET_COUNT / target_count,
    )
    added_steps.discard(0)
    if sample_fraction >= 1:
        return ValidationSchedule(regular_steps, {total_steps} | added_steps, set())
    return ValidationSchedule(regular_steps, {total_steps}, added_steps, sample_fraction)
