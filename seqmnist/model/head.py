"""The head: a stateless Step from the top recurrent layer's output to the model's outputs."""

from seqmnist.compiler.ir import Value, make_input, make_weight
from seqmnist.compiler.ops import dropout, relu
from seqmnist.compiler.step import Step, Weight

TIED_EMBEDDING_NAME = "embedding/token"


def make_head(
    input_width: int, dense_width: int, output_width: int, tie_embeddings: bool, dropout_rate: float
) -> Step:
    """Return an optional dense ReLU layer followed by a linear readout.

    Args:
        dense_width: the width of the dense layer, or 0 to omit it.
        tie_embeddings: use the transposed token embedding as the readout's kernel.
        dropout_rate: applies to the output of the dense layer.
    """
    weights: dict[str, Weight] = {}

    def add_weight(name: str, *shape: int) -> Value:
        weights[name] = Weight(shape)
        return make_weight(name, shape)

    x = make_input("x", input_width)
    if dense_width:
        dense_kernel = add_weight("dense/kernel", input_width, dense_width)
        dense_bias = add_weight("dense/bias", dense_width)
        x = dropout(relu(x @ dense_kernel + dense_bias), dropout_rate)
    if tie_embeddings:
        kernel = add_weight(TIED_EMBEDDING_NAME, output_width, x.width).T
    else:
        kernel = add_weight("readout/kernel", x.width, output_width)
    outputs = x @ kernel + add_weight("readout/bias", output_width)
    return Step(input_width, weights, {}, outputs)
