"""ONNX export. A plain LSTM or GRU becomes ONNX's own operator, and any other cell a Scan."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from seqmnist.compiler.interpreter import OperationTable
from seqmnist.data.preprocessing.transforms import MaskedSequences
from seqmnist.export.builder import BoundStep, GraphOutput, RnnOutput, Shape
from seqmnist.model.builtin_matching import BuiltinLayer, match_builtin_layer

_OPSET_VERSION = 17
_IR_VERSION = 8
_EQUIVALENT_OPERATORS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg",
    "abs": "Abs", "floor": "Floor", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "tanh": "Tanh",
    "sigmoid": "Sigmoid", "softplus": "Softplus", "sin": "Sin", "cos": "Cos", "erf": "Erf",
    "maximum": "Max", "minimum": "Min", "matmul": "MatMul", "stop_gradient": "Identity",
}  # fmt: skip
# The index in Keras's gate order of each gate in ONNX's order.
_GATE_ORDERS = {"LSTM": [0, 3, 1, 2], "GRU": [0, 1, 2]}


@dataclass(frozen=True)
class Tensor:
    """A named value in the graph. Arithmetic on it adds nodes to `builder`."""

    builder: OnnxBuilder
    name: str

    def __add__(self, other: Any) -> Tensor:
        return self.builder.add_node("Add", self, other)

    def __sub__(self, other: Any) -> Tensor:
        return self.builder.add_node("Sub", self, other)

    def __mul__(self, other: Any) -> Tensor:
        return self.builder.add_node("Mul", self, other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.builder.add_node("Div", self, other)


class OnnxBuilder:
    """The `GraphBuilder` for ONNX."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._unique_names = (f"t{index}" for index in itertools.count())
        self.operations: OperationTable = {
            **{
                operation: functools.partial(self.add_node, operator)
                for operation, operator in _EQUIVALENT_OPERATORS.items()
            },
            "greater": lambda a, b: self._cast(self.add_node("Greater", a, b), TensorProto.FLOAT),
            "equal": self.equal,
            "where": self.where,
            "broadcast": lambda x, _, columns: self.add_node("Expand", x, [columns]),
            "broadcast_batch": self._broadcast_batch,
            "sum": lambda x, _: self.add_node("ReduceSum", x, [-1]),
            "max": lambda x, _: self.add_node("ReduceMax", x, axes=[-1]),
            "expand": self._expand_groups,
            "reduce": self._reduce_groups,
            "slice": lambda x, _, start, stop: self._slice_axis(x, -1, start, stop),
            "concat": lambda *parts_and_axis: self.concat(parts_and_axis[:-1], -1),
        }

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Add a node with one output. An input that is not a `Tensor` becomes a constant."""
        return self._add_multi_output_node(1, operator, *inputs, **attributes)[0]

    def _add_multi_output_node(
        self, output_count: int, operator: str, *inputs: Any, **attributes: Any
    ) -> list[Tensor]:
        input_names = [x.name if isinstance(x, Tensor) else self._add_constant(x) for x in inputs]
        outputs = [self._create_tensor() for _ in range(output_count)]
        output_names = [output.name for output in outputs]
        self._nodes.append(helper.make_node(operator, input_names, output_names, **attributes))
        return outputs

    def _create_tensor(self) -> Tensor:
        return Tensor(self, next(self._unique_names))

    def _add_constant(self, value: Any) -> str:
        """Store `value` as float32 or int64, and return its name."""
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        name = next(self._unique_names)
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def _cast(self, x: Any, dtype: int) -> Tensor:
        return self.add_node("Cast", x, to=dtype)

    def _slice_axis(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        return self.add_node("Slice", x, [start], [stop], [axis])

    def _broadcast_batch(self, x: Any, reference: Tensor) -> Tensor:
        shape = self.add_node("Shape", self._slice_axis(reference, -1, 0, 1))
        return self.add_node("Expand", x, shape)

    def _expand_groups(self, x: Tensor, outer: int, length: int, inner: int) -> Tensor:
        repeated = self.add_node(
            "Tile", self.add_node("Reshape", x, [-1, 1, inner]), [1, length, 1]
        )
        return self._reshape_like(repeated, x, outer * length * inner)

    def _reduce_groups(self, x: Tensor, outer: int, length: int, inner: int) -> Tensor:
        sums = self.add_node("ReduceSum", self.add_node("Reshape", x, [-1, length, inner]), [1])
        return self._reshape_like(sums, x, outer * inner)

    def _reshape_like(self, x: Tensor, reference: Tensor, width: int) -> Tensor:
        """Give `x` the leading axes of `reference`, and a last axis of `width`."""
        leading_sizes = self._slice_axis(self.add_node("Shape", reference), 0, 0, -1)
        return self.add_node("Reshape", x, self.add_node("Concat", leading_sizes, [width], axis=0))

    def _swap_batch_and_time(self, x: Tensor) -> Tensor:
        return self.add_node("Transpose", x, perm=[1, 0, 2])

    # ArrayOps

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.add_node("Concat", *parts, axis=axis)

    def take(self, x: Tensor, indices: np.ndarray, axis: int) -> Tensor:
        return self.add_node("Gather", x, indices, axis=axis)

    def sqrt(self, x: Tensor) -> Tensor:
        return self.add_node("Sqrt", x)

    def equal(self, x: Any, values: Any) -> Tensor:
        return self._cast(self.add_node("Equal", x, values), TensorProto.FLOAT)

    def where(self, condition: Any, a: Any, b: Any) -> Tensor:
        return self.add_node("Where", self._cast(condition, TensorProto.BOOL), a, b)

    def replace_nan(self, x: Tensor, values: np.ndarray) -> Tensor:
        return self.add_node("Where", self.add_node("IsNaN", x), values, x)

    def sum_over_time(self, x: Tensor) -> Tensor:
        total = self.add_node("ReduceSum", self._cast(x, TensorProto.DOUBLE), [1])
        return self._cast(total, TensorProto.FLOAT)

    def cumulative_sum(self, x: Tensor) -> Tensor:
        totals = self.add_node("CumSum", self._cast(x, TensorProto.DOUBLE), 1)
        return self._cast(totals, TensorProto.FLOAT)

    def shift_right(self, x: Tensor) -> Tensor:
        return self._slice_axis(self.add_node("Pad", x, [0, 1, 0, 0, 0, 0]), 1, 0, -1)

    def extract_patches(self, x: Tensor, size: int) -> Tensor:
        step_count = self.add_node("Shape", x, start=1, end=2)
        width = self.add_node("Shape", x, start=2, end=3)
        padding = self.add_node("Mod", self.add_node("Neg", step_count), size)
        padded = self.add_node("Pad", x, padding * [0, 0, 0, 0, 1, 0])
        return self.add_node("Reshape", padded, width * [0, 0, size] + [0, -1, 0])

    def transpose_image(self, x: Tensor, height: int) -> Tensor:
        image_shape = self.add_node("Shape", x, start=2) * [0, 0, 0, 1] + [0, height, -1, 0]
        images = self.add_node("Reshape", x, image_shape)
        transposed = self.add_node("Transpose", images, perm=[0, 2, 1, 3])
        return self.add_node("Reshape", transposed, self.add_node("Shape", x))

    # GraphBuilder

    def add_input(self, name: str, dtype: str, shape: Shape) -> Tensor:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return Tensor(self, name)

    def add_mask_input(self, x: Tensor) -> Tensor:
        lengths = self._cast(self.add_input("lengths", "int32", ["B"]), TensorProto.INT64)
        step_count = self.take(self.add_node("Shape", x), np.array(1), 0)
        step_indices = self.add_node("Range", 0, step_count, 1)
        mask = self.add_node(
            "Less",
            self.add_node("Unsqueeze", step_indices, [0, 2]),
            self.add_node("Unsqueeze", lengths, [1, 2]),
        )
        return self._cast(mask, TensorProto.FLOAT)

    def subtract_offsets(self, x: Tensor, offsets: np.ndarray) -> Tensor:
        constant = self.add_node("Constant", value=numpy_helper.from_array(offsets))
        return self._cast(self.add_node("Sub", x, constant), TensorProto.FLOAT)

    def flatten_images(self, images: Tensor, channel_count: int) -> Tensor:
        return self.add_node("Reshape", images, [0, -1, channel_count])

    def add_time_axis(self, x: Tensor) -> Tensor:
        return self.add_node("Unsqueeze", x, [1])

    def embed_tokens(self, table: np.ndarray, token_ids: Tensor) -> Tensor:
        return self.add_node("Gather", table, token_ids)

    def apply_rnn(
        self,
        layer: BoundStep,
        inputs: MaskedSequences,
        initial_states: list[Tensor],
        is_backward: bool,
        return_sequences: bool,
    ) -> RnnOutput:
        mask = inputs.mask
        if mask is None:
            mask = self._broadcast_batch(np.ones((1, 1)), inputs.values)
        lengths = self.add_node("Reshape", self.sum_over_time(mask), [-1])
        lengths = self._cast(lengths, TensorProto.INT32)
        x = self._swap_batch_and_time(inputs.values)
        if builtin := match_builtin_layer(layer.step):
            y, states = self._add_builtin_rnn(
                layer, builtin, x, lengths, initial_states, is_backward
            )
        else:
            mask = self._swap_batch_and_time(mask)
            y, states = self._add_scan(layer, x, mask, initial_states, is_backward)
        if return_sequences:
            return RnnOutput(self._swap_batch_and_time(y), states)
        if is_backward:
            return RnnOutput(self.take(y, np.array(0), 0), states)
        last_indices = self.add_node("Unsqueeze", self._cast(lengths, TensorProto.INT64) - 1, [1])
        y = self.add_node("GatherND", self._swap_batch_and_time(y), last_indices, batch_dims=1)
        return RnnOutput(y, states)

    def _add_builtin_rnn(
        self,
        layer: BoundStep,
        builtin: BuiltinLayer,
        x: Tensor,
        lengths: Tensor,
        initial_states: list[Tensor],
        is_backward: bool,
    ) -> RnnOutput:
        """Add an LSTM or GRU node. `x` is [T, B, I], and the output [T, B, H]."""
        gate_order = _GATE_ORDERS[builtin.layer_type]

        def reorder_gates(matrix: np.ndarray) -> np.ndarray:
            gates = np.hsplit(matrix, len(gate_order))
            return np.hstack([gates[index] for index in gate_order])

        kernel, recurrent_kernel, bias = map(reorder_gates, layer.evaluate_constants(builtin[1:]))
        biases = np.zeros((2, bias.shape[1]))  # ONNX requires an input bias and a recurrent bias
        biases[: len(bias)] = bias
        attributes: dict[str, Any] = {
            "hidden_size": len(recurrent_kernel),
            "direction": "reverse" if is_backward else "forward",
        }
        if len(bias) == 2:
            attributes["linear_before_reset"] = 1
        y, *final_states = self._add_multi_output_node(
            1 + len(initial_states),
            builtin.layer_type,
            x,
            kernel.T[None],
            recurrent_kernel.T[None],
            biases.reshape(1, -1),
            lengths,
            *(self.add_node("Unsqueeze", state, [0]) for state in initial_states),
            **attributes,
        )
        return RnnOutput(
            self.add_node("Squeeze", y, [1]),
            [self.add_node("Squeeze", state, [0]) for state in final_states],
        )

    def _add_scan(
        self,
        layer: BoundStep,
        x: Tensor,
        mask: Tensor,
        initial_states: list[Tensor],
        is_backward: bool,
    ) -> RnnOutput:
        """Add a Scan node. `x` is [T, B, I], `mask` [T, B, 1], and the output [T, B, H]."""
        *final_states, y = self._add_multi_output_node(
            len(initial_states) + 1,
            "Scan",
            *initial_states,
            x,
            mask,
            body=self._build_scan_body(layer),
            num_scan_inputs=2,
            scan_input_directions=[int(is_backward)] * 2,
            scan_output_directions=[int(is_backward)],
        )
        return RnnOutput(y, final_states)

    def _build_scan_body(self, layer: BoundStep) -> Any:
        """Return the graph of one step. Where the mask is 0, it leaves the states unchanged."""
        outer_nodes = self._nodes
        self._nodes = []
        states = [self._create_tensor() for _ in layer.step.states]
        x = self._create_tensor()
        mask = self._create_tensor()
        y, *next_states = layer.apply_step(layer.step.results, [x, *states], self.operations)
        masked_states = [
            self.where(mask, next_state, state)
            for next_state, state in zip(next_states, states, strict=True)
        ]
        outputs = [*masked_states, self.add_node("Identity", y)]
        body = helper.make_graph(
            self._nodes, "step", _declare_matrices([*states, x, mask]), _declare_matrices(outputs)
        )
        self._nodes = outer_nodes
        return body

    def serialize_model(self, outputs: Mapping[str, GraphOutput], metadata: str) -> bytes:
        output_infos = []
        for name, output in outputs.items():
            self._nodes.append(helper.make_node("Identity", [output.tensor.name], [name]))
            output_infos.append(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, output.shape)
            )
        model = helper.make_model(
            helper.make_graph(self._nodes, "seqmnist", self._inputs, output_infos, self._constants),
            opset_imports=[helper.make_opsetid("", _OPSET_VERSION)],
            ir_version=_IR_VERSION,
            producer_name="seqmnist",
        )
        helper.set_model_props(model, {"seqmnist": metadata})
        return bytes(model.SerializeToString())


def _declare_matrices(tensors: Sequence[Tensor]) -> list[Any]:
    """Return a value info for each tensor: float32, with two dynamic axes."""
    return [
        helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, [None, None])
        for tensor in tensors
    ]
