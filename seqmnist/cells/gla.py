"""Gated linear attention: a matrix state whose rows decay at input-dependent rates."""

from dataclasses import dataclass

from seqmnist.cells import Initializer, Value, Weights, constant, ones, outer
from seqmnist.cells.block import (
    CONV_TAPS,
    BlockCell,
    invert_softplus,
    make_bias,
    make_decay_rates,
    make_kernel,
)
from seqmnist.compiler.ops import causal_conv, exp, log_sigmoid, rms_norm, silu, split

GATE_RANK = 16
GATE_TEMPERATURE = 16


@dataclass
class GLA(BlockCell):
    """Yang et al. (2024), arXiv:2312.06635. Keys are half as wide as values.

    The block has the short convolution that is an option in the authors' code.
    """

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        key_width = self.heads * self.get_head_size(H / 2)
        value_width = self.heads * self.get_head_size(H)
        rates = make_decay_rates(key_width, 2 * T).reshape(-1, self.heads).T.ravel()
        return {
            "kernel": make_kernel(I, 2 * key_width + 2 * value_width),
            "bias": make_bias(I, 2 * key_width + 2 * value_width),
            "filter": make_kernel(CONV_TAPS, 2 * key_width + value_width),
            "decay_down": make_kernel(I, GATE_RANK),
            "decay_up": make_kernel(GATE_RANK, key_width, gain=0.3),
            "decay_bias": constant(-invert_softplus(GATE_TEMPERATURE * rates)),
            "gain": ones(value_width),
            "readout": make_kernel(value_width, H),
        }

    def state_widths(self, I: int, H: int) -> dict[str, int | tuple[int, ...]]:
        K = self.get_head_size(H / 2)
        V = self.get_head_size(H)
        return {"S": (self.heads, K, V), "history": (CONV_TAPS - 1) * self.heads * (2 * K + V)}

    def step(self, w: Weights, x: Value, S: Value, history: Value) -> tuple[Value, ...]:
        heads, K, V = S.dims
        _mixed, _gate = split(x @ w.kernel + w.bias, [heads * (2 * K + V), heads * V])
        _mixed, history = causal_conv(_mixed, history, w.filter)
        q, k, v = split(silu(_mixed), [heads * K, heads * K, heads * V])
        _logits = (x @ w.decay_down) @ w.decay_up + w.decay_bias
        decay = exp(log_sigmoid(_logits) * (1 / GATE_TEMPERATURE))
        S = decay.reshape(heads, K) * S + outer(k.reshape(heads, K), v.reshape(heads, V))
        _y = rms_norm((q * K**-0.5).reshape(heads, K) @ S).flatten()
        h = (_y * w.gain * silu(_gate)) @ w.readout
        return h, S, history
