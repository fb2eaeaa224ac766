"""Runs `cuda/check_*.py` without a GPU. Triton reads TRITON_INTERPRET when it is imported."""

import importlib.util
from pathlib import Path

import pytest

from tests.helpers import run_pytest_subprocess

CHECK_DIRECTORY = Path(__file__).parent / "cuda"
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("triton"), reason="PyTorch installs Triton only on Linux"
)


def test_kernels_pass_in_triton_interpreter(tmp_path):
    run_pytest_subprocess([CHECK_DIRECTORY / "check_kernels.py"], tmp_path, TRITON_INTERPRET="1")


def test_builtin_cells_compile_for_gpus(tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    run_pytest_subprocess([CHECK_DIRECTORY / "check_targets.py"], tmp_path, **environment)
