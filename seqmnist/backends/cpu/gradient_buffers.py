"""The memory to which a `CpuScan` writes its weight gradients, and their copies for the caller."""

import ctypes
from typing import Any

import numpy as np

from seqmnist.backends.cpu.arrays import view_memory
from seqmnist.backends.cpu.codegen.transpose import TransposeArguments, emit_transpose
from seqmnist.backends.cpu.options import CpuOptions
from seqmnist.backends.cpu.runtime.buffers import get_address
from seqmnist.backends.cpu.runtime.jit import as_callable, compile_function
from seqmnist.backends.cpu.runtime.thread_pool import make_argument_buffer
from seqmnist.compiler.ir import Value, topological_sort
from seqmnist.compiler.ops import concat
from seqmnist.compiler.scan_graph import ScanGraphs
from seqmnist.compiler.simplify import simplify_value
from seqmnist.compiler.step import Step


class GradientBuffers:
    """The gradient of a weight W that is used as `x @ W.T` is computed transposed, as `x.T @ d`.

    Products with the same right operand d share one GEMM, which packs d once. That makes the
    backward pass of PyTorch's LSTM up to a tenth faster.

    Attributes:
        graphs: the given graphs, with those gradients transposed.
        arrays: the destination of the gradient of each trainable weight.
    """

    def __init__(self, step: Step, graphs: ScanGraphs, options: CpuOptions) -> None:
        self._options = options
        self._shapes = {name: spec.shape for name, spec in step.weights.items() if spec.trainable}
        forward_values = set(topological_sort(graphs.forward.results))
        self._transposed = {
            name: transposed
            for name, gradient in graphs.weight_gradients.items()
            if gradient.shape == self._shapes[name]
            and (transposed := _transpose_gradient(gradient, forward_values)) is not None
        }
        self.graphs = graphs._replace(weight_gradients=graphs.weight_gradients | self._transposed)
        self.arrays = {
            name: np.zeros(shape[::-1] if name in self._transposed else shape, np.float32)
            for name, shape in self._shapes.items()
        }
        self._addresses = {name: get_address(array) for name, array in self.arrays.items()}
        if self._transposed:
            self._run_transpose = as_callable(compile_function(options.target, emit_transpose))

    def copy_gradients(self) -> dict[str, Any]:
        """Return a new array with the gradient of each trainable weight, in the weight's layout."""
        gradients = {}
        for name, shape in self._shapes.items():
            gradients[name] = self._options.arrays.allocate(*shape)
            address = self._options.arrays.locate_contiguous(name, gradients[name], shape)
            source = self.arrays[name]
            if name not in self._transposed:
                ctypes.memmove(address, self._addresses[name], source.nbytes)
            elif min(shape) < self._options.target.lanes:
                view_memory(address, *shape)[...] = source.T
            else:
                arguments = TransposeArguments(self._addresses[name], address, *source.shape)
                self._run_transpose(make_argument_buffer(arguments))
        return gradients


def _transpose_gradient(gradient: Value, forward_values: set[Value]) -> Value | None:
    """Return `gradient.T` if that consists of products whose left operand is a forward value."""
    if gradient.operation == "outer" and gradient.arguments[1] in forward_values:
        return simplify_value(gradient.T)
    if gradient.operation == "concat":
        parts = [_transpose_gradient(part, forward_values) for part in gradient.arguments]
        transposed_parts = [part for part in parts if part is not None]
        if len(transposed_parts) == len(parts):
            return concat(*transposed_parts, axis=1 - gradient.attributes.axis)
    return None
