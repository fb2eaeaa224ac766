import numpy as np
import pandas as pd
import pytest

import seqmnist
from seqmnist.cells import BUILTIN_CELLS
from tests.helpers import load_mnist_test
from tests.probe.probe_helpers import FRAMES, train_tiny_model


def assert_stream_matches_predict(stream, model, items, join_items=lambda items: items):
    """After each of `items`, `stream` must give the prediction for the prefix that ends there."""
    prefixes = [join_items(items[:stop]) for stop in range(1, len(items) + 1)]
    for item, expected in zip(items, model.predict(prefixes), strict=True):
        actual = stream.step(item)
        if "labels" in expected:
            assert actual["label"] == expected["labels"][-1]
            assert actual["probability"] == pytest.approx(expected["probabilities"][-1], abs=1e-5)
        else:
            assert actual.keys() == expected.keys()
            assert actual.get("label") == expected.get("label")
            for key in expected.keys() - {"label"}:
                assert actual[key] == pytest.approx(expected[key], rel=1e-5, abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        *({"cell": cell} for cell in BUILTIN_CELLS),
        {"layers": 3, "residual": True, "norm": True, "pool": "max", "dense": 4},
        {"deltas": True, "standardize_each": True, "pool": "mean"},
        {"deltas": True, "patch": 4},
        {"targets": 10 * FRAMES[:, 0, 0]},
        {"targets": 10 * FRAMES[:, 0]},
        {"targets": (FRAMES[..., 0] > 0).astype(int), "per_sequence": False},
    ],
)
def test_frame_stream_matches_predict_before_and_after_reset(options):
    model = train_tiny_model(**options)
    stream = model.stream()
    for frames in FRAMES[:2]:
        assert_stream_matches_predict(stream, model, frames)
        stream.reset()


def test_stream_on_keras_engine_matches_predict():
    model = train_tiny_model(patch=2)
    stream = seqmnist.load(model.path, engine="keras").stream()
    assert_stream_matches_predict(stream, model, FRAMES[0])


@pytest.mark.parametrize("engine", ["fused", "keras"])
def test_stream_applies_calibration(engine):
    path = train_tiny_model().path
    uncalibrated = seqmnist.load(path).predict(FRAMES[:1])[0]["probability"]
    model = seqmnist.load(path, engine=engine)
    model.checkpoint.calibration["temperature"] = 0.01
    assert model.predict(FRAMES[:1])[0]["probability"] != pytest.approx(uncalibrated, abs=1e-3)
    assert_stream_matches_predict(model.stream(), model, FRAMES[0])


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("text", {"bidirectional": False, "spelling": True, "max_length": 6}),
        ("tag", {"bidirectional": False}),
        ("lm", {"tokens": "words"}),
    ],
)
def test_word_stream_matches_predict(get_trained_run, task, options):
    model = seqmnist.load(get_trained_run(task, steps=20, **options)["run"])
    words = ["The", "Film", "was", "not", "good", ",", "Qzx", "said"]
    assert_stream_matches_predict(model.stream(), model, words, " ".join)


def test_character_stream_matches_predict(get_trained_run):
    model = seqmnist.load(get_trained_run("lm", steps=20, tokens="characters")["run"])
    assert_stream_matches_predict(model.stream(), model, "a b\ncd")


def test_image_stream_reads_rows(get_trained_run):
    model = seqmnist.load(get_trained_run("image")["run"])
    image = load_mnist_test().items[0]
    stream = model.stream()
    with pytest.raises(seqmnist.InputError, match="from 0 to 255"):
        stream.step(image[10] / 255)
    predictions = [stream.step(row) for row in image]
    assert predictions[-1]["top"] == pytest.approx(model.predict([image])[0]["top"], abs=1e-5)


def test_stream_normalizes_categories_in_table_rows_as_predict_does():
    directions, labels = np.random.default_rng(0).choice(["up", "down", "flat"], (2, 216))
    table = pd.DataFrame({"id": np.arange(216) // 9, "size": FRAMES[..., 0].ravel()})
    options = {"task": "frames", "bidirectional": False, "hidden": 5, "steps": 3, "threads": 1}
    result = seqmnist.train(data=table.assign(direction=directions, label=labels), **options)
    model = seqmnist.load(result["run"])
    spellings = ["up", "UP", " down", None, "flat.", "", "sideways", np.nan, "Flat"]
    rows = table[:9].assign(direction=spellings)
    stream = model.stream()
    actual = [stream.step(row)["probability"] for _, row in rows[["direction", "size"]].iterrows()]
    assert actual == pytest.approx(model.predict(rows)[0]["probabilities"], abs=1e-5)
    with pytest.raises(seqmnist.InputError, match="no 'direction'"):
        stream.step({"size": 1})


def test_stream_output_is_nan_before_first_step():
    stream = train_tiny_model().stream()
    for _ in range(2):
        assert np.isnan(stream.answer).all()
        stream.step(FRAMES[0, 0])
        assert np.exp(stream.answer).sum() == pytest.approx(1)
        stream.reset()


def test_invalid_frame_is_rejected_without_changing_state():
    model = train_tiny_model(deltas=True)
    stream = model.stream()
    reference_stream = model.stream()
    for frame in FRAMES[0]:
        for invalid_frame in ([1, 2, 3], [np.inf, 0], "two"):
            with pytest.raises(seqmnist.InputError, match="frame"):
                stream.step(invalid_frame)
        assert stream.step(frame) == reference_stream.step(frame)
    assert stream.step([np.nan, 1]) == reference_stream.step([FRAMES[0, -1, 0], 1])


@pytest.mark.parametrize(
    ("task", "options", "expected_cause"),
    [
        ("frames", {}, "--bidirectional"),
        ("segment", {"bidirectional": False, "steps": 1}, "--task segment"),
        ("image", {"sequence": "permuted", "steps": 1}, "Permute"),
    ],
)
def test_stream_rejects_model_that_needs_full_sequence(
    get_trained_run, task, options, expected_cause
):
    with pytest.raises(seqmnist.InputError, match=expected_cause):
        seqmnist.load(get_trained_run(task, **options)["run"]).stream()
