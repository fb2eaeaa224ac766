import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

from seqmnist.config import Config
from seqmnist.data import leakage, splits
from seqmnist.data.noisy_overlaps import find_noisy_overlaps
from seqmnist.data.records import Records
from seqmnist.tasks import make_task

TASK = make_task(Config(task="frames", per_sequence=True))
WINDOW_LENGTH = 40


def make_windows(recording_count, length, stride, noise, feature_count=1, smoothing=1.5):
    """Return shuffled noisy windows, and each one's source recording and start frame."""
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(recording_count, length, feature_count))
    signals = gaussian_filter1d(signals, smoothing, axis=1)
    signals /= signals.std()
    starts = range(0, length - WINDOW_LENGTH + 1, stride)
    origins = rng.permutation([(source, s) for source in range(recording_count) for s in starts])
    windows = np.array([signals[source, s : s + WINDOW_LENGTH] for source, s in origins])
    windows += rng.normal(0, noise, windows.shape)
    return list(windows.astype(np.float32)), *origins.T


def find_families(windows, classes):
    return leakage.find_duplicate_groups(find_noisy_overlaps(windows, classes), len(windows))


@pytest.mark.parametrize("feature_count", [1, 3])
@pytest.mark.parametrize("noise", [0.001, 0.01, 0.05])
@pytest.mark.parametrize("stride", [1, 7, 20])
def test_noisy_windows_are_grouped_by_source_recording(stride, noise, feature_count):
    windows, sources, _ = make_windows(40, 80, stride, noise, feature_count)
    families = find_families(windows, sources % 2)
    assert len(set(zip(families, sources, strict=True))) == 40
    assert len(set(families)) >= 36


@pytest.mark.parametrize("stride", [2, 10, 20])
def test_no_source_frame_of_one_long_recording_is_in_both_splits(stride):
    windows, _, starts = make_windows(1, 4000, stride, 0.02)
    records = Records("a", windows, [str(start // 2000) for start in starts], per_sequence=True)
    train, val = splits.apply_split_assignment(
        records,
        splits.choose_split_assignment(records, TASK.splitter.compute_content_hashes(records)),
    ).values()
    start_of = {window.tobytes(): start for window, start in zip(windows, starts, strict=True)}
    train_starts = np.array([start_of[window.tobytes()] for window in train.items])
    val_starts = np.array([start_of[window.tobytes()] for window in val.items])
    assert np.abs(train_starts[:, None] - val_starts).min() >= WINDOW_LENGTH
    assert len(val) > 0.05 * len(records)
    assert len(train) > 0.75 * len(records)


def test_test_windows_that_overlap_training_windows_are_reported():
    windows, sources, starts = make_windows(40, 60, 10, 0.01)
    is_test = (starts == 20) | (sources < 5)
    records = Records("a", windows, list(map(str, sources % 2)), per_sequence=True)
    train = records.take(np.flatnonzero(~is_test))
    actual = TASK.splitter.find_training_overlap(train, records.take(np.flatnonzero(is_test)))
    assert actual.tolist() == (sources[is_test] >= 5).tolist()


@pytest.mark.parametrize("smoothing", [0.1, 1.5, 8])
def test_disjoint_windows_are_not_grouped(smoothing):
    windows, sources, _ = make_windows(100, 400, WINDOW_LENGTH, 0.05, smoothing=smoothing)
    assert len(set(find_families(windows, sources % 2))) == len(windows)


@pytest.mark.parametrize("noise", [0.01, 0.1])
@pytest.mark.parametrize(
    "make_signal",
    [
        lambda time, label, phase: np.sin((1 + label) * time / 4 + 7 * phase),
        lambda time, label, phase: (time / (10 + 5 * label) + phase) % 1 * 3,
        lambda time, label, phase: 3 * np.exp(-time / (5 + 10 * label + 10 * phase)),
        lambda time, label, phase: np.sin(((time + 10 * phase) / (8 + label)) ** 2),
    ],
    ids=["sine", "sawtooth", "decay", "shifted_chirp"],
)
def test_independent_examples_of_one_shape_are_not_grouped(make_signal, noise):
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    signals = make_signal(np.arange(WINDOW_LENGTH), labels[:, None], rng.random((400, 1)))
    windows = list((signals + rng.normal(0, noise, signals.shape))[..., None])
    assert len(set(find_families(windows, labels))) == 400
