import dataclasses

import numpy as np
import pytest

import seqmnist
from seqmnist.config import Config
from seqmnist.data import splits
from seqmnist.data.records import Records
from seqmnist.tasks import make_task
from tests.helpers import write_file

DROPOUT_OPTIONS = ("dropout", "input_dropout", "token_dropout")


def write_remaining_life():
    """The sensor is noise, so only the distance to a recording's end predicts the target."""
    rng = np.random.default_rng(0)
    rows = [
        f"{unit},{rng.normal():.3f},{remaining}\n"
        for unit in range(60)
        for remaining in range(rng.integers(10, 50), 0, -1)
    ]
    return write_file("life.csv", "unit,sensor,life\n" + "".join(rows))


def test_remaining_life_is_not_predicted_by_counting_frames(capsys):
    options = {"task": "frames", "data": write_remaining_life(), "target_column": "life"}
    options |= {"id_column": "unit", "hidden": 16, "layers": 1, "steps": 200, "threads": 1}
    causal = seqmnist.train(**options)
    assert "idirectional" not in capsys.readouterr().err
    bidirectional = seqmnist.train(**options, bidirectional=True)
    assert "each output reads later steps" in capsys.readouterr().err
    assert causal["val"]["rmse"] > 5
    assert bidirectional["val"]["rmse"] < causal["val"]["rmse"] / 2


def make_sequences(symbols, count=300):
    rng = np.random.default_rng(0)
    return [rng.choice(list(symbols), rng.integers(14, 20)).tolist() for _ in range(count)]


def get_dropout_rates(task, items):
    defaults = make_task(Config(task=task)).get_default_settings(Records("a", items, None), {})
    config = Config(task=task, **defaults)
    pair_options = [] if task == "tag" else ["pair_dropout"]
    return [getattr(config, name) for name in [*DROPOUT_OPTIONS, *pair_options]]


@pytest.mark.parametrize(
    ("task", "items"),
    [
        ("text", [" ".join(bits) for bits in make_sequences("01")]),
        ("text", ["".join(bases) for bases in make_sequences("ACGT")]),
        ("tag", make_sequences("()[]")),
        ("tag", make_sequences([f"k{index}" for index in range(100)])),
        ("segment", make_sequences(["01", "110", "0"])),
    ],
)
def test_small_vocabulary_gets_no_dropout(task, items):
    assert max(get_dropout_rates(task, items)) == 0


@pytest.mark.parametrize("task", ["text", "tag", "segment"])
@pytest.mark.parametrize("repeat_count", [1, 200])
def test_natural_language_keeps_dropout(task, repeat_count):
    texts = ["The quick brown fox jumps.", "Who is this?", "Please stop sending these"]
    items = texts if task == "text" else [text.split() for text in texts]
    assert min(get_dropout_rates(task, items * repeat_count)) > 0


def split_records(task_name, records):
    task = make_task(Config(task=task_name))
    records = task.splitter.order_records(records)
    parts = splits.apply_split_assignment(
        records,
        splits.choose_split_assignment(records, task.splitter.compute_content_hashes(records)),
    )
    return parts["train"], parts["val"]


def make_repeated_texts(texts_per_class):
    labels = [str(index) for index, count in enumerate(texts_per_class) for _ in range(count)]
    texts = [f"reply number {index}" for index in range(len(labels))]
    return Records("a", texts * 100, labels * 100)


@pytest.mark.parametrize("texts_per_class", [(1, 1), (2, 2, 1, 2), (5, 1), (2, 2, 2, 2, 2, 2)])
def test_too_few_distinct_texts_are_split_by_example(texts_per_class):
    records = make_repeated_texts(texts_per_class)
    train, val = split_records("text", records)
    assert len(val) == len(records) // 10
    assert set(train.items) == set(records.items)
    assert set(val.items) == set(records.items)


@pytest.mark.parametrize("texts_per_class", [(3, 3), (4, 3, 5), (5, 5, 5, 5)])
def test_validation_gets_a_distinct_text_of_each_class(texts_per_class):
    train, val = split_records("text", make_repeated_texts(texts_per_class))
    assert len(set(val.labels)) == len(texts_per_class)
    assert not set(train.items) & set(val.items)


@pytest.mark.parametrize("subject_count", [4, 8])
def test_validation_gets_a_subject_of_each_class(subject_count):
    items = list(np.random.default_rng(0).normal(size=(160, 5, 2)))
    records = Records("a", items, [str(index % 2) for index in range(160)], per_sequence=True)
    subjects = [str(index % subject_count) for index in range(160)]
    train, val = split_records("frames", dataclasses.replace(records, groups=subjects))
    assert set(val.labels) == {"0", "1"}
    assert not set(train.groups) & set(val.groups)


def test_validation_is_not_copies_of_one_tagged_sentence():
    sentences = [["take", f"item{index}"] for index in range(7)] * 50
    train, val = split_records("tag", Records("a", sentences, [["VERB", "NOUN"]] * 350))
    val_sentences = set(map(tuple, val.items))
    assert len(val_sentences) == 2
    assert not val_sentences & set(map(tuple, train.items))
