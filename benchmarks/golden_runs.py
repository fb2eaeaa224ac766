"""Check that a refactoring leaves the weights and scores of seeded runs bit-identical.

    python -m benchmarks.golden_runs record before.json [NAME]...    # before the change
    python -m benchmarks.golden_runs check before.json [NAME]...     # after it

Bits depend on the instruction set, so run both commands on one machine.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import safetensors.numpy

import seqmnist
from examples import make_data

COMMON_OPTIONS = {"hidden": 20, "steps": 12, "seed": 3, "precision": "float32", "progress": False}
IMAGE = {"task": "image", "data": "digits.csv"}
TAG = {"task": "tag", "data": "tagged.conll", "embedding": 12}
LANGUAGE = {"task": "lm", "data": "story.txt", "embedding": 20}
KERAS_CELL = "examples.minimal_gated:MinimalGated"
CELLS = [name for name in seqmnist.cells.BUILTIN_CELLS if name != "lstm"]

RUNS = {
    "image": IMAGE,
    "image-wide": IMAGE | {"hidden": 136, "batch_size": 50},
    "image-bfloat16": IMAGE | {"precision": "bfloat16"},
    "image-wrapped": IMAGE | {"bidirectional": True, "residual": True, "norm": True, "dense": 9},
    "image-pixels": IMAGE | {"sequence": "permuted", "pool": "mean", "optimizer": "rmsprop"},
    "text": {"task": "text", "data": "reviews.csv", "embedding": 12},
    "tag": TAG,
    "segment": {"task": "segment", "data": "chinese.txt", "embedding": 12},
    "frames": {"task": "frames", "data": "motion.csv"},
    "regression": {
        "task": "frames",
        "data": "tank.csv",
        "target_column": "level",
        "bidirectional": False,
    },
    "lm": LANGUAGE,
    "forecast": {"task": "forecast", "data": "sales.csv", "horizon": 4},
    "adding": {"data": "adding:20"},
    "copying": {"data": "copying:10"},
    "custom-cell": IMAGE | {"cell": "examples.own_cell:LeakyGated"},
    **{f"cell-{cell}": IMAGE | {"cell": cell} for cell in CELLS},
    "keras-cell": IMAGE | {"cell": KERAS_CELL},
    "keras-image": IMAGE | {"engine": "keras"},
    "keras-tag": TAG | {"engine": "keras", "cell": "lem"},
    "keras-lm": LANGUAGE | {"engine": "keras"},
    "cells-image": IMAGE | {"engine": "cells"},
    "cells-tag": TAG | {"engine": "cells"},
}


def run_training(options, directory):
    """Return the digest of the final weights and the validation scores of one run."""
    options = COMMON_OPTIONS | options
    if (directory / options["data"]).exists():
        options["data"] = str(directory / options["data"])
    result = seqmnist.train(runs_dir=directory / "runs", **options)
    tensors = safetensors.numpy.load_file(Path(result["run"]) / "last.safetensors")
    digest = hashlib.sha256()
    for name in sorted(tensors):
        if name.startswith(("layer", "embedding/", "dense/", "readout/")):
            digest.update(tensors[name].tobytes())
    scores = {name: value for name, value in result["val"].items() if isinstance(value, float)}
    return {"weights": digest.hexdigest(), **scores}


def main(command, path, *names):
    recorded = RUNS if command == "record" else json.loads(Path(path).read_text())
    with tempfile.TemporaryDirectory() as directory:
        make_data.main(Path(directory))
        results = {name: run_training(RUNS[name], Path(directory)) for name in names or recorded}
    if command == "record":
        Path(path).write_text(json.dumps(results, indent=1))
        return
    differences = [
        f"{name}: {key} is {actual.get(key)}, expected {expected}"
        for name, actual in results.items()
        for key, expected in recorded[name].items()
        if actual.get(key) != expected
    ]
    print("\n".join(differences) or f"{len(results)} runs are bit-identical")
    sys.exit(bool(differences))


if __name__ == "__main__":
    main(*sys.argv[1:])
