"""Lookup of built-in cells by name.

Each other module of this package defines one cell, except those in `_SUPPORT_MODULES`. For
example, `--cell ln-lstm` selects the Cell subclass in `ln_lstm.py`.
"""

import importlib
from pathlib import Path

from seqmnist.cells.base import Cell

_SUPPORT_MODULES = {"base", "block", "initializers", "registry"}

BUILTIN_CELLS = sorted(
    path.stem.replace("_", "-")
    for path in Path(__file__).parent.glob("[a-z]*.py")
    if path.stem not in _SUPPORT_MODULES
)


def get_builtin_cell(name: str) -> type[Cell]:
    """Import and return the Cell subclass for `name`, which must be in `BUILTIN_CELLS`."""
    module = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
    classes = [member for member in vars(module).values() if isinstance(member, type)]
    return next(
        cell_class
        for cell_class in classes
        if issubclass(cell_class, Cell) and cell_class.__module__ == module.__name__
    )
