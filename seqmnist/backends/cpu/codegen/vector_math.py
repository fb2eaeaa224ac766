"""Vectorized elementwise functions, each accurate to a few units in the last place."""

import math
import operator
from collections.abc import Callable, Sequence

from seqmnist.backends.cpu.codegen.ir_builder import Int
from seqmnist.backends.cpu.codegen.vector import (
    Vector,
    as_vector,
    make_lane_indices,
    select,
    splat_int,
)

# Adding this rounds a small number to an integer, which is then in the low mantissa bits.
_ROUNDING_CONSTANT = 1.5 * 2**23
_EXPONENT_BIAS = 127
# Cody-Waite splits: a leading part times a small integer is exact in float32.
_LN2_PARTS = (0.693359375, math.log(2) - 0.693359375)
_PI_PARTS = (3.140625, 9.67502593994140625e-4, math.pi - 3.140625 - 9.67502593994140625e-4)
_ONE_BITS = 0x3F800000
_SQRT_HALF_BITS = 0x3F3504F3


def _evaluate_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Horner's rule. `coefficients` start with the constant term."""
    result = as_vector(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _clamp(x: Vector, low: float, high: float) -> Vector:
    """Clamp `x`, and propagate NaN."""
    x = select(x > high, high, x)
    return select(x < low, low, x)


def exp(x: Vector) -> Vector:
    """2^n * e^r, with |r| <= ln(2) / 2. The bounds of the clamp give 0 and infinity."""
    x = _clamp(x, -88.0, 88.8)
    rounded = x * (1 / math.log(2)) + (_ROUNDING_CONSTANT + _EXPONENT_BIAS)
    n = rounded - (_ROUNDING_CONSTANT + _EXPONENT_BIAS)
    r = x - n * _LN2_PARTS[0] - n * _LN2_PARTS[1]
    power = (rounded.bitcast_to_int() << 23).bitcast_to_float()
    return _evaluate_polynomial(r, [1 / math.factorial(k) for k in range(7)]) * power


def _compute_log_ratio(s: Vector, term_count: int) -> Vector:
    """The series of log((1 + s) / (1 - s)), for small |s|."""
    return s * _evaluate_polynomial(s * s, [2 / (2 * k + 1) for k in range(term_count)])


def log(x: Vector) -> Vector:
    """Decomposes x as 2^n * m, with sqrt(1/2) <= m < sqrt(2)."""
    shifted = x.bitcast_to_int() + (_ONE_BITS - _SQRT_HALF_BITS)
    n = ((shifted >> 23) - _EXPONENT_BIAS).convert_to_float()
    m = ((shifted & 0x7FFFFF) + _SQRT_HALF_BITS).bitcast_to_float()
    result = n * _LN2_PARTS[0] + (n * _LN2_PARTS[1] + _compute_log_ratio((m - 1) / (m + 1), 5))
    special_cases = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special_cases)


def softplus(x: Vector) -> Vector:
    exponential = exp(-abs(x))
    return select(x > 0, x, 0) + _compute_log_ratio(exponential / (2 + exponential), 7)


def tanh(x: Vector) -> Vector:
    """A minimax rational fit, within 4e-7. It saturates at exactly 1, so its gradient becomes 0."""
    x = _clamp(x, -9.5, 9.5)
    square = x * x
    numerator = _evaluate_polynomial(
        square, (1, 0.13409556, 3.5295251e-3, 2.1171529e-5, 1.4146621e-8)
    )
    denominator = _evaluate_polynomial(
        square, (1, 0.4674288, 2.6005937e-2, 3.3412795e-4, 8.097712e-7)
    )
    return _clamp(x * numerator / denominator, -1, 1)


def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


def _compute_sine(x: Vector, phase: float) -> Vector:
    """sin(x + phase * pi). Range reduction subtracts n * pi, and flips the sign if n is odd."""
    rounded = x * (1 / math.pi) + phase + _ROUNDING_CONSTANT
    n = rounded - _ROUNDING_CONSTANT - phase
    r = x - n * _PI_PARTS[0] - n * _PI_PARTS[1] - n * _PI_PARTS[2]
    coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    sine = r * _evaluate_polynomial(r * r, coefficients)
    sign_bit = rounded.bitcast_to_int() << 31
    return _clamp((sine.bitcast_to_int() ^ sign_bit).bitcast_to_float(), -1, 1)


def erf(x: Vector) -> Vector:
    """Formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.3275911 * abs(x))
    coefficients = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
    magnitude = 1 - t * _evaluate_polynomial(t, coefficients) * exp(-x * x)
    return select(x < 0, -magnitude, magnitude)


def floor(x: Vector) -> Vector:
    """Rounds by adding and subtracting 2^23. Larger floats are integers already."""
    offset = select(x < 0, -(2.0**23), 2.0**23)
    nearest = select(abs(x) < 2.0**23, x + offset - offset, x)
    return select(nearest > x, nearest - 1, nearest)


def maximum(a: Vector, b: Vector) -> Vector:
    return select((a > b) | ~a.equals(a), a, b)


def minimum(a: Vector, b: Vector) -> Vector:
    return select((a < b) | ~a.equals(a), a, b)


def generate_uniform(key: Int, counter: Int) -> Vector:
    """Return samples from [0, 1), each a hash of `key` and of `counter` plus its lane index.

    The generator has no state, so the backward pass regenerates a mask and does not store it.
    """
    x = (splat_int(counter) + make_lane_indices()) * 0x9E3779B1 + splat_int(key)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finalizer
        x = (x ^ (x >> shift)) * multiplier
    return (x >> 8).convert_to_float() * 2.0**-24


VECTOR_OPERATIONS: dict[str, Callable[..., Vector]] = {
    "abs": abs,
    "add": operator.add,
    "cos": lambda x: _compute_sine(x, 0.5),
    "divide": operator.truediv,
    "equal": lambda a, b: select(a.equals(b), 1, 0),
    "erf": erf,
    "exp": exp,
    "floor": floor,
    "greater": lambda a, b: select(a > b, 1, 0),
    "log": log,
    "maximum": maximum,
    "minimum": minimum,
    "multiply": operator.mul,
    "negative": operator.neg,
    "sigmoid": sigmoid,
    "sin": lambda x: _compute_sine(x, 0.0),
    "softplus": softplus,
    "sqrt": Vector.sqrt,
    "stop_gradient": lambda x: x,
    "subtract": operator.sub,
    "tanh": tanh,
    "where": lambda condition, a, b: select(condition.equals(0), b, a),
}
