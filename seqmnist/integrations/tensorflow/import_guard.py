"""Context managers for importing TensorFlow, or a user's module that may import it."""

import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterator

from seqmnist.errors import SeqmnistError

_DEFAULT_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # oneDNN is slower for every task but language modeling. The setting is per process, so choosing
    # it by task would make a run's bits depend on the earlier runs of the process.
    "TF_ENABLE_ONEDNN_OPTS": "0",
    # malloc seldom reuses a freed block for an aligned allocation of the same size, and would hold
    # a dozen copies of a language model's logits. TensorFlow's BFC allocator reuses them.
    "TF_CPU_ALLOCATOR_USE_BFC": "true",
    # `configure_tensorflow` sets this too, but too late if a user's module creates a tensor.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


@contextlib.contextmanager
def quiet_import() -> Iterator[None]:
    """Set TensorFlow's environment variables, and suppress its log output within the block.

    Does nothing if TensorFlow is already imported: the process settings then belong to the user's
    program. `seqmnist.layers` relies on this, and imports TensorFlow before any seqmnist module.
    """
    if "tensorflow" in sys.modules:
        yield
        return
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ["KERAS_BACKEND"] = "tensorflow"
    with _suppress_stderr(), _suspend_garbage_collection():
        yield
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


@contextlib.contextmanager
def report_import_failure(package: str) -> Iterator[None]:
    """Convert any exception from importing `package` to a one-line SeqmnistError."""
    try:
        yield
    except Exception as error:  # an incompatible dependency may raise any type
        raise SeqmnistError(
            f"{package} could not be imported ({format_import_error(error)}). Reinstall seqmnist "
            "with `-c constraints.txt`, or use --engine fused with a built-in cell."
        ) from error


def format_import_error(error: BaseException) -> str:
    """Return the type and message of `error` on one line.

    TensorFlow wraps a failure of its native library in an ImportError that contains a traceback.
    For such a multi-line error, the wrapped error is formatted instead.
    """
    while "\n" in str(error) and error.__context__ is not None:
        error = error.__context__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@contextlib.contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, which TensorFlow's C++ code uses before reading the log level."""
    sys.stderr.flush()
    saved_descriptor = os.dup(2)
    try:
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), 2)
            yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)


@contextlib.contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Keep the collector from traversing the million permanent objects that the import creates."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
