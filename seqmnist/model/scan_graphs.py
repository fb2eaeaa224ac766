"""The scan graphs of a model's recurrent layers, which a back end compiles."""

from seqmnist.compiler.scan_graph import GradientSpec, ScanGraphs, ScanOptions, build_layer_graphs
from seqmnist.model.architecture import Architecture, LayerDirection


def build_direction_graphs(
    architecture: Architecture,
    direction: LayerDirection,
    is_training: bool,
    input_dropout: float,
    dropout: float,
) -> ScanGraphs:
    """Return the forward graph of `direction` and, if `is_training`, its backward graph.

    A layer applies dropout to its inputs: the first at the rate `input_dropout`, and the others at
    the rate `dropout`.
    """
    layer_index = direction.layer_index
    options = ScanOptions(
        training=is_training,
        input_dropout=dropout if layer_index else input_dropout,
        return_sequences=architecture.returns_sequences(layer_index),
    )
    if not is_training:
        return build_layer_graphs(direction.step, options, None)
    is_top = layer_index == len(architecture.layers) - 1
    gradient_spec = GradientSpec(
        # Each direction of the next layer contributes one term to the gradient of the output.
        output_count=1 if is_top else len(architecture.layers[layer_index + 1]),
        inputs=layer_index > 0 or bool(architecture.embedding_shapes),
    )
    return build_layer_graphs(direction.step, options, gradient_spec)
