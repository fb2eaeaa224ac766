"""Runs `torch/check_*.py` in a process of their own.

PyTorch's compiler and TensorFlow can crash when one process loads both, and other tests load
TensorFlow. To run one file directly: pytest tests/integrations/torch/check_modules.py
"""

from pathlib import Path

from tests.helpers import run_pytest_subprocess


def test_torch_integration_passes_in_subprocess(tmp_path):
    run_pytest_subprocess(sorted((Path(__file__).parent / "torch").glob("check_*.py")), tmp_path)
