"""The graph interpreter's table of PyTorch operations."""

import torch
from torch import Tensor

from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, OperationTable
from seqmnist.compiler.ir import BATCH

# It lacks "constant", which depends on the dtype and the device.
TORCH_OPERATIONS: OperationTable = {
    **{name: getattr(torch, name) for name in ("add", "subtract", "multiply", "divide", "matmul")},
    **{name: getattr(torch, name) for name in ("negative", "abs", "floor", "sqrt", "exp", "log")},
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "sin", "cos", "erf")},
    "softplus": lambda x: -torch.nn.functional.logsigmoid(-x),  # torch's is linear above 20
    # On a tie the first operand takes the whole gradient, whereas torch.maximum splits it.
    "maximum": lambda a, b: torch.where((a < b) | b.isnan(), b, a),
    "minimum": lambda a, b: torch.where((a > b) | b.isnan(), b, a),
    "stop_gradient": Tensor.detach,
    "greater": lambda a, b: (a > b).to(a.dtype),
    "equal": lambda a, b: (a == b).to(a.dtype),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "transpose": torch.t,
    "reshape": Tensor.reshape,
    "broadcast": lambda x, rows, columns: x.expand(len(x) if rows == BATCH else rows, columns),
    "broadcast_batch": lambda x, like: x.expand(len(like), -1),
    "sum": lambda x, axis: x.sum(axis, keepdim=True),
    "max": lambda x, axis: x.amax(axis, keepdim=True),
    "expand": lambda x, outer, length, inner: (
        x.unflatten(1, (outer, 1, inner)).expand(-1, -1, length, -1).flatten(1)
    ),
    "reduce": lambda x, *group: x.unflatten(1, group).sum(2).flatten(1),
    "slice": NUMPY_OPERATIONS["slice"],
    "concat": lambda *parts_and_axis: torch.cat(parts_and_axis[:-1], parts_and_axis[-1]),
}
