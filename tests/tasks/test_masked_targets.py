"""Masked per-step targets have no loss and no score."""

import json

import numpy as np
import pandas as pd
import pytest

import seqmnist
from seqmnist.config import Config
from seqmnist.data.batching import ShuffledSampler
from seqmnist.data.examples import Examples
from seqmnist.data.masking import infer_class_mask_labels, is_ignore_index_masked
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.model.objectives.base import PerExampleResults
from seqmnist.tasks import make_task
from seqmnist.tasks.targets import compute_label_mask
from tests.helpers import write_file

OPTIONS = {"hidden": 8, "layers": 1, "steps": 6, "threads": 1, "progress": False}
RNG = np.random.default_rng(0)
FRAMES = RNG.standard_normal((60, 10, 2)).astype(np.float32)
MASK = RNG.random((60, 10)) < 0.4
MASK[:5] = False  # sequences with no target
CLASSES = (FRAMES[..., 0] > 0).astype(int)
NUMBERS = 20 + 3 * FRAMES[..., 0]
WORDS = [[f"w{index}" for index in row] for row in RNG.integers(0, 9, (60, 10))]
TAGS = np.array(["None", "NOUN"])[CLASSES]


def train_model(task, data, **options):
    result = seqmnist.train(task=task, data=data, **OPTIONS | options)
    return seqmnist.load(result["run"], threads=1)


def mask_targets(targets, marker):
    return np.where(MASK, targets.astype(object), marker)


def write_frame_table(targets, marker, column):
    rows = zip(FRAMES.reshape(-1, 2), mask_targets(targets, marker).flat, strict=True)
    lines = [f"{index // 10},{a},{b},{target}\n" for index, ((a, b), target) in enumerate(rows)]
    return write_file("frames.csv", f"sequence,a,b,{column}\n" + "".join(lines))


def make_frame_table(targets):
    columns = {"sequence": np.arange(600) // 10, "a": FRAMES[..., 0].ravel()}
    return pd.DataFrame(columns | {"label": mask_targets(targets, None).ravel().tolist()})


def write_tag_lists(marker):
    rows = zip(WORDS, mask_targets(TAGS, marker).tolist(), strict=True)
    lines = [json.dumps({"tokens": words, "tags": tags}) + "\n" for words, tags in rows]
    return write_file("tags.jsonl", "".join(lines))


def write_tag_lines(name, header, line_format, marker, separator):
    lines = [header]
    for index, (words, tags) in enumerate(zip(WORDS, mask_targets(TAGS, marker), strict=True)):
        lines += [line_format.format(index, *pair) for pair in zip(words, tags, strict=True)]
        lines.append(separator)
    return write_file(name, "".join(lines))


CLASS_SOURCES = {
    "array -100": lambda: (FRAMES, np.where(MASK, CLASSES, -100)),
    "array NaN": lambda: (FRAMES, np.where(MASK, CLASSES, np.nan)),
    "one-hot -100": lambda: (FRAMES, np.where(MASK[..., None], np.eye(2)[CLASSES], -100)),
    "masked array": lambda: (FRAMES, np.ma.array(CLASSES, mask=~MASK)),
    "list None": lambda: (FRAMES, mask_targets(CLASSES, None).tolist()),
    "word list None": lambda: (FRAMES, mask_targets(CLASSES.astype(str), None).tolist()),
    "DataFrame None": lambda: make_frame_table(CLASSES),
    "table -100": lambda: write_frame_table(CLASSES, -100, "label"),
    "table empty": lambda: write_frame_table(CLASSES, "", "label"),
    "table NA": lambda: write_frame_table(CLASSES, "NA", "label"),
}
NUMBER_SOURCES = {
    "array -100": lambda: (FRAMES, np.where(MASK, NUMBERS, -100)),
    "array NaN": lambda: (FRAMES, np.where(MASK, NUMBERS, np.nan)),
    "list None": lambda: (FRAMES, mask_targets(NUMBERS, None).tolist()),
    "table empty": lambda: write_frame_table(NUMBERS, "", "target"),
}
TAG_SOURCES = {
    "JSON null": lambda: write_tag_lists(None),
    "JSON -100": lambda: write_tag_lists(-100),
    "list None": lambda: (WORDS, mask_targets(TAGS, None).tolist()),
    "CoNLL -100": lambda: write_tag_lines("tags.conll", "", "{1} {2}\n", -100, "\n"),
    "inline -100": lambda: write_tag_lines("tags.txt", "", "{1}/{2} ", -100, "\n"),
    "table empty": lambda: write_tag_lines(
        "tags.csv", "sentence_id,word,tag\n", "{},{},{}\n", "", ""
    ),
}


def check_class_scores(model, data, true_labels, inputs):
    assert model.preprocessor.labels == sorted(
        set(true_labels.flat), key=model.preprocessor.labels.index
    )
    evaluation = model.evaluate(data)
    predicted = np.array([prediction["labels"] for prediction in model.predict(inputs)])
    assert evaluation.metrics["count"] == MASK.sum()
    assert evaluation.metrics["accuracy"] == pytest.approx((predicted == true_labels)[MASK].mean())
    assert evaluation.metrics["baseline"] == pytest.approx(0.5, abs=0.1)
    assert f"{(~MASK).sum()} of 600 targets are masked" in " ".join(evaluation.notes)
    validation_count = model.evaluate().metrics["count"]
    assert sum(model.checkpoint.fitted_state["counts"]) == MASK.sum() - validation_count


@pytest.mark.parametrize("source", CLASS_SOURCES)
def test_masked_frame_classes_are_not_scored(source):
    data = CLASS_SOURCES[source]()
    model = train_model("frames", data)
    inputs = FRAMES[..., : model.preprocessor.feature_count]
    check_class_scores(model, data, CLASSES.astype(str), inputs)


@pytest.mark.parametrize("source", TAG_SOURCES)
def test_masked_tags_are_not_scored_and_the_word_none_stays_a_class(source):
    data = TAG_SOURCES[source]()
    check_class_scores(train_model("tag", data), data, TAGS, WORDS)


@pytest.mark.parametrize("source", NUMBER_SOURCES)
def test_masked_numbers_are_not_scored(source):
    data = NUMBER_SOURCES[source]()
    model = train_model("frames", data)
    metrics = model.evaluate(data).metrics
    predicted = np.array([prediction["values"] for prediction in model.predict(FRAMES)])
    assert model.preprocessor.target_mean == pytest.approx([20], abs=0.6)
    assert metrics["count"] == MASK.sum()
    assert metrics["mse"] == pytest.approx(np.square(predicted - NUMBERS)[MASK].mean(), rel=1e-4)
    assert metrics["baseline"] == pytest.approx(NUMBERS[MASK].var(), rel=0.02)


@pytest.mark.parametrize("engine", ["auto", "keras", "cells"])
def test_each_target_column_has_its_own_mask(engine):
    """The second column is 5 wherever it is unmasked, so its prediction must approach 5."""
    targets = np.stack([np.where(MASK[::-1], NUMBERS, np.nan), np.where(MASK, 5, np.nan)], axis=2)
    model = train_model("frames", (FRAMES, targets), engine=engine, steps=60)
    errors = np.array([prediction["values"] for prediction in model.predict(FRAMES)]) - targets
    metrics = model.evaluate((FRAMES, targets)).metrics
    assert np.nanmean(np.abs(errors[..., 1])) < 0.2
    assert metrics["mse"] == pytest.approx(np.nanmean(errors**2), rel=1e-4)
    assert metrics["mae"] == pytest.approx(np.nanmean(np.abs(errors)), rel=1e-4)
    assert np.isfinite(model.probe().gradient).all()


@pytest.mark.parametrize(
    ("labels", "is_masked"),
    [("0 1 -100", True), ("-1 1 -100", True), ("-100 -50 0", False), ("-100 0 100", False)],
)
def test_minus_100_is_a_class_only_on_a_scale_that_includes_it(labels, is_masked):
    assert ("-100" in infer_class_mask_labels(labels.split())) == is_masked


def test_minus_100_is_a_measurement_among_nearby_values():
    values = np.random.default_rng(0).normal(-80, 20, 2000)
    assert not is_ignore_index_masked(values.round())
    assert not is_ignore_index_masked(np.maximum(values, -100))  # a sensor's floor
    assert is_ignore_index_masked(np.append(values, [-100] * 500))
    assert is_ignore_index_masked(np.append(np.arange(300), -100))


def test_minus_100_is_a_class_of_whole_sequences():
    model = train_model("frames", (FRAMES, -100 * CLASSES[:, 0]), per_sequence=True)
    assert set(model.preprocessor.labels) == {"-100", "0"}


@pytest.mark.parametrize("marker", [-100, np.nan])
@pytest.mark.parametrize("target", ["auto", "numbers"])
def test_fully_masked_split_is_rejected(marker, target):
    masked_data = (FRAMES, np.full(CLASSES.shape, marker))
    with pytest.raises(seqmnist.InputError, match="at least one unmasked target"):
        train_model("frames", masked_data, target=target)
    with pytest.raises(seqmnist.InputError, match="at least one unmasked target"):
        train_model("frames", (FRAMES, CLASSES), val_data=masked_data, target=target)


def test_batches_skip_fully_masked_windows():
    examples = Examples(np.zeros((100, 1)), np.array([100]), np.zeros(100, int), per_step=True)
    examples = examples.with_mask(np.isin(np.arange(100), [5, 95]))
    batches = ShuffledSampler(examples, Config(task="frames", window=10, batch_size=1))
    assert [batches[step].loss_weights.sum() for step in range(batches.steps_per_epoch)] == [1, 1]


def test_spans_continue_across_masked_positions():
    preprocessor = Preprocessor(["B-PER", "I-PER", "O"], 0, mask_labels=["-100"])
    records = Records("tags", [list("abcde")], [["B-PER", "-100", "I-PER", "O", ""]])
    example_results = PerExampleResults(None, np.array([0, 2, 1, 2, 0]), None, None)
    scores = make_task(Config(task="tag")).scorer.compute_scores(
        records, None, preprocessor, example_results
    )
    assert scores == {"f1": 1, "precision": 1, "recall": 1}


def test_model_stored_before_masks_keeps_its_classes():
    preprocessor = Preprocessor(["-100", "None", "X"], 0)
    task = make_task(Config(task="tag"))
    path = write_file("tags.jsonl", '{"tokens": ["a", "b", "c"], "tags": [null, -100, "X"]}\n' * 3)
    records = task.open_source(str(path), preprocessor)["all"]()
    assert records.labels[0] == ["None", "-100", "X"]
    assert compute_label_mask(task.target_encoder.get_target_labels(records), preprocessor).all()
