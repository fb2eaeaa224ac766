"""The LSTM with layer normalization."""

from dataclasses import dataclass
from typing import Any

from seqmnist.cells import Cell, Initializer, Value, Weights, chrono, constant, normal, orthogonal
from seqmnist.compiler.ops import concat, layer_norm, sigmoid, split, tanh


@dataclass
class LayerNormLSTM(Cell):
    """Ba, Kiros and Hinton (2016), arXiv:1607.06450.

    The input and recurrent projections are normalized separately, which reduces a scalar input,
    such as a pixel, to its sign. `joint_norm` avoids that, but is not the published cell.
    """

    gain: float = 1.0  # initial gain of every layer norm
    joint_norm: bool = False  # normalize the sum of the two projections instead of each

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        if self.joint_norm:
            projections = {"kernel": orthogonal(I, H, gates=4)}
        else:
            projections = {
                "input_kernel": orthogonal(I, H, gates=4, state=False),
                "input_gain": constant(self.gain, 4 * H),
                "kernel": orthogonal(0, H, gates=4),
            }
        return projections | {
            "gain": constant(self.gain, 4 * H),
            "bias": chrono(H, T, signs=(-1, 1, 0, 0)),
            "c_gain": constant(self.gain, H),
            "c_bias": normal(0.1, H),  # avoids h = 0, where the layer norm's gradient is huge
        }

    def step(self, w: Weights, x: Value, h: Value, c: Value) -> tuple[Value, Value]:
        if self.joint_norm:
            _projection = layer_norm(concat(x, h) @ w.kernel) * w.gain
        else:
            _from_input = layer_norm(x @ w.input_kernel) * w.input_gain
            _projection = _from_input + layer_norm(h @ w.kernel) * w.gain
        _i, _f, _g, _o = split(_projection + w.bias, 4)
        input_gate = sigmoid(_i)
        forget_gate = sigmoid(_f)
        output_gate = sigmoid(_o)
        candidate = tanh(_g)
        c = forget_gate * c + input_gate * candidate
        h = output_gate * tanh(layer_norm(c) * w.c_gain + w.c_bias)
        return h, c

    def defaults(self, T: int) -> dict[str, Any]:
        return {"lr": 2e-2, "init_scale": 1.0} if T >= 200 else {}
