"""Abstract interpretation of a TensorFlow graph, which maps each tensor to an index tensor.

A tensor that depends on no input and no weight, such as a shape, is evaluated eagerly. Loops are
unrolled and branches are resolved if their conditions are such constants.
"""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqmnist.compiler.ir import Value
from seqmnist.compiler.ops import cos, log, sqrt, uniform_noise
from seqmnist.integrations.keras.index_tensors import (
    SAMPLE_BATCH_SIZE,
    IndexTensor,
    UnsupportedOperationError,
    ValueTable,
    encode_constants,
)
from seqmnist.integrations.keras.operations import COMPOSITE_OPS, ELEMENTWISE_OPS, LAYOUT_OPS
from seqmnist.integrations.tensorflow.tf_import import tf

_MAX_LOOP_ITERATIONS = 200
_DATA_TYPE_ATTRIBUTES = ("T", "Ta", "Tb", "Tparams", "SrcT")


class SymbolicTensor(NamedTuple):
    """A tensor whose elements are known only at run time."""

    indices: IndexTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape


def _make_normal_noise(width: int, per_sequence: bool) -> Value:
    """Return standard normal samples, by the Box-Muller transform."""
    radius = uniform_noise(width, per_sequence)
    angle = uniform_noise(width, per_sequence)
    return sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * angle)


def _unstack_tensor(tensor: Any, _element_shape: Any) -> dict[int, SymbolicTensor]:
    return {index: SymbolicTensor(row) for index, row in enumerate(_to_index_tensor(tensor))}


def _stack_tensors(items: dict[int, Any], _element_shape: Any) -> SymbolicTensor:
    return SymbolicTensor(np.stack([_to_index_tensor(items[index]) for index in range(len(items))]))


RANDOM_OPS: dict[str, Callable[[int, bool], Value]] = {
    **dict.fromkeys(("RandomUniform", "StatelessRandomUniformV2"), uniform_noise),
    **dict.fromkeys(("RandomStandardNormal", "StatelessRandomNormalV2"), _make_normal_noise),
}

# These read only the shape of their input.
SHAPE_OPS: dict[str, Callable[[tuple[int, ...]], Any]] = {
    "Shape": lambda shape: shape,
    "Size": math.prod,
    "Rank": len,
    "ZerosLike": np.zeros,
    "OnesLike": np.ones,
}

# A tf.TensorArray is represented as a dict from index to element.
_TENSOR_LIST_OPS: dict[str, Callable[..., Any]] = {
    "TensorListReserve": lambda *_: {},
    "TensorListFromTensor": _unstack_tensor,
    "TensorListSetItem": lambda items, index, item: items | {int(index): item},
    "TensorListGetItem": lambda items, index, _: items[int(index)],
    "TensorListStack": _stack_tensors,
}


class GraphImporter:
    """Evaluates the tensors of `graph` on demand, each to a SymbolicTensor or an eager constant."""

    def __init__(
        self,
        graph: tf.Graph,
        inputs: Sequence[Any],
        table: ValueTable,
        per_sequence_ops: Collection[str] = (),
    ) -> None:
        """A random op named in `per_sequence_ops` is sampled once per sequence, not per step."""
        self.random_values: dict[str, Value] = {}  # by op name
        self._graph = graph
        self._table = table
        self._per_sequence_ops = per_sequence_ops
        self._bindings = {placeholder.name: tensor for tensor, placeholder in graph.captures}
        # `graph.inputs` ends with the captures, which `inputs` may omit.
        for placeholder, value in zip(graph.inputs, inputs, strict=False):
            self._bindings[placeholder.name] = value

    def import_tensor(self, tensor: tf.Tensor) -> IndexTensor:
        return _to_index_tensor(self._evaluate_tensor(tensor))

    def _evaluate_tensor(self, tensor: tf.Tensor) -> Any:
        stack = [tensor]
        while stack:
            if stack[-1].name in self._bindings:
                stack.pop()
                continue
            op = stack[-1].op
            # Of a random op's inputs, only the shape is needed, and not the seed.
            operands = op.inputs[:1] if op.type in RANDOM_OPS else op.inputs
            if pending := [operand for operand in operands if operand.name not in self._bindings]:
                stack += pending
                continue
            results = self._evaluate_op(op, [self._bindings[operand.name] for operand in operands])
            for output, result in zip(op.outputs, results, strict=False):
                self._bindings[output.name] = result
        return self._bindings[tensor.name]

    def _evaluate_op(self, op: tf.Operation, inputs: list[Any]) -> Sequence[Any]:
        base_type = op.type.removeprefix("Stateless").removeprefix("Stateful")
        if op.type == "Const":
            return [tf.constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype)]
        if op.type in SHAPE_OPS:
            return [tf.constant(SHAPE_OPS[op.type](tuple(inputs[0].shape)), op.outputs[0].dtype)]
        if op.type in RANDOM_OPS:
            return [self._import_random_op(op, _require_constant(op, inputs[0]).tolist())]
        if op.type in _TENSOR_LIST_OPS:
            return [_TENSOR_LIST_OPS[op.type](*inputs)]
        if op.type in ("Identity", "IdentityN"):
            return inputs
        if base_type == "PartitionedCall":
            return self._inline_function(op, "f", inputs)
        if base_type == "If":
            branch = "then_branch" if _require_constant(op, inputs[0]) else "else_branch"
            return self._inline_function(op, branch, inputs[1:])
        if base_type == "While":
            return self._unroll_loop(op, inputs)
        if "Random" in op.type or (op.op_def.is_stateful and op.type != "ReadVariableOp"):
            raise UnsupportedOperationError(op.type)
        if not any(isinstance(operand, SymbolicTensor) for operand in inputs):
            return _execute_eagerly(op, inputs)
        results = self._import_symbolic_op(op, inputs)
        return [SymbolicTensor(np.asarray(indices)) for indices in results]

    def _import_symbolic_op(self, op: tf.Operation, inputs: list[Any]) -> Sequence[Any]:
        if op.type not in {*LAYOUT_OPS, *ELEMENTWISE_OPS, *COMPOSITE_OPS}:
            raise UnsupportedOperationError(op.type)
        operands = [
            _to_index_tensor(value) if _is_data_input(definition) else _require_constant(op, value)
            for definition, value in zip(_list_input_definitions(op), inputs, strict=True)
        ]
        if op.type in LAYOUT_OPS:
            return _execute_eagerly(op, operands)
        if op.type in ELEMENTWISE_OPS:
            return [self._table.map(ELEMENTWISE_OPS[op.type], *operands)]
        return [COMPOSITE_OPS[op.type](self._table, op, *operands)]

    def _import_random_op(self, op: tf.Operation, shape: list[int]) -> SymbolicTensor:
        if shape[:1] != [SAMPLE_BATCH_SIZE]:
            raise UnsupportedOperationError("random numbers that the sequences of a batch share")
        is_per_sequence = op.name in self._per_sequence_ops
        value = RANDOM_OPS[op.type](math.prod(shape[1:]), is_per_sequence)
        self.random_values[op.name] = value
        return SymbolicTensor(self._table.get_batch_indices(value, shape[1:]))

    def _inline_function(
        self, op: tf.Operation, attribute_name: str, inputs: Sequence[Any]
    ) -> list[Any]:
        """Evaluate the function in the attribute `attribute_name` of `op` on `inputs`."""
        graph = self._graph._get_function(op.get_attr(attribute_name).name).graph
        importer = GraphImporter(graph, inputs, self._table)
        results = [importer._evaluate_tensor(tensor) for tensor in graph.outputs]
        if importer.random_values:  # verification cannot read the samples of a nested function
            raise UnsupportedOperationError("random numbers in an inner loop or tf.function")
        return results

    def _unroll_loop(self, op: tf.Operation, loop_variables: list[Any]) -> list[Any]:
        for _ in range(_MAX_LOOP_ITERATIONS):
            condition = self._inline_function(op, "cond", loop_variables)[0]
            if not _require_constant(op, condition):
                return loop_variables
            loop_variables = self._inline_function(op, "body", loop_variables)
        raise UnsupportedOperationError(f"a loop of more than {_MAX_LOOP_ITERATIONS} turns")


def _to_index_tensor(tensor: Any) -> IndexTensor:
    if isinstance(tensor, SymbolicTensor):
        return tensor.indices
    if tensor.dtype.is_complex:
        raise UnsupportedOperationError("complex numbers")
    return encode_constants(tensor)


def _require_constant(op: tf.Operation, operand: Any) -> np.ndarray:
    if isinstance(operand, SymbolicTensor):
        raise UnsupportedOperationError(f"{op.type} that depends on the data")
    return np.asarray(operand)


def _list_input_definitions(op: tf.Operation) -> list[Any]:
    """Return the ArgDef of each input tensor. That of a list is repeated for each element."""
    definitions = []
    for definition in op.op_def.input_arg:
        tensor_count = op.get_attr(definition.number_attr) if definition.number_attr else 1
        definitions += [definition] * tensor_count
    return definitions


def _is_data_input(definition: Any) -> bool:
    """Return False for an axis, a shape or an index."""
    is_boolean = definition.type == tf.bool.as_datatype_enum
    return is_boolean or definition.type_attr in _DATA_TYPE_ATTRIBUTES


def _execute_eagerly(op: tf.Operation, inputs: list[Any]) -> Sequence[Any]:
    """Run an op with the type and attributes of `op` on `inputs`."""
    function = getattr(tf.raw_ops, op.type)
    tensors = map(tf.convert_to_tensor, inputs)
    # The parameters are the inputs, followed by the attributes that TensorFlow cannot infer.
    parameters = inspect.signature(function).parameters
    arguments = {
        attribute.name: op.get_attr(attribute.name)
        for attribute in op.op_def.attr
        if attribute.name in parameters
    }
    for name, definition in zip(parameters, op.op_def.input_arg, strict=False):
        if definition.number_attr:
            arguments[name] = [next(tensors) for _ in range(op.get_attr(definition.number_attr))]
        else:
            arguments[name] = next(tensors)
    return tf.nest.flatten(function(**arguments))
