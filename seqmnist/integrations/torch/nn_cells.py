"""The equations of `torch.nn.LSTM` and `torch.nn.GRU`, with their weights' names and layouts.

`torch.nn.RNNBase` initializes the weights, so only the initializers' shapes are used. The kernel
reads slices and transposes of a weight in place.
"""

from dataclasses import dataclass

from seqmnist.cells import Cell, Initializer, Value, Weights, zeros
from seqmnist.compiler.ops import sigmoid, split, tanh


def _declare_weights(I: int, H: int, gate_width: int, bias: bool) -> dict[str, Initializer]:
    matrices = {"weight_ih": zeros(gate_width, I), "weight_hh": zeros(gate_width, H)}
    return matrices | ({"bias_ih": zeros(gate_width), "bias_hh": zeros(gate_width)} if bias else {})


@dataclass
class TorchLSTM(Cell):
    bias: bool
    proj_size: int

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        projection = {"weight_hr": zeros(self.proj_size, H)} if self.proj_size else {}
        return _declare_weights(I, self.proj_size or H, 4 * H, self.bias) | projection

    def state_widths(self, I: int, H: int) -> dict[str, int]:
        return {"h": self.proj_size or H}

    def step(self, w: Weights, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        gates = x @ w.weight_ih.T + h @ w.weight_hh.T
        i, f, g, o = split(gates + (w.bias_ih + w.bias_hh) if self.bias else gates, 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)
        return h @ w.weight_hr.T if self.proj_size else h, c


@dataclass
class TorchGRU(Cell):
    bias: bool

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        return _declare_weights(I, H, 3 * H, self.bias)

    def step(self, w: Weights, x: Value, h: Value) -> Value:
        gate_rows = slice(0, 2 * h.width)
        candidate_rows = slice(2 * h.width, None)
        gates = x @ w.weight_ih[gate_rows, :].T + h @ w.weight_hh[gate_rows, :].T
        from_input = x @ w.weight_ih[candidate_rows, :].T
        from_state = h @ w.weight_hh[candidate_rows, :].T
        if self.bias:
            gates += w.bias_ih[gate_rows] + w.bias_hh[gate_rows]
            from_input += w.bias_ih[candidate_rows]
            from_state += w.bias_hh[candidate_rows]
        reset_gate, update_gate = map(sigmoid, split(gates, 2))
        candidate = tanh(from_input + reset_gate * from_state)
        return candidate + update_gate * (h - candidate)
