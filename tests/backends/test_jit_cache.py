import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from seqmnist.backends.cpu import precision_selection
from seqmnist.backends.cpu.runtime import jit
from seqmnist.backends.cpu.target import Target, get_host_target
from seqmnist.cells import get_builtin_cell
from tests.helpers import REPOSITORY_ROOT

SCRIPT = """
import numpy as np
from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.runtime import jit
from seqmnist.compiler.ir import make_input
from seqmnist.compiler.ops import tanh
from seqmnist.compiler.step import Step

compile_object = jit._compile_object
calls = []
jit._compile_object = lambda *arguments: calls.append(1) or compile_object(*arguments)
scan = CpuScan(Step(1, {}, {}, tanh(make_input("x", 1))))
y = scan.forward(np.ones((1, 1), "f4"), np.ones(1, int), None, {}).y
print(len(calls), round(y.item(), 5))
"""


def count_compilations(cache_directory):
    environment = os.environ | {"SEQMNIST_CACHE": str(cache_directory)}
    command = [sys.executable, "-c", SCRIPT]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.stderr == ""
    count, output = process.stdout.split()
    assert output == "0.76159"
    return int(count)


def test_cached_objects_are_reused_and_corrupt_ones_recompiled():
    assert count_compilations("cache") >= 2
    assert count_compilations("cache") == 0
    truncated, flipped, *_ = sorted(Path("cache").rglob("*.o"))
    truncated.write_bytes(truncated.read_bytes()[:200])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    assert count_compilations("cache") == 2
    assert count_compilations("cache") == 0


def test_editing_a_subpackage_invalidates_the_cache():
    shutil.copytree(
        REPOSITORY_ROOT / "seqmnist", "seqmnist", ignore=shutil.ignore_patterns("*.gz", "*.pyc")
    )
    initial_count = count_compilations("cache")
    with Path("seqmnist/backends/cpu/codegen/vector_math.py").open("a") as file:
        file.write("# edited\n")
    assert count_compilations("cache") == initial_count


def test_unwritable_cache_does_not_stop_compilation():
    Path("file").touch()
    assert count_compilations("file") >= 2


def test_full_disk_leaves_no_partial_object(monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    jit._write_cached_object(Path("cache/a.o"), b"code")
    assert not list(Path("cache").iterdir())


def test_renamed_object_is_not_loaded():
    jit._write_cached_object(Path("a.o"), b"code")
    assert jit._read_cached_object(Path("a.o")) == b"code"
    assert jit._read_cached_object(Path("a.o").rename("b.o")) is None


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="files have no owners on this platform")
def test_object_owned_by_another_user_is_not_loaded(monkeypatch):
    jit._write_cached_object(Path("a.o"), b"code")
    fields = list(os.stat("a.o"))
    fields[4] = os.getuid() + 1  # st_uid
    monkeypatch.setattr(os, "fstat", lambda _: os.stat_result(fields))
    assert jit._read_cached_object(Path("a.o")) is None


def test_fastest_precision_is_measured_once_per_cpu_model(monkeypatch):
    monkeypatch.setattr(precision_selection, "get_cache_directory", Path)
    is_faster = precision_selection.is_faster_than_float32.__wrapped__
    seconds = {"float32": 2.0, "bfloat16": 1.0}
    monkeypatch.setattr(
        precision_selection, "_time_gemm", lambda options: seconds[options.precision]
    )
    assert is_faster("bfloat16", get_host_target())
    seconds["bfloat16"] = 9.0
    assert is_faster("bfloat16", get_host_target())
    shutil.rmtree("kernel")
    assert not is_faster("bfloat16", get_host_target())


@pytest.mark.parametrize(
    ("cell", "width", "features", "faster_precisions", "expected"),
    [
        ("lstm", 256, "+avx2", {"int16"}, "int16"),
        ("lstm", 32, "+avx2", {"int16"}, "float32"),
        ("lstm", 256, "+avx2", set(), "float32"),
        ("lmu", 256, "+avx2", {"int16"}, "float32"),
        ("deltanet", 256, "+avx2", {"int16"}, "float32"),
        ("lstm", 256, "+avx512bf16", {"bfloat16", "int16"}, "bfloat16"),
        ("lstm", 256, "+avx512bf16", {"int16"}, "int16"),
    ],
)
def test_auto_precision_is_the_first_that_is_safe_and_faster(
    cell, width, features, faster_precisions, expected, monkeypatch
):
    target = Target("x86_64-unknown-linux-gnu", "generic", features)
    monkeypatch.setattr(precision_selection, "get_host_target", lambda: target)
    monkeypatch.setattr(
        precision_selection, "is_faster_than_float32", lambda name, _: name in faster_precisions
    )
    step = get_builtin_cell(cell)().trace(28, width, 28)
    assert precision_selection.choose_precision("auto", [step]) == expected
