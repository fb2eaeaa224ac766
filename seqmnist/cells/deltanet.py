"""DeltaNet: a matrix state that maps keys to values, updated by the delta rule."""

from dataclasses import dataclass

import numpy as np

from seqmnist.cells import Initializer, Value, Weights, constant, ones, outer
from seqmnist.cells.block import CONV_TAPS, BlockCell, make_bias, make_kernel
from seqmnist.compiler.ops import causal_conv, l2_normalize, rms_norm, sigmoid, silu, split


@dataclass
class DeltaNet(BlockCell):
    """Schlag et al. (2021), arXiv:2102.11174, in the block of Yang et al. (2024), arXiv:2406.06484.

    `negative_eigenvalues` doubles the range of beta, so that a step can reflect the state
    (Grazzi et al., 2025, arXiv:2411.12537).
    """

    negative_eigenvalues: bool = False

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        width = self.heads * self.get_head_size(H)
        return {
            "kernel": make_kernel(I, 3 * width),
            "bias": make_bias(I, 3 * width),
            "filter": make_kernel(CONV_TAPS, 3 * width),
            "beta_kernel": make_kernel(I, self.heads),
            "beta_bias": constant(-np.log(np.geomspace(1, max(T / 8, 1), self.heads))),
            "gain": ones(width),
            "readout": make_kernel(width, H),
        }

    def state_widths(self, I: int, H: int) -> dict[str, int | tuple[int, ...]]:
        K = self.get_head_size(H)
        return {"S": (self.heads, K, K), "history": (CONV_TAPS - 1) * 3 * self.heads * K}

    def project_input(self, w: Weights, x: Value, history: Value) -> tuple[Value, ...]:
        """Return q, k and v [heads, K], beta [heads], and the convolution's next `history`."""
        mixed, history = causal_conv(x @ w.kernel + w.bias, history, w.filter)
        K = mixed.width // (3 * self.heads)
        q, k, v = (part.reshape(self.heads, K) for part in split(silu(mixed), 3))
        beta = sigmoid(x @ w.beta_kernel + w.beta_bias)
        if self.negative_eigenvalues:
            beta = 2 * beta
        return l2_normalize(q) * K**-0.5, l2_normalize(k), v, beta, history

    def step(self, w: Weights, x: Value, S: Value, history: Value) -> tuple[Value, ...]:
        q, k, v, beta, history = self.project_input(w, x, history)
        S = S + outer(k, beta * (v - k @ S))
        h = (rms_norm(q @ S).flatten() * w.gain) @ w.readout
        return h, S, history
