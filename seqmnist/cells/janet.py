"""JANET, "just another network": an LSTM with only a forget gate."""

from dataclasses import dataclass

from seqmnist.cells import Cell, Initializer, Value, Weights, chrono, orthogonal
from seqmnist.compiler.ops import concat, sigmoid, split, tanh


@dataclass
class JANET(Cell):
    """Van der Westhuizen and Lasenby (2018), arXiv:1804.04849."""

    beta: float = 1.0  # shift of the input gate; above 0 it exceeds 1 - forget_gate

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        return {"kernel": orthogonal(I, H, gates=2), "bias": chrono(H, T, signs=(1, 0))}

    def step(self, w: Weights, x: Value, h: Value) -> Value:
        _f, _g = split(concat(x, h) @ w.kernel + w.bias, 2)
        forget_gate = sigmoid(_f)
        input_gate = sigmoid(self.beta - _f)
        candidate = tanh(_g)
        return forget_gate * h + input_gate * candidate
