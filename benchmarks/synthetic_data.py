"""Writes a synthetic dataset for each task into the working directory.

`scale` multiplies the dataset's typical size.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests.helpers import encode_idx, read_records, write_file

_RNG = np.random.default_rng(0)
_VOCABULARY_SIZE = 50_000
_FIRST_CJK_CODE_POINT = 0x4E00


class SyntheticDataset(NamedTuple):
    description: str  # of its size
    train_options: dict[str, Any]
    prediction_path: Path  # an input for `predict`
    stream_input: Any  # an input for `stream.step`, or None if the task has no stream


def _sample_sentences(word_count, chinese=False):
    """Return sentences of 20 Zipf-distributed words."""
    if chinese:
        vocabulary = [
            chr(_FIRST_CJK_CODE_POINT + index % 3000)
            + chr(_FIRST_CJK_CODE_POINT + index // 20) * (index % 3)
            for index in range(_VOCABULARY_SIZE)
        ]
    else:
        vocabulary = [f"w{index}" for index in range(_VOCABULARY_SIZE)]
    word_ids = (_RNG.zipf(1.2, word_count) - 1) % _VOCABULARY_SIZE
    return np.array(vocabulary, object)[word_ids].reshape(-1, 20).tolist()


def _sample_random_walks(row_count, column_count):
    """Return CSV lines in which each column is a random walk."""
    rows = _RNG.normal(size=(row_count, column_count)).cumsum(axis=0)
    return [",".join(f"{value:.3f}" for value in values) for values in rows]


def write_image_dataset(scale):
    mnist = read_records("image", "mnist", "train")
    images = np.tile(mnist.items[..., 0], (scale, 1, 1))
    labels = np.tile(np.array(mnist.labels, int), scale)
    copy_indices = np.arange(len(images)) // len(mnist)
    for index in range(1, scale):  # shift each copy of MNIST, so that there are no duplicates
        mask = copy_indices == index
        images[mask] = np.roll(images[mask], (index // 3 + 1, index % 3), axis=(1, 2))
    write_file("d/train-images-idx3-ubyte", encode_idx(images))
    write_file("d/train-labels-idx1-ubyte", encode_idx(labels))
    pixel_strings = np.array(list(map(str, range(256))), object)
    rows = pixel_strings[images[: 2800 * scale].reshape(-1, 784)].tolist()
    path = write_file("in.csv", "\n".join(map(",".join, rows)))
    return SyntheticDataset(f"{len(images):,} images", {"data": "d"}, path, np.zeros(28))


def write_text_dataset(scale):
    texts = list(map(" ".join, _sample_sentences(200_000 * scale)))
    path = write_file(
        "d.tsv", "".join(f"{index % 5}\t{text}\n" for index, text in enumerate(texts))
    )
    return SyntheticDataset(f"{len(texts):,} texts", {"task": "text", "data": path}, path, "w1")


def write_tag_dataset(scale):
    word_count = 100_000 * scale
    blocks = [
        "".join(f"{word}\tT{len(word)}\n" for word in sentence)
        for sentence in _sample_sentences(word_count)
    ]
    path = write_file("d.conll", "\n".join(blocks))
    return SyntheticDataset(f"{word_count:,} words", {"task": "tag", "data": path}, path, "w1")


def write_segment_dataset(scale):
    word_count = 60_000 * scale
    sentences = _sample_sentences(word_count, chinese=True)
    options = {"task": "segment", "data": write_file("d.txt", "\n".join(map(" ".join, sentences)))}
    path = write_file("in.txt", "".join(map("".join, sentences))[: 10_000 * scale])
    return SyntheticDataset(f"{word_count:,} words", options, path, "\u4e01")


def write_frames_dataset(scale):
    walks = _sample_random_walks(10_000 * scale, 18)
    lines = [f"{line},{'ab'[index // 40 % 2]}" for index, line in enumerate(walks)]
    path = write_file("d.csv", "\n".join(lines))
    options = {"task": "frames", "data": path}
    return SyntheticDataset(f"{len(lines):,} frames", options, path, np.zeros(18))


def write_regression_dataset(scale):
    lines = _sample_random_walks(10_000 * scale, 8)
    path = write_file("d.csv", "\n".join(["a,b,c,d,e,f,g,target", *lines]))
    options = {"task": "frames", "data": path, "target_column": "target"}
    return SyntheticDataset(f"{len(lines):,} frames", options, path, np.zeros(7))


def write_forecast_dataset(scale):
    hours = np.datetime64("2000-01-01T00:00") + np.arange(17_000 * scale).astype("m8[h]")
    walks = _sample_random_walks(len(hours), 7)
    lines = [f"{hour},{line}" for hour, line in zip(hours, walks, strict=True)]
    path = write_file("d.csv", "\n".join(["date,a,b,c,d,e,f,g", *lines]))
    options = {"task": "forecast", "data": path, "horizon": 24}
    return SyntheticDataset(f"{len(lines):,} hours of 7 series", options, path, None)


def write_lm_dataset(scale):
    lines = list(map(" ".join, _sample_sentences(1_000_000 * scale)))
    options = {"task": "lm", "data": write_file("d.txt", "\n".join(lines))}
    prompts = write_file("in.txt", "\n".join(lines[: 100 * scale]))
    return SyntheticDataset(f"{scale:,} million words", options, prompts, "w1")


DATASET_WRITERS = {
    "image": write_image_dataset,
    "text": write_text_dataset,
    "tag": write_tag_dataset,
    "segment": write_segment_dataset,
    "frames": write_frames_dataset,
    "numbers": write_regression_dataset,
    "forecast": write_forecast_dataset,
    "lm": write_lm_dataset,
}
