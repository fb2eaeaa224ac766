import math

import numpy as np
import pytest

from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.codegen.vector_math import VECTOR_OPERATIONS
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS
from seqmnist.compiler.ir import PRIMITIVES, make_input, make_value
from seqmnist.compiler.step import Step

WIDTH = 50
MAGNITUDES = np.concatenate([np.geomspace(1e-20, 80, 5000), np.linspace(0, 20, 5000)])


def apply_operation(name, numbers):
    x = np.resize(np.array(numbers, np.float32), (-(-len(numbers) // WIDTH), WIDTH))
    scan = CpuScan(Step(WIDTH, {}, {}, make_value(name, make_input("x", WIDTH))))
    return scan.forward(x, np.array([len(x)]), None, {}).y.ravel()[: len(numbers)]


def test_every_elementwise_primitive_is_implemented():
    expected = {name for name, primitive in PRIMITIVES.items() if primitive.is_elementwise}
    assert VECTOR_OPERATIONS.keys() == expected


@pytest.mark.parametrize(
    ("name", "relative_tolerance", "absolute_tolerance"),
    [
        ("exp", 4e-7, 0),
        ("sigmoid", 5e-7, 0),
        ("softplus", 6e-7, 0),
        ("log", 3e-7, 1e-7),
        ("tanh", 0, 4e-7),
        ("sin", 0, 3e-7),
        ("cos", 0, 3e-7),
        ("erf", 0, 6e-7),
        ("floor", 0, 0),
    ],
)
def test_function_matches_float64_reference(name, relative_tolerance, absolute_tolerance):
    x = MAGNITUDES[MAGNITUDES > 0] if name == "log" else np.concatenate([MAGNITUDES, -MAGNITUDES])
    x = x.astype("f4")
    expected = NUMPY_OPERATIONS[name](x.astype(float))
    np.testing.assert_allclose(
        apply_operation(name, x), expected, relative_tolerance, absolute_tolerance
    )


@pytest.mark.parametrize("name", ["exp", "sigmoid", "softplus", "log", "tanh", "erf", "floor"])
def test_function_handles_infinities_and_nan(name):
    x = np.array([-math.inf, -1e30, -200, 0, 200, 1e30, math.inf, math.nan], np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(apply_operation(name, x), NUMPY_OPERATIONS[name](x), 1e-6, 1e-6)


def test_gates_saturate_exactly():
    assert apply_operation("tanh", [-1e9, -12, 12, 1e9]).tolist() == [-1, -1, 1, 1]
    assert apply_operation("sigmoid", [-1e9, 20]).tolist() == [0, 1]
