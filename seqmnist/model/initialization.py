"""Initialize a model's weights. They depend on the options and the seed, but not on the engine."""

import numpy as np

from seqmnist.cells import Cell
from seqmnist.cells.initializers import InitializerContext, glorot
from seqmnist.config import Config
from seqmnist.errors import InputError
from seqmnist.model.architecture import Architecture, LayerDirection
from seqmnist.model.wrappers import NORM_INITIAL_VALUES

_EMBEDDING_STD = 0.1
_SCALED_READOUT_BIAS = 0.1  # with --readout-scale, as in the TensorFlow 1 tutorials


def initialize_model_weights(
    architecture: Architecture, cell: Cell, config: Config
) -> dict[str, np.ndarray]:
    """Return the initial float32 value of every weight, by its stored name."""
    rng = np.random.default_rng([config.seed, 0])
    weights = {
        name: _initialize_embedding_or_head_weight(name, shape, config, rng)
        for name, shape in architecture.get_weight_shapes().items()
        if not name.startswith("layer")
    }
    typical_length = architecture.input_dimensions.typical_length
    for direction in architecture.directions:
        weights |= _initialize_direction_weights(direction, cell, typical_length, config, rng)
    return {name: np.array(value, np.float32) for name, value in weights.items()}


def _initialize_direction_weights(
    direction: LayerDirection,
    cell: Cell,
    typical_length: int,
    config: Config,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Return the weights of the cell and its normalization wrapper, by their stored names."""
    hidden_size = config.layer_widths[direction.layer_index]
    is_first_layer = direction.layer_index == 0
    context = InitializerContext(
        rng, config.init, config.init_scale, config.forget_bias, is_first_layer
    )
    try:
        cell_weights = cell.initialize_weights(
            direction.step.inputs, hidden_size, typical_length, context
        )
    except Exception as error:  # the user's code may raise any exception
        raise InputError(
            f"--cell {config.cell} could not initialize its weights: {error}"
        ) from error
    weights = {}
    for name, spec in direction.step.weights.items():
        if name in cell_weights:
            value = cell_weights[name]
        else:
            value = np.full(spec.shape, NORM_INITIAL_VALUES[name])
        weights[direction.get_stored_name(name)] = value
    return weights


def _initialize_embedding_or_head_weight(
    name: str, shape: tuple[int, ...], config: Config, rng: np.random.Generator
) -> np.ndarray:
    if config.readout_scale and name == "readout/kernel":
        return _sample_truncated_normal(rng, shape) * config.readout_scale
    if config.readout_scale and name == "readout/bias":
        return np.full(shape, _SCALED_READOUT_BIAS)
    if config.init == "uniform":
        return rng.uniform(-config.init_scale, config.init_scale, shape)
    if name.endswith("/bias"):
        return np.zeros(shape)
    if name.startswith("embedding/"):
        return rng.standard_normal(shape, np.float32) * _EMBEDDING_STD
    return glorot(*shape).draw(InitializerContext(rng))


def _sample_truncated_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Sample a standard normal distribution, and resample the values outside [-2, 2]."""
    values = rng.standard_normal(shape)
    while (is_rejected := np.abs(values) > 2).any():
        values[is_rejected] = rng.standard_normal(is_rejected.sum())
    return values
