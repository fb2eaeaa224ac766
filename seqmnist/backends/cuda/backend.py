"""`CudaScan`: the CUDA implementation of `backends.base.Scan`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqmnist.backends.base import ScanGradients, ScanResult
from seqmnist.backends.cuda.codegen.kernel import KernelSource, generate_tasks
from seqmnist.backends.cuda.executor import Batch, Executor, make_bounds
from seqmnist.backends.cuda.scheduler import Buffer, Role, schedule_layer
from seqmnist.compiler.ir import Value, make_input, topological_sort
from seqmnist.compiler.scan_graph import GradientSpec, ScanGraph, ScanOptions, build_layer_graphs
from seqmnist.compiler.step import Step


class CudaTape(NamedTuple):
    activations: Sequence[Tensor]  # one for each buffer of `Schedule.tape`
    weights: Mapping[str, Tensor]
    batch: Batch


class CudaScan:
    """Runs `step` on float32 tensors of the current device, from an explicit initial state.

    Args:
        step: specialized for training or for inference.
        gradient_spec: None for no backward pass. Its `states` must be true.
        max_cooperating_parts: how many thread blocks may share the matmuls of one sequence. This
            times the batch size must not exceed the device's multiprocessor count.

    Raises NotImplementedError, with the reason, if `step` cannot be lowered.
    """

    def __init__(
        self, step: Step, gradient_spec: GradientSpec | None = None, max_cooperating_parts: int = 1
    ) -> None:
        self.step = step
        self.graphs = build_layer_graphs(step, ScanOptions(), gradient_spec)
        self._schedule = schedule_layer(self.graphs)
        values = topological_sort(self.graphs.forward.results)
        self.random_values = [value for value in values if value.operation == "uniform"]
        self._constants: dict[tuple[Value, torch.device], Tensor] = {}
        self._forward_tasks = generate_tasks(self._schedule.forward, max_cooperating_parts)
        self._backward_tasks = generate_tasks(self._schedule.backward, max_cooperating_parts)

    @property
    def kernels(self) -> list[KernelSource]:
        tasks = [*self._forward_tasks, *self._backward_tasks]
        return [task for task in tasks if isinstance(task, KernelSource)]

    def forward(
        self,
        x: Tensor,
        lengths: Tensor | None,
        state: Tensor,
        weights: Mapping[str, Tensor],
        seed: int | None = None,
        reverse: bool = False,
        time_major: bool = False,
    ) -> ScanResult[Tensor]:
        """Without `lengths`, all are equal, and with `time_major` the rows of x and y are [T, B].

        Without `seed`, random values come from the device's default generator. A CUDA graph can
        capture a call that has neither.
        """
        batch = Batch(
            len(x),
            len(state),
            make_bounds(lengths, x.device),
            reverse,
            time_major and lengths is None,
        )
        generator = None
        if seed is not None and self.random_values:
            generator = torch.Generator(x.device).manual_seed(seed)
        noise = [batch.draw_uniform(value, generator) for value in self.random_values]
        return self.run_batch(x, batch, state, weights, noise)

    def run_batch(
        self,
        x: Tensor,
        batch: Batch,
        state: Tensor,
        weights: Mapping[str, Tensor],
        noise: Sequence[Tensor],
    ) -> ScanResult[Tensor]:
        """`forward` on given samples: `noise` has [N, width] for each of `random_values`."""
        executor = self._create_executor(batch, weights, {"x": x, "initial_state": state})
        executor.buffers.update(zip(map(Buffer, self.random_values), noise, strict=True))
        executor.run_tasks(self._forward_tasks)
        results = _collect_results(executor, self._schedule.graphs.forward)
        tape = None
        if self._schedule.backward:
            activations = [executor.get_tensor(buffer) for buffer in self._schedule.tape]
            tape = CudaTape(activations, weights, batch)
        y, final_state = _separate_storage(
            [results["y"], results.get("final_state", state)], [x, state]
        )
        return ScanResult(y, final_state, tape)

    def backward(self, tape: CudaTape, d_y: Tensor, d_final_state: Tensor) -> ScanGradients[Tensor]:
        _, graph, weight_gradients = self._schedule.graphs
        if graph is None or self._schedule.backward is None:
            raise ValueError("backward() needs a scan that was compiled with a gradient_spec")
        inputs = {"d_y0": d_y, "d_final_state": d_final_state}
        executor = self._create_executor(tape.batch, tape.weights, inputs)
        executor.buffers.update(zip(self._schedule.tape, tape.activations, strict=True))
        executor.run_tasks(self._backward_tasks)
        for total, carry in self._schedule.backward.accumulators.items():
            sums = executor.buffers[Buffer(carry, Role.FINAL)]
            executor.buffers[Buffer(total)] = sums.sum(0, keepdim=True)
        results = _collect_results(executor, graph)
        names = [name for name, weight in self.step.weights.items() if weight.trainable]
        gradients = [
            executor.evaluate(weight_gradients[name]).reshape(tape.weights[name].shape)
            if name in weight_gradients
            else torch.zeros_like(tape.weights[name])
            for name in names
        ]
        gradients = _separate_storage(
            gradients, [*tape.weights.values(), *self._constants.values()]
        )
        d_weights = dict(zip(names, gradients, strict=True))
        d_initial_state = results.get("d_initial_state", d_final_state)
        return ScanGradients(results.get("d_x"), d_initial_state, d_weights)

    def _create_executor(
        self, batch: Batch, weights: Mapping[str, Tensor], inputs: Mapping[str, Tensor]
    ) -> Executor:
        buffers = {
            Buffer(value): weights[name].reshape(value.shape)
            for name, value in self.step.weight_values.items()
        }
        for name, tensor in inputs.items():
            if tensor.shape[1]:
                buffers[Buffer(make_input(name, tensor.shape[1]))] = tensor
        return Executor(batch, buffers, self._constants)


def _collect_results(executor: Executor, graph: ScanGraph) -> dict[str, Tensor]:
    results = {name: executor.evaluate(value) for name, value in graph.outputs.items()}
    for name, value in graph.final_outputs.items():
        states = value.arguments or [value]  # a carry, or a concatenation of carries
        parts = [executor.buffers[Buffer(state, Role.FINAL)] for state in states]
        results[name] = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    return results


def _separate_storage(tensors: list[Tensor], others: Iterable[Tensor]) -> list[Tensor]:
    """Copy any of `tensors` that shares memory, because the caller may change it in place."""
    addresses = {tensor.untyped_storage().data_ptr() for tensor in others}
    results = []
    for tensor in tensors:
        address = tensor.untyped_storage().data_ptr()
        results.append(tensor.clone() if address in addresses else tensor)
        addresses.add(address)
    return results
