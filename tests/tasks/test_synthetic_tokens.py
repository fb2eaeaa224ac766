"""The token benchmarks: each generator against an independent solver, and runs on them."""

import itertools

import numpy as np
import pytest

import seqmnist
from seqmnist.config.presets import collect_settings
from seqmnist.data.datasets.synthetic_tokens import (
    generate_mqar,
    open_token_problem,
    parse_token_problem,
)
from seqmnist.data.splits import compute_fingerprint
from seqmnist.training.plan import make_plan

SMALL_RUN_OPTIONS = {"hidden": 16, "embedding": 4, "threads": 1, "progress": False}
PERMUTATION_MATRICES = [np.eye(5, dtype=int)[list(row)] for row in itertools.permutations(range(5))]
A5_MATRICES = [matrix for matrix in PERMUTATION_MATRICES if np.linalg.det(matrix) > 0]
A5_NAMES = {matrix.tobytes(): str(index) for index, matrix in enumerate(A5_MATRICES)}


def solve_parity(tokens):
    return [""] * (len(tokens) - 1) + [str(tokens.count("1") % 2)]


def solve_modular(tokens):
    return [""] * (len(tokens) - 1) + [str(eval("".join(tokens)) % 5)]


def solve_a5(tokens):
    products = itertools.accumulate((A5_MATRICES[int(token)] for token in tokens), np.matmul)
    return [A5_NAMES[product.tobytes()] for product in products]


def solve_mqar(tokens):
    context_length = 2 * (len(tokens) // 16)
    values = dict(itertools.batched(tokens[:context_length], 2, strict=True))
    queries = tokens[context_length:]
    assert len(set(values.values())) == context_length // 2
    assert sorted(token for token in queries if token != "0") == sorted(values)
    return [""] * context_length + [values.get(token, "") for token in queries]


def solve_selective_copy(tokens):
    assert tokens[-16:] == ["15"] * 16
    assert tokens.count("0") == 20
    return [""] * (len(tokens) - 16) + [token for token in tokens[:-16] if token != "0"]


SOLVERS = {
    "parity:40": solve_parity,
    "modular:40": solve_modular,
    "a5:12": solve_a5,
    "mqar:64": solve_mqar,
    "selective-copy:20": solve_selective_copy,
}


@pytest.mark.parametrize("source", SOLVERS)
def test_fixed_splits_and_training_batches_match_independent_solver(source):
    plan = make_plan(collect_settings({"data": source}))
    for split in plan.splits.values():
        assert list(map(SOLVERS[source], split.records.items[:100])) == split.records.labels[:100]

    sampler = plan.task.make_sampler(plan.splits["train"].examples)
    last_step = plan.config.steps - 1  # after the curriculum
    batch = sampler[last_step]
    vocabulary = np.array(plan.preprocessor.vocabularies["word"])
    expected = [
        label
        for token_ids, length in zip(batch.inputs, batch.lengths, strict=True)
        for label in SOLVERS[source](vocabulary[token_ids[:length, 0]].tolist())
    ]
    actual = np.where(batch.loss_weights, np.array(plan.preprocessor.labels)[batch.targets], "")
    assert actual.tolist() == expected
    np.testing.assert_array_equal(sampler[last_step].inputs, batch.inputs)
    assert not np.array_equal(sampler[last_step - 1].inputs, batch.inputs)

    assert not plan.config.bidirectional
    assert plan.config.precision == "float32"
    assert plan.config.dropout == plan.config.input_dropout == plan.config.token_dropout == 0
    assert not plan.warnings


@pytest.mark.parametrize(
    ("source", "fingerprint"),
    [
        ("parity:40", "bc724a07ef9c6608"),
        ("modular:40", "ce66dee8fe476514"),
        ("a5:32", "6cc4b484a0e9e0d1"),
        ("mqar:32", "4a67385267283613"),
        ("selective-copy:20", "95f33e0c2ba6a191"),
    ],
)
def test_test_split_is_independent_of_platform_and_numpy_version(source, fingerprint):
    records = open_token_problem(source, 0)["test"]()
    assert compute_fingerprint(records, is_ordered=False) == fingerprint


@pytest.mark.parametrize(
    ("source", "lengths"), [("parity:8", range(1, 9)), ("modular:8", range(1, 8, 2))]
)
def test_training_lengths_vary_and_evaluation_has_maximum_length(source, lengths):
    loaders = open_token_problem(source, 0)
    assert set(map(len, loaders["train"]().items)) == set(lengths)
    assert set(map(len, loaders["val"]().items)) == {lengths[-1]}


def test_a5_training_length_grows_to_problem_length():
    plan = make_plan(collect_settings({"data": "a5:16", "steps": 10}))
    sampler = plan.task.make_sampler(plan.splits["train"].examples)
    lengths = [sampler[step].inputs.shape[1] for step in range(10)]
    assert lengths == [4, 4, 4, 4, 6, 10, 16, 16, 16, 16]


@pytest.mark.parametrize("source", ["mqar:64", "selective-copy:64"])
def test_curriculum_removes_only_blanks(source):
    problem, length = parse_token_problem(source)
    full_tokens, full_targets, _ = problem.generate_sequences(
        np.random.RandomState(0), 100, length, is_training=True
    )
    tokens, targets, lengths = problem.generate_sequences(
        np.random.RandomState(0), 100, length, is_training=True, scale=0.25
    )
    np.testing.assert_array_equal(tokens[tokens != 0], full_tokens[full_tokens != 0])
    np.testing.assert_array_equal(targets[tokens != 0], full_targets[full_tokens != 0])
    assert lengths.sum() == len(tokens)
    assert (tokens == 0).sum() / (full_tokens == 0).sum() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cell": "lstm"}, (1, 3e-2, 0)),
        ({"cell": "mlstm"}, (1, 4.5e-3, 0)),
        ({"cell": "lru"}, (1, 1.5e-2, 6e-3)),
        ({"cell": "lru", "layers": 2, "lr": 5e-3}, (2, 5e-3, pytest.approx(2e-3))),
    ],
)
def test_problem_sets_depth_and_scales_cell_learning_rates(options, expected):
    config = make_plan(collect_settings({"data": "parity:4"} | options)).config
    assert (config.layers, config.lr, config.recurrent_lr) == expected


def test_mqar_query_positions_follow_power_law():
    _, targets = generate_mqar(np.random.RandomState(0), 10_000, 16)
    weights = np.arange(1, 8) ** -0.99
    frequencies = (targets[:, 2::2] >= 0).mean(axis=0)
    np.testing.assert_allclose(frequencies, weights / weights.sum(), atol=0.015)


def test_lstm_learns_parity_and_predicts_typed_tokens():
    result = seqmnist.train(data="parity:16", steps=600, lr=3e-2, **SMALL_RUN_OPTIONS)
    assert result["test"]["count"] == 1000
    assert min(row["val_count"] for row in result.history) >= 400  # masked steps do not count
    assert result["test"]["baseline"] == pytest.approx(0.5, abs=0.05)
    assert result["test"]["accuracy"] > 0.99
    predictions = seqmnist.load(result["run"]).predict(["1 0 1 1", "1 0 0 1"])
    assert [prediction["labels"][-1] for prediction in predictions] == ["1", "0"]
    with pytest.raises(seqmnist.InputError, match="other tokens or classes than a5:8"):
        seqmnist.train(data="a5:8", init_from=result["run"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "mqar:15"}, "an integer from 16 to 10,000"),
        ({"data": "parity:9", "task": "frames"}, "is for --task tag"),
        ({"data": "mqar:16", "vocab_size": 8192}, "fixed vocabulary"),
        ({"data": "a5:9", "window": 4}, "full sequences of 9 steps"),
        ({"data": "a5:1000", "train_size": 10**6}, "too many to keep in memory"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(seqmnist.InputError, match=message):
        seqmnist.train(**options)
