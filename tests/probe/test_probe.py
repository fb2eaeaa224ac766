"""The arrays, the summary and the output files of a probe."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import seqmnist
from seqmnist.cells import BUILTIN_CELLS
from seqmnist.probe.summary import summarize_probes
from tests.helpers import EXAMPLE_FILES, load_mnist_test
from tests.probe.probe_helpers import (
    FRAMES,
    HIDDEN_SIZE,
    STEP_COUNT,
    train_and_load,
    train_tiny_model,
)


def run_reference_lstm(weights, direction_name, step_inputs):
    """Return the signals of each step of a TensorFlow LSTM on `step_inputs`, each [1, I]."""
    import tensorflow as tf

    kernel = weights[f"{direction_name}/kernel"]
    bias = weights[f"{direction_name}/bias"]
    h = tf.zeros((1, HIDDEN_SIZE))
    c = tf.zeros((1, HIDDEN_SIZE))
    steps = []
    for x in step_inputs:
        i, f, g, o = tf.split(tf.concat([x, h], 1) @ kernel + bias, 4, 1)
        i, f, o = map(tf.sigmoid, (i, f, o))
        c = f * c + i * tf.tanh(g)
        h = o * tf.tanh(c)
        steps.append({"h": h, "c": c, "input_gate": i, "forget_gate": f, "output_gate": o})
    return steps


def train_forecast_model(csv_lines, steps):
    Path("series.csv").write_text("\n".join(csv_lines))
    return train_and_load(data="series.csv", task="forecast", horizon=4, hidden=6, steps=steps)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_signals_and_gradients_match_tensorflow(bidirectional):
    import tensorflow as tf

    model = train_tiny_model(layers=2, bidirectional=bidirectional)
    weights = model.checkpoint.weights
    probe = model.probe(FRAMES[0])

    inputs = tf.constant(probe.inputs)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        step_inputs = tf.split(inputs, STEP_COUNT)
        for layer in ("layer1", "layer2"):
            directions = [run_reference_lstm(weights, f"{layer}/forward", step_inputs)]
            final_outputs = [directions[0][-1]["h"]]
            if bidirectional:
                backward_steps = run_reference_lstm(weights, f"{layer}/backward", step_inputs[::-1])
                directions.append(backward_steps[::-1])
                final_outputs.append(backward_steps[-1]["h"])
            for name in directions[0][0]:
                signals = [np.vstack([step[name] for step in steps]) for steps in directions]
                np.testing.assert_allclose(probe[f"{layer}/{name}"], np.hstack(signals), atol=1e-5)
            step_inputs = [
                tf.concat([steps[t]["h"] for steps in directions], 1) for t in range(STEP_COUNT)
            ]
        logits = tf.concat(final_outputs, 1) @ weights["readout/kernel"] + weights["readout/bias"]
        loss = -tf.reduce_max(tf.nn.log_softmax(logits))
    top_states = [
        [steps[t][name] for steps in directions for name in ("h", "c")] for t in range(STEP_COUNT)
    ]
    input_gradient, state_gradients = tape.gradient(loss, [inputs, top_states])
    expected_norms = [np.linalg.norm(gradient) for gradient in state_gradients]
    expected_sensitivity = np.abs(input_gradient * inputs)
    np.testing.assert_allclose(probe.gradient, expected_norms, rtol=1e-3)
    np.testing.assert_allclose(probe.sensitivity, expected_sensitivity, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("cell", BUILTIN_CELLS)
def test_builtin_cell_has_h_signal_and_matches_predict(cell):
    model = train_tiny_model(cell=cell)
    probe = model.probe(FRAMES[0])
    (prediction,) = model.predict(FRAMES[:1])
    assert probe["layer1/h"].shape == (STEP_COUNT, HIDDEN_SIZE)
    assert (probe.gradient[-2:] > 0).all()
    assert probe.to_json()["probability"] == pytest.approx(prediction["probability"], abs=1e-5)


def test_probabilities_at_each_step_match_predict_on_prefix():
    model = train_tiny_model(layers=2, residual=True, norm=True, pool="mean", dense=4)
    prefixes = [FRAMES[0, :length] for length in range(1, STEP_COUNT + 1)]
    expected = [prediction["top"]["1"] for prediction in model.predict(prefixes)]
    np.testing.assert_allclose(model.probe(FRAMES[0]).answers[:, 1], expected, atol=1e-5)


def test_regression_outputs_are_in_data_units():
    model = train_tiny_model(targets=500 + 100 * FRAMES[:, 0, 0])
    probe = model.probe(FRAMES[0])
    (prediction,) = model.predict(FRAMES[:1])
    assert probe.answers[-1, 0] == pytest.approx(prediction["value"], rel=1e-5)
    assert probe.gradient.min() > 0


def test_forecast_outputs_are_in_data_units(run_cli):
    rows = [f"{t},{500 + 40 * np.sin(t / 3)},{np.cos(t / 5)}" for t in range(300)]
    model = train_forecast_model(["time,a,b", *rows], steps=30)
    expected = np.array(model.predict("series.csv")[0]["values"])
    for column_index in range(2):
        actual = model.probe("series.csv", example=column_index + 1).answers[-1]
        np.testing.assert_allclose(actual, expected[:, column_index], rtol=1e-4, atol=1e-4)
    run_cli("probe", "--plot", "probe.png", "--html", "probe.html")


def test_imputed_forecast_target_is_nan():
    rows = [f"{t},{'' if t % 4 == 0 else 5 + np.sin(t / 3)}" for t in range(1, 300)]
    model = train_forecast_model(["time,a", *rows], steps=5)
    assert np.isnan(model.probe().target).sum() == 1


def test_gradient_is_zero_after_selected_step():
    model = train_tiny_model(targets=(FRAMES[..., 0] > 0).astype(int), per_sequence=False)
    probe = model.probe(FRAMES[0], step=4)
    assert (probe.gradient[:4] > 0).all()
    assert not probe.gradient[4:].any()
    assert not probe.sensitivity[4:].any()


@pytest.mark.parametrize("sequence", ["rows", "columns", "permuted"])
def test_map_to_image_restores_pixel_positions(get_trained_run, sequence):
    model = seqmnist.load(get_trained_run("image", sequence=sequence, steps=1)["run"])
    image = load_mnist_test().items[0]
    probe = model.probe(image)
    restored_image = probe.map_to_image(probe.inputs.ravel())
    assert np.corrcoef(restored_image.ravel(), image.ravel())[0, 1] == pytest.approx(1)


@pytest.mark.parametrize("sequence", ["pixels", "permuted"])
def test_rgb_image_has_one_step_of_three_inputs_per_pixel(sequence):
    images = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
    np.savez("rgb.npz", x=images, y=np.arange(20) % 2)
    model = train_and_load(
        data="rgb.npz", sequence=sequence, noise_padding=6, standardize=False, hidden=4, steps=1
    )
    probe = model.probe(images[0])
    assert probe.inputs.shape == (1024 + 6, 3)
    for channel in range(3):
        restored_channel = probe.map_to_image(probe.inputs[:, channel])
        np.testing.assert_allclose(restored_channel, images[0, :, :, channel] / 255, atol=1e-6)
    assert probe.pixel_sensitivity.shape == (32, 32)
    assert probe.sensitivity[1023].any()
    assert not probe.sensitivity[1024:].any()


@pytest.mark.parametrize("task", EXAMPLE_FILES)
def test_cli_writes_arrays_figure_and_page(run_cli, get_trained_run, task):
    output_flags = ("--output", "probe.npz", "--plot", "probe.svg", "--html", "probe.html")
    result = run_cli("probe", "--checkpoint", get_trained_run(task)["run"], "--json", *output_flags)
    summary = json.loads(result.stdout)
    arrays = np.load("probe.npz")
    assert {"layer1/h", "layer1/c", "layer1/forget_gate"} <= set(summary["signals"])
    for name, shape in summary["signals"].items():
        assert list(arrays[name].shape) == shape
        assert shape[0] == len(summary["gradient"])
    assert "forget_gate" in Path("probe.svg").read_text("utf-8")
    assert "forget_gate" in Path("probe.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("gradient", "expected"),
    [([1, 1e-3, 0.02, 0.5, 1], "3 steps"), ([1] * 5, "5 steps"), ([0] * 5, "0 steps")],
)
def test_summary_counts_steps_until_gradient_first_vanishes(gradient, expected):
    probe = train_tiny_model().probe(FRAMES[0, :5])
    probe = dataclasses.replace(probe, gradient=np.array(gradient, float))
    (gradient_line,) = [line for line in summarize_probes([probe]) if "e+00" in line]
    assert f" {expected} " in gradient_line


def test_cli_compares_gradients_of_several_checkpoints(run_cli):
    checkpoint_flags = []
    for cell in ("rnn", "lstm"):
        checkpoint_flags += ["--checkpoint", train_tiny_model(cell=cell).path]
    stdout = run_cli("probe", *checkpoint_flags, "--threads", 2, "--plot", "probe.svg").stdout
    for model_name in ("rnn 1×5", "lstm 1×5"):
        assert model_name in stdout
        assert model_name in Path("probe.svg").read_text("utf-8")
    expected = run_cli("probe", *checkpoint_flags, "--json").stdout
    assert len(json.loads(expected)) == 2
    assert run_cli("probe", *checkpoint_flags[1::2], "--json").stdout == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"item": " "}, "empty"),
        ({"example": 10**6}, "--example must be an integer from 1 to"),
        ({"step": 2}, "predicts only at the last"),
    ],
)
def test_invalid_argument_raises_input_error(get_trained_run, arguments, message):
    model = seqmnist.load(get_trained_run("text")["run"])
    with pytest.raises(seqmnist.InputError, match=message):
        model.probe(**arguments)
