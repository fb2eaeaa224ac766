"""The `torch` engine against the fused engine. SEQMNIST_TEST_DEVICE=cuda runs it on a GPU."""

import os
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import seqmnist
from seqmnist.cells import Cell, dropout, normal, tanh
from seqmnist.errors import InputError
from seqmnist.training import trainer
from seqmnist.training.callbacks import Callback
from tests.engines.engine_fixtures import (
    assert_arrays_close,
    make_batch,
    make_small_engine,
    record_training,
)

DEVICE = os.environ.get("SEQMNIST_TEST_DEVICE", "cpu")
SGD = {"optimizer": "sgd"}
TOKENS = {"tokens": True, "embedding": 6, "layers": 1, "per_step": True, "weight_decay": 0.5}
MODELS = {
    "stacked": {"bidirectional": True, "weight_decay": 0.5, "clip": 0.1, "recurrent_lr": 0.02}
    | SGD,
    "sparse-embeddings": {"dense": 4, "clip": 0.1} | TOKENS,
    "tied-embeddings": {"tie_embeddings": True, "optimizer": "rmsprop"} | TOKENS,
    "constraints": {"cell": "indrnn", "layers": 1, "norm": True, "pool": "max"} | SGD,
    "frozen-weights": {"cell": "lmu", "layers": 1, "weight_decay": 0.5} | SGD,
    "learned-state-and-penalty": {"cell": f"{__name__}:NoisyCell", "layers": 1} | SGD,
}


@dataclass
class NoisyCell(Cell):
    rate: float = 0.0

    def weights(self, I, H, T):
        return {"kernel": normal(0.3, I, H), "start": normal(0.3, H)}

    def first_states(self, w):
        return {"h": w.start}

    def step(self, w, x, h):
        return tanh(dropout(x @ w.kernel, self.rate) + h)

    def trace(self, *sizes):
        """Add a penalty, as a Keras cell's regularizer does."""
        step = super().trace(*sizes)
        start = step.weight_values["start"]
        return replace(step, penalty=start @ start.T)


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_engine_matches_fused_engine(options):
    learning_rate = 0.5 if options.get("optimizer") == "sgd" else 1e-4
    expected = record_training(make_small_engine("fused", **options), learning_rate)
    engine = make_small_engine("torch", device=DEVICE, **options)
    engine.warm_up()
    assert_arrays_close(record_training(engine, learning_rate), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.5, "dense": 4},
        {"input_dropout": 0.5},
        {"cell": f"{__name__}:NoisyCell", "cell_option": ("rate=0.5",)},
    ],
)
def test_dropout_depends_only_on_seed_and_step(options):
    engine = make_small_engine("torch", device=DEVICE, layers=1, **options)
    batch = make_batch(engine)
    settings = torch.get_rng_state().tolist(), torch.get_num_threads()
    sums = [engine.train_step(batch, None, step, 0.0).metric_sums for step in (0, 1, 0)]
    assert sums[0] != sums[1]
    assert sums[0] == sums[2]
    assert (torch.get_rng_state().tolist(), torch.get_num_threads()) == settings


def test_run_resumes_exactly_and_loads_on_fused_engine(tmp_path):
    settings = {"task": "frames", "data": "adding:6", "train_size": 64, "steps": 6, "layers": 1}
    settings |= {"per_sequence": True, "hidden": (6,), "engine": "torch", "device": DEVICE}
    trainer.start_run(settings, tmp_path, "unbroken", Callback())
    trainer.start_run(settings, tmp_path, "resumed", Callback(), pause_at=0.5)
    with pytest.raises(InputError, match="--device has an effect only with --engine torch"):
        seqmnist.resume(tmp_path / "resumed", engine="fused", device="cuda")
    result = seqmnist.resume(tmp_path / "resumed", progress=False)
    model = seqmnist.load(tmp_path / "resumed")
    unbroken = seqmnist.load(tmp_path / "unbroken", engine="torch", device=DEVICE)
    np.testing.assert_equal(model.engine.get_weights(), unbroken.engine.get_weights())
    assert model.engine.name == "fused"
    assert model.evaluate().metrics["loss"] == pytest.approx(result["test"]["loss"], rel=1e-5)
    with pytest.raises(InputError, match="--device has an effect only with --engine torch"):
        seqmnist.load(tmp_path / "resumed", device="cuda")


def test_missing_gpu_is_reported(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="--device cuda needs an NVIDIA GPU"):
        make_small_engine("torch", device="cuda")


def test_missing_pytorch_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="Run: pip install torch"):
        make_small_engine("torch")
