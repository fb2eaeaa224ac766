"""Input transforms and augmentation, as the frames and image tasks apply them."""

import itertools
import json

import numpy as np
import pytest

import seqmnist
from seqmnist.config import Config
from seqmnist.config.presets import collect_settings
from seqmnist.data.preprocessing import transforms
from seqmnist.data.preprocessing.array_ops import NumPyOps
from seqmnist.data.preprocessing.augmentation import warp_time
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.preprocessing.stateful_ops import StatefulOps, make_initial_states
from seqmnist.data.preprocessing.transforms import MaskedSequences, transform_batch
from seqmnist.data.records import ColumnRoles, Records
from seqmnist.tasks import make_task
from seqmnist.training.plan import make_plan
from tests.helpers import load_mnist_test

TRANSFORM_FLAGS = ("standardize", "standardize_each", "deltas")
FLAG_COMBINATIONS = [
    dict(zip(TRANSFORM_FLAGS, values, strict=True))
    for values in itertools.product([False, True], repeat=len(TRANSFORM_FLAGS))
]


def make_frame_records():
    """Return two numeric features, one with leading missing values, and a categorical one."""
    rng = np.random.default_rng(0)
    items = []
    for index in range(4):
        numeric = rng.normal(100 * index, 1 + index, (30, 2))
        categorical = rng.integers(3, size=30)
        items.append(np.column_stack([numeric, categorical]).astype(np.float32))
    items[0][:2, 0] = np.nan
    labels = [list("ab" * 15)] * 4
    roles = ColumnRoles(categories={"wind": ["N", "S", "W"]})
    return Records("a", items, labels, feature_names=("x", "y", "wind"), roles=roles)


def make_image_records():
    pixels = np.random.default_rng(0).integers(256, size=(6, 4, 6, 3), dtype=np.uint8)
    return Records("a", pixels // np.array([1, 2, 4], np.uint8), list("ababab"))


def preprocess_records(task, records, preprocessor, step=None):
    """Return all `records` as one batch, for training `step` or, if that is None, evaluation."""
    examples = task.encode(records, preprocessor)
    return task.preprocess_batch(examples.make_batch(np.arange(len(examples))), preprocessor, step)


@pytest.mark.parametrize("options", FLAG_COMBINATIONS)
def test_unidirectional_model_transforms_are_causal(options):
    task = make_task(Config(task="frames", bidirectional=False, **options))
    records = make_frame_records()
    preprocessor = task.fit_preprocessor(records)
    full_inputs = preprocess_records(task, records, preprocessor).inputs
    assert not preprocessor.needs_full_sequence
    assert np.isfinite(full_inputs).all()
    assert preprocessor.input_width == 5 * (1 + options["deltas"])
    assert full_inputs.shape[2] == preprocessor.input_width
    for length in (1, 2, 17):
        prefixes = records.slice_steps([slice(length)] * 4)
        prefix_inputs = preprocess_records(task, prefixes, preprocessor).inputs
        np.testing.assert_array_equal(prefix_inputs, full_inputs[:, :length])


@pytest.mark.parametrize("options", FLAG_COMBINATIONS)
def test_streamed_transforms_match_batched_transforms(options):
    task = make_task(Config(task="frames", bidirectional=False, **options))
    records = make_frame_records()
    preprocessor = task.fit_preprocessor(records)
    expected_frames = preprocess_records(task, records, preprocessor).inputs[0]
    states = make_initial_states(preprocessor.transforms, preprocessor.feature_count)
    for frame, expected in zip(records.items[0], expected_frames, strict=True):
        inputs = MaskedSequences(frame[None, None], np.ones((1, 1, 1), np.float32))
        ops = StatefulOps(NumPyOps(), states)
        actual, _ = transforms.apply_transforms(preprocessor.transforms, ops, inputs)
        states = ops.next_states
        np.testing.assert_allclose(actual.values[0, 0], expected, atol=1e-4)


def test_unidirectional_predictions_do_not_depend_on_later_frames():
    labels = (np.arange(1500) // 20 % 2).reshape(5, 300)
    inputs = (labels + np.arange(5)[:, None] * 9.0)[..., None]
    np.savez("a.npz", x=inputs, y=labels)
    options = {"bidirectional": False, "standardize_each": True, "hidden": 8, "layers": 1}
    model = seqmnist.load(seqmnist.train(task="frames", data="a.npz", steps=20, **options)["run"])
    with_shifted_suffix = inputs[0] + (np.arange(300) >= 30)[:, None] * 50
    prefix, full = model.predict([inputs[0, :30], with_shifted_suffix])
    assert prefix["probabilities"] == pytest.approx(full["probabilities"][:30], abs=1e-6)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_transforms_ignore_padding(bidirectional):
    flags = dict.fromkeys(TRANSFORM_FLAGS, True)
    config = Config(task="frames", per_sequence=True, patch=4, bidirectional=bidirectional, **flags)
    items = [frames[:, :2] for frames in make_frame_records().items[1:]]
    records = Records("a", items, list("aba"), per_sequence=True)
    preprocessor = make_task(config).fit_preprocessor(records)
    padded = items[0][None]
    lengths = np.array([10])
    expected = transform_batch(preprocessor.transforms, padded[:, :10], lengths)
    actual = transform_batch(preprocessor.transforms, padded, lengths)
    assert expected.shape == (1, 3, 16)
    np.testing.assert_array_equal(actual[:, :3], expected)
    assert preprocessor.needs_full_sequence == bidirectional
    assert Preprocessor.from_json(json.loads(json.dumps(preprocessor.to_json()))) == preprocessor


@pytest.mark.parametrize(
    ("sequence", "patch", "arrange_pixels"),
    [
        ("pixels", 1, lambda images: images.reshape(6, 24, 3)),
        ("pixels", 4, lambda images: images.reshape(6, 6, 12)),
        ("rows", 1, lambda images: images.reshape(6, 4, 18)),
        ("columns", 2, lambda images: images.swapaxes(1, 2).reshape(6, 3, 24)),
    ],
)
def test_color_images_are_ordered_and_standardized_per_channel(sequence, patch, arrange_pixels):
    task = make_task(Config(sequence=sequence, patch=patch))
    records = make_image_records()
    preprocessor = task.fit_preprocessor(records)
    images = records.items.astype(float)
    expected = arrange_pixels((images - images.mean(axis=(0, 1, 2))) / images.std(axis=(0, 1, 2)))
    batch = preprocess_records(task, records, preprocessor)
    np.testing.assert_allclose(batch.inputs, expected, atol=1e-5)
    _, expected_length, expected_width = expected.shape
    assert batch.lengths[0] == expected_length
    assert preprocessor.typical_length == expected_length
    assert preprocessor.input_width == expected_width


def test_pixel_sequence_model_learns_color_images():
    images = np.random.default_rng(0).integers(150, size=(200, 6, 6, 3), dtype=np.uint8)
    labels = np.arange(200) % 3
    images[np.arange(200), :2, :, labels] += 100  # the top two rows are red, green or blue
    np.savez("a.npz", x=images, y=labels)
    result = seqmnist.train(data="a.npz", sequence="pixels", layers=1, hidden=16, steps=150)
    assert result["val"]["accuracy"] == 1


@pytest.mark.parametrize("sequence", ["rows", "columns", "pixels", "permuted"])
def test_augmentation_preserves_pixel_order(sequence):
    task = make_task(Config(sequence=sequence, patch=5, augment=1e-5))
    records = make_image_records()
    preprocessor = task.fit_preprocessor(records)
    expected = preprocess_records(task, records, preprocessor).inputs
    distorted = preprocess_records(task, records, preprocessor, step=0).inputs
    np.testing.assert_allclose(distorted, expected, atol=1e-3)


def test_noise_padding_follows_image_and_is_resampled_only_in_training():
    task = make_task(Config(noise_padding=50))
    records = make_image_records()
    preprocessor = task.fit_preprocessor(records)
    evaluation_batch = preprocess_records(task, records, preprocessor)
    step_0_inputs = preprocess_records(task, records, preprocessor, step=0).inputs
    step_1_inputs = preprocess_records(task, records, preprocessor, step=1).inputs
    assert evaluation_batch.lengths.tolist() == [54] * 6
    assert preprocessor.typical_length == 54
    np.testing.assert_array_equal(step_0_inputs[:, :4], evaluation_batch.inputs[:, :4])

    evaluation_noise = evaluation_batch.inputs[:, 4:]
    training_noise = step_0_inputs[:, 4:]
    np.testing.assert_array_equal(evaluation_noise[0], evaluation_noise[5])
    assert (training_noise != step_1_inputs[:, 4:]).all()
    assert (training_noise[0] != training_noise[1]).all()
    assert evaluation_noise.std() == pytest.approx(1, abs=0.1)
    assert training_noise.std() == pytest.approx(1, abs=0.1)


def test_default_model_learns_noise_padded_digits():
    mnist = load_mnist_test()
    digits = (mnist.items[:3000], np.array(mnist.labels[:3000]))
    options = {"layers": 1, "hidden": 48, "steps": 300, "seed": 1, "threads": 1}
    assert seqmnist.train(data=digits, noise_padding=100, **options)["val"]["accuracy"] > 0.6


@pytest.mark.parametrize(
    ("sequence_count", "length", "expected_length"), [(5, 70, 70), (40, 600, 600), (5, 600, 50)]
)
def test_sequences_are_windowed_only_if_few_and_long(sequence_count, length, expected_length):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(sequence_count, length, 2))
    np.savez("a.npz", x=inputs, y=rng.integers(2, size=(sequence_count, length)))
    plan = make_plan(collect_settings({"task": "frames", "data": "a.npz"}))
    sampler = plan.task.make_sampler(plan.splits["train"].examples)
    assert sampler.max_batch_shape[1] == expected_length
    assert any("--window" in warning for warning in plan.warnings) == (expected_length < length)


def test_time_warp_is_bounded_and_never_reads_padding():
    ramps = np.tile(np.arange(200, dtype=np.float32)[None, :, None], (500, 1, 1))
    warped = warp_time(ramps, np.full(500, 101), 1.0, np.random.default_rng(0))[:, :101, 0]
    assert warped.min() == 0
    assert warped.max() == 100
    assert np.abs(warped[:, 50] - 50).max() == pytest.approx(5, abs=0.1)
    assert np.abs(np.diff(warped[:, 20:80]) - 1).max() == pytest.approx(0.05, abs=0.002)
