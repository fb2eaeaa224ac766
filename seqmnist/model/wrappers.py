"""Residual, normalization and pooling wrappers. Each maps a Step to a Step, for any engine."""

import dataclasses

import numpy as np

from seqmnist.cells.base import make_initial_state
from seqmnist.compiler.ir import Value, make_weight
from seqmnist.compiler.ops import layer_norm, maximum
from seqmnist.compiler.step import State, Step, Weight, make_state_input

NORM_INITIAL_VALUES = {"norm/gain": 1.0, "norm/bias": 0.0}


def add_residual(step: Step, residual: Value) -> Step:
    """Add `residual`, a function of `step.x`, to the output."""
    return dataclasses.replace(step, output=step.output + residual)


def add_layer_norm(step: Step) -> Step:
    """Apply layer normalization to the output, with a learned gain and bias."""
    shape = (step.output.width,)
    gain = make_weight("norm/gain", shape)
    bias = make_weight("norm/bias", shape)
    weights = {**step.weights, **dict.fromkeys(NORM_INITIAL_VALUES, Weight(shape))}
    return dataclasses.replace(step, weights=weights, output=layer_norm(step.output) * gain + bias)


def add_pooling(step: Step, pool: str) -> Step:
    """Replace the output by its running maximum or mean, for `pool` "max" or "mean".

    The last step's output is then the pooled value of the whole sequence.
    """
    width = step.output.width
    pooled = make_state_input("pool/value", width)
    states = dict(step.states)
    if pool == "max":
        output = maximum(pooled, step.output)
        lowest_float = float(np.finfo(np.float32).min)
        states["pool/value"] = State(make_initial_state(lowest_float, width), output)
    else:
        count = make_state_input("pool/count", 1) + 1
        output = pooled + (step.output - pooled) * (1 / count)
        states["pool/value"] = State(make_initial_state(0.0, width), output)
        states["pool/count"] = State(make_initial_state(0.0, 1), count)
    return dataclasses.replace(step, states=states, output=output)
