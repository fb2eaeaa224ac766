"""The placeholder Step for a Keras cell that cannot be compiled."""

from seqmnist.cells.base import make_initial_state
from seqmnist.compiler.ir import BATCH, make_input, make_value, make_weight
from seqmnist.compiler.step import State, Step, Weight, make_state_input
from seqmnist.integrations.keras.built_cell import BuiltCell
from seqmnist.integrations.keras.graph_import import SHAPE_OPS
from seqmnist.integrations.tensorflow.tf_import import tf

_DATA_SOURCES = {"x", "state"}


def make_placeholder_step(
    built_cell: BuiltCell,
    weights: dict[str, Weight],
    state_widths: dict[str, int],
    graph: tf.Graph,
    unsupported_operation: str,
) -> Step:
    """Return a Step with the cell's shapes, whose equations are never run.

    They exist so that `Step.matmul_weights` and `Step.recurrent` classify the weights as `graph`
    uses them, for weight decay and --recurrent-lr.
    """
    x = make_input("x", built_cell.input_width)
    state_inputs = [make_state_input(name, width) for name, width in state_widths.items()]
    matmul_weights, recurrent_weights = _classify_weights(graph, list(weights), len(state_widths))
    scalars = {name: make_weight(name, weight.shape)[:1, :1] for name, weight in weights.items()}
    terms = [x[:, :1] @ scalars[name] for name in sorted(matmul_weights)]
    terms += [state_inputs[0][:, :1] * scalars[name] for name in sorted(recurrent_weights)]
    total = sum(terms, -x[:, :1])
    states = {
        name: State(make_initial_state(0.0, state.width), state + total)
        for name, state in zip(state_widths, state_inputs, strict=True)
    }
    output = make_value("broadcast", total, attributes=(BATCH, built_cell.output_width))
    return Step(
        built_cell.input_width, weights, states, output, unsupported_operation=unsupported_operation
    )


def _classify_weights(
    graph: tf.Graph, weight_names: list[str], state_count: int
) -> tuple[set[str], set[str]]:
    """Return the weights that a matmul applies to data, and the weights that multiply a state."""
    input_names = ["x", *["state"] * state_count, *weight_names]
    # For each tensor, the names of the graph inputs that it depends on.
    sources = {tensor.name: {name} for tensor, name in zip(graph.inputs, input_names, strict=False)}
    matmul_weights: set[str] = set()
    recurrent_weights: set[str] = set()
    for op in graph.get_operations():
        operands = [] if op.type in SHAPE_OPS else op.inputs
        op_sources: set[str] = set()
        weight_sources: set[str] = set()  # of the operands that depend on no data
        for operand in operands:
            operand_sources = sources.get(operand.name, set())
            op_sources |= operand_sources
            if not operand_sources & _DATA_SOURCES:
                weight_sources |= operand_sources
        is_matmul = "MatMul" in op.type or "Conv" in op.type or op.type == "Einsum"
        if is_matmul and op_sources & _DATA_SOURCES:
            matmul_weights |= weight_sources
        if (is_matmul or op.type == "Mul") and "state" in op_sources:
            recurrent_weights |= weight_sources
        for tensor in op.outputs:
            sources.setdefault(tensor.name, op_sources)
    return matmul_weights, recurrent_weights
