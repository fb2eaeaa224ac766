"""The LSTM with uniform gate initialization (U) and a refine gate (R)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seqmnist.cells import Cell, Initializer, Value, Weights, drawn, orthogonal
from seqmnist.compiler.ops import concat, sigmoid, split, tanh


@dataclass
class URLSTM(Cell):
    """Gu et al. (2020), arXiv:1910.09890.

    Long-range memory needs a forget gate near 1, where the sigmoid saturates. The refine gate maps
    the forget gate f into [f², 1 - (1 - f)²], so neither sigmoid has to saturate.
    """

    stretch: float = 1.0  # multiplies the paper's initial time constants; 0 selects T / 10

    def __post_init__(self) -> None:
        if self.stretch < 0:
            raise ValueError(f"stretch must be at least 0, got {self.stretch}")

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        def sample_biases(rng: np.random.Generator) -> np.ndarray:
            margin = 1 / max(H, 2)
            gates = rng.uniform(margin, 1 - margin, H)
            odds = gates / (1 - gates) * (self.stretch or max(T / 10, 1))
            return np.outer((1, -1, 0, 0), np.log(odds))

        return {"kernel": orthogonal(I, H, gates=4), "bias": drawn(sample_biases, 4 * H)}

    def step(self, w: Weights, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        _f, _r, _g, _o = split(concat(x, h) @ w.kernel + w.bias, 4)
        forget_gate = sigmoid(_f)
        refine_gate = sigmoid(_r)
        output_gate = sigmoid(_o)
        refined_gate = forget_gate + forget_gate * (1 - forget_gate) * (2 * refine_gate - 1)
        candidate = tanh(_g)
        c = candidate + refined_gate * (c - candidate)
        h = output_gate * tanh(c)
        return h, c

    def defaults(self, T: int) -> dict[str, Any]:
        return {"lr": 2e-2} if T >= 200 else {}
