"""Gated DeltaNet: the delta rule, after an input-dependent decay of each head's state."""

from dataclasses import dataclass

from seqmnist.cells import Initializer, Value, Weights, constant, outer, zeros
from seqmnist.cells.block import invert_softplus, make_bias, make_decay_rates, make_kernel
from seqmnist.cells.deltanet import DeltaNet
from seqmnist.compiler.ops import exp, rms_norm, silu, softplus


@dataclass
class GatedDeltaNet(DeltaNet):
    """Yang, Kautz and Hatamizadeh (2025), arXiv:2412.06464. Keys are as wide as values."""

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        width = self.heads * self.get_head_size(H)
        return super().weights(I, H, T) | {
            "dt_kernel": make_kernel(I, self.heads),
            "dt_bias": constant(invert_softplus(make_decay_rates(self.heads, 2 * T))),
            "log_rate": zeros(self.heads),
            "gate_kernel": make_kernel(I, width),
            "gate_bias": make_bias(I, width),
        }

    def step(self, w: Weights, x: Value, S: Value, history: Value) -> tuple[Value, ...]:
        q, k, v, beta, history = self.project_input(w, x, history)
        decay = exp(-exp(w.log_rate) * softplus(x @ w.dt_kernel + w.dt_bias))
        S = decay * S
        S = S + outer(k, beta * (v - k @ S))
        output_gate = silu(x @ w.gate_kernel + w.gate_bias)
        h = (rms_norm(q @ S).flatten() * w.gain * output_gate) @ w.readout
        return h, S, history
