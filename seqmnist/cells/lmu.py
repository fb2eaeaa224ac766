"""The Legendre memory unit: a fixed linear state-space memory, read by an Elman RNN."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seqmnist.cells import Cell, Initializer, Value, Weights, constant, drawn, frozen, glorot, zeros
from seqmnist.compiler.ops import concat, tanh


@dataclass
class LMU(Cell):
    """Voelker, Kajić and Eliasmith (2019).

    Each step projects the input to a scalar. The memory represents the last `theta` scalars as
    Legendre polynomial coefficients. Its transition matrix is derived, and is not trained.
    """

    order: int = 0  # number of Legendre coefficients; 0 selects H
    theta: float = 0.0  # window length in steps; 0 selects T
    feedback: bool = True  # project h and the memory into the scalar too, unless `memory_only`
    memory_only: bool = False  # output the memory; the layer then has no trainable weights
    rescale: bool = False  # scale each coefficient to unit variance under white noise
    bias: bool = False  # add a bias to the preactivation of h

    def __post_init__(self) -> None:
        if self.order < 0:
            raise ValueError(f"order must be at least 0, got {self.order}")
        if not 0 <= self.theta <= 1e6:
            raise ValueError(f"theta must be from 0 to 1,000,000, got {self.theta}")
        if self.memory_only:
            self.step = self.step_memory_only  # type: ignore[assignment]

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        order = self.order or H
        theta = self.theta or T
        transition = frozen(
            drawn(lambda _: build_legendre_transition(order, theta, self.rescale), 1 + order, order)
        )
        encoder = constant(I**-0.5, I, 1)
        if self.memory_only:
            return {"encoder": frozen(encoder), "memory": transition}
        weights = {"encoder": encoder}
        if self.feedback:
            weights["feedback"] = zeros(H + order, 1)
        weights["memory"] = transition
        weights["kernel"] = glorot(I + H + order, H)
        if self.bias:
            weights["bias"] = zeros(H)
        return weights

    def state_widths(self, I: int, H: int) -> dict[str, int]:
        return {"memory": self.order or H}

    def step(self, w: Weights, x: Value, h: Value, memory: Value) -> tuple[Value, Value]:
        written = x @ w.encoder
        if self.feedback:
            written = written + concat(h, memory) @ w.feedback
        memory = concat(written, memory) @ w.memory
        _projection = concat(x, h, memory) @ w.kernel
        h = tanh(_projection + w.bias if self.bias else _projection)
        return h, memory

    def step_memory_only(self, w: Weights, x: Value, memory: Value) -> Value:
        return concat(x @ w.encoder, memory) @ w.memory

    def defaults(self, T: int) -> dict[str, Any]:
        return {"lr": 2e-3}


def build_legendre_transition(order: int, theta: float, rescale: bool) -> np.ndarray:
    """Return the [1 + order, order] matrix that maps `concat(u, memory)` to the next memory.

    It discretizes theta * dm/dt = A m + B u with a zero-order hold over one step. With `rescale`,
    each coefficient is scaled to unit variance under unit-variance white noise.
    """
    from scipy.linalg import expm

    i, j = np.ogrid[:order, :order]
    system = np.zeros((1 + order, 1 + order))  # row 0 is du/dt, which is 0 within a step
    system[1:, :1] = (2 * i + 1) * (-1.0) ** i  # B
    system[1:, 1:] = (2 * i + 1) * np.where(i < j, -1.0, (-1.0) ** (i - j + 1))  # A
    transition = expm(system / theta)[1:].T
    if not rescale:
        return transition
    impulse_response = transition[0]
    variance = np.zeros(order)
    for _ in range(int(theta) + 1):
        variance += impulse_response**2
        impulse_response = impulse_response @ transition[1:]
    std = np.sqrt(variance)
    return transition * np.append(1, std)[:, None] / std
