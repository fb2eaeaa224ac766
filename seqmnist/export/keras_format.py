"""Keras export: a .keras file of built-in layers and operations, which loads without seqmnist.

Keras has no built-in layer that scans an arbitrary step. But a SimpleRNNCell computes
`activation(x @ kernel + state @ recurrent_kernel)`, and its activation may be a model. So the two
kernels only concatenate x and the states, and the activation computes the step.
"""

import io
import json
import math
import tempfile
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.compiler.interpreter import OperationTable
from seqmnist.data.preprocessing.array_ops import Array
from seqmnist.data.preprocessing.transforms import MaskedSequences
from seqmnist.export.builder import BoundStep, GraphOutput, RnnOutput, Shape
from seqmnist.integrations.tensorflow.keras_import import keras
from seqmnist.model.builtin_matching import match_builtin_layer

layers = keras.layers
ops = keras.ops

# Keras writes these options even when they are unset, and older versions then reject the file.
_NEWER_OPTIONS = ("quantization_config", "input_axes", "output_axes", "optional", "ragged")
_MAX_ROW_STATE_WIDTH = 512
_EQUIVALENT_OPERATIONS = (
    "subtract", "multiply", "divide", "negative", "abs", "floor", "sqrt", "exp", "log",
    "tanh", "sin", "cos", "erf", "sigmoid", "softplus", "maximum", "minimum",
)  # fmt: skip


def _apply_layer(layer: Any, weights: Sequence[np.ndarray], x: Array, **options: Any) -> Any:
    """Call `layer` on `x`, which builds it, and then assign `weights` to it."""
    with warnings.catch_warnings():  # masks are passed explicitly, so none needs to propagate
        warnings.filterwarnings("ignore", "Layer .* was passed an input with a mask attached")
        outputs = layer(x, **options)
    # The weights of a nested model follow the layer's own, and are already assigned.
    for variable, value in zip(layer.weights, weights, strict=False):
        variable.assign(value.reshape(variable.shape))
    return outputs


def _matmul(x: Array, matrix: np.ndarray) -> Array:
    return _apply_layer(layers.Dense(matrix.shape[1], use_bias=False), [matrix], x)


def _slice_columns(x: Array, start: int, stop: int) -> Array:
    return ops.take(x, np.arange(start, stop, dtype=np.int32), axis=-1)


def _concat(parts: Sequence[Array], axis: int) -> Array:
    return ops.concatenate(list(parts), axis=axis) if len(parts) > 1 else parts[0]


def _where(condition: Array, a: Array, b: Array) -> Array:
    if isinstance(condition, np.ndarray):
        return ops.where(condition != 0, a, b)
    return ops.where(ops.not_equal(condition, 0.0), a, b)


def _equal(a: Array, b: Array) -> Array:
    return ops.cast(ops.equal(a, b), "float32")


def _add(a: Array, b: Array) -> Array:
    """Put a [B, 1] operand first, so that `_make_config_portable` need not swap the operands.

    Keras stores weights in traversal order, which a later swap would change.
    """
    return ops.add(b, a) if keras.backend.is_keras_tensor(b) and b.shape[-1] == 1 else ops.add(a, b)


def _broadcast_batch(x: Array, reference: Array) -> Array:
    return ops.add(ops.zeros_like(_slice_columns(reference, 0, 1)), x)


def _reshape_last_axes(x: Array, rank: int, *sizes: int) -> Array:
    """Keep the first `rank` axes of `x`, and reshape the others to `sizes`."""
    return layers.Reshape((-1,) * (rank - 1) + sizes)(x)


def _expand_groups(x: Array, outer: int, length: int, inner: int) -> Array:
    rank = len(x.shape) - 1
    repeated = ops.repeat(_reshape_last_axes(x, rank, outer, 1, inner), length, axis=rank + 1)
    return _reshape_last_axes(repeated, rank, outer * length * inner)


def _reduce_groups(x: Array, outer: int, length: int, inner: int) -> Array:
    rank = len(x.shape) - 1
    sums = ops.sum(_reshape_last_axes(x, rank, outer, length, inner), axis=-2)
    return _reshape_last_axes(sums, rank, outer * inner)


OPERATIONS: OperationTable = {
    **{name: getattr(ops, name) for name in _EQUIVALENT_OPERATIONS},
    "add": _add,
    "stop_gradient": lambda x: x,
    "matmul": _matmul,
    "greater": lambda a, b: ops.cast(ops.greater(a, b), "float32"),
    "equal": _equal,
    "where": _where,
    "broadcast": lambda x, _, columns: ops.add(x, np.zeros(columns, np.float32)),
    "broadcast_batch": _broadcast_batch,
    "sum": lambda x, _: ops.sum(x, axis=-1, keepdims=True),
    "max": lambda x, _: ops.max(x, axis=-1, keepdims=True),
    "expand": _expand_groups,
    "reduce": _reduce_groups,
    "slice": lambda x, _, start, stop: _slice_columns(x, start, stop),
    "concat": lambda *parts_and_axis: _concat(parts_and_axis[:-1], -1),
}


class KerasBuilder:
    """The `GraphBuilder` for Keras."""

    operations = OPERATIONS

    def __init__(self) -> None:
        self._inputs: list[Array] = []

    # ArrayOps

    concat = staticmethod(_concat)
    equal = staticmethod(_equal)
    where = staticmethod(_where)

    def take(self, x: Array, indices: np.ndarray, axis: int) -> Array:
        return ops.take(x, indices.astype(np.int32) if indices.ndim else int(indices), axis=axis)

    def sqrt(self, x: Array) -> Array:
        return ops.sqrt(x)

    def replace_nan(self, x: Array, values: np.ndarray) -> Array:
        return ops.where(ops.isnan(x), values, x)

    def sum_over_time(self, x: Array) -> Array:
        return ops.sum(x, axis=1, keepdims=True)

    def cumulative_sum(self, x: Array) -> Array:
        return ops.cumsum(x, axis=1)

    def shift_right(self, x: Array) -> Array:
        return layers.Cropping1D((0, 1))(layers.ZeroPadding1D((1, 0))(x))

    def extract_patches(self, x: Array, size: int) -> Array:
        """Uses a convolution with an identity kernel: unlike a Reshape, it accepts any T."""
        width = size * x.shape[2]
        convolution = layers.Conv1D(width, size, strides=size, use_bias=False)
        return _apply_layer(convolution, [np.eye(width)], layers.ZeroPadding1D((0, size - 1))(x))

    def transpose_image(self, x: Array, height: int) -> Array:
        channel_count = x.shape[2]
        images = layers.Reshape((height, -1, channel_count))(x)
        return self.flatten_images(layers.Permute((2, 1, 3))(images), channel_count)

    # GraphBuilder

    def add_input(self, name: str, dtype: str, shape: Shape) -> Array:
        sizes = [None if isinstance(size, str) else size for size in shape[1:]]
        tensor = keras.Input(sizes, dtype=dtype, name=name)
        self._inputs.append(tensor)
        return tensor

    def add_mask_input(self, x: Array) -> Array:
        mask = self.add_input("mask", "bool", ["B", "T"])
        return ops.expand_dims(ops.cast(mask, "float32"), 2)

    def subtract_offsets(self, x: Array, offsets: np.ndarray) -> Array:
        centered = layers.Rescaling(1.0, -offsets, dtype="float64")(x)
        return ops.cast(centered, "float32")

    def flatten_images(self, images: Array, channel_count: int) -> Array:
        return layers.Reshape((-1, channel_count))(images)

    def add_time_axis(self, x: Array) -> Array:
        return ops.expand_dims(x, 1)

    def embed_tokens(self, table: np.ndarray, token_ids: Array) -> Array:
        return _apply_layer(layers.Embedding(*table.shape), [table], token_ids)

    def apply_rnn(
        self,
        layer: BoundStep,
        inputs: MaskedSequences,
        initial_states: list[Array],
        is_backward: bool,
        return_sequences: bool,
    ) -> RnnOutput:
        options = {
            "return_sequences": return_sequences,
            "return_state": True,
            "go_backwards": is_backward,
        }
        x = inputs.values
        mask = None if inputs.mask is None else ops.greater(ops.take(inputs.mask, 0, axis=2), 0.0)
        if builtin := match_builtin_layer(layer.step):
            rnn = getattr(layers, builtin.layer_type)(layer.step.output.width, **options)
            weights = layer.evaluate_constants(builtin[1:])
            y, *states = _apply_layer(rnn, weights, x, initial_state=initial_states, mask=mask)
        else:
            y, states = _apply_custom_rnn(layer, x, initial_states, mask, options)
        if is_backward and return_sequences:
            y = ops.flip(y, axis=1)
        return RnnOutput(y, states)

    def serialize_model(self, outputs: Mapping[str, GraphOutput], metadata: str) -> bytes:
        tensors = [layers.Identity(name=name)(output.tensor) for name, output in outputs.items()]
        model = keras.Model(_unwrap_singleton(self._inputs), _unwrap_singleton(tensors))
        buffer = io.BytesIO()
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "model.keras"
            model.save(path)
            with zipfile.ZipFile(path) as source, zipfile.ZipFile(buffer, "w") as destination:
                config = json.loads(source.read("config.json"), object_hook=_make_config_portable)
                destination.writestr("config.json", json.dumps(config))
                destination.writestr("seqmnist.json", metadata)
                for name in sorted(set(source.namelist()) - {"config.json"}):
                    destination.writestr(name, source.read(name))
        return buffer.getvalue()


def _unwrap_singleton(tensors: list[Array]) -> Any:
    return tensors if len(tensors) > 1 else tensors[0]


def _make_config_portable(config: dict[str, Any]) -> dict[str, Any]:
    """Rewrite one object of config.json so that other Keras versions load it correctly."""
    if str(config.get("module")).startswith("keras.src.ops"):
        config["config"].pop("name", None)  # all versions read the copy one level up
    if config.get("class_name") == "ZerosLike":
        config["inbound_nodes"][0]["kwargs"] = {}  # Keras 3.8 writes one that later ones reject
    # Keras 3.12 treats the b of a + b as a bias if b is [B, 1] and a is [B, B]. b + a is safe.
    if config.get("class_name") == "Add":
        operands = config["inbound_nodes"][0]["args"]
        is_column = [
            isinstance(operand, dict) and operand["config"].get("shape", [0])[-1] == 1
            for operand in operands
        ]
        if is_column == [False, True]:
            operands.reverse()
    return {name: value for name, value in config.items() if value or name not in _NEWER_OPTIONS}


def _apply_custom_rnn(
    layer: BoundStep, x: Array, initial_states: list[Array], mask: Array, options: dict[str, bool]
) -> RnnOutput:
    """Scan `layer` as the activation of a SimpleRNNCell.

    The cell's first `io_width` units hold x before the activation and the output after it. The
    other units hold the states. The recurrent kernel is quadratic in the unit count, so a state
    wider than `_MAX_ROW_STATE_WIDTH` is split over `row_count` consecutive rows of the batch.
    """
    step = layer.step
    io_width = max(step.inputs, step.output.width)
    row_count = math.ceil(step.state_size / _MAX_ROW_STATE_WIDTH)
    row_width = math.ceil(step.state_size / row_count)
    unit_count = io_width + row_width

    def repeat_rows(array: Array) -> Array:
        return array if row_count == 1 or array is None else ops.repeat(array, row_count, axis=0)

    def select_first_rows(array: Array, width: int) -> Array:
        return _slice_columns(array if row_count == 1 else array[::row_count, :], 0, width)

    def pack_units(io: Array, states: list[Array]) -> Array:
        """Map `io` [B, at most io_width] and `states` to [B * row_count, unit_count]."""
        flat_state = _pad_columns(_concat(states, 1), row_count * row_width)
        state_rows = ops.reshape(flat_state, (-1, row_width))
        return _concat([repeat_rows(_pad_columns(io, io_width)), state_rows], 1)

    def unpack_states(units: Array) -> list[Array]:
        state_rows = _slice_columns(units, io_width, unit_count)
        flat_state = ops.reshape(state_rows, (-1, row_count * row_width))
        return [
            _slice_columns(flat_state, columns.start, columns.stop)
            for columns in step.state_slices.values()
        ]

    units = keras.Input((unit_count,))
    step_inputs = [select_first_rows(units, step.inputs), *unpack_states(units)]
    output, *next_states = layer.apply_step(step.results, step_inputs, OPERATIONS)
    activation = keras.Model(units, pack_units(output, next_states))
    cell = layers.SimpleRNNCell(
        unit_count, activation, use_bias=False, recurrent_initializer="zeros"
    )
    kernel = np.eye(step.inputs, unit_count)
    recurrent_kernel = np.diag(np.arange(unit_count) >= io_width).astype(float)
    y, final_units = _apply_layer(
        layers.RNN(cell, **options),
        [kernel, recurrent_kernel],
        repeat_rows(x),
        initial_state=pack_units(ops.zeros_like(ops.take(x, 0, axis=1)), initial_states),
        mask=repeat_rows(mask),
    )
    return RnnOutput(select_first_rows(y, step.output.width), unpack_states(final_units))


def _pad_columns(x: Array, width: int) -> Array:
    """Append columns of zeros to `x` [B, at most width]."""
    if x.shape[1] == width:
        return x
    return _concat([x, _broadcast_batch(np.zeros((1, width - x.shape[1]), np.float32), x)], 1)
