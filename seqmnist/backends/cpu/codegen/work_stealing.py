"""The thread pool's dispatch, work-stealing, spinning and sleeping, emitted as machine code.

A job is an argument buffer whose first word is the function to call with it. A free thread takes
the next job. A long job periodically checks for an idle thread, and splits off part of its work.

Waking a thread takes longer than a whole pass of a small model, so an idle thread spins briefly
before it sleeps.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seqmnist.backends.cpu.codegen.ir_builder import (
    I32,
    I64,
    VOID,
    Address,
    Bool,
    Int,
    IntField,
    IntLike,
    PointerField,
    Variable,
    as_int,
    call_intrinsic,
    get_builder,
    get_target,
    load_arguments,
    loop,
    store_arguments,
    when,
    while_loop,
)

JOB_WORDS = 24
JOB_BYTES = 8 * JOB_WORDS
# The thread that runs a job fills in its last two words.
JOB_WORKSPACE = JOB_WORDS - 1  # the address of the thread's private memory
_JOB_POOL = JOB_WORDS - 2  # the address of the pool state, or 0 if the job runs serially

# Word indices of the pool state.
_UNCLAIMED_COUNT = 0  # it may fall below zero
_UNFINISHED_COUNT = 1
_BACK_INDEX = 2  # the next job that a worker takes
_JOB_TABLE = 3
_IS_DISPATCHING = 4
IS_SHUT_DOWN = 5
SPIN_LIMIT = 6
ACQUIRE_FUNCTION = 7
RELEASE_FUNCTION = 8
THREAD_COUNT = 9
ACTIVE_COUNT = 10  # a dispatch wakes no thread with this id or a higher one
IDLE_COUNT = 24  # the threads that are spinning; it starts another cache line
_IS_SPLIT_RESERVED = 25
_IS_SPLIT_READY = 26
SPLIT_JOB = 32  # room for one job that was split off
WORKER_STATES = SPLIT_JOB + JOB_WORDS  # (is_asleep, lock) for each thread; the caller has id 0

_FLUSH_DENORMALS = 0x8040  # the FTZ and DAZ bits of MXCSR


class DispatchArguments(NamedTuple):
    pool: PointerField
    jobs: PointerField
    phase_bounds: PointerField  # the index of each phase's first job, and the job count
    phase_count: IntField
    workspace: IntField


class WorkerArguments(NamedTuple):
    pool: PointerField
    worker_id: IntField
    workspace: IntField


class TeamArguments(NamedTuple):
    get_thread_id: PointerField  # omp_get_thread_num
    dispatch: PointerField
    dispatch_arguments: PointerField
    run_worker: PointerField
    worker_arguments: PointerField  # the address of each thread's WorkerArguments


def _atomic_load(pool: Address, index: IntLike) -> Int:
    return Int(get_builder().load_atomic((pool + 8 * index).value, "seq_cst", 8, typ=I64))


def _atomic_update(operation: str, pool: Address, index: IntLike, operand: IntLike) -> Int:
    """Apply "xchg" or "add" to a word, and return its previous value."""
    address = (pool + 8 * index).value
    return Int(get_builder().atomic_rmw(operation, address, as_int(operand).value, "seq_cst"))


def _emit_pause() -> None:
    """Emit a spin-loop hint. Arm's `yield` takes no time, so `isb` is used there."""
    if get_target().is_x86:
        call_intrinsic("llvm.x86.sse2.pause", VOID)
    elif get_target().is_arm:
        call_intrinsic("llvm.aarch64.isb", VOID, I32(15))


def emit_spin(arguments: Address) -> None:
    """Spin for `arguments[0]` iterations, to calibrate the spin limit."""
    for _ in loop(arguments[0]):
        _atomic_load(arguments, 0)
        _emit_pause()


@contextlib.contextmanager
def _flush_denormals() -> Iterator[None]:
    """Treat denormals as zero within the block. Vanishing gradients would stall x86 otherwise."""
    if not get_target().is_x86:
        yield
        return
    saved_mode = Variable(Int(I32(0)))
    call_intrinsic("llvm.x86.sse.stmxcsr", VOID, saved_mode.address.value)
    mode = Variable(Int(get_builder().or_(saved_mode.get().value, I32(_FLUSH_DENORMALS))))
    call_intrinsic("llvm.x86.sse.ldmxcsr", VOID, mode.address.value)
    yield
    call_intrinsic("llvm.x86.sse.ldmxcsr", VOID, saved_mode.address.value)


def _emit_wait(pool: Address, worker_id: Int, is_caller: bool) -> None:
    """Spin and then sleep, until there is work or the caller's phase has finished."""

    def should_wake() -> Bool:
        has_split_job = _atomic_load(pool, _IS_SPLIT_READY) > 0
        if is_caller:
            return has_split_job | _atomic_load(pool, _UNFINISHED_COUNT).equals(0)
        has_job = _atomic_load(pool, _UNCLAIMED_COUNT) > 0
        return has_split_job | has_job | (_atomic_load(pool, IS_SHUT_DOWN) > 0)

    remaining_spins = Variable(pool[SPIN_LIMIT])
    asleep_index = WORKER_STATES + 2 * worker_id
    _atomic_update("add", pool, IDLE_COUNT, 1)
    with while_loop(lambda: ~should_wake() & (remaining_spins.get() > 0)):
        _emit_pause()
        remaining_spins.set(remaining_spins.get() - 1)
    _atomic_update("add", pool, IDLE_COUNT, -1)
    with while_loop(lambda: ~should_wake()):
        _atomic_update("xchg", pool, asleep_index, 1)
        is_canceled = Variable(as_int(0))
        with when(should_wake()):
            is_canceled.set(_atomic_update("xchg", pool, asleep_index, 0))
        # A thread that clears another's flag releases its lock, and that must be consumed.
        with when(is_canceled.get().equals(0)):
            lock = pool[asleep_index + 1]
            pool[ACQUIRE_FUNCTION].as_address().call(lock.value, I32(1), result_type=I32)


def _emit_wake(pool: Address, start_id: int, stop_id: IntLike) -> None:
    for worker_id in loop(start_id, pool[THREAD_COUNT].minimum(stop_id)):
        asleep_index = WORKER_STATES + 2 * worker_id
        with when(_atomic_update("xchg", pool, asleep_index, 0) > 0):
            pool[RELEASE_FUNCTION].as_address().call(pool[asleep_index + 1].value)


def _emit_run_job(job: Address, pool: IntLike, workspace: Int) -> None:
    job[_JOB_POOL] = pool
    job[JOB_WORKSPACE] = workspace
    job[0].as_address().call(job.value)


@contextlib.contextmanager
def split_work(job: Address, split_job: Sequence[IntLike], condition: Bool) -> Iterator[None]:
    """Within `job`: if `condition` holds and a thread is idle, publish `split_job`.

    The block runs only in that case. If the idle thread falls asleep first, the next free thread
    takes the job.
    """
    pool = job[_JOB_POOL].as_address()
    with (
        when(condition & (job[_JOB_POOL] > 0)),
        when(_atomic_load(pool, IDLE_COUNT) > 0),
        when(_atomic_update("xchg", pool, _IS_SPLIT_RESERVED, 1).equals(0)),
    ):
        _atomic_update("add", pool, _UNFINISHED_COUNT, 1)
        for index, word in enumerate(split_job):
            pool[SPLIT_JOB + index] = word
        _atomic_update("xchg", pool, _IS_SPLIT_READY, 1)
        yield


def _emit_take_jobs(pool: Address, workspace: Int, front: Variable[Int] | None = None) -> None:
    """Run unclaimed jobs, and then any split job.

    The caller takes jobs after the index `front`, and the workers take them from the back.
    """

    def emit_run_and_finish(job: Address) -> None:
        _emit_run_job(job, pool.as_int(), workspace)
        with when(_atomic_update("add", pool, _UNFINISHED_COUNT, -1).equals(1)):
            _emit_wake(pool, 0, 1)

    with while_loop(lambda: _atomic_update("add", pool, _UNCLAIMED_COUNT, -1) > 0):
        if front:
            front.set(front.get() + 1)
        index = front.get() if front else _atomic_update("add", pool, _BACK_INDEX, -1)
        emit_run_and_finish(pool[_JOB_TABLE].as_address() + index * JOB_BYTES)
    with (
        when(_atomic_load(pool, _IS_SPLIT_READY) > 0),
        when(_atomic_update("xchg", pool, _IS_SPLIT_READY, 0) > 0),
    ):
        split_job = store_arguments([pool[SPLIT_JOB + index] for index in range(JOB_WORDS)])
        _atomic_update("xchg", pool, _IS_SPLIT_RESERVED, 0)
        emit_run_and_finish(split_job)


def emit_dispatch(arguments: Address) -> None:
    """Run the phases in order, with a barrier after each. The calling thread takes part."""
    pool, all_jobs, bounds, phase_count, workspace = load_arguments(DispatchArguments, arguments)
    is_busy = _atomic_update("xchg", pool, _IS_DISPATCHING, 1) > 0  # with another user thread
    with _flush_denormals():
        for phase in loop(phase_count):
            jobs = all_jobs + bounds[phase] * JOB_BYTES
            job_count = bounds[phase + 1] - bounds[phase]
            is_serial = is_busy | (job_count < 2) | (pool[ACTIVE_COUNT] < 2)
            with when(is_serial):
                for index in loop(job_count):
                    _emit_run_job(jobs + index * JOB_BYTES, 0, workspace)
            with when(~is_serial):
                _atomic_update("xchg", pool, _JOB_TABLE, jobs.as_int())
                _atomic_update("xchg", pool, _BACK_INDEX, job_count - 1)
                _atomic_update("xchg", pool, _UNFINISHED_COUNT, job_count - 1)
                _atomic_update("xchg", pool, _UNCLAIMED_COUNT, job_count - 1)
                _emit_wake(pool, 1, job_count.minimum(pool[ACTIVE_COUNT]))
                _emit_run_job(jobs, pool.as_int(), workspace)
                front = Variable(as_int(0))
                with while_loop(lambda: _atomic_load(pool, _UNFINISHED_COUNT) > 0):
                    _emit_take_jobs(pool, workspace, front)
                    _emit_wait(pool, as_int(0), is_caller=True)
    with when(~is_busy):
        _atomic_update("xchg", pool, _IS_DISPATCHING, 0)


def emit_worker_loop(arguments: Address) -> None:
    """Run jobs until shutdown. A call with `worker_id` 0 signals the shutdown."""
    pool, worker_id, workspace = load_arguments(WorkerArguments, arguments)
    with when(worker_id.equals(0)):
        _atomic_update("xchg", pool, IS_SHUT_DOWN, 1)
        _emit_wake(pool, 1, pool[THREAD_COUNT])
    with _flush_denormals(), while_loop(lambda: _atomic_load(pool, IS_SHUT_DOWN).equals(0)):
        _emit_take_jobs(pool, workspace)
        _emit_wait(pool, worker_id, is_caller=False)


def emit_team_member(arguments: Address) -> None:
    """The body of an OpenMP parallel region. Thread 0 dispatches, and then stops the others."""
    team = load_arguments(TeamArguments, arguments)
    thread_id = Int(get_builder().zext(team.get_thread_id.call(result_type=I32), I64))
    with when(thread_id.equals(0)):
        team.dispatch.call(team.dispatch_arguments.value)
    team.run_worker.call(team.worker_arguments[thread_id].as_address().value)
