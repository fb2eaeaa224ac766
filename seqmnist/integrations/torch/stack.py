"""The calling convention of `torch.nn`'s recurrent modules, for a stack of `Layer`s."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import PackedSequence

from seqmnist.compiler.step import Step
from seqmnist.integrations.torch.layer import Layer

States = Tensor | Sequence[Tensor]  # each is [num_layers * directions, B, width]
_split_and_copy: Any = torch.split_with_sizes_copy  # its stub declares no result


class LayerStack(torch.nn.Module):
    """A subclass calls `_set_steps`, and registers each weight as NAME_l0, NAME_l0_reverse, ..."""

    input_size: int
    num_layers: int
    batch_first: bool
    dropout: float
    bidirectional: bool

    def _set_steps(self, steps: Sequence[Step]) -> None:
        """Set the step of each layer."""
        self._training_layers = [Layer(step, training=True) for step in steps]
        self._inference_layers = [Layer(step, training=False) for step in steps]
        layer_widths = [layer.state_widths for layer in self._training_layers]
        # A state's width may depend on the layer's input width. Narrower ones are zero-padded.
        self._state_widths = list(map(max, zip(*layer_widths, strict=True)))

    def _list_suffixes(self, layer_index: int) -> list[str]:
        """Return the suffix of the weights' names for each direction."""
        suffix = f"_l{layer_index}"
        return [suffix, f"{suffix}_reverse"] if self.bidirectional else [suffix]

    def forward(self, input: Tensor | PackedSequence, hx: States | None = None) -> tuple[Any, Any]:
        """Return the last layer's outputs, and the final states in the form of `hx`.

        Args:
            input: [T, B, I], or [B, T, I] with `batch_first`; [T, I]; or a PackedSequence.
            hx: a tensor if the cell has one state, or else a tuple. Each is
                [num_layers * directions, B, width], without B if `input` is [T, I].
        """
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            output, states = self._run_packed(input, hx)
        elif input.dim() == 3:
            batch_size = input.shape[0 if self.batch_first else 1]
            states = self._check_states(hx, [batch_size])
            output, states = self._run_layers(input, None, states, not self.batch_first)
        elif input.dim() == 2:
            states = [state[:, None] for state in self._check_states(hx, [])]
            output, states = self._run_layers(input[None], None, states, False)
            output = output[0]
            states = [state[:, 0] for state in states]
        else:
            raise ValueError(f"input has shape {list(input.shape)}; expected 2 or 3 dimensions")
        return output, states[0] if len(states) == 1 else tuple(states)

    def _run_packed(
        self, packed: PackedSequence, hx: States | None
    ) -> tuple[PackedSequence, list[Tensor]]:
        """`packed.data` is ordered by step, and the layers take it ordered by sequence."""
        data, batch_sizes, sorted_indices, unsorted_indices = packed
        if data.dim() != 2:
            raise RuntimeError(f"input.data has shape {list(data.shape)}; expected 2 dimensions")
        batch_size = int(batch_sizes[0])
        states = self._check_states(hx, [batch_size])
        if sorted_indices is not None:
            states = [state.index_select(1, sorted_indices) for state in states]
        positions = torch.arange(len(data), device="cpu")
        step_starts = batch_sizes.cumsum(0) - batch_sizes
        sequence_indices = positions - step_starts.repeat_interleave(batch_sizes)
        rows = sequence_indices.argsort(stable=True)
        x = data.index_select(0, rows.to(data.device))
        y, states = self._run_layers(x, sequence_indices.bincount(), states, False)
        if unsorted_indices is not None:
            states = [state.index_select(1, unsorted_indices) for state in states]
        y = y.index_select(0, rows.argsort().to(data.device))
        return PackedSequence(y, batch_sizes, sorted_indices, unsorted_indices), states

    def _run_layers(
        self, x: Tensor, lengths: Tensor | None, states: list[Tensor], time_major: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs and the final states. Without `states`, the cell's own are used."""
        if x.shape[-1] != self.input_size:
            raise RuntimeError(
                f"input.size(-1) is {x.shape[-1]}; expected input_size, {self.input_size}"
            )
        if lengths is None and x.shape[0 if time_major else 1] == 0:
            raise RuntimeError("input has 0 steps; expected a sequence length of at least 1")
        final_states: list[Tensor] = []
        layers = self._training_layers if self.training else self._inference_layers
        for layer_index, layer in enumerate(layers):
            if layer_index and self.dropout:
                x = torch.nn.functional.dropout(x, self.dropout, self.training)
            outputs = []
            for direction, suffix in enumerate(self._list_suffixes(layer_index)):
                weights = [getattr(self, name + suffix) for name in layer.weight_names]
                x = _match_dtype("input", x, weights)
                state = None
                if states:
                    pairs = zip(states, layer.state_widths, strict=True)
                    parts = [state[len(final_states), :, :width] for state, width in pairs]
                    state = torch.cat([_match_dtype("hx", part, [x]) for part in parts], 1)
                y, state = layer.run_scan(x, lengths, state, weights, direction == 1, time_major)
                outputs.append(y)
                final_states.append(self._pad_states(state, layer.state_widths))
            x = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        stacked = torch.stack(final_states)
        if len(self._state_widths) == 1:
            return x, [stacked]
        return x, list(_split_and_copy(stacked, self._state_widths, 2))

    def _pad_states(self, state: Tensor, widths: list[int]) -> Tensor:
        """Pad the parts of `state`, of these `widths`, to their largest widths in any layer."""
        if widths == self._state_widths:
            return state
        pairs = zip(state.split(widths, 1), self._state_widths, strict=True)
        return torch.cat([pad(part, (0, width - part.shape[1])) for part, width in pairs], 1)

    def _check_states(self, hx: States | None, batch_shape: list[int]) -> list[Tensor]:
        """Return `hx` as a list. Raises RuntimeError unless it has the expected shapes."""
        if hx is None:
            return []
        states = [hx] if isinstance(hx, Tensor) else list(hx)
        scan_count = self.num_layers * (2 if self.bidirectional else 1)
        expected = [[scan_count, *batch_shape, width] for width in self._state_widths]
        actual = [list(state.shape) for state in states]
        if actual != expected:
            raise RuntimeError(f"hx has tensors of shapes {actual}; expected {expected}")
        return states


def _match_dtype(name: str, tensor: Tensor, weights: list[Tensor]) -> Tensor:
    """Under autocast, convert `tensor` to the dtype of `weights`. Otherwise they must match."""
    if not weights or tensor.dtype == weights[0].dtype:
        return tensor
    dtype = weights[0].dtype
    if not torch.is_autocast_enabled(tensor.device.type):
        raise ValueError(
            f"{name} has dtype {tensor.dtype}; expected the weights' dtype, {dtype}. Convert it "
            f"with .to({dtype})"
        )
    return tensor.to(dtype)
