import importlib
import itertools
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import seqmnist
from seqmnist.backends.cpu import backend
from seqmnist.backends.cpu.backend import CpuScan
from seqmnist.backends.cpu.codegen import work_stealing
from seqmnist.backends.cpu.codegen.ir_builder import loop
from seqmnist.backends.cpu.codegen.vector import load_vector, store_vector
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime import command_queue, thread_pool
from seqmnist.backends.cpu.runtime.batch_partition import partition_sequences
from seqmnist.backends.cpu.runtime.buffers import allocate_aligned, get_address
from seqmnist.backends.cpu.runtime.command_queue import CommandQueue
from seqmnist.backends.cpu.runtime.jit import compile_function
from seqmnist.backends.cpu.runtime.thread_pool import (
    SHORT_SPIN_SECONDS,
    ThreadPool,
    get_thread_pool,
    make_job_table,
)
from seqmnist.backends.cpu.target import get_host_target
from seqmnist.cells import get_builtin_cell
from seqmnist.compiler.scan_graph import GradientSpec, ScanOptions
from tests.helpers import load_mnist_test

requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform has no fork")


def emit_increment(arguments):
    """destination = source + arguments[3], in steps of 1."""
    destination = arguments[1].as_address()
    store_vector(destination, load_vector(arguments[2].as_address()))
    for _ in loop(arguments[3]):
        store_vector(destination, load_vector(destination) + 1)


def check_phases(thread_count, job_count, phase_count, increment):
    """Each job reads the result of another job of the previous phase."""
    counters = allocate_aligned(2, job_count, 16, zeros=True)
    function = compile_function(get_host_target(), emit_increment)
    tables = [
        make_job_table(
            (function, get_address(output[job]), get_address(source[job - 1]), increment)
            for job in range(job_count)
        )
        for source, output in (counters, counters[::-1])
    ]
    queue = CommandQueue(thread_count, cost=10**12)
    for phase in range(phase_count):
        queue.enqueue_phase(tables[phase % 2])
    queue.build_launcher()()
    assert (counters[phase_count % 2, :, 0] == phase_count * increment).all()


def run_script(script):
    command = [sys.executable, "-c", f"from tests.backends.test_thread_pool import *\n{script}"]
    return subprocess.check_output(command, timeout=120)


@pytest.mark.parametrize(("thread_count", "job_count"), [(1, 3), (2, 2), (2, 9), (6, 3), (6, 20)])
def test_each_job_runs_once_whether_workers_spin_or_sleep(thread_count, job_count):
    check_phases(thread_count, job_count, 5000, 20)
    for delay in np.geomspace(1e-5, 3e-3, 60):  # around the spin timeout
        time.sleep(delay)
        check_phases(thread_count, job_count, 2, 100_000)


def test_idle_workers_sleep():
    script = """
check_phases(3, 3, 9, 9)
time.sleep(0.5)
start_time = time.process_time()
time.sleep(0.5)
print(time.process_time() - start_time)
"""
    assert float(run_script(script)) < 0.05


@requires_fork
def test_forked_child_creates_its_own_pool_and_exits():
    script = """
check_phases(2, 2, 9, 9)
child_pid = os.fork()
check_phases(2, 2, 99, 9)
if child_pid:
    print(os.wait()[1])
"""
    assert int(run_script(script)) == 0


@requires_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_child_forked_during_prediction_can_predict(mnist_run):
    model = seqmnist.load(mnist_run["run"])
    images = load_mnist_test().items[:2]
    expected = model.predict(images)
    with model.engine._lock:  # as a thread that is predicting holds it
        child_pid = os.fork()
        if child_pid == 0:
            try:
                signal.alarm(60)
                os._exit(model.predict(images) != expected)
            finally:
                os._exit(2)
    assert os.waitpid(child_pid, 0)[1] == 0


def test_models_can_predict_from_several_threads(mnist_run):
    models = [seqmnist.load(mnist_run["run"], threads=2) for _ in range(2)]
    batches = np.split(load_mnist_test().items[:2400], 24)

    def predict_batch(index):
        return models[index % 2].predict(batches[index])

    expected = list(map(predict_batch, range(24)))
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(predict_batch, range(24))) == expected


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_work_stealing_changes_no_bit(precision, monkeypatch):
    step = get_builtin_cell("ln-lstm")().trace(5, 100, 10)
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(w.shape, "f4") / 10 for name, w in step.weights.items()}
    lengths = rng.integers(40, 90, 40)
    x = rng.standard_normal((lengths.sum(), 5), "f4")
    d_y = rng.standard_normal((lengths.sum(), 100), "f4")

    def compute_bytes(thread_count):
        options = ScanOptions(training=True, input_dropout=0.2)
        spec = GradientSpec(inputs=True, states=True)
        scan = CpuScan(step, options, spec, CpuOptions(thread_count, precision))
        y, final_state, tape = scan.forward(x, lengths, None, weights)
        d_x, d_state, d_weights = scan.backward(tape, d_y)
        return [array.tobytes() for array in (y, final_state, d_x, d_state, *d_weights.values())]

    expected = compute_bytes(1)
    monkeypatch.setattr(
        backend,
        "partition_sequences",
        lambda lengths, *_, **__: partition_sequences(lengths, 2, True),
    )
    pool_state = get_thread_pool(5, SHORT_SPIN_SECONDS).state
    pool_state[work_stealing.SPLIT_JOB] = 0
    pool_state[work_stealing.IDLE_COUNT] += 1  # shards split, however the system schedules threads
    try:
        for _ in range(5):
            assert compute_bytes(5) == expected
    finally:
        pool_state[work_stealing.IDLE_COUNT] -= 1
    assert pool_state[work_stealing.SPLIT_JOB] != 0


@pytest.mark.parametrize(
    ("thread_count", "core_count", "expected"), [(2, 1.1, 1), (2, 1.5, 2), (6, 3.1, 3), (6, 0.2, 1)]
)
def test_pool_backs_off_under_contention_and_recovers(
    thread_count, core_count, expected, monkeypatch
):
    pool = ThreadPool(thread_count, 1e-4)
    monkeypatch.setattr(command_queue, "get_thread_pool", lambda *_: pool)
    idle_state = thread_count, pool.state[work_stealing.SPIN_LIMIT]

    def count_states(utilization, cores):
        """Count (active threads, spin limit) over 100 dispatches of a simulated 0.1 seconds."""
        clocks = itertools.cycle([(0, 0, 0), (0.1, 0.1 * utilization, 0.1 * cores)])
        monkeypatch.setattr(thread_pool, "_read_clocks", clocks.__next__)
        counts = Counter()
        for _ in range(100):
            check_phases(thread_count, 7, 2, 10)
            counts[tuple(pool.state[[work_stealing.ACTIVE_COUNT, work_stealing.SPIN_LIMIT]])] += 1
        return counts

    assert count_states(0.95, thread_count) == {idle_state: 100}
    [((active_count, spin_limit), dispatch_count)] = count_states(0.6, core_count).most_common(1)
    assert active_count == expected
    assert spin_limit < idle_state[1] / 10
    assert dispatch_count > 85
    assert count_states(0.95, thread_count)[idle_state] > 65
    assert count_states(0.95, thread_count) == {idle_state: 100}


@requires_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_waits_for_a_reader_that_is_importing(mnist_run, tmp_path, monkeypatch):
    (tmp_path / "slow_reader_library.py").write_text("import time\ntime.sleep(0.3)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "seqmnist.inference.model.read_inputs",
        lambda *_: importlib.import_module("slow_reader_library"),
    )
    model = seqmnist.load(mnist_run["run"])
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(model.read_inputs, "image.png")
        while "slow_reader_library" not in sys.modules and not future.done():
            time.sleep(0.001)
        child_pid = os.fork()
        if child_pid == 0:
            try:
                signal.alarm(20)
                model.read_inputs("image.png")
                os._exit(0)
            finally:
                os._exit(2)
    assert os.waitpid(child_pid, 0)[1] == 0
