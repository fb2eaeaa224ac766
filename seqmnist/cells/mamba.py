"""Mamba: a diagonal state space model whose time step and projections depend on the input."""

import math
from dataclasses import dataclass

import numpy as np

from seqmnist.cells import Initializer, Value, Weights, constant, outer, zeros
from seqmnist.cells.block import (
    CONV_TAPS,
    StateSpaceCell,
    invert_softplus,
    make_bias,
    make_decay_rates,
    make_kernel,
)
from seqmnist.compiler.ops import causal_conv, exp, silu, softplus, split


@dataclass
class Mamba(StateSpaceCell):
    """Gu and Dao (2023), arXiv:2312.00752. Each head has its own B and C; the paper has one head.

    `negative_eigenvalues` maps the decay from (0, 1) to (-1, 1), so that a step can negate the
    state (Grazzi et al., 2025, arXiv:2411.12537).
    """

    heads: int = 1
    negative_eigenvalues: bool = False

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        head_size = self.get_head_size(2 * H)
        width = self.heads * head_size
        dt_rank = math.ceil(H / 16)
        rates = np.tile(np.arange(1, self.state_size + 1).repeat(head_size), self.heads)
        return {
            "kernel": make_kernel(I, 2 * width),
            "bias": make_bias(I, 2 * width),
            "filter": make_kernel(CONV_TAPS, width),
            "filter_bias": zeros(width),
            "selection": make_kernel(width, 2 * self.heads * self.state_size, gain=2.0),
            "dt_down": make_kernel(width, dt_rank),
            "dt_up": make_kernel(dt_rank, width, gain=0.3),
            "dt_bias": constant(invert_softplus(make_decay_rates(width, 2 * T, T / 8))),
            "log_rate": constant(np.log(rates)),
            "skip": zeros(width),
            "readout": make_kernel(width, H),
        }

    def state_widths(self, I: int, H: int) -> dict[str, int | tuple[int, ...]]:
        P = self.get_head_size(2 * H)
        return {"S": (self.heads, self.state_size, P), "history": (CONV_TAPS - 1) * self.heads * P}

    def step(self, w: Weights, x: Value, S: Value, history: Value) -> tuple[Value, ...]:
        heads, N, P = S.dims
        _u, _gate = split(x @ w.kernel + w.bias, 2)
        _u, history = causal_conv(_u, history, w.filter)
        u = silu(_u + w.filter_bias)
        B, C = (part.reshape(heads, N) for part in split(u @ w.selection, 2))
        dt = softplus((u @ w.dt_down) @ w.dt_up + w.dt_bias)
        _decay = exp(dt.reshape(heads, 1, P) * (-exp(w.log_rate)).reshape(heads, N, P))
        if self.negative_eigenvalues:
            _decay = 2 * _decay - 1
        S = _decay * S + outer(B, (dt * u).reshape(heads, P))
        h = (((C @ S).flatten() + w.skip * u) * silu(_gate)) @ w.readout
        return h, S, history
