"""The gated recurrent unit."""

from dataclasses import dataclass

from seqmnist.cells import Cell, Initializer, Value, Weights, chrono, orthogonal, zeros
from seqmnist.compiler.ops import concat, sigmoid, split, tanh


@dataclass
class GRU(Cell):
    """Cho et al. (2014).

    The paper applies the reset gate to h. As in Keras and PyTorch, it is applied here after the
    recurrent matmul.
    """

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        return {
            "gates": orthogonal(I, H, gates=2),
            "gates_bias": chrono(H, T, signs=(1, 0)),
            "from_input": orthogonal(I, H, state=False),
            "from_input_bias": zeros(H),
            "from_state": orthogonal(0, H),
            "from_state_bias": zeros(H),
        }

    def step(self, w: Weights, x: Value, h: Value) -> Value:
        update_gate, reset_gate = map(sigmoid, split(concat(x, h) @ w.gates + w.gates_bias, 2))
        recalled = h @ w.from_state + w.from_state_bias
        candidate = tanh(x @ w.from_input + w.from_input_bias + reset_gate * recalled)
        return candidate + update_gate * (h - candidate)
