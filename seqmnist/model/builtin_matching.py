"""Matches a Step, by its digest, to the LSTM or GRU that Keras, ONNX and cuDNN implement."""

from typing import NamedTuple

import numpy as np

from seqmnist.cells.gru import GRU
from seqmnist.cells.lstm import LSTM
from seqmnist.compiler.ir import Value
from seqmnist.compiler.ops import concat
from seqmnist.compiler.serialization import compute_step_digest
from seqmnist.compiler.step import Step


class BuiltinLayer(NamedTuple):
    """The name of a Keras layer class, and a step's weights in that layer's layout."""

    layer_type: str  # "LSTM" or "GRU"
    kernel: Value  # [I, gates * H]
    recurrent_kernel: Value  # [H, gates * H]
    bias: Value  # [1, 4 * H] for an LSTM; [2, 3 * H], input and recurrent, for a GRU


def match_builtin_layer(step: Step) -> BuiltinLayer | None:
    """Return the Keras layer that computes the same equations as `step`, or None."""
    I = step.inputs
    H = step.output.width
    weights = step.weight_values
    if compute_step_digest(step) == compute_step_digest(LSTM().trace(I, H, 1)):
        return BuiltinLayer(
            "LSTM",
            kernel=weights["kernel"][:I, :],
            recurrent_kernel=weights["kernel"][I:, :],
            bias=weights["bias"],
        )
    if compute_step_digest(step) == compute_step_digest(GRU().trace(I, H, 1)):
        input_bias = concat(weights["gates_bias"], weights["from_input_bias"])
        recurrent_bias = concat(np.zeros(2 * H), weights["from_state_bias"])
        return BuiltinLayer(
            "GRU",
            kernel=concat(weights["gates"][:I, :], weights["from_input"]),
            recurrent_kernel=concat(weights["gates"][I:, :], weights["from_state"]),
            bias=concat(input_bias, recurrent_bias, axis=0),
        )
    return None
