"""The Triton functions that generated kernels call."""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton interprets annotations, and needs them only for compile-time constants.

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    """The Taylor series keeps the relative error small near 0."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 0.03, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    log1p = tl.where(rounded == 1, small, tl.log(rounded) * small / (rounded - 1))
    return tl.maximum(x, 0.0) + log1p


@triton.jit
def locate_sequence(bounds, step_count, time_major, reverse):
    """Return this program's first row, row stride and length, and the steps of earlier sequences.

    If `step_count` is 0, sequence `i` has the rows from `bounds[i]` to `bounds[i + 1]`.
    """
    sequence = tl.program_id(0).to(tl.int64)
    is_ragged = step_count == 0
    start = tl.load(bounds + sequence, is_ragged, 0) + sequence * step_count
    stop = tl.load(bounds + sequence + 1, is_ragged, 0) + (sequence + 1) * step_count
    row_stride = tl.where(time_major != 0, tl.num_programs(0), 1).to(tl.int64)
    first_row = tl.where(time_major != 0, sequence, start)
    first_row += reverse * (stop - start - 1) * row_stride
    return first_row, (1 - 2 * reverse) * row_stride, (stop - start).to(tl.int32), start


@triton.jit
def load_column(vector, start, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """Return `vector[start : start + ROWS, None]`, padded with zeros beyond DEPTH."""
    rows = start + tl.arange(0, ROWS)[:, None]
    if DEPTH % ROWS == 0:
        column = tl.load(vector + rows)
    else:
        column = tl.load(vector + rows, rows < DEPTH, 0.0)
    return column


@triton.jit
def load_tile(columns, mask, start, ROWS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr):
    """Return ROWS rows of a [DEPTH, WIDTH] matrix. `columns` points into its first row."""
    rows = start + tl.arange(0, ROWS)[:, None]
    pointers = columns[None, :] + rows * WIDTH
    if mask is not None:
        tile = tl.load(pointers, mask[None, :] & (rows < DEPTH), 0.0)
    elif DEPTH % ROWS != 0:
        tile = tl.load(pointers, rows < DEPTH, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def send_values(mailbox, values, mask, tag):
    """Write each value with the step's `tag` as one 64-bit word, so that no fence is needed."""
    bits = values.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(mailbox, tag.to(tl.int64) << 32 | bits, mask)


@triton.jit
def receive_values(mailbox, destination, tag, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr):
    """Wait until all WIDTH words have `tag`, and copy their values to `destination`."""
    columns = tl.arange(0, PADDED_WIDTH)
    mask = columns < WIDTH
    words = tl.load(mailbox + columns, mask, 1 << 62, volatile=True)
    while tl.min((words >> 32).to(tl.int32)) < tag:
        words = tl.load(mailbox + columns, mask, 1 << 62, volatile=True)
    tl.store(destination + columns, words.to(tl.int32).to(tl.float32, bitcast=True), mask)
