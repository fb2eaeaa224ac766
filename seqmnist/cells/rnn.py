"""The Elman RNN."""

from dataclasses import dataclass
from typing import Any

from seqmnist.cells import Cell, Initializer, Value, Weights, orthogonal, zeros
from seqmnist.compiler.ops import concat, tanh


@dataclass
class RNN(Cell):
    """Elman (1990). It has no gates, so its gradients vanish or explode over many steps."""

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        return {"kernel": orthogonal(I, H), "bias": zeros(H)}

    def step(self, w: Weights, x: Value, h: Value) -> Value:
        return tanh(concat(x, h) @ w.kernel + w.bias)

    def defaults(self, T: int) -> dict[str, Any]:
        """Use a small `init_scale`, because large input weights saturate tanh."""
        return {"lr": 2e-3 if T < 200 else 3e-4, "init_scale": 0.3}
