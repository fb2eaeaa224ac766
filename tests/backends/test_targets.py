"""Cross-compile for each instruction set, and inspect the assembly."""

import re

import pytest

from seqmnist.backends.cpu.codegen.dtypes import get_operand_type
from seqmnist.backends.cpu.codegen.gemm import emit_gemm
from seqmnist.backends.cpu.codegen.scan import emit_scan
from seqmnist.backends.cpu.lowering import lower_graphs
from seqmnist.backends.cpu.runtime.jit import compile_assembly
from seqmnist.backends.cpu.target import Target
from seqmnist.cells import get_builtin_cell
from seqmnist.compiler.scan_graph import GradientSpec, ScanOptions, build_layer_graphs

X86 = "x86_64-unknown-linux-gnu"
AVX512 = Target(X86, "znver4", "+avx512f,+avx512bf16,+avx512vnni")
AVX_VNNI = Target(X86, "alderlake", "+avx2,+fma,+avxvnni")
AVX2 = Target(X86, "generic", "+avx2,+fma")
SSE = Target(X86, "generic", "")
APPLE = Target("arm64-apple-darwin", "apple-m2", "+neon,+bf16")
# Each configuration, with the pattern of its multiply instruction.
CONFIGURATIONS = {
    "avx512": (AVX512, "float32", r"vfmadd\w+ps\s.*zmm"),
    "avx512-bfloat16": (AVX512, "bfloat16", r"vdpbf16ps\s.*zmm"),
    "avx2": (AVX2, "float32", r"vfmadd\w+ps\s.*ymm"),
    "avx2-int16": (AVX2, "int16", r"vpmaddwd\s.*ymm"),
    "avx-vnni-int16": (AVX_VNNI, "int16", r"vpdpwssd\s.*ymm"),
    "avx512-vnni-int16": (AVX512, "int16", r"vpdpwssd\s.*zmm"),
    "sse": (SSE, "float32", r"mulps\s.*xmm"),
    "apple": (APPLE, "float32", r"fmla\.4s"),
    "apple-bfloat16": (APPLE, "bfloat16", r"bfdot"),
}


def find_innermost_loops(assembly):
    """Return the text of each basic block that branches to its own label."""
    parts = re.split(r"(?m)^(\.?LBB\w+):", assembly)
    loops = []
    for label, text in zip(parts[1::2], parts[2::2], strict=True):
        if branch := re.search(rf"{re.escape(label)}\b", text):
            loops.append(text[: branch.end()])
    return loops


def list_vector_stack_accesses(loop):
    pattern = r"(?m)^.*(?:[xyz]mm.*\(%r[sb]p\)|\(%rsp\).*[xyz]mm|\b[qs]\d+.*\[(?:sp|x29)).*$"
    return [line for line in re.findall(pattern, loop) if "%rbp" not in line]


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("", 4),
        ("+sse4.2", 4),
        ("+avx", 8),
        ("+avx2,+fma", 8),
        ("+avx2,-avx512f", 8),
        ("+avx512f", 16),
    ],
)
def test_features_imply_the_lane_count(features, expected):
    assert Target(X86, "generic", features).lanes == expected


@pytest.mark.parametrize(
    ("target", "precision", "multiply_pattern"), CONFIGURATIONS.values(), ids=CONFIGURATIONS
)
def test_gemm_inner_loops_spill_no_vector_register(target, precision, multiply_pattern):
    assembly = compile_assembly(target, emit_gemm, get_operand_type(precision, target))
    loops = [loop for loop in find_innermost_loops(assembly) if re.search(multiply_pattern, loop)]
    tile_size = target.tile_rows * target.tile_vectors
    assert len(loops) >= tile_size  # one for each size of a partial tile
    assert max(len(re.findall(multiply_pattern, loop)) for loop in loops) >= tile_size
    assert [access for loop in loops for access in list_vector_stack_accesses(loop)] == []


@pytest.mark.parametrize(
    ("target", "precision", "multiply_pattern"), [CONFIGURATIONS["avx2"], CONFIGURATIONS["apple"]]
)
def test_spill_check_detects_an_oversized_tile(target, precision, multiply_pattern, monkeypatch):
    monkeypatch.setattr(Target, "tile_vectors", target.tile_vectors + 2)
    assembly = compile_assembly(target, emit_gemm, get_operand_type(precision, target))
    assert any(map(list_vector_stack_accesses, find_innermost_loops(assembly)))


@pytest.mark.parametrize(
    "name", [name for name in CONFIGURATIONS if "int16" not in name]
)  # int16 has the loops of float32
def test_lstm_loops_compile_to_vector_code(name):
    target, precision, _ = CONFIGURATIONS[name]
    dtype = get_operand_type(precision, target)
    step = get_builtin_cell("lstm")().trace(28, 100, 28)
    graphs = build_layer_graphs(step, ScanOptions(), GradientSpec(inputs=True))
    lowered = lower_graphs(graphs, dtype.itemsize)
    register = {16: "zmm", 8: "ymm", 4: "xmm"}[target.lanes]
    division_pattern = r"fdiv\.4s" if target.is_arm else rf"divps\s.*{register}"
    for lowered_pass in (lowered.forward, lowered.backward):
        assembly = compile_assembly(target, emit_scan, lowered_pass.program, dtype)
        assert any(re.search(division_pattern, loop) for loop in find_innermost_loops(assembly))
