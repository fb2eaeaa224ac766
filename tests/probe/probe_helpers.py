"""A tiny dataset and model for the probe tests."""

import numpy as np

import seqmnist

STEP_COUNT = 9
HIDDEN_SIZE = 5
FRAMES = np.random.default_rng(0).standard_normal((24, STEP_COUNT, 2)).astype(np.float32)
LABELS = (FRAMES[:, 0, 0] > 0).astype(int)


def train_and_load(**options):
    run = seqmnist.train(threads=1, progress=False, **options)
    return seqmnist.load(run["run"])


def train_tiny_model(targets=LABELS, **overrides):
    """Train a frames model on FRAMES and `targets` for three steps."""
    np.savez("frames.npz", x=FRAMES, y=targets)
    defaults = {
        "per_sequence": True,
        "layers": 1,
        "hidden": HIDDEN_SIZE,
        "bidirectional": False,
        "steps": 3,
    }
    return train_and_load(data="frames.npz", task="frames", **defaults | overrides)
