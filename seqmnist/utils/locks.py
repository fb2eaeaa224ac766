"""Locks that cannot deadlock a forked child."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

_MAX_FORK_DELAY_SECONDS = 10.0  # a block may be waiting for a pipe that the child will write
_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


class ForkSafeLock:
    """A mutex that is unlocked in a forked child, where the thread that held it does not exist.

    The data that it guards must be usable when a critical section was interrupted.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class _ForkBarrier:
    """Counts the threads in `delay_forks`. A fork admits no more, and waits for them to leave."""

    def __init__(self) -> None:
        self.entry_lock = threading.Lock()
        self.condition = threading.Condition()
        self.thread_count = 0


_barrier = _ForkBarrier()


@contextlib.contextmanager
def delay_forks() -> Iterator[None]:
    """Make another thread's fork wait until the block ends. Blocks must not be nested.

    Use it around lazy imports: a child that is forked during an import inherits that module's held
    lock, and deadlocks when it imports the module.
    """
    barrier = _barrier
    with barrier.entry_lock, barrier.condition:
        barrier.thread_count += 1
    try:
        yield
    finally:
        with barrier.condition:
            barrier.thread_count -= 1
            barrier.condition.notify_all()


def _close_barrier() -> None:
    _barrier.entry_lock.acquire()
    with _barrier.condition:
        _barrier.condition.wait_for(lambda: not _barrier.thread_count, _MAX_FORK_DELAY_SECONDS)


def _open_barrier() -> None:
    _barrier.entry_lock.release()


def _reset_locks() -> None:
    global _barrier
    _barrier = _ForkBarrier()
    for lock in _locks:
        lock._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_barrier, after_in_parent=_open_barrier, after_in_child=_reset_locks
    )
