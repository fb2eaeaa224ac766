"""A small model on any engine, and a variable-length batch to train it on."""

import os
import subprocess
import sys

import numpy as np

from seqmnist.config import Config
from seqmnist.data.examples import Batch
from seqmnist.engines import make_engine
from seqmnist.engines.cell_loader import load_cell
from seqmnist.model.architecture import Architecture, InputDimensions, trace_layers
from seqmnist.model.initialization import initialize_model_weights
from seqmnist.model.objectives.classification import ClassificationObjective

LENGTHS = np.array([6, 1, 4, 6, 2], np.int32)
DEFAULT_OPTIONS = {
    "hidden": (6,),
    "dropout": 0.0,
    "threads": 1,
    "precision": "float32",
    "clip": 0.0,
}


def make_small_engine(engine_name, tokens=False, per_step=False, **options):
    config = Config(engine=engine_name, **DEFAULT_OPTIONS | options)
    cell = load_cell(config)
    inputs = InputDimensions(0, {"token": 7}, 6) if tokens else InputDimensions(3, {}, 6)
    steps = trace_layers(cell, config, inputs)
    architecture = Architecture.build(
        config, inputs, steps, ClassificationObjective(7, 0.1), per_step
    )
    return make_engine(
        architecture, config, initialize_model_weights(architecture, cell, config), cell
    )


def make_batch(engine):
    rng = np.random.default_rng(0)
    architecture = engine.architecture
    tokens = rng.integers(0, 5, (5, 6, 1), np.int32)
    features = rng.standard_normal((5, 6, 3), np.float32)
    target_count = LENGTHS.sum() if architecture.per_step else len(LENGTHS)
    targets = rng.integers(0, 7, target_count, np.int32)
    loss_weights = rng.random(target_count, np.float32)
    return Batch(
        tokens if architecture.embedding_shapes else features, LENGTHS, targets, loss_weights
    )


def record_training(engine, learning_rate=0.01):
    """Train two steps, carrying the state. Return every result, weight and moment by name."""
    batch = make_batch(engine)
    state = None
    arrays = {}
    for step in range(2):
        result = engine.train_step(batch, state, step, learning_rate)
        state = result.final_state.copy()
        arrays[f"metrics {step}"] = np.array([*result.metric_sums.values(), result.gradient_norm])
        arrays[f"state {step}"] = state
    arrays["predictions"], arrays["final state"] = engine.predict(batch.inputs, batch.lengths)
    return arrays | engine.get_weights() | engine.get_optimizer_state()


def run_python(*arguments):
    """Run Python in a subprocess, without the TF_* variables that this process has set."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def assert_arrays_close(actual_arrays, expected_arrays):
    assert actual_arrays.keys() == expected_arrays.keys()
    for name, expected in expected_arrays.items():
        tolerance = 2e-5 * np.abs(expected).max() + 1e-7
        np.testing.assert_allclose(actual_arrays[name], expected, 0, tolerance, err_msg=name)
