"""Arrays, lists and DataFrames as data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqmnist import InputError
from seqmnist.data.datasets.in_memory import save_in_memory_data
from tests.helpers import read_records

RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 5, 2)).astype(np.float32)
Y = np.arange(12) % 3


def through(task, data, **options):
    return read_records(task, save_in_memory_data(data, Path("kept")), **options)


@pytest.mark.parametrize("x", [X, list(X), X.tolist()])
@pytest.mark.parametrize("y", [Y, Y.tolist(), pd.Series(Y.astype(str)), np.eye(3)[Y]])
def test_sequences_round_trip_with_labels(x, y):
    records = through("frames", (x, y))
    np.testing.assert_array_equal(records.items, X)
    assert records.labels == list(map(str, Y)) and records.per_sequence


def test_variable_length_sequences_round_trip_with_sequence_or_frame_targets():
    x = [frames[: 2 + n % 4] for n, frames in enumerate(X)]
    each = through("frames", (x, X[:, 0]))
    assert each.target_names == ("y1", "y2") and each.per_sequence
    by_frame = through("frames", (x, [frames[:, 0] for frames in x]))
    assert [len(frames) for frames in by_frame.items] == list(map(len, x))
    np.testing.assert_array_equal(np.concatenate(by_frame.labels), np.concatenate(x)[:, :1])
    np.testing.assert_array_equal(each.labels, X[:, 0])


def test_data_frame_round_trip_preserves_names_dates_and_precision():
    frame = pd.DataFrame(X.reshape(60, 2), pd.date_range("2031-01-01", periods=60), ["a", "b"])
    records = through("frames", (frame[::-1], frame[::-1] * 2))
    assert records.feature_names == ("a", "b") and len(records.target_names) == 2
    np.testing.assert_array_equal(records.items[0], X.reshape(60, 2))
    np.testing.assert_array_equal(records.labels[0], 2 * X.reshape(60, 2))
    assert through("forecast", frame.a).times[0][-1] == frame.index[-1]


def test_texts_tokens_and_images_round_trip():
    texts, words = ["NA", 'a "b",\nc', "label"], [["a", "b"], ["[c]"], ["d"]]
    records = through("text", (texts, [0, 1, 0]))
    assert (records.items, records.labels) == (texts, ["0", "1", "0"])
    records = through("tag", (words, [["X", "Y"], ["X"], ["Y"]]))
    assert (records.items, records.labels) == (words, [["X", "Y"], ["X"], ["Y"]])
    assert through("segment", words).items == words
    images = RNG.integers(256, size=(12, 4, 4, 3), dtype=np.uint8)
    np.testing.assert_array_equal(through("image", (images, Y)).items, images)


def test_identical_data_is_saved_once():
    paths = {save_in_memory_data((x, Y), Path("kept")) for x in (X, X.copy(), X + 1)}
    assert len(paths) == 2 and paths == set(Path("kept").iterdir())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:5]), "12 examples, but y has 5"),
        (([], []), "at least one example"),
        (([X[0], X[1, :3, :1]], [0, 1]), "of one width"),
        ((X[:2], [0, None]), "missing"),
    ],
    ids=range(4),
)
def test_inconsistent_data_is_rejected(data, message):
    with pytest.raises(InputError, match=message):
        save_in_memory_data(data, Path("kept"))
