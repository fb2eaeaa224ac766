"""With TRITON_INTERPRET=1, CPU tensors stand in for a GPU with 8 multiprocessors."""

import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def simulated_gpu(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    import torch

    from seqmnist.backends.cuda.codegen import loops
    from seqmnist.backends.cuda.executor import Executor
    from seqmnist.integrations.torch import layer

    def allocate_nan(_, *shape):
        return torch.full(shape, torch.nan)

    properties = SimpleNamespace(multi_processor_count=8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(layer, "_can_use_kernel", lambda _, device_type: device_type == "cuda")
    monkeypatch.setattr(loops, "CHECKPOINT_INTERVAL", 2)
    monkeypatch.setattr(Executor, "_allocate_rows", allocate_nan)
    run_cooperating_programs_concurrently(monkeypatch)


def run_cooperating_programs_concurrently(monkeypatch):
    """Triton's interpreter runs one program at a time, but cooperating ones wait for each other."""
    from triton.runtime import interpreter

    program = threading.local()
    index = property(lambda _: program.index, lambda _, value: setattr(program, "index", value))
    monkeypatch.setattr(interpreter.InterpreterBuilder, "grid_idx", index, raising=False)
    original_launch = interpreter.GridExecutor.__call__
    original_load = interpreter.InterpreterBuilder.create_masked_load
    patch_language = interpreter._patch_lang

    def load_after_yielding(*arguments):
        if arguments[-1]:  # a volatile load polls, and would keep the sender from running
            time.sleep(0.01)
        return original_load(*arguments)

    def launch_grid(executor, *arguments, **options):
        kernel = executor.fn

        def run_part(sequence, parameters, part):
            program.index = sequence, part, 0
            kernel(**parameters)

        def run_sequence(**parameters):
            sequence, part, _ = program.index
            if part == 0:
                parts = range(executor.grid[1])
                with ThreadPoolExecutor(len(parts)) as pool:
                    list(pool.map(functools.partial(run_part, sequence, parameters), parts))

        def set_grid_size(_):
            executor.fn = run_sequence  # the executor has read the kernel's signature by now
            executor.grid = grid
            return grid

        # The interpreter would patch `triton.language` again at every call of a device function.
        monkeypatch.setattr(interpreter, "_patch_lang", functools.cache(patch_language))
        grid = executor.grid
        if options["launch_cooperative_grid"]:
            executor.grid = set_grid_size
        original_launch(executor, *arguments, **options)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", load_after_yielding)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_grid)
