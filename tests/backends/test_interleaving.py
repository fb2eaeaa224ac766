"""Interleaved vectors must not change a bit, or stored runs would no longer resume exactly."""

import dataclasses

import numpy as np
import pytest

from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.target import Target, get_host_target
from seqmnist.cells import get_builtin_cell
from seqmnist.compiler.scan_graph import GradientSpec


class SequentialTarget(Target):
    interleave_count = 1


@pytest.mark.skipif(not get_host_target().has_feature("avx2"), reason="needs AVX2")
@pytest.mark.parametrize("cell_name", ["lstm", "lem"])
def test_interleaving_changes_no_bit(cell_name):
    step = get_builtin_cell(cell_name)().trace(3, 76, 10)
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(w.shape, "f4") / 4 for name, w in step.weights.items()}
    x = rng.standard_normal((10, 3), "f4")

    def run_passes(target):
        scan = CpuScan(step, None, GradientSpec(), CpuOptions(target=target))
        y, _, tape = scan.forward(x, np.array([4, 6]), None, weights)
        return [array.tobytes() for array in (y, *scan.backward(tape, y, None).weights.values())]

    target = Target(get_host_target().triple, "generic", "+avx2,+fma")
    assert target.interleave_count > 1
    assert run_passes(target) == run_passes(SequentialTarget(*dataclasses.astuple(target)))
