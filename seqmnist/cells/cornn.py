"""The coupled oscillatory RNN: a network of coupled, damped, driven oscillators."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seqmnist.cells import Cell, Initializer, Value, Weights, constant, frozen, orthogonal, zeros
from seqmnist.compiler.ops import concat, tanh


@dataclass
class CoRNN(Cell):
    """Rusch and Mishra (2021), arXiv:2010.00951. The output h is the oscillators' position.

    The paper uses one stiffness for all units, and the default `gamma` and `epsilon` are those of
    its sequential MNIST. A `spread` above 1 gives the units different natural frequencies.
    """

    dt: float = 0.0  # integration time step; 0 selects min(40 / T, 0.25)
    gamma: float = 2.7  # maximum stiffness
    spread: float = 1.0  # ratio of the maximum stiffness to the minimum
    epsilon: float = 4.7  # damping

    def __post_init__(self) -> None:
        minimums = {"dt": 0, "gamma": 0, "epsilon": 0, "spread": 1}
        for name, minimum in minimums.items():
            if (value := getattr(self, name)) < minimum:
                raise ValueError(f"{name} must be at least {minimum}, got {value}")

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        return {
            "kernel": orthogonal(I, H),
            "from_velocity": zeros(H, H),
            "bias": zeros(H),
            "dt": frozen(constant(self.dt or min(40 / T, 0.25), 1)),
            "gamma": frozen(constant(self.gamma / np.geomspace(1, self.spread, H))),
        }

    def step(self, w: Weights, x: Value, h: Value, velocity: Value) -> tuple[Value, Value]:
        force = tanh(concat(x, h) @ w.kernel + velocity @ w.from_velocity + w.bias)
        velocity = velocity + w.dt * (force - w.gamma * h - self.epsilon * velocity)
        h = h + w.dt * velocity
        return h, velocity

    def defaults(self, T: int) -> dict[str, Any]:
        return {"lr": 1e-2}
