"""Training, evaluation and comparison of recurrent networks. The functions mirror the commands."""

import importlib
from typing import Any

from seqmnist.api import compare, load, resume, sweep, train
from seqmnist.errors import InputError, SeqmnistError

__all__ = ["InputError", "SeqmnistError", "compare", "load", "resume", "sweep", "train"]


def __getattr__(name: str) -> Any:
    """Import these names on first access, to keep `import seqmnist` fast."""
    if name == "Cell":
        return importlib.import_module("seqmnist.cells").Cell
    if name in ("cells", "layers", "torch"):
        return importlib.import_module(f"seqmnist.{name}")
    raise AttributeError(f"module 'seqmnist' has no attribute {name!r}")
