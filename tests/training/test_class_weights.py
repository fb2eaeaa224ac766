"""A model with class weights decides for balanced classes, and reports true probabilities."""

import json
import zipfile

import numpy as np
import pytest

import seqmnist
from seqmnist.model.objectives.calibration import fit_prior_correction

OPTIONS = {"task": "frames", "hidden": 8, "layers": 1, "threads": 1, "bidirectional": False}
RARE_FRACTION = 0.04


def make_sequences(count, seed, shift=0.7):
    """Return sequences of 6 normal values, which are raised by `shift` in the rare class 1."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(count) < RARE_FRACTION).astype(int)
    frames = rng.standard_normal((count, 6, 1)) + shift * labels[:, None, None]
    return frames.astype(np.float32), labels


def train_model(runs_directory, data, **options):
    result = seqmnist.train(
        data=data, runs_dir=runs_directory, per_sequence=True, steps=300, **OPTIONS, **options
    )
    return seqmnist.load(result["run"], threads=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("runs"), make_sequences(6000, seed=0))


@pytest.mark.parametrize(("temperature", "exponent"), [(1.0, 1.0), (0.5, 0.4), (2.0, 1.5)])
def test_fit_recovers_temperature_and_prior_exponent(temperature, exponent):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((20_000, 3))
    log_prior = np.log([1, 0.2, 0.05])
    noise = rng.gumbel(size=logits.shape)
    targets = (logits / temperature + exponent * log_prior + noise).argmax(axis=1)
    actual = fit_prior_correction(logits, log_prior, targets)
    assert actual == pytest.approx((temperature, exponent), rel=0.08)


def test_fit_keeps_analytic_correction_without_a_rare_validation_target():
    logits = np.random.default_rng(0).standard_normal((100, 2))
    assert fit_prior_correction(logits, np.log([1, 0.05]), np.zeros(100, int)) == (1, 1)


def test_rare_class_is_found_and_its_probability_matches_its_precision(model):
    frames, labels = make_sequences(10_000, seed=1)
    predictions = model.predict(frames)
    predicted = np.array([int(prediction["label"]) for prediction in predictions])
    probabilities = np.array([prediction["top"]["1"] for prediction in predictions])
    assert predicted[labels == 1].mean() > 0.7
    assert probabilities.mean() == pytest.approx(RARE_FRACTION, abs=0.015)
    precision = labels[predicted == 1].mean()
    assert probabilities[predicted == 1].mean() == pytest.approx(precision, abs=0.05)

    evaluation = model.evaluate((frames, labels))
    expected_loss = -np.log(np.where(labels, probabilities, 1 - probabilities)).mean()
    assert evaluation.predicted.sum() == predicted.sum()
    assert evaluation.metrics["loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert evaluation.metrics["calibration_error"] < 0.02


def test_prior_is_corrected_without_calibration(tmp_path):
    model = train_model(tmp_path, make_sequences(3000, seed=0), calibrate=False)
    predictions = model.predict(make_sequences(2000, seed=1)[0])
    mean_probability = np.mean([prediction["top"]["1"] for prediction in predictions])
    assert mean_probability == pytest.approx(RARE_FRACTION, abs=0.02)


def test_model_retrained_on_all_data_is_confident_of_a_separable_rare_class(tmp_path):
    frames = np.random.default_rng(0).standard_normal((300, 6, 1)).astype(np.float32)
    labels = (np.arange(300) % 10 == 0).astype(int)
    model = train_model(tmp_path, (frames + 5 * labels[:, None, None], labels))
    assert model.preprocessor.is_refit
    assert model.predict([frames[0] + 5])[0]["top"]["1"] > 0.6


def test_stream_and_probe_give_the_label_and_probability_of_predict(model):
    frames, _ = make_sequences(200, seed=2)
    predictions = model.predict(frames)
    index = np.argmin([prediction["probability"] for prediction in predictions])
    expected = predictions[index]
    assert expected["label"] == "1"
    assert expected["probability"] < 0.5
    stream = model.stream()
    streamed = [stream.step(frame) for frame in frames[index]]
    for actual in (streamed[-1], model.probe(frames[index]).to_json()):
        assert actual["label"] == "1"
        assert actual["probability"] == pytest.approx(expected["probability"], abs=1e-5)


def run_onnx_export(path, frames):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    lengths = np.full(len(frames), frames.shape[1], np.int32)
    (probabilities,) = session.run(None, {"frames": frames, "lengths": lengths})
    return probabilities, json.loads(session.get_modelmeta().custom_metadata_map["seqmnist"])


def run_keras_export(path, frames):
    import keras

    probabilities = keras.saving.load_model(path)([frames, np.ones(frames.shape[:2], bool)])
    with zipfile.ZipFile(path) as archive:
        return np.asarray(probabilities), json.loads(archive.read("seqmnist.json"))


@pytest.mark.parametrize(
    ("path", "run_export"), [("model.onnx", run_onnx_export), ("model.keras", run_keras_export)]
)
def test_export_gives_the_labels_and_probabilities_of_predict(run_cli, model, path, run_export):
    run_cli("export", "--checkpoint", model.path, "--output", path)
    frames, _ = make_sequences(200, seed=2)
    predictions = model.predict(frames)
    probabilities, metadata = run_export(path, frames)
    indices = (probabilities * metadata["decision_weights"]).argmax(axis=1)
    expected_labels = [prediction["label"] for prediction in predictions]
    assert [metadata["labels"][index] for index in indices] == expected_labels
    expected_probabilities = [prediction["top"]["1"] for prediction in predictions]
    np.testing.assert_allclose(probabilities[:, 1], expected_probabilities, atol=1e-5)
