"""The independently recurrent network: its recurrent matrix is diagonal."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seqmnist.cells import Cell, Initializer, Value, Weights, constant, drawn, frozen, zeros
from seqmnist.compiler.ops import clip, relu


@dataclass
class IndRNN(Cell):
    """Li et al. (2018), arXiv:1803.04831. Units interact only across layers, so it is stacked."""

    growth: float = 2.0  # upper bound on abs(feedback) ** T, the recurrent gain over a sequence

    def __post_init__(self) -> None:
        if self.growth <= 0:
            raise ValueError(f"growth must be greater than 0, got {self.growth}")

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        time_constants = np.geomspace(1, T, H)  # in steps
        stds = 1 / np.sqrt(I * time_constants)  # equalizes the variances of the states
        return {
            "kernel": drawn(lambda rng: rng.normal(0, stds, (I, H)), I, H),
            "bias": zeros(H),
            "feedback": constant(np.exp(-1 / time_constants)),
            "limit": frozen(constant(self.growth ** (1 / T), 1)),
        }

    def step(self, w: Weights, x: Value, h: Value) -> Value:
        drive = x @ w.kernel + w.bias
        return relu(drive + w.feedback * h)

    def constraints(self, w: Weights) -> dict[str, Value]:
        return {"feedback": clip(w.feedback, -w.limit, w.limit)}

    def defaults(self, T: int) -> dict[str, Any]:
        return {"layers": 4, "residual": True, "norm": True, "lr": 3e-3, "recurrent_lr": 0.1 / T}
