"""The order in which a model applies its embeddings, layers and directions.

These functions are generic over the array type. An engine, an exporter or the probe supplies the
array operations as callbacks.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from seqmnist.model.architecture import Architecture, LayerDirection


class LayerStackResult[Array, Result](NamedTuple):
    output: Array  # the top layer's output, with its directions concatenated
    layer_results: list[list[Result]]  # results of `run_direction`, by layer and then by direction


def embed_tokens[Table, Array](
    architecture: Architecture,
    weights: Mapping[str, Table],
    lookup_channel: Callable[[Table, int], Array],
    concatenate: Callable[[list[Array]], Array],
) -> Array:
    """Return the first layer's input: the embeddings of all token channels, concatenated.

    Args:
        weights: the model's weights, by their stored names.
        lookup_channel: (embedding table [V, width], channel index) -> that channel's embeddings.
        concatenate: joins arrays along the last axis.
    """
    tables = [weights[name] for name in architecture.embedding_weight_names]
    return concatenate([lookup_channel(table, index) for index, table in enumerate(tables)])


def run_layer_stack[Array, Result](
    architecture: Architecture,
    inputs: Array,
    run_direction: Callable[[LayerDirection, Array], Result],
    concatenate: Callable[[list[Result]], Array],
) -> LayerStackResult[Array, Result]:
    """Run the recurrent layers on `inputs`, from the bottom up, forward direction first.

    Args:
        run_direction: (direction, its layer's input) -> any value that holds its output.
        concatenate: the results of one layer's directions -> their outputs, joined along the last
            axis. This is the next layer's input.
    """
    layer_results = []
    for layer in architecture.layers:
        results = [run_direction(direction, inputs) for direction in layer]
        layer_results.append(results)
        inputs = concatenate(results)
    return LayerStackResult(inputs, layer_results)
