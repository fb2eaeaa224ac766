"""Turns generated source into a Triton function. Triton compiles it, and caches it on disk."""

import functools
import hashlib
import linecache
from typing import Any

import triton

from seqmnist.backends.cuda.codegen import device_functions
from seqmnist.backends.cuda.codegen.kernel import SCALAR_PARAMETERS, KernelSource

_REGISTER_COUNT = 65536  # of one multiprocessor


@functools.lru_cache(maxsize=256)
def load_kernel(text: str) -> Any:
    """Triton reads a function's source through `linecache`, so `text` needs no file."""
    filename = f"<seqmnist kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace = dict(vars(device_functions))
    exec(compile(text, filename, "exec"), namespace)
    # One binary serves every batch, so the check at its first use covers all later launches.
    return triton.jit(namespace["kernel"], do_not_specialize=SCALAR_PARAMETERS)


def get_compile_options(source: KernelSource) -> dict[str, Any]:
    """A cooperative launch fails, and does not deadlock, if its programs cannot all run at once."""
    return {
        "num_warps": source.warp_count,
        "num_stages": 1,
        "maxnreg": min(
            _REGISTER_COUNT // (32 * source.warp_count), 255
        ),  # or ptxas may spill early
        "enable_fp_fusion": True,
        "launch_cooperative_grid": source.mailbox_size > 0,
    }
