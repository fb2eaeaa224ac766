"""Choose the fastest thread count by timing training steps.

A small batch has few shards, so its forward pass lasts as long as its slowest core takes. With
efficiency cores, hyper-threads or other programs, fewer threads may be faster, because the system
gives them its best cores. Results do not depend on the count, so it can change at any step.
"""

import math
from collections import deque

_STEPS_PER_TRIAL = 4  # the fastest counts, because the first has cold caches
_STEPS_BETWEEN_TRIALS = 1000
_REQUIRED_TIME_RATIO = 0.95  # for fewer threads to be chosen


class ThreadAutotuner:
    def __init__(self, max_threads: int) -> None:
        smaller = {math.ceil(max_threads * fraction) for fraction in (3 / 4, 1 / 2, 1 / 4)}
        self._candidates = [max_threads, *sorted(smaller - {1, max_threads}, reverse=True)]
        self._pending_trials: deque[int] = deque()
        self._best_times: dict[int, float] = {}
        self._steps_until_trials = _STEPS_PER_TRIAL
        self.thread_count = max_threads

    def record_step(self, seconds_per_row: float) -> None:
        """Record the time of a step that used `thread_count`, and choose the next step's."""
        if self._pending_trials:
            count = self._pending_trials.popleft()
            self._best_times[count] = min(seconds_per_row, self._best_times.get(count, math.inf))
        else:
            self._steps_until_trials -= 1
            if self._steps_until_trials:
                return
            for count in self._candidates:
                self._pending_trials += [count] * _STEPS_PER_TRIAL
            self._best_times = {}
            self._steps_until_trials = _STEPS_BETWEEN_TRIALS
        self.thread_count = self._pending_trials[0] if self._pending_trials else self._choose_best()

    def _choose_best(self) -> int:
        best = self._candidates[0]
        for count in self._candidates:
            if self._best_times[count] < _REQUIRED_TIME_RATIO * self._best_times[best]:
                best = count
        return best
