"""Runs the built-in `lstm` and `gru` cells on PyTorch's fused operators, which call cuDNN."""

import numpy as np
import torch
from torch import Tensor

from seqmnist.backends.torch_operations import TORCH_OPERATIONS
from seqmnist.compiler.interpreter import OperationTable, evaluate_graph
from seqmnist.compiler.ir import Value
from seqmnist.integrations.torch.interpreter import disable_autocast, list_step_rows
from seqmnist.model.builtin_matching import BuiltinLayer

# For each of PyTorch's gates, its index in a BuiltinLayer.
_GATE_ORDERS = {"LSTM": (0, 1, 2, 3), "GRU": (1, 0, 2)}


def run_fused_operator(
    layer: BuiltinLayer,
    x: Tensor,
    lengths: Tensor | None,
    state: Tensor,
    weights: dict[Value, Tensor],
    reverse: bool,
    time_major: bool,
) -> tuple[Tensor, Tensor]:
    """Return y and the final state. The other arguments are those of `Layer.run_scan`."""
    is_lstm = layer.layer_type == "LSTM"
    # The options after the parameters: bias, layer count, dropout, training, bidirectional.
    options = _convert_weights(layer, weights, x), True, 1, 0.0, torch.is_grad_enabled(), False

    def call_operator(inputs: list[Tensor], state: Tensor, *layout: bool) -> tuple[Tensor, Tensor]:
        states = [part.contiguous() for part in state[None].chunk(2 if is_lstm else 1, 2)]
        operator = getattr(torch, layer.layer_type.lower())
        with disable_autocast(x):
            y, *states = operator(*inputs, states if is_lstm else states[0], *options, *layout)
        return y, torch.cat(states, 2)[0]

    if lengths is None:
        time_axis = 0 if time_major else 1
        y, state = call_operator([x.flip(time_axis) if reverse else x], state, not time_major)
        return y.flip(time_axis) if reverse else y, state
    order_array, step_rows = list_step_rows(x.shape, lengths, reverse, time_major)
    order = torch.tensor(order_array, device=x.device)
    rows = torch.tensor(np.concatenate(step_rows), device=x.device)
    batch_sizes = torch.tensor(list(map(len, step_rows)), device="cpu")
    y, state = call_operator([x[rows], batch_sizes], state[order])
    return y[rows.argsort()], state[order.argsort()]


def _convert_weights(layer: BuiltinLayer, weights: dict[Value, Tensor], x: Tensor) -> list[Tensor]:
    """Return both matrices and both biases as views of one buffer, as cuDNN expects."""
    # The only constant is a zero bias, and a CUDA graph could not capture its copy to the device.
    operations: OperationTable = {
        **TORCH_OPERATIONS,
        "constant": lambda *shape: x.new_zeros(shape[:2]),
    }
    kernel, recurrent_kernel, biases = evaluate_graph(layer[1:], weights, operations)
    recurrent_bias = biases[1] if len(biases) > 1 else torch.zeros_like(biases[0])
    parameters = [kernel.T, recurrent_kernel.T, biases[0], recurrent_bias]
    order = _GATE_ORDERS[layer.layer_type]
    gates = [parameter.chunk(len(order)) for parameter in parameters]
    buffer = torch.cat([chunks[index].flatten() for chunks in gates for index in order])
    parts = buffer.split([parameter.numel() for parameter in parameters])
    return list(map(Tensor.view_as, parts, parameters, strict=True))
