"""Long expressive memory: two states, each with a learned, input-dependent time step."""

from dataclasses import dataclass

from seqmnist.cells import Cell, Initializer, Value, Weights, chrono, orthogonal, zeros
from seqmnist.compiler.ops import concat, sigmoid, split, tanh


@dataclass
class LEM(Cell):
    """Rusch et al. (2022), arXiv:2110.04744. The paper calls the output y; here it is h."""

    dt: float = 1.0  # maximum time step: the fraction of a state that one step can replace

    def __post_init__(self) -> None:
        if not 0 < self.dt <= 2:
            raise ValueError(f"dt must be greater than 0 and at most 2, got {self.dt}")

    def weights(self, I: int, H: int, T: int) -> dict[str, Initializer]:
        return {
            "kernel": orthogonal(I, H, gates=3),
            "bias": chrono(H, round(T * self.dt), signs=(-1, -1, 0)),
            "from_z": orthogonal(I, H),
            "from_z_bias": zeros(H),
        }

    def step(self, w: Weights, x: Value, h: Value, z: Value) -> tuple[Value, Value]:
        _z_gate, _h_gate, _z = split(concat(x, h) @ w.kernel + w.bias, 3)
        z_gate = self.dt * sigmoid(_z_gate)
        h_gate = self.dt * sigmoid(_h_gate)
        z_candidate = tanh(_z)
        z = z + z_gate * (z_candidate - z)
        h_candidate = tanh(concat(x, z) @ w.from_z + w.from_z_bias)
        h = h + h_gate * (h_candidate - h)
        return h, z
