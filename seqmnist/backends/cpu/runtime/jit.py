"""Compile emitted functions with LLVM, cache their object code on disk, and load them."""

import contextlib
import ctypes
import functools
import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from seqmnist.backends.cpu.codegen.ir_builder import emit_module
from seqmnist.backends.cpu.target import Target, get_host_target
from seqmnist.errors import SeqmnistError
from seqmnist.utils.atomic_write import replace_file
from seqmnist.utils.cache import get_cache_directory

_CHECKSUM_BYTES = 32
_function_addresses: dict[str, int] = {}
_llvm_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # a child must not inherit a half-finished compilation
    os.register_at_fork(
        before=_llvm_lock.acquire,
        after_in_parent=_llvm_lock.release,
        after_in_child=_llvm_lock.release,
    )


def compile_function(target: Target, emit: Callable[..., None], *options: Any) -> int:
    """Return the address of the function that `emit(arguments, *options)` emits for `target`.

    The cache key holds the `repr` of `options`, or the source file of one that is a function.
    """
    descriptions = list(map(_describe_option, (emit, *options)))
    key = f"{_hash_compiler_sources()} {llvmlite.__version__} {target} {descriptions}"
    name = "f" + hashlib.sha256(key.encode()).hexdigest()[:32]
    with _llvm_lock:
        if name not in _function_addresses:
            path = get_cache_directory() / "kernel" / f"{name}.o"
            object_code = _read_cached_object(path)
            if object_code is None:
                object_code = _compile_object(emit_module(name, emit, options, target), target)
                _write_cached_object(path, object_code)
            engine = _get_execution_engine()
            engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
            engine.finalize_object()
            _function_addresses[name] = engine.get_function_address(name)
        return _function_addresses[name]


def compile_assembly(target: Target, emit: Callable[..., None], *options: Any) -> str:
    """Like `compile_function`, but return assembly text. `target` may be another architecture."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    with _llvm_lock:
        module = _optimize_module(emit_module(emit.__name__, emit, options, target), target)
        return _get_target_machine(target).emit_assembly(module)


def as_callable(address: int) -> Callable[[Any], None]:
    """Wrap a compiled function. It releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def _describe_option(option: Any) -> str:
    if inspect.isfunction(option):
        return f"{option.__qualname__} {_hash_file(Path(option.__code__.co_filename))}"
    return repr(option)


@functools.cache
def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def _hash_compiler_sources() -> str:
    """Hash the compiler and this back end, so that edited code never loads stale objects."""
    package = Path(__file__).parents[3]
    paths = [*package.glob("compiler/**/*.py"), *package.glob("backends/cpu/**/*.py")]
    return hashlib.sha256("".join(map(_hash_file, sorted(paths))).encode()).hexdigest()


def _compute_checksum(path: Path, object_code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + object_code).digest()


def _read_cached_object(path: Path) -> bytes | None:
    """Return None if the file is missing or corrupt, or is owned by another user."""
    try:
        with path.open("rb") as file:
            if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid not in (0, os.getuid()):
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            object_code = file.read()
    except OSError:
        return None
    return object_code if checksum == _compute_checksum(path, object_code) else None


def _write_cached_object(path: Path, object_code: bytes) -> None:
    """Ignore a full or read-only cache: the function is compiled again next time."""
    with contextlib.suppress(SeqmnistError):
        replace_file(path, _compute_checksum(path, object_code) + object_code, shared=True)


def _create_target_machine(target: Target) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # Without this tuning flag, LLVM splits most `vpdpwssd` into two instructions.
    features = f"+fast-dpwssd,{target.features}".rstrip(",") if target.is_x86 else target.features
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, reloc="static" if target.is_x86 else "default", jit=True
    )


_get_target_machine = functools.cache(_create_target_machine)


@functools.cache
def _get_execution_engine() -> Any:
    """The engine takes ownership of its target machine, so it gets a separate one."""
    machine = _create_target_machine(get_host_target())
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def _compile_object(llvm_ir: str, target: Target) -> bytes:
    return bytes(_get_target_machine(target).emit_object(_optimize_module(llvm_ir, target)))


def _optimize_module(llvm_ir: str, target: Target) -> Any:
    """The emitted code is vectorized and unrolled already, so three cheap passes suffice."""
    machine = _get_target_machine(target)
    module = binding.parse_assembly(llvm_ir)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    options = binding.create_pipeline_tuning_options()
    passes.run(module, binding.create_pass_builder(machine, options))
    return module
