"""Long short-term memory."""

from dataclasses import dataclass

from seqmnist.cells import Cell, Initializer, Value, Weights, chrono, orthogonal
from seqmnist.compiler.ops import concat, sigmoid, split, tanh


@dataclass
class LSTM(Cell):
    """Hochreiter and Schmidhuber (1997), with the forget gate of Gers et al. (2000)."""

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        return {"kernel": orthogonal(I, H, gates=4), "bias": chrono(H, T, signs=(-1, 1, 0, 0))}

    def step(self, w: Weights, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        _i, _f, _g, _o = split(concat(x, h) @ w.kernel + w.bias, 4)
        input_gate = sigmoid(_i)
        forget_gate = sigmoid(_f)
        output_gate = sigmoid(_o)
        candidate = tanh(_g)
        c = forget_gate * c + input_gate * candidate
        h = output_gate * tanh(c)
        return h, c
