"""Weight initializers. `Cell.weights` returns one Initializer for each weight."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

__all__ = [
    "InitializerContext", "chrono", "constant", "drawn", "frozen", "glorot", "normal", "ones",
    "orthogonal", "uniform", "zeros",
]  # fmt: skip


@dataclass(frozen=True)
class InitializerContext:
    """The random generator, and the training options that initializers read."""

    rng: np.random.Generator
    init: str = "orthogonal"
    init_scale: float = 1.0
    forget_bias: float | str = "chrono"
    first_layer: bool = True


@dataclass(frozen=True)
class Initializer:
    """A weight's shape and a function that samples it. Reading `shape` allocates nothing."""

    shape: tuple[int, ...]
    draw: Callable[[InitializerContext], np.ndarray]
    trainable: bool = True
    options: tuple[str, ...] = ()  # the training options that `draw` reads

    def __post_init__(self) -> None:
        if not all(isinstance(size, Integral) for size in self.shape):
            raise ValueError(
                f"an initializer got the shape {self.shape}; expected one integer argument for "
                "each dimension, as in zeros(I, H) or normal(0.1, I, H)"
            )


def drawn(draw: Callable[[np.random.Generator], np.ndarray], *shape: int) -> Initializer:
    """Initialize with `draw(rng)`, as in `drawn(lambda rng: np.log(rng.uniform(1, 9, H)), H)`."""
    return Initializer(shape, lambda context: draw(context.rng))


def constant(values: float | np.ndarray, *shape: int) -> Initializer:
    """Initialize with `values` broadcast to `shape`, which defaults to the shape of `values`."""
    shape = shape or np.shape(values)
    return Initializer(shape, lambda _: np.broadcast_to(values, shape))


def zeros(*shape: int) -> Initializer:
    return constant(0.0, *shape)


def ones(*shape: int) -> Initializer:
    return constant(1.0, *shape)


def uniform(low: float, high: float, *shape: int) -> Initializer:
    """Sample uniformly from [low, high). A call such as `uniform(I, H)` raises ValueError."""
    if not shape and isinstance(low, Integral) and isinstance(high, Integral) and low > 0:
        raise ValueError(
            f"uniform({low}, {high}) has no shape: its arguments are (low, high, *shape). Write "
            f"uniform(-0.1, 0.1, {low}, {high}) for a matrix, or uniform({low}.0, {high}.0) for "
            "a scalar"
        )
    return drawn(lambda rng: rng.uniform(low, high, shape), *shape)


def normal(std: float, *shape: int) -> Initializer:
    """Sample from a normal distribution with mean 0 and standard deviation `std`.

    Raises ValueError if `std` is an integer that looks like a dimension, as in `normal(I, H)`,
    or like a mean, as in `normal(0, 1, H)`.
    """
    if isinstance(std, Integral) and (std == 0 or (std > 1 and len(shape) < 2)):
        raise ValueError(
            f"normal({', '.join(map(str, (std, *shape)))}) has a standard deviation of {std}: its "
            f"arguments are (std, *shape), as in normal(0.1, I, H). Write {std}.0 if that "
            "standard deviation is intended"
        )
    return drawn(lambda rng: rng.standard_normal(shape) * std, *shape)


def glorot(rows: int, columns: int) -> Initializer:
    """Initialize a [rows, columns] matrix from the Glorot (Xavier) uniform distribution."""
    bound = math.sqrt(6 / (rows + columns))
    return uniform(-bound, bound, rows, columns)


def frozen(initializer: Initializer) -> Initializer:
    """Mark a weight as not trainable."""
    return dataclasses.replace(initializer, trainable=False)


def orthogonal(I: int, H: int, gates: int = 1, *, state: bool = True) -> Initializer:
    """Initialize an [I + H, gates * H] kernel for `concat(x, h) @ kernel`.

    Each gate's [H, H] recurrent block is orthogonal, unless `--init` selects another scheme.
    With I = 0 the kernel multiplies only h, and with state=False only x.
    """
    shape = (I + H if state else I, gates * H)

    def sample_kernel(context: InitializerContext) -> np.ndarray:
        rng = context.rng
        if context.init == "uniform":
            return rng.uniform(-context.init_scale, context.init_scale, shape)
        if context.init == "glorot":
            kernel = glorot(*shape).draw(context)
        else:
            kernel = rng.standard_normal((I, gates * H)) / math.sqrt(max(I, 1))
            if state:
                recurrent_blocks = [_sample_orthogonal_matrix(rng, H) for _ in range(gates)]
                kernel = np.vstack([kernel, np.hstack(recurrent_blocks)])
        if context.first_layer:
            kernel[:I] *= context.init_scale
        return kernel

    return Initializer(shape, sample_kernel, options=("init", "init_scale"))


def _sample_orthogonal_matrix(rng: np.random.Generator, size: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((size, size)))
    return q * np.sign(np.diag(r))


def chrono(H: int, T: int, signs: Sequence[int] = (1,)) -> Initializer:
    """Initialize [len(signs) * H] gate biases for time constants of 1 to T steps.

    This is the chrono initialization of Tallec and Ollivier (2018). `signs` has one entry per
    gate: 1 for a forget gate, -1 for an input gate, and 0 for a zero bias. A numeric
    `--forget-bias` replaces it: forget gates get that bias or, if the cell has none, input gates
    get its negative.
    """

    def sample_biases(context: InitializerContext) -> np.ndarray:
        if context.forget_bias == "chrono":
            time_constants = context.rng.uniform(1, max(T - 1, 1), H)
            return np.outer(signs, np.log(time_constants)).ravel()
        multipliers = np.maximum(signs, 0) if max(signs) > 0 else np.array(signs)
        return np.repeat(multipliers * float(context.forget_bias), H)

    return Initializer((len(signs) * H,), sample_biases, options=("forget_bias",))
