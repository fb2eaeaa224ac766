import json
import subprocess
import sys
import zipfile
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest

import seqmnist
from seqmnist.data.input_spec import FeatureSpec, ForecastWindowSpec, ImageSpec
from tests.helpers import load_mnist_test, write_file

SENTENCES = ["a dull film 我们", "the quiet river often follows every early train 喜欢数学", "x"]
KERAS_CELL = "tests.engines.keras_cells:Contract"
TRANSFORM_OPTIONS = {"deltas": True, "standardize_each": True}
CASES = {
    "lstm": {"task": "image"},
    "columns": {
        "task": "image",
        "sequence": "columns",
        "bidirectional": True,
        "dense": 6,
        "noise_padding": 35,
        "cell": "gru",
    },
    "permuted": {"task": "image", "sequence": "permuted", "patch": 50, "cell": "rnn"},
    "wrapped": {"task": "text", "layers": 2, "residual": True, "norm": True, "pool": "max"},
    "tag": {"task": "tag", "cell": "slstm"},
    "standardized": {"task": "frames", **TRANSFORM_OPTIONS, "bidirectional": True},
    "keras cell": {
        "task": "frames",
        **TRANSFORM_OPTIONS,
        "bidirectional": False,
        "cell": KERAS_CELL,
    },
    "regression": {"task": "frames", "data": "adding:9", "patch": 2, "cell": "lmu", "pool": "mean"},
    "forecast": {"task": "forecast", "data": "series.csv", "horizon": 3, "lookback": 12},
    "lm": {"task": "lm"},
    "matrix state": {
        "task": "lm",
        "cell": "gated-deltanet",
        "layers": 1,
        "hidden": 44,
        "embedding": 44,
    },
}
STREAMABLE_CASES = ["lstm", "keras cell", "lm", "matrix state"]
FORMATS = ["onnx", "keras"]


class Reference(NamedTuple):
    """Inputs of an exported model, and the outputs that seqmnist computes for them."""

    x: np.ndarray
    lengths: np.ndarray | None  # None if the inputs have no padding
    output_mask: np.ndarray | slice  # selects the outputs at unpadded steps
    expected: np.ndarray


class ExportedModel:
    """Runs an exported file in its own runtime."""

    def __init__(self, path):
        self.is_onnx = path.endswith(".onnx")
        if self.is_onnx:
            self.session = onnxruntime.InferenceSession(path)
            self.inputs = self.session.get_inputs()
        else:
            from seqmnist.integrations.tensorflow.keras_import import keras

            self.keras_model = keras.saving.load_model(path)
            self.inputs = self.keras_model.inputs

    def compute_outputs(self, x, lengths=None, state=None):
        """Return the list of outputs."""
        padding_input = lengths if self.is_onnx else make_mask(x, lengths)
        arrays = [array for array in (x, padding_input, state) if array is not None]
        if self.is_onnx:
            names = [model_input.name for model_input in self.inputs]
            return self.session.run(None, dict(zip(names, arrays, strict=True)))
        outputs = self.keras_model(arrays if len(arrays) > 1 else x)
        return [np.array(outputs)] if state is None else list(map(np.array, outputs))


@pytest.fixture
def train_case(get_trained_run):
    """Return a function that trains the model `CASES[name]` and returns its run directory."""

    def train_model(name):
        options = dict(CASES[name])
        task = options.pop("task")
        if task != "forecast":
            return get_trained_run(task, steps=6, **options)["run"]
        np.savetxt("series.csv", 50 + 9 * np.sin(np.arange(2000) / 3), header="y", comments="")
        options |= {"steps": 150, "hidden": 8, "threads": 1, "progress": False}
        return seqmnist.train(task=task, **options)["run"]

    return train_model


@pytest.fixture
def export_run(run_cli):
    """Return a function that exports a run and loads the file."""

    def export_and_load(run, export_format, *options):
        path = f"model.{export_format}"
        run_cli("export", "--checkpoint", run, "--output", path, *options)
        return ExportedModel(path)

    return export_and_load


def compute_reference(run):
    model = seqmnist.load(run)
    rng = np.random.default_rng(0)
    match model.preprocessor.input_spec:
        case ForecastWindowSpec():
            x = rng.normal(50, 5, (3, 12, 1)).astype(np.float32)
            expected = np.array([np.ravel(model.predict([window])[0]["values"]) for window in x])
            assert np.ptp(expected, axis=1).all()  # a flat forecast would not test the network
            return Reference(x, None, slice(None), expected)
        case ImageSpec():
            items = load_mnist_test().items[:3]
            x = items[..., 0].astype(np.float32)
            lengths = None
        case FeatureSpec(feature_count):
            items = [rng.normal(size=(length, feature_count)) for length in (4, 9, 1)]
            x, lengths = model.encode(items)
        case _:
            items = SENTENCES
            x, lengths = model.encode(items)
    if model.task.is_single_sequence:
        outputs, _ = model.engine.predict(x, lengths)
        outputs = model.evaluator.objective.apply_calibration(outputs)
    else:
        examples = model.task.encode(model.read_inputs(items), model.preprocessor)
        outputs = model.evaluator.predict(examples)
    output_mask = make_mask(x, lengths) if model.task.per_step else slice(None)
    expected = np.exp(outputs) if model.preprocessor.labels else outputs
    return Reference(x, lengths, output_mask, expected)


def make_mask(x, lengths):
    return None if lengths is None else np.arange(x.shape[1]) < lengths[:, None]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_onnx_export_matches_model(export_run, train_case, name):
    run = train_case(name)
    exported = export_run(run, "onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    reference = compute_reference(run)
    [actual] = exported.compute_outputs(reference.x, reference.lengths)
    assert_close(actual[reference.output_mask], reference.expected)
    metadata = json.loads(exported.session.get_modelmeta().custom_metadata_map["seqmnist"])
    preprocessor = seqmnist.load(run).preprocessor
    assert metadata["labels"] == preprocessor.labels
    assert metadata["vocabularies"] == preprocessor.vocabularies


@pytest.mark.parametrize(
    ("name", "operator", "shape"), [("lstm", "LSTM", (5, 11, 28)), ("columns", "GRU", (5, 28, 11))]
)
def test_builtin_cell_uses_onnx_operator_with_dynamic_length(
    export_run, train_case, name, operator, shape
):
    exported = export_run(train_case(name), "onnx")
    assert operator in {node.op_type for node in onnx.load("model.onnx").graph.node}
    [probabilities] = exported.compute_outputs(np.zeros(shape, np.float32))
    assert probabilities.shape == (5, 10)


def test_keras_export_matches_model_without_seqmnist(run_cli, train_case):
    references = {}
    for name in CASES:
        run = train_case(name)
        run_cli("export", "--checkpoint", run, "--output", f"{name}.keras")
        assert "labels" in json.loads(zipfile.ZipFile(f"{name}.keras").read("seqmnist.json"))
        reference = compute_reference(run)
        references[name] = reference
        inputs = (reference.x, make_mask(reference.x, reference.lengths))
        np.savez(f"{name}.npz", *(array for array in inputs if array is not None))
    script = """
import sys
sys.modules["seqmnist"] = None
sys.modules["tests"] = None
import keras
import numpy as np
for name in sys.argv[1:]:
    inputs = list(np.load(f"{name}.npz").values())
    model = keras.saving.load_model(f"{name}.keras")
    np.save(f"{name}.npy", model(inputs if len(inputs) > 1 else inputs[0]))
"""
    subprocess.run([sys.executable, "-c", script, *CASES], check=True)
    for name, reference in references.items():
        assert_close(np.load(f"{name}.npy")[reference.output_mask], reference.expected)


def test_keras_export_omits_options_that_keras_3_8_rejects(run_cli, train_case):
    operation_configs = []

    def check_object(entry):
        assert not {"quantization_config", "input_axes", "optional"} & set(entry)
        if str(entry.get("module")).startswith("keras.src.ops"):
            operation_configs.append(entry["config"])
        return entry

    run_cli("export", "--checkpoint", train_case("lm"), "--output", "model.keras")
    json.loads(zipfile.ZipFile("model.keras").read("config.json"), object_hook=check_object)
    assert operation_configs
    assert not any("name" in config for config in operation_configs)


@pytest.mark.parametrize("export_format", FORMATS)
@pytest.mark.parametrize("name", STREAMABLE_CASES)
def test_stateful_export_on_chunks_matches_full_sequence(
    export_run, train_case, name, export_format
):
    run = train_case(name)
    exported = export_run(run, export_format, "--stateful")
    x, lengths, _, expected = compute_reference(run)
    state = np.zeros((1, exported.inputs[-1].shape[1]), np.float32)
    if lengths is None:
        for chunk in np.split(x[1:2], [1, 4], axis=1):
            output, state = exported.compute_outputs(chunk, state=state)
        assert_close(output[0], expected[1])
        return
    outputs = []
    for chunk in np.split(x[1:2, : lengths[1]], [1, 4], axis=1):
        chunk_length = chunk.shape[1]
        padded = np.pad(chunk, [(0, 0), (0, 2), (0, 0)], constant_values=1)
        output, state = exported.compute_outputs(padded, np.array([chunk_length], np.int32), state)
        outputs.append(output[0, :chunk_length])
    assert_close(np.concatenate(outputs), expected[lengths[0] : lengths[0] + lengths[1]])


@pytest.mark.parametrize("export_format", FORMATS)
def test_export_handles_missing_values_and_categorical_features(export_run, export_format):
    rng = np.random.default_rng(0)
    lines = ["speed,wind,label\n"]
    for index in range(80):
        speed = "" if index % 7 == 0 else round(rng.normal(), 3)
        wind = rng.choice(["north", "south", "calm"])
        lines.append(f"{speed},{wind},{rng.choice(['wet', 'dry'])}\n")
    path = write_file("weather.csv", "".join(lines))
    run = seqmnist.train(task="frames", data=path, hidden=6, steps=9, progress=False)["run"]
    model = seqmnist.load(run)
    x, lengths = model.encode([path])
    assert x.shape == (1, 80, 2)
    assert np.isnan(x).sum() == 1  # the other missing values are forward-filled
    [probabilities] = export_run(run, export_format).compute_outputs(x, lengths)
    assert_close(probabilities[0].max(axis=1), model.predict([path])[0]["probabilities"])


def test_exported_forecast_on_encoded_input_matches_predict(export_run):
    rows = "".join(f"{t},{500 + 40 * np.sin(t / 3)},{np.cos(t / 5)}\n" for t in range(300))
    path = write_file("series.csv", "time,a,b\n" + rows)
    options = {"task": "forecast", "horizon": 4, "hidden": 6, "steps": 30}
    run = seqmnist.train(data=path, progress=False, **options)["run"]
    model = seqmnist.load(run)
    windows, _ = model.encode([path])
    [actual] = export_run(run, "onnx").compute_outputs(windows)
    np.testing.assert_allclose(actual.T, model.predict([path])[0]["values"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("export_format", FORMATS)
def test_export_reads_color_images(export_run, export_format):
    images = np.random.default_rng(0).integers(0, 256, (30, 4, 5, 3), np.uint8)
    images //= np.array([1, 2, 5], np.uint8)  # gives each channel a different scale
    options = {"sequence": "permuted", "hidden": 6, "steps": 9, "progress": False}
    run = seqmnist.train(data=(images, np.arange(30) % 3), **options)["run"]
    expected = [prediction["probability"] for prediction in seqmnist.load(run).predict(images)]
    [probabilities] = export_run(run, export_format).compute_outputs(images.astype(np.float32))
    assert_close(probabilities.max(axis=1), expected)


def test_export_error_names_the_unsupported_feature(run_cli, train_case, get_trained_run):
    def get_export_error(run, output, *options):
        arguments = ["export", "--checkpoint", run, "--output", output, *options]
        return run_cli(*arguments, exit_code=2).stderr

    assert "--bidirectional" in get_export_error(train_case("standardized"), "m.onnx", "--stateful")
    assert "Permute" in get_export_error(train_case("permuted"), "m.keras", "--stateful")
    assert ".onnx or .keras" in get_export_error(train_case("lstm"), "m.h5")
    uncompiled_cell = "tests.engines.keras_cells:UncompiledContract"
    run = get_trained_run("image", cell=uncompiled_cell, steps=1)["run"]
    assert "it uses Atan" in get_export_error(run, "m.onnx")


def test_missing_onnx_package_error_names_install_command(run_cli, train_case, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    run = train_case("lstm")
    result = run_cli("export", "--checkpoint", run, "--output", "m.onnx", exit_code=2)
    assert "pip install onnx" in result.stderr
