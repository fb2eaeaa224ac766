"""Detect from CPU times that other processes compete for the cores, and back off.

On an idle machine, the dispatching thread computes or spins throughout a dispatch. Under
contention, it is preempted, or it sleeps at a barrier while a worker is. The pool then uses only
as many threads as it received cores, and they do not spin. Two runs therefore divide the cores.
"""

import math

_WINDOW_SECONDS = 0.1  # many time slices, and several ticks of Windows's CPU clock
_MIN_BACKOFF_SECONDS = 0.4
_MAX_BACKOFF_SECONDS = 3.2
_MIN_UTILIZATION = 0.8  # of the dispatching thread
_MIN_CORE_FRACTION = 0.2  # a smaller part of a core does not repay another thread


class ContentionDetector:
    """Alternates between a measurement window on all threads and, under contention, a backoff.

    A backoff follows two contended windows, because a woken thread may share the caller's core
    until the system migrates it. The backoff doubles while the contention lasts. All durations
    count only time in dispatches.

    Attributes:
        is_contended: whether a backoff is in progress.
        thread_count: the threads for the next dispatch.
    """

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._backoff_seconds = 0.0
        self._is_second_window = False
        self._start_period(max_threads, is_contended=False)

    def record_dispatch(
        self, wall_seconds: float, thread_seconds: float, process_seconds: float
    ) -> None:
        """Record a dispatch's duration, and the CPU time of its caller and of the process."""
        self._wall_seconds += wall_seconds
        self._thread_seconds += thread_seconds
        self._process_seconds += process_seconds
        elapsed_seconds = self._wall_seconds
        if self.is_contended:
            if elapsed_seconds >= self._backoff_seconds:
                self._start_period(self._max_threads, is_contended=False)
        elif elapsed_seconds >= _WINDOW_SECONDS:
            is_idle = self._thread_seconds >= _MIN_UTILIZATION * elapsed_seconds
            self._is_second_window = not is_idle and not self._is_second_window
            if is_idle:
                self._backoff_seconds = 0.0
            if is_idle or self._is_second_window:
                self._start_period(self._max_threads, is_contended=False)
                return
            doubled_seconds = max(2 * self._backoff_seconds, _MIN_BACKOFF_SECONDS)
            self._backoff_seconds = min(doubled_seconds, _MAX_BACKOFF_SECONDS)
            core_count = math.ceil(self._process_seconds / elapsed_seconds - _MIN_CORE_FRACTION)
            self._start_period(max(1, min(core_count, self._max_threads)), is_contended=True)

    def _start_period(self, thread_count: int, is_contended: bool) -> None:
        self.thread_count = thread_count
        self.is_contended = is_contended
        self._wall_seconds = 0.0
        self._thread_seconds = 0.0
        self._process_seconds = 0.0
