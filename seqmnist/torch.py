"""Recurrent `torch.nn.Module`s that run on seqmnist's kernel, for use in any PyTorch model.

Importing this module loads no TensorFlow, and changes none of the process's settings.
"""

import functools
import numbers
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.optim.optimizer import register_optimizer_step_post_hook

from seqmnist.cells import BUILTIN_CELLS, Cell, get_builtin_cell
from seqmnist.cells.initializers import InitializerContext
from seqmnist.compiler.step import Step
from seqmnist.integrations.torch.interpreter import assign_weights, evaluate_invariants
from seqmnist.integrations.torch.nn_cells import TorchGRU, TorchLSTM
from seqmnist.integrations.torch.stack import LayerStack

__all__ = ["GRU", "LSTM", "RNN"]


class _Replacement(LayerStack, torch.nn.RNNBase):
    """RNNBase validates the arguments, and creates and initializes the parameters.

    The base class is not `torch.nn.LSTM` or `GRU`, because TorchDynamo refuses their instances.
    """

    _replaced_class: Any

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """Off the CPU this is `torch.nn`'s method, which has fused kernels such as cuDNN's."""
        if (input.data if isinstance(input, PackedSequence) else input).is_cpu:
            return super().forward(input, hx)
        return self._replaced_class.forward(self, input, hx)

    def _trace_cell(self, cell: Cell) -> None:
        inner_size = (self.proj_size or self.hidden_size) * (2 if self.bidirectional else 1)
        input_sizes = [self.input_size] + [inner_size] * (self.num_layers - 1)
        self._set_steps([cell.trace(size, self.hidden_size, 1) for size in input_sizes])


class LSTM(_Replacement):
    """A replacement for `torch.nn.LSTM`, with the same arguments, parameters and results."""

    _replaced_class = torch.nn.LSTM
    # Its `forward` calls these.
    check_forward_args: Any = torch.nn.LSTM.check_forward_args
    get_expected_cell_size = torch.nn.LSTM.get_expected_cell_size
    permute_hidden: Any = torch.nn.LSTM.permute_hidden

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__("LSTM", *arguments, **options)
        self._trace_cell(TorchLSTM(self.bias, self.proj_size))


class GRU(_Replacement):
    """A replacement for `torch.nn.GRU`, with the same arguments, parameters and results."""

    _replaced_class = torch.nn.GRU

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__("GRU", *arguments, **options)
        if self.proj_size:
            raise ValueError(f"proj_size is {self.proj_size}, but only LSTM supports a projection")
        self._trace_cell(TorchGRU(self.bias))


class RNN(LayerStack):
    """A stack of any cell, which is called like `torch.nn.GRU` or, with more states, `LSTM`.

    Args:
        cell: a built-in cell's name, a `seqmnist.Cell`, or a Cell class with default options.
        sequence_length: the typical T, from which some cells derive their initial weights.

    The other arguments are those of `torch.nn.GRU`. The cell's weight NAME is the parameter
    NAME_l0, NAME_l0_reverse, NAME_l1, and so on. A frozen weight is a buffer.

    Attributes:
        output_size: the width of the output, with both directions.
    """

    def __init__(
        self,
        cell: str | Cell | type[Cell],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        sequence_length: int = 100,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.cell = _resolve_cell(cell)
        self.input_size = _check_size("input_size", input_size)
        self.hidden_size = _check_size("hidden_size", hidden_size)
        self.num_layers = _check_size("num_layers", num_layers)
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bidirectional
        self.sequence_length = _check_size("sequence_length", sequence_length)
        if isinstance(dropout, bool) or not 0 <= dropout <= 1:
            raise ValueError(f"dropout is {dropout!r}; expected a probability from 0 to 1")

        self._steps: list[Step] = []
        self.output_size = self.input_size
        for _ in range(num_layers):
            step = self.cell.trace(self.output_size, self.hidden_size, self.sequence_length)
            self._steps.append(step)
            self.output_size = step.output.width * (2 if bidirectional else 1)
        self._set_steps(self._steps)
        for step, suffix in self._iterate_scans():
            for name, weight in step.weights.items():
                tensor = torch.empty(weight.shape, device=device, dtype=dtype)
                if weight.trainable:
                    self.register_parameter(name + suffix, torch.nn.Parameter(tensor))
                else:
                    self.register_buffer(name + suffix, tensor)
        self.reset_parameters()
        self._register_constraints()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the weights from the cell's initializers, seeded by PyTorch's generator."""
        rng = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        for step, suffix in self._iterate_scans():
            context = InitializerContext(rng, first_layer=step is self._steps[0])
            sizes = step.inputs, self.hidden_size, self.sequence_length
            for name, array in self.cell.initialize_weights(*sizes, context).items():
                getattr(self, name + suffix).copy_(torch.from_numpy(np.array(array, np.float64)))

    @torch.no_grad()
    def apply_constraints(self) -> None:
        """Apply the cell's `constraints`. Every `torch.optim` optimizer does so after its step."""
        for step, suffix in self._iterate_scans():
            if step.constraints:
                weights = {name: getattr(self, name + suffix) for name in step.weights}
                tensors = list(weights.values())
                values = list(step.constraints.values())
                results = evaluate_invariants(step, values, tensors, tensors[0])
                assign_weights([weights[name] for name in step.constraints], results)

    def flatten_parameters(self) -> None:
        """Do nothing. Code that was written for `torch.nn`'s recurrent modules calls this."""

    def extra_repr(self) -> str:
        names = ("num_layers", "batch_first", "dropout", "bidirectional")
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.cell}, {self.input_size}, {self.hidden_size}, {options}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register_constraints()

    def _iterate_scans(self) -> Iterator[tuple[Step, str]]:
        """Yield the step and the weights' suffix of each direction of each layer."""
        for layer_index, step in enumerate(self._steps):
            for suffix in self._list_suffixes(layer_index):
                yield step, suffix

    def _register_constraints(self) -> None:
        if any(step.constraints for step in self._steps):
            _get_constrained_modules().add(self)


@functools.cache
def _get_constrained_modules() -> weakref.WeakSet[RNN]:
    """Return the modules that an optimizer constrains. The first call installs the hook."""
    modules: weakref.WeakSet[RNN] = weakref.WeakSet()

    def constrain_updated_modules(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        updated = {weight for group in optimizer.param_groups for weight in group["params"]}
        for module in list(modules):
            if not updated.isdisjoint(module.parameters()):
                module.apply_constraints()

    register_optimizer_step_post_hook(constrain_updated_modules)
    return modules


def _check_size(name: str, size: Any) -> int:
    """Return `size`, which may be a NumPy integer, as an int."""
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
        raise ValueError(f"{name} is {size!r}; expected a positive integer")
    return int(size)


def _resolve_cell(cell: Any) -> Cell:
    if isinstance(cell, str) and cell in BUILTIN_CELLS:
        cell = get_builtin_cell(cell)
    if isinstance(cell, type) and issubclass(cell, Cell):
        cell = cell()
    if not isinstance(cell, Cell):
        raise ValueError(
            f"cell is {cell!r}; expected a seqmnist.Cell or one of {', '.join(BUILTIN_CELLS)}"
        )
    return cell
