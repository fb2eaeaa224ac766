"""Mamba-2: a selective state space model with one decay for each head."""

from dataclasses import dataclass

from seqmnist.cells import Initializer, Value, Weights, constant, ones, outer, zeros
from seqmnist.cells.block import (
    CONV_TAPS,
    StateSpaceCell,
    invert_softplus,
    make_bias,
    make_decay_rates,
    make_kernel,
)
from seqmnist.compiler.ops import causal_conv, exp, rms_norm, silu, softplus, split


@dataclass
class Mamba2(StateSpaceCell):
    """Dao and Gu (2024), arXiv:2405.21060. The heads share B and C."""

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        width = self.heads * self.get_head_size(2 * H)
        conv_width = width + 2 * self.state_size
        return {
            "kernel": make_kernel(I, conv_width + width),
            "bias": make_bias(I, conv_width + width),
            "filter": make_kernel(CONV_TAPS, conv_width),
            "filter_bias": zeros(conv_width),
            "dt_kernel": make_kernel(I, self.heads, gain=0.3),
            "dt_bias": constant(invert_softplus(make_decay_rates(self.heads, 2 * T))),
            "log_rate": zeros(self.heads),
            "skip": zeros(self.heads),
            "gain": ones(width),
            "readout": make_kernel(width, H),
        }

    def state_widths(self, I: int, H: int) -> dict[str, int | tuple[int, ...]]:
        P = self.get_head_size(2 * H)
        conv_width = self.heads * P + 2 * self.state_size
        return {"S": (self.heads, self.state_size, P), "history": (CONV_TAPS - 1) * conv_width}

    def step(self, w: Weights, x: Value, S: Value, history: Value) -> tuple[Value, ...]:
        heads, N, P = S.dims
        _mixed, _gate = split(x @ w.kernel + w.bias, [heads * P + 2 * N, heads * P])
        _mixed, history = causal_conv(_mixed, history, w.filter)
        _u, B, C = split(silu(_mixed + w.filter_bias), [heads * P, N, N])
        u = _u.reshape(heads, P)
        dt = softplus(x @ w.dt_kernel + w.dt_bias)
        decay = exp(-exp(w.log_rate) * dt)
        S = decay * S + outer(B.reshape(1, N), dt * u)
        _y = (C.reshape(1, N) @ S + w.skip * u).flatten()
        h = (rms_norm(_y * silu(_gate)) * w.gain) @ w.readout
        return h, S, history
