"""The TensorFlow implementation of each IR operation, for `evaluate_graph`."""

from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, OperationTable
from seqmnist.compiler.ir import BATCH
from seqmnist.integrations.tensorflow.tf_import import tf


def _broadcast_tensor(x: tf.Tensor, row_count: int, column_count: int) -> tf.Tensor:
    return tf.broadcast_to(x, [tf.shape(x)[0] if row_count == BATCH else row_count, column_count])


def _expand_groups(x: tf.Tensor, outer: int, length: int, inner: int) -> tf.Tensor:
    repeated = tf.tile(tf.reshape(x, [-1, 1, inner]), [1, length, 1])
    return tf.reshape(repeated, [-1, outer * length * inner])


def _reduce_groups(x: tf.Tensor, outer: int, length: int, inner: int) -> tf.Tensor:
    return tf.reshape(tf.reduce_sum(tf.reshape(x, [-1, length, inner]), 1), [-1, outer * inner])


TENSORFLOW_OPERATIONS: OperationTable = {
    **{name: getattr(tf, name) for name in ("add", "subtract", "multiply", "divide", "negative")},
    **{name: getattr(tf, name) for name in ("abs", "floor", "sqrt", "exp", "tanh", "sin", "cos")},
    **{name: getattr(tf, name) for name in ("maximum", "minimum", "matmul", "transpose")},
    **{name: getattr(tf.math, name) for name in ("log", "sigmoid", "softplus", "erf")},
    "constant": lambda *attributes: tf.constant(NUMPY_OPERATIONS["constant"](*attributes)),
    "stop_gradient": tf.stop_gradient,
    "greater": lambda a, b: tf.cast(a > b, a.dtype),
    "equal": lambda a, b: tf.cast(tf.equal(a, b), a.dtype),
    "where": lambda condition, a, b: tf.where(tf.not_equal(condition, 0), a, b),
    "outer": lambda a, b: tf.matmul(a, b, transpose_a=True),
    "reshape": lambda x, row_count, column_count: tf.reshape(x, [row_count, column_count]),
    "broadcast": _broadcast_tensor,
    "broadcast_batch": lambda x, reference: tf.tile(x, [tf.shape(reference)[0], 1]),
    "sum": lambda x, axis: tf.reduce_sum(x, axis, keepdims=True),
    "max": lambda x, axis: tf.reduce_max(x, axis, keepdims=True),
    "expand": _expand_groups,
    "reduce": _reduce_groups,
    "slice": NUMPY_OPERATIONS["slice"],
    "concat": lambda *parts_and_axis: tf.concat(parts_and_axis[:-1], parts_and_axis[-1]),
}
