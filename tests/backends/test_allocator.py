from types import SimpleNamespace

import pytest

from seqmnist.utils import allocator


@pytest.mark.parametrize(("glibc_limit", "expected"), [(1 << 40, 1 << 28), (1 << 25, 1 << 25)])
def test_largest_accepted_mmap_threshold_is_set(glibc_limit, expected, monkeypatch):
    settings = {}

    def mallopt(name, value):
        is_accepted = name != allocator._M_MMAP_THRESHOLD or value <= glibc_limit
        if is_accepted:
            settings[name] = value
        return is_accepted

    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(allocator.ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=mallopt))
    allocator.configure_malloc()
    assert settings[allocator._M_MMAP_THRESHOLD] == expected
    assert settings[allocator._M_TRIM_THRESHOLD] > expected
