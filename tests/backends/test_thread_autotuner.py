from collections import Counter

import pytest

from seqmnist.backends.cpu.runtime.thread_autotuner import ThreadAutotuner


def count_steps_by_threads(autotuner, get_step_time, step_count=1000):
    counts = Counter()
    for _ in range(step_count):
        counts[autotuner.thread_count] += 1
        autotuner.record_step(get_step_time(autotuner.thread_count))
    return counts


@pytest.mark.parametrize(("fast_cores", "slow_cores"), [(2, 0), (16, 0), (4, 4), (8, 2), (4, 12)])
def test_autotuner_excludes_slow_cores(fast_cores, slow_cores):
    def get_step_time(thread_count):
        return (1 if thread_count <= fast_cores else 5) / thread_count

    counts = count_steps_by_threads(ThreadAutotuner(fast_cores + slow_cores), get_step_time)
    assert counts[fast_cores] > 980


def test_autotuner_follows_changing_load():
    def time_idle(thread_count):
        return 1 / thread_count

    def time_busy(thread_count):
        return abs(thread_count - 4) + 1

    autotuner = ThreadAutotuner(8)
    for expected, get_step_time in ((8, time_idle), (4, time_busy), (8, time_idle)):
        count_steps_by_threads(autotuner, get_step_time, 1100)
        assert count_steps_by_threads(autotuner, get_step_time).most_common(1)[0][0] == expected
