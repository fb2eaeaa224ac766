"""Each interpreter's operation table covers the primitives that can reach it."""

import pytest

from seqmnist.compiler.interpreter import NUMPY_OPERATIONS
from seqmnist.compiler.ir import BATCH, PRIMITIVES
from seqmnist.export.keras_format import KerasBuilder
from seqmnist.export.onnx_format import OnnxBuilder
from seqmnist.integrations.tensorflow.operations import TENSORFLOW_OPERATIONS

# The primitives that a `Step` may contain, except those whose value the caller supplies.
STEP_OPERATIONS = {
    name for name, primitive in PRIMITIVES.items() if primitive.numpy and not primitive.is_internal
}
# These never have a batch axis, so an export folds them with NumPy.
BATCH_INVARIANT_OPERATIONS = {"constant", "reshape", "transpose"}


@pytest.mark.parametrize("operations", [NUMPY_OPERATIONS, TENSORFLOW_OPERATIONS], ids=["np", "tf"])
def test_interpreter_covers_all_step_operations(operations):
    assert STEP_OPERATIONS - operations.keys() == set()
    assert operations.keys() - PRIMITIVES.keys() == set()


@pytest.mark.parametrize("builder_class", [OnnxBuilder, KerasBuilder])
def test_export_covers_all_operations_with_a_batch_axis(builder_class):
    assert builder_class().operations.keys() == STEP_OPERATIONS - BATCH_INVARIANT_OPERATIONS


@pytest.mark.parametrize(("name", "attributes"), [("transpose", ()), ("reshape", (2, 2))])
def test_folded_operation_rejects_an_operand_with_a_batch_axis(name, attributes):
    primitive = PRIMITIVES[name]
    attributes = primitive.attributes(*attributes)
    assert primitive.infer_shape([(1, 4)], attributes) is not None
    assert primitive.infer_shape([(BATCH, 4)], attributes) is None
