"""The public result of `model.probe`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.probe.data import ProbeData, to_json_floats
from seqmnist.probe.output import save_probes, serialize_probes


class Probe(ProbeData):
    """`ProbeData` with indexing, as in `probe["layer1/h"]`, file output and notebook display."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def __repr__(self) -> str:
        return f"<Probe of {self.example.source}: {', '.join(self.signals):.500}>"

    def _repr_png_(self) -> bytes:
        return serialize_probes([self], "png")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page (.html), a figure (.png, .svg, .pdf) or the arrays (.npz) to `path`."""
        save_probes([self], Path(path))

    def to_json(self) -> dict[str, Any]:
        """Return the object that `seqmnist probe --json` prints."""
        prediction: dict[str, Any]
        if self.is_classification:
            prediction = {
                "label": self.labels[self.predicted_index],
                "probability": float(self.prediction[self.predicted_index]),
            }
        else:
            prediction = {"values": to_json_floats(self.prediction)}
        return {
            "checkpoint": str(self.model.path),
            "input": self.example.source,
            "step": self.step,
            **prediction,
            "gradient": to_json_floats(self.gradient),
            "sensitivity": to_json_floats(self.step_sensitivity),
            "signals": {name: list(values.shape) for name, values in self.signals.items()},
        }
