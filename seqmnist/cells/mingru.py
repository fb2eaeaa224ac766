"""The minimal GRU, whose gate and candidate read only the input."""

from dataclasses import dataclass
from typing import Any

from seqmnist.cells import Cell, Initializer, Value, Weights, chrono, orthogonal
from seqmnist.compiler.ops import maximum, sigmoid, split


@dataclass
class MinGRU(Cell):
    """Feng et al. (2024), arXiv:2410.01201.

    Units of one layer do not interact, so the cell is meant to be stacked. The candidate is
    positive, as in the authors' code, which needs that to run the scan in log space.
    """

    linear_candidate: bool = False  # apply no activation to the candidate

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        return {
            "kernel": orthogonal(I, H, gates=2, state=False),
            "bias": chrono(H, T, signs=(-1, 0)),
        }

    def step(self, w: Weights, x: Value, h: Value) -> Value:
        _z, candidate = split(x @ w.kernel + w.bias, 2)
        if not self.linear_candidate:
            candidate = maximum(candidate + 0.5, sigmoid(candidate))  # the two are equal at 0
        update_gate = sigmoid(_z)
        return h + update_gate * (candidate - h)

    def defaults(self, T: int) -> dict[str, Any]:
        return {"layers": 4, "residual": True, "norm": True}
