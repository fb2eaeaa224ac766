"""Estimate the memory of training and evaluation, and reject a job that would not fit."""

import math

from seqmnist.backends.cpu.lowering import lower_graphs
from seqmnist.backends.cpu.program import CHECKPOINT, FLOAT32_BYTES, TAPE
from seqmnist.compiler.step import Step
from seqmnist.config import Config
from seqmnist.data.examples import Examples
from seqmnist.errors import InputError
from seqmnist.model.architecture import Architecture, LayerDirection
from seqmnist.model.scan_graphs import build_direction_graphs
from seqmnist.utils.resource_limits import get_memory_limits

MAX_SEQUENCE_LENGTH = 2_000_000  # steps; a language model's text is evaluated in windows
MAX_CHUNK_FLOATS = 1 << 24  # class probabilities are computed in chunks of at most this size
_STATE_COPIES = 4  # the state and its gradient, in the scratch and in I/O buffers
_WEIGHT_COPIES = 12  # the weights, their gradients and moments, and a checkpoint's copies
_HEAD_ACTIVATION_COPIES = 3
_EVALUATION_ACTIVATION_COPIES = 6
_PREDICTION_COPIES = 3
_MIN_CHECKED_BYTES = 1 << 28  # a smaller evaluation does not query the system


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, under any cgroup or RLIMIT_AS."""
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    available_bytes = [psutil.virtual_memory().available]
    available_bytes += [limit - usage.rss for limit in get_memory_limits()]
    if hasattr(psutil, "RLIMIT_AS"):
        address_space_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space_limit > 0:
            available_bytes.append(address_space_limit - usage.vms)
    return int(min(available_bytes))


def check_training_memory(
    architecture: Architecture,
    config: Config,
    batch_shape: tuple[int, int],
    recomputes_activations: bool,
) -> None:
    """Raise InputError unless the weights and the largest batch fit in memory.

    Args:
        batch_shape: (B, T) of the largest batch.
        recomputes_activations: the capability of that name in the engine's `EngineSpec`.
    """
    batch_size, step_count = batch_shape
    step_bytes = 0
    for layer in architecture.layers:
        if recomputes_activations:
            direction_bytes = _estimate_compiled_step_bytes(
                architecture, layer[0], config, step_count
            )
        else:
            direction_bytes = _estimate_interpreted_step_bytes(layer[0].step)
        step_bytes += len(layer) * direction_bytes
    head_width = architecture.objective.output_width + config.dense
    target_bytes = _HEAD_ACTIVATION_COPIES * head_width * FLOAT32_BYTES
    target_count = step_count if architecture.per_step else 1
    activation_bytes = batch_size * (step_count * step_bytes + target_count * target_bytes)
    weight_count = sum(map(math.prod, architecture.get_weight_shapes().values()))
    weight_bytes = _WEIGHT_COPIES * weight_count * FLOAT32_BYTES

    required_bytes = weight_bytes + activation_bytes
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        options = "--hidden or --layers" if weight_bytes > activation_bytes else "--batch-size"
        raise InputError(
            f"{architecture.parameter_count:,} parameters with batches of {batch_size:,} x "
            f"{step_count:,} steps need about {required_bytes / 1e9:.1f} GB, and "
            f"{available_bytes / 1e9:.1f} GB are free. Lower {options}."
        )


def check_evaluation_memory(architecture: Architecture, examples: Examples) -> None:
    """Raise InputError unless the longest sequence and its predictions fit in memory."""
    max_length = int(examples.transformed_lengths.max())
    if max_length > MAX_SEQUENCE_LENGTH:
        raise InputError(
            f"a sequence has {max_length:,} steps, and the limit is {MAX_SEQUENCE_LENGTH:,}. "
            "Split it into shorter sequences."
        )
    activation_count = _EVALUATION_ACTIVATION_COPIES * max_length * architecture.max_width
    target_count = max_length if examples.per_step else 1
    if examples.targets.ndim > 1:  # numeric predictions are not chunked
        target_count = examples.target_count
    prediction_count = _PREDICTION_COPIES * target_count * architecture.objective.output_width
    required_bytes = (activation_count + prediction_count) * FLOAT32_BYTES
    if required_bytes <= _MIN_CHECKED_BYTES:
        return
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise InputError(
            f"scoring {len(examples):,} sequences of up to {max_length:,} steps needs about "
            f"{required_bytes / 1e9:.1f} GB, and {available_bytes / 1e9:.1f} GB are free. "
            "Split the data into smaller files."
        )


def _estimate_compiled_step_bytes(
    architecture: Architecture, direction: LayerDirection, config: Config, step_count: int
) -> int:
    """Return the bytes per step of one sequence: the tape's row, x, y and their gradients.

    The tape is lowered for float32, which is an upper bound for every precision.
    """
    graphs = build_direction_graphs(
        architecture, direction, True, config.input_dropout, config.dropout
    )
    program = lower_graphs(graphs, FLOAT32_BYTES).forward.program
    tape_bytes = program.row_strides[TAPE]
    if program.has_checkpoints:
        checkpoint_bytes = program.row_strides[CHECKPOINT]
        # The replayed history and the scratch copies of the state are spread over the steps.
        copy_count = program.block_steps + _STATE_COPIES
        tape_bytes += checkpoint_bytes // program.block_steps
        tape_bytes += checkpoint_bytes * copy_count // step_count
    return tape_bytes + 2 * (direction.step.inputs + direction.step.output.width) * FLOAT32_BYTES


def _estimate_interpreted_step_bytes(step: Step) -> int:
    """Return the bytes per step of one sequence, if every intermediate value is saved."""
    if step.unsupported_operation:  # its intermediate values are unknown, so assume an LSTM's
        return (3 * step.inputs + 24 * step.output.width) * FLOAT32_BYTES
    value_widths = [value.width for value in step.values if not value.is_batch_invariant]
    return (2 * step.inputs + sum(value_widths)) * FLOAT32_BYTES
