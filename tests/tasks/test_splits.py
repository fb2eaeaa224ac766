"""Validation splits: no leakage, every class represented, and reproducible from a checkpoint."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import seqmnist
from seqmnist.config import Config
from seqmnist.data import splits
from seqmnist.data.records import Records
from seqmnist.loading.evaluation_data import read_evaluation_records
from seqmnist.storage.checkpoint import Checkpoint
from seqmnist.tasks import make_task
from seqmnist.training.data_loading import read_checkpoint_splits, read_dataset_splits
from tests.helpers import write_file

FRAMES_TASK = make_task(Config(task="frames", per_sequence=True))


def split_records(task, records):
    """Return the train and val records."""
    records = task.splitter.order_records(records)
    assignment = splits.choose_split_assignment(
        records, task.splitter.compute_content_hashes(records)
    )
    return splits.apply_split_assignment(records, assignment).values()


def make_shuffled_windows(sequences, length, stride, get_label):
    """Return sliding windows of `sequences`, labeled by `get_label(sequence_index, start)`."""
    items = []
    labels = []
    for index, frames in enumerate(sequences.astype(np.float32)):
        for start in range(0, len(frames) - length + 1, stride):
            items.append(frames[start : start + length])
            labels.append(str(get_label(index, start)))
    records = Records("a", items, labels, per_sequence=True)
    return records.take(np.random.default_rng(0).permutation(len(records)))


def compute_group_ids(records):
    return splits.assign_group_ids(records, FRAMES_TASK.splitter.compute_content_hashes(records))


def assert_groups_match_labels(records, expected_group_count):
    """Assert the number of duplicate groups, and that each has a single label."""
    group_ids = compute_group_ids(records)
    assert len(set(group_ids)) == expected_group_count
    assert len(set(zip(group_ids, records.labels, strict=True))) == expected_group_count


def get_distinct_frames(records):
    return {frame.tobytes() for item in records.items for frame in item}


def make_text_csv(text_count, variants=(str,)):
    """Return a labeled CSV with one row per random text and function in `variants`."""
    rng = np.random.default_rng(0)
    rows = ["text,label\n"]
    for index in range(text_count):
        text = " ".join(f"w{word_id}" for word_id in rng.integers(3000, size=6))
        rows += [f"{make_variant(text)},{'ab'[index % 2]}\n" for make_variant in variants]
    return "".join(rows)


@pytest.mark.parametrize("stride", [1, 3, 10])
@pytest.mark.parametrize(("sequence_count", "length"), [(40, 60), (1, 3000), (3, 1000)])
def test_splits_of_shuffled_windows_share_no_frame(sequence_count, length, stride):
    sequences = np.random.default_rng(1).normal(size=(sequence_count, length, 2))
    records = make_shuffled_windows(
        sequences, 20, stride, lambda index, start: (index + start // 1000) % 3
    )
    train, val = split_records(FRAMES_TASK, records)
    assert not get_distinct_frames(train) & get_distinct_frames(val)
    assert set(train.labels) == set(records.labels)
    assert len(val) > 0.05 * len(records)
    assert len(train) > 0.75 * len(records)


@pytest.mark.parametrize(
    "rescale",
    [
        lambda window: (window - window.mean(axis=0)) / window.std(axis=0),
        lambda window: np.round((window - window.min()) / np.ptp(window), 5),
        lambda window: window - window[0],
        lambda window: (window + 100) / (window[0] + 100),
    ],
)
def test_overlap_is_detected_in_individually_rescaled_windows(rescale):
    walks = np.random.default_rng(1).normal(size=(30, 120, 2)).cumsum(axis=1)
    for stride, expected_group_count in ((20, 30), (40, 90)):
        records = make_shuffled_windows(walks, 40, stride, lambda index, start: index)
        records = dataclasses.replace(records, items=list(map(rescale, records.items)))
        assert_groups_match_labels(records, expected_group_count)


def test_rescaled_sequences_of_one_smooth_shape_are_not_duplicates():
    rng = np.random.default_rng(1)
    waves = np.sin(np.arange(100) / 5 + rng.random((300, 1))) + rng.normal(0, 0.02, (300, 100))
    waves = (waves - waves.mean(axis=1, keepdims=True)) / waves.std(axis=1, keepdims=True)
    records = make_shuffled_windows(waves[..., None], 100, 100, lambda index, start: index % 2)
    assert len(set(compute_group_ids(records))) == 300


@pytest.mark.parametrize(
    ("example_count", "rare_count", "min_val_count"), [(200, 4, 1), (300, 9, 1), (1000, 30, 2)]
)
def test_validation_split_contains_rare_class(example_count, rare_count, min_val_count):
    for seed in range(10):
        sequences = np.random.default_rng(seed).normal(size=(example_count, 5, 2))
        records = make_shuffled_windows(sequences, 5, 5, lambda index, start: index < rare_count)
        _, val = split_records(FRAMES_TASK, records)
        assert val.labels.count("True") >= min_val_count
        assert len(val) <= 0.11 * example_count


def test_both_splits_contain_rare_per_step_class():
    task = make_task(Config(task="frames"))
    labels = [["ok", "fault" if index < 3 else "ok"] for index in range(40)]
    for seed in range(10):
        items = list(np.random.default_rng(seed).normal(size=(40, 2, 2)))
        for split in split_records(task, Records("a", items, labels)):
            assert ["ok", "fault"] in split.labels


def test_low_entropy_windows_are_grouped_only_if_they_overlap():
    dice_rolls = np.random.default_rng(1).integers(6, size=(30, 200, 1))
    overlapping = make_shuffled_windows(dice_rolls, 100, 10, lambda index, start: index)
    assert_groups_match_labels(overlapping, 30)
    disjoint = make_shuffled_windows(dice_rolls, 100, 100, lambda index, start: index)
    assert len(set(compute_group_ids(disjoint))) == 60


def test_sequences_that_share_only_constant_frames_are_not_duplicates():
    sequences = np.random.default_rng(1).normal(size=(50, 80, 3))
    sequences[:, :60] = 0
    records = make_shuffled_windows(sequences, 80, 80, lambda index, start: index % 2)
    assert len(set(compute_group_ids(records))) == 50


@pytest.mark.parametrize("subject_count", [2, 8, 50])
def test_each_subject_stays_in_one_split(subject_count):
    sequences = np.random.default_rng(1).normal(size=(200, 5, 2))
    records = make_shuffled_windows(sequences, 5, 5, lambda index, start: index % 3)
    subjects = [str(index % subject_count) for index in range(200)]
    train, val = split_records(FRAMES_TASK, dataclasses.replace(records, groups=subjects))
    assert len(val) >= 20
    assert len(train) + len(val) == 200
    assert not set(train.groups) & set(val.groups)


def test_texts_that_differ_in_case_or_whitespace_stay_in_one_split():
    content = make_text_csv(100, (str, str, str.upper, lambda text: text.replace(" ", "  ")))
    task = make_task(Config(task="text", data=str(write_file("a.csv", content))))
    dataset = read_dataset_splits(task, None)
    distinct_counts = {
        split: len({"".join(text.lower().split()) for text in records.items})
        for split, records in dataset.records.items()
    }
    assert distinct_counts == {"train": 90, "val": 10}
    assert dataset.overlap_masks == {}


def test_overlap_mask_marks_test_examples_found_in_training_data():
    lines = make_text_csv(110).splitlines(keepends=True)
    train_path = write_file("a.csv", "".join(lines[:101]))
    test_path = write_file("b.csv", lines[0] + "".join(lines[91:]).replace("w", "W"))
    task = make_task(Config(task="text", data=str(train_path), test_data=str(test_path)))
    dataset = read_dataset_splits(task, None)
    assert dataset.overlap_masks["test"].tolist() == [True] * 10 + [False] * 10


def test_validation_split_is_recovered_from_moved_training_file():
    content = make_text_csv(200)
    result = seqmnist.train(task="text", data=write_file("a.csv", content), hidden=4, steps=1)
    checkpoint = Checkpoint.load(Path(result["run"], "best.safetensors"))
    expected_val = read_checkpoint_splits(checkpoint, ["val"]).records["val"]
    moved_path = write_file("b.csv", content)
    task = make_task(dataclasses.replace(checkpoint.config, data=str(moved_path)))
    write_file("a.csv", make_text_csv(30))

    records, split, overlap_mask = read_evaluation_records(checkpoint, task, "val")
    assert records.items == expected_val.items
    assert split == "val"
    assert overlap_mask is None

    records, split, overlap_mask = read_evaluation_records(checkpoint, task, None)
    assert len(records) == 200
    assert split is None
    assert overlap_mask.sum() == 200


def test_train_size_selects_nested_stratified_subsets_and_keeps_validation_split():
    def read_mnist(train_size):
        return read_dataset_splits(make_task(Config(train_size=train_size)), None)

    small = read_mnist(10)
    large = read_mnist(100)
    assert sorted(small.records["train"].labels) == list("0123456789")
    small_images = {image.tobytes() for image in small.records["train"].items}
    large_images = {image.tobytes() for image in large.records["train"].items}
    assert small_images < large_images
    assert len(large_images) == 100
    assert small.fingerprints["val"] == read_mnist(0).fingerprints["val"]
    with pytest.raises(seqmnist.InputError, match="has only 55,000 to train on"):
        read_mnist(60_000)


def test_small_dataset_is_refit_on_all_examples_and_evaluation_reports_it():
    times = np.linspace(0, 6, 100)
    labels = np.arange(30) % 2
    phases = np.random.default_rng(0).random((30, 1))
    np.savez("a.npz", x=np.sin(times * (1 + labels[:, None]) + phases)[..., None], y=labels)
    model = seqmnist.load(seqmnist.train(task="frames", data="a.npz", steps=60, threads=1)["run"])
    assert model.config.patch == 4
    assert model.config.augment == 1
    assert model.evaluate(split="val").metrics["trained_on"] == 3
    assert model.evaluate("a.npz").metrics["accuracy"] == 1


def test_test_data_with_different_feature_count_is_rejected():
    for file_name, feature_count in (("a.npz", 2), ("b.npz", 3)):
        inputs = np.random.default_rng(0).normal(size=(30, 5, feature_count))
        np.savez(file_name, x=inputs, y=np.arange(30) % 2)
    with pytest.raises(seqmnist.InputError, match="3 features where the model has 2"):
        seqmnist.train(task="frames", data="a.npz", test_data="b.npz")


def test_single_example_dataset_is_rejected():
    with pytest.raises(seqmnist.InputError, match="too few"):
        seqmnist.train(task="tag", data=write_file("a.conll", "the D\ncat N\nsat V\n"))
