"""A small signal on a large offset survives the conversion to float32."""

import numpy as np
import pytest

import seqmnist
from tests.export.test_export import ExportedModel
from tests.helpers import read_records, write_file

SIGNAL = np.random.default_rng(0).normal(size=(40, 20))
LABELS = np.where(SIGNAL > 0, "up", "down")


def write_frames(offset, scale, suffix):
    """Write the features `offset + scale * SIGNAL` and noise. Return the path and the frames."""
    noise = np.random.default_rng(1).normal(size=SIGNAL.shape)
    frames = np.stack([offset + scale * SIGNAL, noise], axis=2)
    if suffix == ".npz":
        np.savez("frames.npz", x=frames, y=LABELS)
        return "frames.npz", frames
    rows = [
        f"{index},{a},{b},{label}"
        for index in range(len(frames))
        for (a, b), label in zip(frames[index].tolist(), LABELS[index], strict=True)
    ]
    return write_file("frames.csv", "\n".join(["sequence,a,b,label", *rows])), frames


def train_model(path):
    options = {"hidden": 8, "layers": 1, "bidirectional": False, "dropout": 0, "steps": 100}
    result = seqmnist.train(task="frames", data=path, threads=1, progress=False, **options)
    return seqmnist.load(result["run"])


@pytest.mark.parametrize(
    ("offset", "scale", "suffix"), [(1.4e9, 5, ".csv"), (47.5, 1e-6, ".csv"), (1e15, 99, ".npz")]
)
def test_signal_on_large_offset_is_learned(offset, scale, suffix):
    path, _ = write_frames(offset, scale, suffix)
    assert train_model(path).evaluate().metrics["accuracy"] > 0.9


def test_ordinary_features_have_no_offsets():
    path, frames = write_frames(1013.25, 0.1, ".csv")
    records = read_records("frames", path)
    assert records.feature_offsets == ()
    np.testing.assert_array_equal(records.items, frames.astype(np.float32), strict=True)


def test_predict_stream_and_exports_subtract_offsets(run_cli):
    path, frames = write_frames(47.5, 1e-6, ".csv")
    model = train_model(path)
    expected = model.predict(path)[0]
    assert np.mean(expected["labels"] == LABELS[0]) > 0.8
    assert model.predict(frames[0])[0]["probabilities"] == pytest.approx(expected["probabilities"])
    stream = model.stream()
    streamed = [stream.step(frame)["probability"] for frame in frames[0]]
    assert streamed == pytest.approx(expected["probabilities"], abs=1e-4)
    for output in ("model.onnx", "model.keras"):
        run_cli("export", "--output", output)
        (probabilities,) = ExportedModel(output).compute_outputs(*model.encode(frames[0]))
        assert probabilities[0].max(axis=1) == pytest.approx(expected["probabilities"], abs=1e-4)
