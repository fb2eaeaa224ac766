"""The synthetic long-memory benchmarks `adding:T` and `copying:T`."""

import functools
from collections.abc import Callable

import numpy as np

from seqmnist.config.synthetic_problems import (
    MAX_PROBLEM_LENGTH,
    MIN_PROBLEM_LENGTH,
    parse_problem_name,
)
from seqmnist.data.records import Records, SplitLoaders
from seqmnist.errors import InputError

# The token ids of the copying problem. The symbols are the ids between BLANK and MARKER.
SYMBOL_COUNT = 8
BLANK = 0
MARKER = SYMBOL_COUNT + 1
RECALL_LENGTH = 10

_DEFAULT_SPLIT_SIZE = 1000
_MAX_STEPS_PER_SPLIT = 10**8

type SplitGenerator = Callable[[str, int, list[int], bool], Records]
"""Maps (source, example count, seed, whether it is the training split) to the split's records."""


def generate_adding_batch(
    rng: np.random.Generator, batch_size: int, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs [B, T, 2] and targets [B, 1] of the adding problem, where T is `length`.

    Feature 0 is uniform in [0, 1). Feature 1 is 1 at one step in each half of the sequence. The
    target is the sum of feature 0 at those two steps.
    """
    inputs = np.zeros((batch_size, length, 2), np.float32)
    inputs[..., 0] = rng.random((batch_size, length), np.float32)
    marked_steps = rng.integers([0, length // 2], [length // 2, length], (batch_size, 2))
    sequence_indices = np.arange(batch_size)[:, None]
    inputs[sequence_indices, marked_steps, 1] = 1
    return inputs, inputs[sequence_indices, marked_steps, 0].sum(axis=1, keepdims=True)


def generate_copying_batch(
    rng: np.random.Generator, batch_size: int, delay: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the one-hot inputs [B, delay + 20, 10] and targets [B, delay + 20] of copying.

    An input is ten symbols, `delay - 1` blanks, a marker and ten blanks. The targets are blank
    except at the last ten steps, which repeat the symbols.
    """
    symbols = rng.integers(1, MARKER, (batch_size, RECALL_LENGTH))
    tokens = np.full((batch_size, delay + 2 * RECALL_LENGTH), BLANK, np.int32)
    targets = tokens.copy()
    tokens[:, :RECALL_LENGTH] = symbols
    tokens[:, -RECALL_LENGTH - 1] = MARKER
    targets[:, -RECALL_LENGTH:] = symbols
    return np.eye(MARKER + 1, dtype=np.float32)[tokens], targets


def parse_sequence_length(source: str, min_length: int = MIN_PROBLEM_LENGTH) -> int:
    """Return the T of a `source` such as `adding:T`."""
    text = source.partition(":")[2].strip()
    if not text.isdecimal() or not min_length <= int(text) <= MAX_PROBLEM_LENGTH:
        raise InputError(
            f"{source}: the length must be an integer from {min_length} to "
            f"{MAX_PROBLEM_LENGTH:,}, as in {parse_problem_name(source)}:100."
        )
    return int(text)


def open_synthetic(source: str, train_size: int) -> SplitLoaders:
    """Return the loaders of the fixed splits of `source`, as `make_split_loaders` does."""
    return make_split_loaders(_generate_split, source, train_size, _DEFAULT_SPLIT_SIZE)


def make_split_loaders(
    generate_split: SplitGenerator, source: str, train_size: int, default_size: int
) -> SplitLoaders:
    """Return loaders of fixed splits that do not depend on the run's seed.

    Each split has `default_size` examples, except the train split if `train_size` is not 0. That
    split is used to fit the preprocessor.
    """
    length = parse_sequence_length(source)

    def load_split(split_index: int, example_count: int) -> Records:
        if example_count * length > _MAX_STEPS_PER_SPLIT:
            raise InputError(
                f"{source}: {example_count:,} examples are too many to keep in memory; the limit "
                f"at this length is {_MAX_STEPS_PER_SPLIT // length:,}. Lower --train-size."
            )
        # This seed differs from every training step's, so no training batch repeats a split.
        return generate_split(source, example_count, [split_index, 4, length], split_index == 0)

    split_sizes = {"train": train_size or default_size, "val": default_size, "test": default_size}
    return {
        split: functools.partial(load_split, split_index, example_count)
        for split_index, (split, example_count) in enumerate(split_sizes.items())
    }


def _generate_split(source: str, example_count: int, seed: list[int], is_training: bool) -> Records:
    length = parse_sequence_length(source)
    rng = np.random.default_rng(seed)
    if parse_problem_name(source) == "adding":
        inputs, sums = generate_adding_batch(rng, example_count, length)
        return Records(
            source,
            list(inputs),
            list(sums),
            feature_names=("number", "mark"),
            target_names=("sum",),
            per_sequence=True,
        )
    inputs, targets = generate_copying_batch(rng, example_count, length)
    labels = np.array(list(map(str, range(MARKER))), object)[targets]
    return Records(source, list(inputs), labels.tolist())
