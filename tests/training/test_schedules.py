"""The learning rate schedule and the validation schedule."""

from seqmnist.config import Config
from seqmnist.config.presets import collect_settings
from seqmnist.training.schedules import compute_learning_rate, plan_validations


def test_ptb_small_halves_learning_rate_after_four_epochs():
    config = Config(**collect_settings({}, "ptb-small"))
    actual = [
        compute_learning_rate(config, step=10 * epoch + 9, total_steps=130, steps_per_epoch=10)
        for epoch in range(7)
    ]
    assert actual == [1, 1, 1, 1, 0.5, 0.25, 0.125]


def test_validation_schedule_has_twelve_points_within_budget():
    epoch_count = 3
    steps_per_epoch = 1719
    train_size = 55_000
    validation_size = 5000
    schedule = plan_validations(
        Config(),
        total_steps=epoch_count * steps_per_epoch,
        steps_per_epoch=steps_per_epoch,
        relative_cost=validation_size / train_size,
        target_count=validation_size,
    )
    full_steps = list(filter(schedule.is_full, range(6000)))
    assert full_steps == [1719, 3438, 5157]
    assert len(full_steps) + len(schedule.sampled_steps) >= 12
    pass_count = len(full_steps) + len(schedule.sampled_steps) * schedule.sample_fraction
    assert pass_count * validation_size < 0.125 * epoch_count * train_size
