"""The functions that a cell's equations may call, beside + - * / @ ** < > and slices.

Reductions run along the last axis, that is, over the units of one sequence.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from seqmnist.compiler.ir import EquationError, Operand, Value, as_value, format_shape, make_value

__all__ = [
    "causal_conv", "clip", "concat", "cos", "dropout", "equal", "erf", "exp", "floor", "gelu",
    "in_training", "l2_normalize", "layer_norm", "log", "log_sigmoid", "log_softmax", "maximum",
    "mean", "minimum", "relu", "reshape", "rms_norm", "row_max", "row_sum", "sigmoid", "silu",
    "sin", "softmax", "softplus", "split", "sqrt", "stop_gradient", "tanh", "uniform_noise",
    "where",
]  # fmt: skip


def _make_function(operation: str) -> Callable[..., Value]:
    return functools.partial(make_value, operation)


cos = _make_function("cos")
equal = _make_function("equal")
erf = _make_function("erf")
exp = _make_function("exp")
floor = _make_function("floor")
log = _make_function("log")
maximum = _make_function("maximum")
minimum = _make_function("minimum")
sigmoid = _make_function("sigmoid")
sin = _make_function("sin")
softplus = _make_function("softplus")
sqrt = _make_function("sqrt")
stop_gradient = _make_function("stop_gradient")
tanh = _make_function("tanh")
where = _make_function("where")


def relu(x: Value) -> Value:
    return maximum(0, x)  # on a tie the first operand takes the gradient, so it is 0 at x = 0


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def gelu(x: Value) -> Value:
    return x * (0.5 + 0.5 * erf(x * math.sqrt(0.5)))


def log_sigmoid(x: Value) -> Value:
    return -softplus(-x)


def add_all(values: Iterable[Value]) -> Value:
    """Return the sum of `values`, added from left to right."""
    return functools.reduce(operator.add, values)


def concat(*operands: Operand, axis: int = 1) -> Value:
    """Concatenate columns; or, with `axis=0`, the rows of batch-invariant values."""
    parts = list(map(as_value, operands))
    if batched := [part for part in parts if not part.is_batch_invariant]:
        parts = [broadcast_batch(part, batched[0]) for part in parts]
    return parts[0] if len(parts) == 1 else make_value("concat", *parts, attributes=(axis,))


def broadcast_batch(value: Value, like: Value) -> Value:
    """Repeat a batch-invariant row for each row of `like`. A batched `value` is unchanged."""
    return make_value("broadcast_batch", value, like) if value.is_batch_invariant else value


def slice_axis(x: Any, axis: int, start: int, stop: int) -> Any:
    """Slice a `Value` or a two-dimensional array along `axis`."""
    return x[:, start:stop] if axis else x[start:stop, :]


def split(x: Value, parts: int | Sequence[int]) -> list[Value]:
    """Split the columns into `parts` equal slices, or into slices of the widths in `parts`."""
    if not x.is_batch_invariant and len(x.dims) > 1:
        raise EquationError(f"cannot split {x!r}; split the row before .reshape()")
    widths = [x.width // parts] * parts if isinstance(parts, int) else list(parts)
    if sum(widths) != x.width:
        raise EquationError(f"cannot split shape {format_shape(x.shape)} into {parts} parts")
    bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [x[:, start:stop] for start, stop in bounds]


def reshape(x: Value, rows: int, columns: int) -> Value:
    """Reshape a batch-invariant value."""
    if x.shape == (rows, columns):
        return x
    return make_value("reshape", x, attributes=(rows, columns))


def row_sum(x: Value) -> Value:
    return make_value("sum", x, attributes=(1,))


def row_max(x: Value) -> Value:
    return make_value("max", x, attributes=(1,))


def mean(x: Value) -> Value:
    return row_sum(x) * (1 / x.width)


def layer_norm(x: Value, epsilon: float = 1e-5) -> Value:
    """Normalize to mean 0 and variance 1, with no gain or bias."""
    centered = x - mean(x)
    return centered * (1 / sqrt(mean(centered * centered) + epsilon))


def rms_norm(x: Value, epsilon: float = 1e-5) -> Value:
    """Scale to a root mean square of 1, with no gain."""
    return x * (1 / sqrt(mean(x * x) + epsilon))


def l2_normalize(x: Value, epsilon: float = 1e-6) -> Value:
    """Scale to a Euclidean norm of 1."""
    return x * (1 / sqrt(row_sum(x * x) + epsilon))


def causal_conv(x: Value, history: Value, kernel: Value) -> tuple[Value, Value]:
    """A depthwise convolution over time. Return the result and the next `history`.

    `x` is [B, C] and `kernel` is [taps, C], with the tap of the current step last. `history` is a
    state of width (taps - 1) * C that holds the previous inputs, the oldest first.
    """
    tap_count, channel_count = kernel.shape
    if (x.dims, history.dims) != ((channel_count,), ((tap_count - 1) * channel_count,)):
        raise EquationError(
            f"causal_conv got an input of {x.dims} and a history of {history.dims}; a kernel of "
            f"{kernel.shape} needs widths {channel_count} and {(tap_count - 1) * channel_count}"
        )
    window = [*split(history, tap_count - 1), x]
    result = add_all(inputs * kernel[tap, :] for tap, inputs in enumerate(window))
    return result, concat(*window[1:])


def log_softmax(x: Value) -> Value:
    shifted = x - stop_gradient(row_max(x))  # keeps exp from overflowing
    return shifted - log(row_sum(exp(shifted)))


def softmax(x: Value) -> Value:
    exponentials = exp(x - stop_gradient(row_max(x)))
    return exponentials * (1 / row_sum(exponentials))


_stream_ids = itertools.count()


def uniform_noise(width: int, per_sequence: bool = False) -> Value:
    """Return [B, width] samples from [0, 1), drawn at each step or once `per_sequence`."""
    return make_value("uniform", attributes=(next(_stream_ids) % 2**30, width, per_sequence))


def in_training(training: Operand, otherwise: Operand) -> Value:
    """Select `training` during training, and `otherwise` during inference."""
    return where(make_value("training"), training, otherwise)


def dropout(x: Value, rate: float, per_sequence: bool = False) -> Value:
    """During training, zero each element with probability `rate`, and rescale the others."""
    if not rate:
        return x
    noise = uniform_noise(math.prod(x.dims), per_sequence).reshape(x.dims)
    return in_training(x * make_dropout_mask(noise, rate), x)


def make_dropout_mask(noise: Value, rate: float) -> Value:
    return where(noise < rate, 0, 1 / (1 - rate))
