"""The matrix LSTM of xLSTM: a matrix state with an exponential input gate."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seqmnist.cells import Initializer, Value, Weights, constant, ones, outer, zeros
from seqmnist.cells.block import (
    CONV_TAPS,
    BlockCell,
    invert_softplus,
    make_bias,
    make_decay_rates,
    make_kernel,
)
from seqmnist.compiler.ops import (
    causal_conv,
    concat,
    exp,
    layer_norm,
    log_sigmoid,
    maximum,
    row_sum,
    silu,
    split,
    stop_gradient,
)


@dataclass
class MLSTM(BlockCell):
    """Beck et al. (2024), arXiv:2405.04517, with a projection factor of 1.

    The stabilizer state m prevents overflow: S and the normalizer n are stored divided by exp(m),
    which does not change h.
    """

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        width = self.heads * self.get_head_size(H)
        forget_biases = -invert_softplus(make_decay_rates(self.heads, 2 * T))
        return {
            "kernel": make_kernel(I, 2 * width),
            "bias": make_bias(I, 2 * width),
            "filter": make_kernel(CONV_TAPS, width),
            "filter_bias": zeros(width),
            "query_key": make_kernel(width, 2 * width),
            "value": make_kernel(width, width),
            "gates": zeros(3 * width, 2 * self.heads),
            "gates_bias": constant(np.append(np.zeros(self.heads), forget_biases)),
            "gain": ones(width),
            "skip": ones(width),
            "readout": make_kernel(width, H),
        }

    def state_widths(self, I: int, H: int) -> dict[str, int | tuple[int, ...]]:
        K = self.get_head_size(H)
        return {
            "S": (self.heads, K, K),
            "n": (self.heads, K),
            "m": self.heads,
            "history": (CONV_TAPS - 1) * self.heads * K,
        }

    def step(
        self, w: Weights, x: Value, S: Value, n: Value, m: Value, history: Value
    ) -> tuple[Value, ...]:
        heads, K, _ = S.dims
        _u, _gate = split(x @ w.kernel + w.bias, 2)
        _mixed, history = causal_conv(_u, history, w.filter)
        _mixed = silu(_mixed + w.filter_bias)
        _qkv = concat(_mixed @ w.query_key, _u @ w.value)
        q, k, v = (part.reshape(heads, K) for part in split(_qkv, 3))
        _i, _f = split(_qkv @ w.gates + w.gates_bias, 2)
        _log_forget = log_sigmoid(_f) + m
        m = stop_gradient(maximum(_log_forget, _i))
        input_gate = exp(_i - m)
        forget_gate = exp(_log_forget - m)
        _gated_key = (input_gate * K**-0.5) * k
        S = forget_gate * S + outer(_gated_key, v)
        n = forget_gate * n + _gated_key
        _y = (q @ S) * (1 / maximum(abs(row_sum(q * n).flatten()), exp(-m)))
        h = ((layer_norm(_y).flatten() * w.gain + w.skip * _mixed) * silu(_gate)) @ w.readout
        return h, S, n, m, history

    def defaults(self, T: int) -> dict[str, Any]:
        defaults = super().defaults(T)
        defaults["lr"] = defaults["tasks"]["image"]["lr"] = 1.5e-3  # higher rates learn more slowly
        return defaults
