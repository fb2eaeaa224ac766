"""The state-tracking and recall benchmarks, whose inputs are tokens. See docs/synthetic.md.

The generators use `RandomState`, whose stream NumPy keeps the same in every version.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState

from seqmnist.config.synthetic_problems import parse_problem_name
from seqmnist.data.datasets.synthetic import BLANK, make_split_loaders, parse_sequence_length
from seqmnist.data.masking import MISSING_LABEL
from seqmnist.data.records import Records, SplitLoaders

NO_TARGET = -1
MQAR_VOCABULARY_SIZE = 256  # the standard is 8,192
_MQAR_MIN_VALUE = MQAR_VOCABULARY_SIZE // 2  # the keys are the ids from 1 to this one, exclusive
_MQAR_STEPS_PER_PAIR = 16
_MQAR_MAX_PAIR_COUNT = 64
_MODULUS = 5
_PLUS, _MINUS, _TIMES = range(_MODULUS, _MODULUS + 3)
_COPY_SYMBOL_COUNT = 14
_COPY_LENGTH = 16
_COPY_MARKER = _COPY_SYMBOL_COUNT + 1
_MAX_SPLIT_SIZE = 1000  # sequences
_MAX_DEFAULT_STEP_COUNT = 10**6  # per split; it bounds the predictions [N, C] of an evaluation

type TokensAndTargets = tuple[np.ndarray, np.ndarray]
"""Indices [B, steps] into a problem's `tokens`, and into its `classes` or else `NO_TARGET`."""


def generate_parity(rng: RandomState, batch_size: int, length: int) -> TokensAndTargets:
    """Return uniform bits, and the sum modulo 2 of each prefix."""
    bits = _sample_integers(rng, 2, batch_size, length)
    return bits, bits.cumsum(axis=1) % 2


def generate_modular(rng: RandomState, batch_size: int, length: int) -> TokensAndTargets:
    """Return digits that alternate with operators, and the value modulo 5 up to each digit.

    Multiplication has precedence over addition and subtraction.
    """
    tokens = _sample_integers(rng, _MODULUS, batch_size, length)
    tokens[:, 1::2] = _PLUS + _sample_integers(rng, 3, batch_size, length // 2)
    targets = np.full_like(tokens, NO_TARGET)
    completed_sum = np.zeros(batch_size, np.int64)
    term = tokens[:, 0]
    targets[:, 0] = term
    for step in range(2, length, 2):
        operator = tokens[:, step - 1]
        is_product = operator == _TIMES
        completed_sum += np.where(is_product, 0, term)
        factor = np.where(is_product, term, np.where(operator == _MINUS, -1, 1))
        term = factor * tokens[:, step] % _MODULUS
        targets[:, step] = (completed_sum + term) % _MODULUS
    return tokens, targets


def generate_a5(rng: RandomState, batch_size: int, length: int) -> TokensAndTargets:
    """Return uniform elements of the group A5, and the product of each prefix."""
    cayley_table = _build_a5_cayley_table()
    elements = _sample_integers(rng, len(cayley_table), batch_size, length)
    products = elements.copy()
    for step in range(1, length):
        products[:, step] = cayley_table[products[:, step - 1], elements[:, step]]
    return elements, products


def generate_mqar(rng: RandomState, batch_size: int, length: int) -> TokensAndTargets:
    """Return key-value pairs followed by each key once, where its value is the target.

    The queries occupy every second step after the pairs: the j-th with the weight j^-0.99.
    """
    pair_count = min(length // _MQAR_STEPS_PER_PAIR, _MQAR_MAX_PAIR_COUNT)
    context_length = 2 * pair_count
    keys = 1 + _sample_distinct(rng, np.ones(_MQAR_MIN_VALUE - 1), batch_size, pair_count)
    value_indices = _sample_distinct(rng, np.ones(_MQAR_MIN_VALUE), batch_size, pair_count)
    weights = np.arange(1, (length - context_length) // 2 + 1) ** -0.99
    query_steps = context_length + 2 * _sample_distinct(rng, weights, batch_size, pair_count)

    tokens = np.full((batch_size, length), BLANK)
    tokens[:, :context_length:2] = keys
    tokens[:, 1:context_length:2] = _MQAR_MIN_VALUE + value_indices
    np.put_along_axis(tokens, query_steps, keys, axis=1)
    targets = np.full_like(tokens, NO_TARGET)
    np.put_along_axis(targets, query_steps, value_indices, axis=1)
    return tokens, targets


def generate_selective_copy(rng: RandomState, batch_size: int, length: int) -> TokensAndTargets:
    """Return 16 symbols among `length` blanks, then 16 markers whose targets are the symbols."""
    symbol_indices = _sample_integers(rng, _COPY_SYMBOL_COUNT, batch_size, _COPY_LENGTH)
    symbol_steps = _sample_distinct(rng, np.ones(length + _COPY_LENGTH), batch_size, _COPY_LENGTH)
    tokens = np.full((batch_size, length + 2 * _COPY_LENGTH), BLANK)
    np.put_along_axis(tokens, np.sort(symbol_steps), 1 + symbol_indices, axis=1)
    tokens[:, -_COPY_LENGTH:] = _COPY_MARKER
    targets = np.full_like(tokens, NO_TARGET)
    targets[:, -_COPY_LENGTH:] = symbol_indices
    return tokens, targets


class TokenProblem(NamedTuple):
    generate: Callable[[RandomState, int, int], TokensAndTargets]  # (rng, B, T)
    tokens: Sequence[int | str]
    classes: Sequence[int]
    # Only a sequence's last step is scored, and training sequences have uniform lengths up to T.
    has_final_target: bool = False
    min_length: int = 2
    has_blanks: bool = False  # the targets do not depend on the number of BLANK tokens

    def generate_sequences(
        self, rng: RandomState, batch_size: int, length: int, is_training: bool, scale: float = 1.0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the concatenated token indices [N] and targets [N], and the lengths [B].

        A `scale` below 1 shortens the sequences. It is the probability that each blank is kept
        or, for a problem without blanks, a factor of `length`.
        """
        if not self.has_blanks:
            length = round(scale * length)
        tokens, targets = self.generate(rng, batch_size, length)
        steps = np.arange(tokens.shape[1])
        last_steps = np.full((batch_size, 1), steps[-1])
        if self.has_final_target:
            target_steps = steps[targets[0] != NO_TARGET]
            candidates = target_steps if is_training else target_steps[-1:]
            last_steps = candidates[_sample_integers(rng, len(candidates), batch_size, 1)]
            targets = np.where(steps == last_steps, targets, NO_TARGET)
        is_included = steps <= last_steps
        if self.has_blanks and scale < 1:
            is_included &= (tokens != BLANK) | (rng.random_sample(tokens.shape) < scale)
        return tokens[is_included], targets[is_included], is_included.sum(axis=1)


TOKEN_PROBLEMS = {
    "parity": TokenProblem(generate_parity, range(2), range(2), has_final_target=True),
    "modular": TokenProblem(
        generate_modular, (*range(_MODULUS), "+", "-", "*"), range(_MODULUS), has_final_target=True
    ),
    "a5": TokenProblem(generate_a5, range(60), range(60)),
    "mqar": TokenProblem(
        generate_mqar,
        range(MQAR_VOCABULARY_SIZE),
        range(_MQAR_MIN_VALUE, MQAR_VOCABULARY_SIZE),
        min_length=_MQAR_STEPS_PER_PAIR,
        has_blanks=True,
    ),
    "selective-copy": TokenProblem(
        generate_selective_copy, range(_COPY_MARKER + 1), range(1, _COPY_MARKER), has_blanks=True
    ),
}


def parse_token_problem(source: str) -> tuple[TokenProblem, int]:
    """Return the problem and the T of a `source` such as `parity:T`."""
    problem = TOKEN_PROBLEMS[parse_problem_name(source)]
    return problem, parse_sequence_length(source, problem.min_length)


def open_token_problem(source: str, train_size: int) -> SplitLoaders:
    """Return the loaders of the fixed splits of `source`, as `make_split_loaders` does."""
    _, length = parse_token_problem(source)
    split_size = min(_MAX_SPLIT_SIZE, _MAX_DEFAULT_STEP_COUNT // length)
    return make_split_loaders(_generate_split, source, train_size, split_size)


def _generate_split(source: str, example_count: int, seed: list[int], is_training: bool) -> Records:
    problem, length = parse_token_problem(source)
    tokens, targets, lengths = problem.generate_sequences(
        RandomState(seed), example_count, length, is_training
    )

    def decode_sequences(indices: np.ndarray, values: Sequence[int | str]) -> list[list[str]]:
        names = np.array(list(map(str, values)), object)[indices]
        return [sequence.tolist() for sequence in np.split(names, lengths.cumsum()[:-1])]

    labels = decode_sequences(targets, [*problem.classes, MISSING_LABEL])  # NO_TARGET is the last
    return Records(source, decode_sequences(tokens, problem.tokens), labels)


def _sample_integers(rng: RandomState, limit: int, row_count: int, count: int) -> np.ndarray:
    """Return uniform integers [row_count, count] below `limit`, the same on every platform."""
    return rng.randint(limit, size=(row_count, count), dtype=np.int64)


def _sample_distinct(
    rng: RandomState, weights: np.ndarray, row_count: int, count: int
) -> np.ndarray:
    """Return indices [row_count, count] into `weights`, drawn without replacement in each row."""
    arrival_times = rng.standard_exponential((row_count, len(weights))) / weights
    return arrival_times.argsort(axis=1)[:, :count]


@functools.cache
def _build_a5_cayley_table() -> np.ndarray:
    """Return the table [60, 60] whose entry [a, b] is the permutation that applies a, then b.

    The elements are the even permutations of five items, in lexicographic order.
    """
    elements = [
        permutation
        for permutation in itertools.permutations(range(5))
        if sum(left > right for left, right in itertools.combinations(permutation, 2)) % 2 == 0
    ]
    indices = {element: index for index, element in enumerate(elements)}
    return np.array([[indices[tuple(b[item] for item in a)] for b in elements] for a in elements])
