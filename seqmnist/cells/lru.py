"""The linear recurrent unit: a diagonal, complex-valued linear recurrence."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqmnist.cells import Cell, Initializer, Value, Weights, constant, drawn, glorot, normal, zeros
from seqmnist.compiler.ops import concat, cos, exp, gelu, sigmoid, sin, split


@dataclass
class LRU(Cell):
    """Orvieto et al. (2023), arXiv:2303.06349.

    The state is H complex numbers, and each step multiplies them by exp(-decay + i * angle). The
    output is a gated linear unit of gelu(Re(C state) + D x). D is diagonal if I equals H.
    """

    # The maximum initial eigenvalue phase, in radians per step; 0 selects 2π * min(1, 40 / T).
    max_angle: float = 0.0
    log_spaced: bool = False  # space the time constants geometrically instead of over a ring
    fused_readout: bool = False  # the gated linear unit reads the input and the state directly

    def __post_init__(self) -> None:
        if self.max_angle < 0:
            raise ValueError(f"max_angle must be at least 0, got {self.max_angle}")

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        max_angle = self.max_angle or 2 * math.pi * min(1, 40 / T)
        decays = self._compute_initial_decays(H, T)
        weights = {
            "log_decay": constant(np.log(decays)),
            "log_angle": drawn(lambda rng: np.log(max_angle * (1 - rng.random(H))), H),
            "log_gain": constant(np.log(1 - np.exp(-2 * decays)) / 2),  # unit state variance
            "kernel": normal((2 * I) ** -0.5, I, 2 * H),
            "readout": glorot(I + 2 * H if self.fused_readout else H, 2 * H),
            "bias": zeros(2 * H),
        }
        if not self.fused_readout:
            weights["output_kernel"] = normal(H**-0.5, 2 * H, H)
            weights["skip"] = normal(1.0, H) if I == H else normal(I**-0.5, I, H)
        return weights

    def _compute_initial_decays(self, H: int, T: int) -> np.ndarray:
        """Return decays [H] with time constants from sqrt(T) to T steps.

        Evenly spaced squared radii are the quantiles of the paper's uniform distribution on a ring.
        """
        if self.log_spaced:
            return 1 / np.geomspace(math.sqrt(T), T, H)
        squared_radii = np.linspace(math.exp(-2 / math.sqrt(T)), math.exp(-2 / T), H)
        return -np.log(squared_radii) / 2

    def step(self, w: Weights, x: Value, real: Value, imaginary: Value) -> tuple[Value, ...]:
        radius = exp(-exp(w.log_decay))
        angle = exp(w.log_angle)
        gain = exp(w.log_gain)
        _eigenvalue_real = radius * cos(angle)
        _eigenvalue_imaginary = radius * sin(angle)
        _real, _imaginary = split(x @ w.kernel, 2)
        _next_real = _eigenvalue_real * real - _eigenvalue_imaginary * imaginary + gain * _real
        imaginary = _eigenvalue_imaginary * real + _eigenvalue_real * imaginary + gain * _imaginary
        real = _next_real
        if self.fused_readout:
            _features = concat(x, real, imaginary)
        else:
            _skip = x * w.skip if x.width == real.width else x @ w.skip
            _features = gelu(concat(real, imaginary) @ w.output_kernel + _skip)
        _value, _gate = split(_features @ w.readout + w.bias, 2)
        output_gate = sigmoid(_gate)
        h = output_gate * _value
        return h, real, imaginary

    def defaults(self, T: int) -> dict[str, Any]:
        return {"layers": 3, "residual": True, "norm": True, "lr": 5e-3, "recurrent_lr": 2e-3}
