"""The scalar LSTM of xLSTM, whose input gate is an exponential."""

from dataclasses import dataclass

from seqmnist.cells import Cell, Initializer, Value, Weights, chrono, orthogonal
from seqmnist.compiler.ir import Operand
from seqmnist.compiler.ops import (
    concat,
    exp,
    log_sigmoid,
    maximum,
    sigmoid,
    split,
    stop_gradient,
    tanh,
)


@dataclass
class SLSTM(Cell):
    """Beck et al. (2024), arXiv:2405.04517, with one head and a sigmoid for the forget gate.

    c / n is a weighted mean of all previous candidates. The stabilizer state m prevents overflow:
    c and n are stored divided by exp(m), which does not change h.
    """

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        return {"kernel": orthogonal(I, H, gates=4), "bias": chrono(H, T, signs=(0, 1, 0, 0))}

    def first_states(self, w: Weights) -> dict[str, Operand]:
        return {"m": -50.0}  # below any input gate, so that n is 1 after the first step

    def step(
        self, w: Weights, x: Value, h: Value, c: Value, n: Value, m: Value
    ) -> tuple[Value, ...]:
        _i, _f, _g, _o = split(concat(x, h) @ w.kernel + w.bias, 4)
        _log_forget = log_sigmoid(_f) + m
        m = stop_gradient(maximum(_log_forget, _i))
        input_gate = exp(_i - m)
        forget_gate = exp(_log_forget - m)
        output_gate = sigmoid(_o)
        candidate = tanh(_g)
        c = forget_gate * c + input_gate * candidate
        n = forget_gate * n + input_gate
        h = output_gate * c / n
        return h, c, n, m
