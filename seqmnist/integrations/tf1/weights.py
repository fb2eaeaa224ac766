"""Mapping of a TensorFlow 1 MNIST LSTM classifier's variables to this package's weights."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from seqmnist.errors import InputError

type Tensors = dict[str, np.ndarray]

LSTM_GATE_COUNT = 4
_CLASS_COUNT = 10
_INPUT_WIDTHS = (1, 28)  # a pixel or a row
_KERNEL_PATTERN = re.compile(
    r"(?P<scope>.*?)(?:(?<=/)(?:Cell|cell_)(?P<layer>\d+)/)?(?<![^/])"
    r"(?:Basic|basic_)?(?:LSTMCell|lstm_cell)(?:_\d+)?/(?:Linear/)?(?P<leaf>Matrix|W_0|weights|kernel)"
)
# TensorFlow renamed these variables between releases.
_BIAS_NAMES_BY_KERNEL = {"Matrix": "Bias", "W_0": "B", "weights": "biases", "kernel": "bias"}


def map_tensors_to_weights(tensors: Tensors, forget_bias: float, source: Path) -> Tensors:
    """Return float32 weights by their stored names. Raise InputError if any tensor is unused.

    `forget_bias` is the constant that TensorFlow added at run time. `source` is for error messages.
    """
    return _WeightMapper(tensors, source).map_weights(forget_bias)


class _WeightMapper:
    """Consumes the tensors layer by layer. `_unmapped` holds those that remain."""

    def __init__(self, tensors: Tensors, source: Path) -> None:
        self._tensors = tensors
        self._unmapped = dict(tensors)
        self._source = source

    def map_weights(self, forget_bias: float) -> Tensors:
        self._check_finite()
        weights: Tensors = {}
        input_widths: tuple[int, ...] = _INPUT_WIDTHS
        for layer_number, kernel_match in enumerate(self._find_kernels(), 1):
            kernel, bias = self._pop_layer(kernel_match, layer_number, input_widths)
            kernel, bias = _convert_lstm_weights(kernel, bias, forget_bias)
            weights[f"layer{layer_number}/forward/kernel"] = kernel
            weights[f"layer{layer_number}/forward/bias"] = bias
            hidden_size = bias.size // LSTM_GATE_COUNT
            input_widths = (hidden_size,)
        weights |= self._pop_readout(hidden_size)
        if self._unmapped:
            cause = "these variables are not part of a plain LSTM classifier"
            raise self._make_error(cause, self._unmapped)
        return {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}

    def _check_finite(self) -> None:
        nonfinite_names = [
            name
            for name, tensor in self._tensors.items()
            if tensor.dtype.kind == "f" and not np.isfinite(tensor).all()
        ]
        if nonfinite_names:
            raise self._make_error("these variables contain NaN or infinity", nonfinite_names)

    def _find_kernels(self) -> list[re.Match[str]]:
        """Return the match of each LSTM kernel's name, from the bottom layer up."""
        matches = [match for name in self._tensors if (match := _KERNEL_PATTERN.fullmatch(name))]
        if not matches:
            cause = "none of its variables is an LSTMCell's or a BasicLSTMCell's"
            raise self._make_error(cause, self._tensors)
        matches.sort(key=_get_layer_index)
        scopes = {match["scope"] for match in matches}
        if len(scopes) > 1 or list(map(_get_layer_index, matches)) != list(range(len(matches))):
            names = [match.string for match in matches]
            raise self._make_error("these cells are not one forward stack", names)
        return matches

    def _pop_layer(
        self, kernel_match: re.Match[str], layer_number: int, input_widths: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a layer's kernel, [I + H, 4H], and bias, [4H]. I must be in `input_widths`."""
        kernel_name = kernel_match.string
        leaf = kernel_match["leaf"]
        bias_name = kernel_name.removesuffix(leaf) + _BIAS_NAMES_BY_KERNEL[leaf]
        kernel = self._unmapped.pop(kernel_name)
        bias = self._unmapped.pop(bias_name, np.zeros(0))
        hidden_size = bias.size // LSTM_GATE_COUNT
        expected_shapes = [
            (width + hidden_size, LSTM_GATE_COUNT * hidden_size) for width in input_widths
        ]
        if kernel.shape not in expected_shapes:
            related_names = [
                name
                for name in self._unmapped
                if "proj" in name.lower() or not re.search("lstm_?cell", name, re.IGNORECASE)
            ]
            raise self._make_error(
                f"layer {layer_number} does not read {' or '.join(map(str, input_widths))} values, "
                "so the model has a projection or another unsupported layout",
                [kernel_name, *related_names],
            )
        return kernel, bias

    def _pop_readout(self, hidden_size: int) -> Tensors:
        """Identify the readout by shape: its variables may have any names."""
        kernel_names = self._find_by_shape((hidden_size, _CLASS_COUNT), (_CLASS_COUNT, hidden_size))
        bias_names = self._find_by_shape((_CLASS_COUNT,), (1, _CLASS_COUNT))
        if len(kernel_names) != 1 or len(bias_names) > 1:
            cause = f"expected one readout of shape [{hidden_size}, {_CLASS_COUNT}] among"
            raise self._make_error(cause, self._unmapped)
        kernel = self._unmapped.pop(kernel_names[0])
        bias = self._unmapped.pop(bias_names[0]) if bias_names else np.zeros(_CLASS_COUNT)
        return {
            "readout/kernel": kernel if kernel.shape[1] == _CLASS_COUNT else kernel.T,
            "readout/bias": bias.ravel(),
        }

    def _find_by_shape(self, *shapes: tuple[int, ...]) -> list[str]:
        return [name for name, tensor in self._unmapped.items() if tensor.shape in shapes]

    def _make_error(self, cause: str, names: Iterable[str]) -> InputError:
        listing = "".join(f"\n  {name} {list(self._tensors[name].shape)}" for name in names)
        return InputError(f"{self._source} was not imported: {cause}:{listing}")


def _get_layer_index(kernel_match: re.Match[str]) -> int:
    return int(kernel_match["layer"] or 0)


def _convert_lstm_weights(
    kernel: np.ndarray, bias: np.ndarray, forget_bias: float
) -> tuple[np.ndarray, np.ndarray]:
    """Swap the candidate and the forget gate, and add `forget_bias` to the stored bias."""
    stacked = np.vstack([kernel, bias.reshape(1, -1)])  # the last row is the bias
    input_gate, candidate, forget_gate, output_gate = np.split(stacked, LSTM_GATE_COUNT, axis=1)
    forget_gate[-1] += forget_bias
    reordered = np.hstack([input_gate, forget_gate, candidate, output_gate])
    return reordered[:-1], reordered[-1]
