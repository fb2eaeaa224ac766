"""The real-gated linear recurrent unit of Griffin and Hawk, in their recurrent block."""

from dataclasses import dataclass

from seqmnist.cells import Initializer, Value, Weights, constant, normal, zeros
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
    gelu,
    maximum,
    sigmoid,
    softplus,
    split,
    sqrt,
)

RATE_SCALE = 8
MIN_INPUT_VARIANCE = 2.5e-7  # bounds the derivative of the square root by 1,000


@dataclass
class RGLRU(BlockCell):
    """De et al. (2024), arXiv:2402.19427. Each head is one block of the block-diagonal gates."""

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        K = self.get_head_size(H)
        width = self.heads * K
        rates = make_decay_rates(width, T / 6, 2)  # when the recurrence gate is 1 / 2
        return {
            "kernel": make_kernel(I, 2 * width),
            "bias": make_bias(I, 2 * width),
            "filter": make_kernel(CONV_TAPS, width),
            "filter_bias": zeros(width),
            "gates": normal(K**-0.5, width, 2 * K),
            "gates_bias": zeros(2 * width),
            "rate": constant(invert_softplus(2 * rates / RATE_SCALE)),
            "readout": make_kernel(width, H),
        }

    def state_widths(self, I: int, H: int) -> dict[str, int | tuple[int, ...]]:
        width = self.heads * self.get_head_size(H)
        return {"state": width, "history": (CONV_TAPS - 1) * width}

    def step(self, w: Weights, x: Value, state: Value, history: Value) -> tuple[Value, ...]:
        _u, _gate = split(x @ w.kernel + w.bias, 2)
        _u, history = causal_conv(_u, history, w.filter)
        u = _u + w.filter_bias
        recurrence_gate, input_gate = split(sigmoid(self._project_gates(w, u) + w.gates_bias), 2)
        decay = exp(-RATE_SCALE * softplus(w.rate) * recurrence_gate)
        _input_scale = sqrt(maximum(1 - decay * decay, MIN_INPUT_VARIANCE))
        state = decay * state + _input_scale * input_gate * u
        h = (state * gelu(_gate)) @ w.readout
        return h, state, history

    def _project_gates(self, w: Weights, u: Value) -> Value:
        """Return the recurrence gate's logits, then the input gate's: [B, 2 * width]."""
        K = u.width // self.heads
        blocks = [u[i : i + K] @ w.gates[i : i + K] for i in range(0, u.width, K)]
        return concat(*(block[:K] for block in blocks), *(block[K:] for block in blocks))
