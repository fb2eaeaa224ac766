"""Engine selection. All engines use the same weights, and each is imported only when selected."""

import ctypes
import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seqmnist.config import OPTIONS, Config
from seqmnist.errors import InputError, SeqmnistError, import_optional_dependency

if TYPE_CHECKING:
    from seqmnist.cells import Cell
    from seqmnist.compiler.step import Arrays
    from seqmnist.engines.base import Engine
    from seqmnist.model.architecture import Architecture


@dataclass(frozen=True)
class EngineSpec:
    """An engine's class and capabilities. Reading them does not import the engine."""

    class_path: str
    supports_mixed_precision: bool = False
    selects_gpu: bool = False  # it uses a GPU whenever there is one, without --device
    recomputes_activations: bool = False  # its tape holds only what the compiler selects
    optional_dependency: str = ""  # a module that it needs


ENGINE_SPECS = {
    "fused": EngineSpec(
        "seqmnist.engines.fused.engine:FusedEngine",
        supports_mixed_precision=True,
        recomputes_activations=True,
    ),
    "torch": EngineSpec(
        "seqmnist.engines.torch.engine:TorchEngine",
        recomputes_activations=True,
        optional_dependency="torch",
    ),
    "keras": EngineSpec("seqmnist.engines.tensorflow.keras_engine:KerasEngine", selects_gpu=True),
    "cells": EngineSpec("seqmnist.engines.tensorflow.multi_rnn_cell:CellsEngine", selects_gpu=True),
}


def choose_engine(config: Config, architecture: Architecture) -> str:
    """Resolve `config.engine` to an engine name.

    `auto` means `fused` for every cell that compiles, also on a machine with a GPU: the `torch`
    engine is an extra, and it is bound by launching its kernels from Python.
    """
    if not architecture.unsupported_operation:
        return "fused" if config.engine == "auto" else config.engine
    if config.engine not in ("auto", "keras"):
        raise InputError(
            f"--cell {config.cell} uses {architecture.unsupported_operation}, which cannot be "
            "compiled. It runs only on --engine keras, which is selected if you omit --engine."
        )
    return "keras"


def has_gpu() -> bool:
    """Return whether TensorFlow can use a GPU. It is imported only if NVIDIA's driver loads."""
    try:
        ctypes.CDLL("libcuda.so.1")
        from seqmnist.integrations.tensorflow.tf_import import HAS_GPU
    except OSError, SeqmnistError:
        return False
    return HAS_GPU


def uses_gpu(config: Config) -> bool:
    """Return whether `config`, whose engine is resolved, runs on a GPU."""
    if OPTIONS["device"].has_effect(config):
        return config.device == "cuda"
    return ENGINE_SPECS[config.engine].selects_gpu and has_gpu()


def import_engine_class(config: Config, architecture: Architecture) -> type[Engine]:
    """Import and return the class of the engine that `config` selects."""
    spec = ENGINE_SPECS[choose_engine(config, architecture)]
    if spec.optional_dependency:
        import_optional_dependency(spec.optional_dependency)
    engine_class: type[Engine] = pkgutil.resolve_name(spec.class_path)
    return engine_class


def make_engine(
    architecture: Architecture, config: Config, weights: Arrays, cell: Cell | None = None
) -> Engine:
    """Create the engine that `config` selects. `cell` is needed only if it cannot be compiled."""
    engine_class = import_engine_class(config, architecture)
    return engine_class(architecture, config, weights, cell)
