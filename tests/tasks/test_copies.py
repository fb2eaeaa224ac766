"""Near duplicates stay within one split, and merely similar examples are not duplicates."""

import numpy as np
import pytest

from seqmnist.config import Config
from seqmnist.data import near_duplicates, splits
from seqmnist.data.records import Records
from seqmnist.tasks import make_task
from seqmnist.training.data_loading import read_dataset_splits
from tests.helpers import load_mnist_test

FRAMES_TASK = make_task(Config(task="frames", per_sequence=True))
IMAGE_TASK = make_task(Config())
TIMES = np.arange(100)


def compute_group_ids(task, items, labels=None):
    records = Records("a", items, labels)
    return splits.assign_group_ids(records, task.splitter.compute_content_hashes(records))


def make_sequences(values):
    return list(np.atleast_3d(values).astype(np.float32))


def add_pixel_noise(images, std):
    noise = np.random.default_rng(0).normal(0, std, images.shape)
    return np.clip(images + noise, 0, 255).astype(np.uint8)


def measure_leakage(task, items, source_ids):
    """Return the fraction of validation examples whose source also has a training example."""
    records = task.splitter.order_records(Records("a", items, ids=list(source_ids)))
    assignment = splits.choose_split_assignment(
        records, task.splitter.compute_content_hashes(records)
    )
    train, val = splits.apply_split_assignment(records, assignment).values()
    assert 0.09 < len(val) / len(records) < 0.13
    return np.isin(val.ids, train.ids).mean()


@pytest.mark.parametrize(("source_count", "copy_count"), [(20, 8), (100, 5), (1200, 2)])
def test_noisy_image_duplicates_stay_in_one_split(source_count, copy_count):
    source_ids = np.arange(source_count * copy_count) % source_count
    images = add_pixel_noise(load_mnist_test().items[source_ids], 8)
    assert measure_leakage(IMAGE_TASK, images, source_ids) < 0.02


@pytest.mark.parametrize("noise_level", [1e-6, 0.03])
def test_noisy_sequence_duplicates_stay_in_one_split_for_any_length_and_scale(noise_level):
    rng = np.random.default_rng(0)
    walks = [rng.normal(size=(rng.integers(20, 200), 2)).cumsum(axis=0) for _ in range(100)]
    source_ids = np.arange(400) % 100
    items = []
    for source_id in source_ids:
        noise = rng.normal(0, 5 * noise_level, walks[source_id].shape)
        items.append(((walks[source_id] + noise) * [1, 1000]).astype(np.float32))
    items[0][0, 0] = np.nan
    assert measure_leakage(FRAMES_TASK, items, source_ids) == 0


def test_training_overlap_includes_noisy_duplicates_of_training_images():
    digits = load_mnist_test().items
    train = Records("a", digits[:500])
    test = Records("b", np.concatenate([add_pixel_noise(digits[:20], 5), digits[500:580]]))
    assert (
        IMAGE_TASK.splitter.find_training_overlap(train, test).tolist()
        == [True] * 20 + [False] * 80
    )


def test_mnist_validates_on_first_5000_examples_and_has_no_overlap():
    dataset = read_dataset_splits(IMAGE_TASK, None)
    assert dataset.split_assignment == "5000v55000t"
    assert dataset.overlap_masks == {}


@pytest.mark.parametrize(
    "generate_values",
    [
        lambda rng: rng.normal(size=(500, 50)).cumsum(axis=1),
        lambda rng: np.sin(TIMES * 2 + 6 * rng.random((300, 1))),
        lambda rng: np.sin(TIMES * rng.random((500, 1)) + 6 * rng.random((500, 1))),
        lambda rng: np.exp(-((TIMES - 100 * rng.random((200, 1))) ** 2) / 8),
        lambda rng: rng.normal(size=(400, 1)) * 1000 + rng.normal(size=(400, 50)),
        lambda rng: rng.normal(size=(400, 50)) * np.where(np.arange(400) < 15, 0.01, 1)[:, None],
    ],
    ids=["random walks", "phases", "frequencies", "pulses", "offsets", "idle sensors"],
)
def test_similar_independent_sequences_are_not_duplicates(generate_values):
    values = generate_values(np.random.default_rng(0))
    class_ids = np.zeros(len(values), int)
    duplicates = near_duplicates.find_near_duplicate_sequences(make_sequences(values), class_ids)
    assert len(duplicates.example_indices) <= len(values) / 100


def test_rare_class_of_one_shape_plus_noise_is_not_a_duplicate_group():
    values = np.random.default_rng(0).normal(size=(400, 100))
    values[:12] = np.sin(TIMES / 5) + 0.05 * values[:12]
    sequences = make_sequences(values)
    rare_class_labels = ["fault"] * 12 + ["ok"] * 388
    assert len(set(compute_group_ids(FRAMES_TASK, sequences, rare_class_labels))) == 400
    assert len(set(compute_group_ids(FRAMES_TASK, sequences, ["a", "b"] * 200))) == 389


@pytest.mark.parametrize(
    ("task_name", "texts", "expected"),
    [
        ("text", ["It's good, really.", "its good really!!", "“IT’S GOOD” - really"], [0, 0, 0]),
        ("text", ["你好，世界。", "你好世界", "你好 世界!", "你好"], [0, 0, 0, 3]),
        ("text", ["it costs 1.5 now", "it costs 15 now", "it costs 1.5, now"], [0, 1, 0]),
        ("text", ["what a day 😀", "what a day 😡", ":)", ":(", "what a day 😀."], [0, 1, 2, 3, 0]),
        ("text", ["CC(C)O", "CCCO", "CC(CO)"], [0, 1, 2]),
        ("text", ["( a + b ) * c", "a + b * c", "( ( ) )", "( ) ( )"], [0, 1, 2, 3]),
        ("tag", [["Dogs", "bark", "."], ["dogs", "bark"], ["dogs", "bite"]], [0, 0, 2]),
        ("segment", [["你好", "，", "世界"], ["你好世界", "。"], ["世界"]], [0, 0, 2]),
    ],
)
def test_text_deduplication_ignores_insignificant_punctuation(task_name, texts, expected):
    assert compute_group_ids(make_task(Config(task=task_name)), texts).tolist() == expected
