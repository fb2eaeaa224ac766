import random
import threading

import numpy as np
import pytest

from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.cells.initializers import InitializerContext
from seqmnist.errors import IneffectiveOptionError, InputError
from seqmnist.integrations.keras import KerasCell
from seqmnist.integrations.keras.verification import trace_cell
from seqmnist.integrations.tensorflow.keras_import import keras
from tests.engines import keras_cells
from tests.engines.engine_fixtures import (
    assert_arrays_close,
    make_batch,
    make_small_engine,
    record_training,
    run_python,
)

CELL_MODULE = keras_cells.__name__


@pytest.mark.parametrize(
    "factory",
    [
        keras_cells.OrderedNeuronsCell,
        keras_cells.MatrixMemoryCell,
        keras_cells.InnerLoopCell,
        keras_cells.ZoneoutCell,
        keras_cells.make_stacked_cell,
    ],
)
def test_compiled_cell_matches_keras(factory):
    built_cell = KerasCell(factory).build(3, 6)
    step = trace_cell(built_cell)
    assert not step.unsupported_operation
    x = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
    weights = {str(index): weight.numpy() for index, weight in enumerate(built_cell.weights)}
    actual = CpuScan(step).forward(x.reshape(10, 3), np.array([5, 5]), None, weights).y
    states = built_cell.make_initial_states(2)
    for time_step in range(5):
        expected, *states = built_cell(keras.ops.array(x[:, time_step]), states, training=False)
        np.testing.assert_allclose(actual[time_step::5], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("factory", "expected_reason"),
    [
        (keras_cells.UncompiledContract, "Atan"),
        (keras_cells.CustomGradientCell, "tf.custom_gradient"),
        (keras_cells.BatchMeanCell, "across the sequences"),
        (keras_cells.BatchSizeCell, "other values than the cell"),
    ],
)
def test_unsupported_cell_reports_reason(factory, expected_reason):
    assert expected_reason in KerasCell(factory).trace(3, 6, 1).unsupported_operation


def test_cached_dropout_masks_are_per_sequence_and_other_samples_per_step():
    def get_per_sequence_flags(cell):
        values = cell.trace(3, 4, 1).values
        return {value.attributes[2] for value in values if value.operation == "uniform"}

    recurrent_dropout_cell = KerasCell(keras.layers.SimpleRNNCell, {"recurrent_dropout": 0.2})
    assert get_per_sequence_flags(recurrent_dropout_cell) == {True}
    assert get_per_sequence_flags(KerasCell(keras_cells.ZoneoutCell)) == {False}
    assert get_per_sequence_flags(KerasCell(keras_cells.DropoutCell)) == {False}


def test_signals_are_named_after_local_variables():
    step = KerasCell(keras_cells.OrderedNeuronsCell).trace(3, 4, 1)
    assert set(step.signals) == {"z", "master", "gate", "h"}


def test_keras_cell_contract_holds_on_every_engine():
    options = {"layers": 1, "optimizer": "sgd", "weight_decay": 0.1, "norm": True}
    reference = make_small_engine("keras", cell=f"{CELL_MODULE}:UncompiledContract", **options)
    initial_weights = reference.get_weights()
    expected = record_training(reference, 0.1)
    initial_h, gain, unused, frozen = (f"layer1/forward/{index}" for index in (0, 1, 2, 5))
    assert np.abs(expected[initial_h] - initial_weights[initial_h]).max() > 1e-4
    assert abs(expected[gain] - 1) <= 1.001e-3
    np.testing.assert_allclose(expected[unused], 0.9**2, 1e-6)  # only its regularizer updates it
    np.testing.assert_array_equal(expected[frozen], initial_weights[frozen])
    for engine_name in ("fused", "keras", "cells"):
        engine = make_small_engine(engine_name, cell=f"{CELL_MODULE}:Contract", **options)
        assert_arrays_close(engine.get_weights(), initial_weights)
        assert_arrays_close(record_training(engine, 0.1), expected)


def test_uncompiled_cell_updates_statistics_and_seeds_dropout_by_step():
    cell = f"{CELL_MODULE}:BatchNormCell"
    engine = make_small_engine("auto", cell=cell, layers=1, optimizer="sgd")
    batch = make_batch(engine)
    losses = [engine.train_step(batch, None, step, 0.0).metric_sums["loss"] for step in (0, 1, 0)]
    assert losses[0] == losses[2]
    assert losses[0] != losses[1]
    moving_mean = engine.get_weights()["layer1/forward/4"]
    assert np.abs(moving_mean).max() > 0.01
    with pytest.raises(InputError, match="batch normalisation"):
        make_small_engine("fused", cell=cell, layers=1)


def test_initial_weights_depend_only_on_seed_despite_concurrent_random_calls():
    def initialize_weights(seed):
        context = InitializerContext(np.random.default_rng(seed))
        weights = KerasCell(keras_cells.Contract).initialize_weights(3, 4, 1, context)
        return [weights[name].tolist() for name in ("0", "3", "4", "5")]

    def advance_global_generator():
        while not stop_event.wait(1e-4):
            random.random()

    expected = initialize_weights(1)
    stop_event = threading.Event()
    threading.Thread(target=advance_global_generator).start()
    try:
        assert initialize_weights(1) == expected
    finally:
        stop_event.set()
    for other_seed_weight, weight in zip(initialize_weights(2), expected, strict=True):
        assert other_seed_weight != weight


def test_cell_with_add_loss_is_rejected():
    with pytest.raises(InputError, match="cannot use add_loss"):
        make_small_engine("auto", cell=f"{CELL_MODULE}:AddLossCell")


def test_unknown_option_is_rejected_by_name():
    with pytest.raises(IneffectiveOptionError, match="GRUCell has no option 'dt'"):
        KerasCell(keras.layers.GRUCell, {"dt": 0.1})


def test_importing_and_tracing_user_module_writes_nothing_to_stderr():
    command = ["inspect", "--cell", "examples.minimal_gated:MinimalGated", "--hidden", "4"]
    result = run_python("-m", "seqmnist", *command)
    assert result.stderr == ""
    assert result.returncode == 0
