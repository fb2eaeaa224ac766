"""A `CudaScan` as a differentiable function of CUDA tensors. Triton is imported at first use."""

import warnings
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from seqmnist.backends.cuda.codegen.matmul import ON_CHIP_SIZE
from seqmnist.compiler.scan_graph import GradientSpec
from seqmnist.compiler.step import Step
from seqmnist.integrations.torch.compiled_step import CompiledStep
from seqmnist.integrations.torch.cudnn import run_fused_operator
from seqmnist.integrations.torch.interpreter import (
    bind_weights,
    differentiate_scan,
    disable_autocast,
    interpret_scan,
    needs_interpreter,
)
from seqmnist.model.builtin_matching import BuiltinLayer, match_builtin_layer

if TYPE_CHECKING:
    from seqmnist.backends.cuda.backend import CudaScan

_MAX_COOPERATING_PARTS = 16
_MAX_CUDNN_PERSISTENT_WIDTH = 128

# None marks a step that could not be compiled.
_scans: weakref.WeakKeyDictionary[CompiledStep, dict[tuple[Any, ...], CudaScan | None]] = (
    weakref.WeakKeyDictionary()
)
_builtin_layers: weakref.WeakKeyDictionary[CompiledStep, BuiltinLayer | None] = (
    weakref.WeakKeyDictionary()
)


def run_cuda_scan(
    compiled: CompiledStep,
    x: Tensor,
    lengths: Tensor | None,
    state: Tensor,
    weights: list[Tensor],
    reverse: bool,
    time_major: bool,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return y and the final state. The arguments are those of `Layer.run_scan`."""
    if compiled not in _builtin_layers:
        _builtin_layers[compiled] = match_builtin_layer(compiled.step)
    layer = _builtin_layers[compiled] if torch.backends.cudnn.is_acceptable(x) else None
    tensors = [x, state, *weights]
    scan = None
    if layer is None or _is_faster_than_cudnn(layer, x.device, len(state)):
        scan = _get_scan(compiled, tensors, warns=layer is None)
    if scan is None and layer:
        bindings = bind_weights(compiled.step, weights)
        return run_fused_operator(layer, x, lengths, state, bindings, reverse, time_major)
    if scan is None:
        return interpret_scan(compiled.step, x, lengths, state, weights, reverse, time_major, seed)
    options = None if seed is None else int(seed), reverse, time_major
    y, final_state = _CudaScanFunction.apply(scan, options, lengths, *tensors)
    return y.unflatten(0, x.shape[:-1]), final_state


def _is_faster_than_cudnn(layer: BuiltinLayer, device: torch.device, batch_size: int) -> bool:
    """Whether the generated kernel keeps the recurrent weights on chip, and cuDNN does not."""
    hidden_size, gate_width = layer.recurrent_kernel.shape
    capacity = _count_cooperating_parts(device, batch_size) * ON_CHIP_SIZE
    return hidden_size > _MAX_CUDNN_PERSISTENT_WIDTH and hidden_size * gate_width <= capacity


def _count_cooperating_parts(device: torch.device, batch_size: int) -> int:
    """Return the largest power of 2 that gives each thread block its own multiprocessor."""
    count = torch.cuda.get_device_properties(device).multi_processor_count // max(batch_size, 2)
    return min(1 << max(count.bit_length() - 1, 0), _MAX_COOPERATING_PARTS)


def _name_weights(step: Step, weights: Any) -> dict[str, Tensor]:
    return dict(zip(step.weights, weights, strict=True))


def _get_scan(compiled: CompiledStep, tensors: list[Tensor], warns: bool) -> CudaScan | None:
    """Return the verified scan for `tensors`, which are x, the state and the weights, or None.

    If compilation fails and `warns` is true, a warning gives the reason, once.
    """
    if any(type(tensor) not in (Tensor, torch.nn.Parameter) for tensor in tensors):
        return None
    x, state, *weights = tensors
    spec = None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        spec = GradientSpec(inputs=x.requires_grad, states=True)
    part_count = _count_cooperating_parts(x.device, len(state))
    scans = _scans.setdefault(compiled, {})
    key = spec, part_count, x.device
    if key in scans:
        return scans[key]
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "the layer cannot compile its kernels while a CUDA graph is being captured. Call it "
            "once before the capture, with the same batch size and gradient mode"
        )
    try:
        from seqmnist.backends.cuda.backend import CudaScan
        from seqmnist.backends.cuda.verification import verify_scan

        with torch.cuda.device_of(x), torch.no_grad():
            scan = CudaScan(compiled.step, spec, part_count)
            verify_scan(scan, _name_weights(compiled.step, weights), x.device)
        scans[key] = scan
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton raises many types, also if it finds no C compiler
        scans[key] = None
        reason = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        if warns:
            warnings.warn(
                f"This cell runs on {x.device} as a slow loop of PyTorch operations: {reason[0]}",
                stacklevel=2,
            )
    return scans[key]


class _CudaScanFunction(torch.autograd.Function):
    """Returns y as [N, H]: autograd forbids in-place changes to a view made in `forward`."""

    @staticmethod
    def forward(
        ctx: Any, scan: CudaScan, options: tuple[Any, ...], lengths: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, state, *weights = tensors
        with torch.cuda.device_of(x), disable_autocast(x):
            y, final_state, tape = scan.forward(
                x.flatten(0, -2), lengths, state, _name_weights(scan.step, weights), *options
            )
        if tape is not None:
            ctx.arguments = scan, options, lengths, tape.batch
            ctx.save_for_backward(*tensors, *tape.activations)
        return y, final_state

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, d_final_state: Tensor) -> tuple[Any, ...]:
        from seqmnist.backends.cuda.backend import CudaTape

        scan, (_, reverse, time_major), lengths, batch = ctx.arguments
        x, state, *saved = ctx.saved_tensors
        weights = saved[: len(scan.step.weights)]
        if needs_interpreter(d_y, d_final_state):
            d_outputs = d_y.unflatten(0, x.shape[:-1]), d_final_state
            arguments = x, lengths, state, weights, reverse, time_major
            d_x, d_state, d_weights = differentiate_scan(scan.step, arguments, d_outputs)
            return None, None, None, d_x, d_state, *d_weights
        tape = CudaTape(saved[len(weights) :], _name_weights(scan.step, weights), batch)
        with disable_autocast(x):
            gradients = scan.backward(tape, d_y, d_final_state)
        return (
            *(None, None, None),
            None if gradients.x is None else gradients.x.reshape(x.shape),
            gradients.initial_state,
            *map(gradients.weights.get, scan.step.weights),
        )
