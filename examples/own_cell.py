"""A custom cell, for `--cell examples.own_cell:LeakyGated`."""

from dataclasses import dataclass

from seqmnist.cells import Cell, chrono, concat, orthogonal, sigmoid, tanh, zeros


@dataclass
class LeakyGated(Cell):
    """The minimal gated unit of Zhou, Wu, Zhang and Zhou (2016), with a limit on its gate."""

    leak: float = 1.0

    def weights(self, I, H, T):
        return {
            "gate": orthogonal(I, H),
            "gate_bias": chrono(H, T, signs=[-1]),
            "new": orthogonal(I, H),
            "new_bias": zeros(H),
        }

    def step(self, w, x, h):
        f = self.leak * sigmoid(concat(x, h) @ w.gate + w.gate_bias)
        new = tanh(concat(x, f * h) @ w.new + w.new_bias)
        return (1 - f) * h + f * new
