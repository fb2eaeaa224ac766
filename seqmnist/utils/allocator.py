"""glibc allocator settings for workloads that allocate and free large arrays at every step."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1  # M_TRIM_THRESHOLD in malloc.h
_M_MMAP_THRESHOLD = -3  # M_MMAP_THRESHOLD in malloc.h
_MMAP_THRESHOLD_CANDIDATES = (1 << 28, 1 << 25)  # bytes; glibc up to 2.34 rejects the first
_TRIM_THRESHOLD_BYTES = 1 << 29


def configure_malloc() -> None:
    """Make malloc reuse large freed blocks, since new pages' faults cost more than the arithmetic.

    Any `mallopt` call disables glibc's dynamic thresholds, so the trim threshold is set only if an
    mmap threshold was accepted.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if any(mallopt(_M_MMAP_THRESHOLD, size) for size in _MMAP_THRESHOLD_CANDIDATES):
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
