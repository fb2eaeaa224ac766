"""The machine's peak arithmetic rate: multiply-adds on registers, with no memory traffic."""

from benchmarks.common import measure_median_seconds
from seqmnist.backends.cpu.codegen.ir_builder import Variable, get_target, loop
from seqmnist.backends.cpu.codegen.vector import load_vector, store_vector
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime.buffers import allocate_aligned, get_address
from seqmnist.backends.cpu.runtime.command_queue import CommandQueue
from seqmnist.backends.cpu.runtime.thread_pool import make_job_table

ITERATION_COUNT = 5_000_000
CHAIN_COUNT = 12  # fills every pipeline, and fits in 16 registers


def emit_multiply_adds(arguments, dtype):
    memory = arguments[1].as_address()
    addresses = [memory + index * get_target().vector_bytes for index in range(CHAIN_COUNT + 1)]
    factor = load_vector(addresses.pop())
    accumulators = [Variable(load_vector(address)) for address in addresses]
    for _ in loop(ITERATION_COUNT):
        for accumulator in accumulators:
            accumulator.set(dtype.multiply_add(factor, factor, accumulator.get()))
    for address, accumulator in zip(addresses, accumulators, strict=True):
        store_vector(address, accumulator.get())


def measure_peak_flops(thread_count, precision="float32"):
    options = CpuOptions(thread_count, precision)
    lanes = options.target.lanes
    memory = allocate_aligned(thread_count, CHAIN_COUNT + 1, lanes)
    memory[...] = 0.37
    function = options.compile_kernel(emit_multiply_adds)
    jobs = make_job_table((function, get_address(thread_memory)) for thread_memory in memory)
    launch = CommandQueue(thread_count, cost=10**12).enqueue_phase(jobs).build_launcher()
    flops_per_instruction = 2 * lanes * options.dtype.elements_per_word
    instruction_count = thread_count * ITERATION_COUNT * CHAIN_COUNT
    return instruction_count * flops_per_instruction / measure_median_seconds(launch, 0.3)
