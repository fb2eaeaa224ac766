"""pyarrow, imported on first use so that commands which read no text start faster."""

import importlib
from typing import Any


class _LazyModule:
    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        if not vars(self).keys() - {"_module_name"}:
            import pyarrow

            # Arrow's own allocator retains freed memory, which NumPy and Python cannot reuse.
            pyarrow.set_memory_pool(pyarrow.system_memory_pool())
        setattr(self, name, value := getattr(importlib.import_module(self._module_name), name))
        return value


pa = _LazyModule("pyarrow")
pc = _LazyModule("pyarrow.compute")

type ArrowArray = Any  # a pyarrow.Array or pyarrow.ChunkedArray
type ArrowTable = Any  # a pyarrow.Table
