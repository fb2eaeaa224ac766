"""A model's architecture: the step of each layer, and the names and shapes of the weights.

    tokens [B, T, channels] -> embedding/<channel>, concatenated ─┐
    floats [B, T, I] ─────────────────────────────────────────────┴─> recurrent layers
        -> every step [N, width], or each direction's last output [B, width]
        -> dense (ReLU, optional) -> readout -> the objective

A cell's weight `kernel` is stored as `layer1/forward/kernel`. A bidirectional layer outputs the
concatenation of its directions, forward first. In training, `--input-dropout` applies to the first
layer's inputs and `--dropout` to every layer's outputs.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from seqmnist.cells import Cell
from seqmnist.compiler.step import Step, Weight
from seqmnist.config import Config
from seqmnist.errors import InputError
from seqmnist.model import wrappers
from seqmnist.model.head import TIED_EMBEDDING_NAME, make_head
from seqmnist.model.objectives.base import Objective

MAX_PARAMETERS = 500_000_000
type Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class InputDimensions:
    """The model's input at each time step: float features, or one token for each channel."""

    feature_count: int  # after all transforms; 0 for tokens
    vocabulary_sizes: dict[str, int]  # channel -> V
    typical_length: int  # T of a typical sequence

    def get_width(self, config: Config) -> int:
        """Return the first layer's input width I."""
        return self.feature_count or config.embedding * len(self.vocabulary_sizes)


@dataclass(frozen=True)
class LayerDirection:
    """One direction of one recurrent layer."""

    layer_index: int  # from 0
    is_backward: bool
    cell_step: Step  # the cell without wrappers, as a checkpoint stores it
    step: Step  # with the residual, normalization and pooling wrappers, as an engine runs it
    state_offset: int  # the first column of this direction in the model's state [B, state_size]

    @property
    def name(self) -> str:
        """The prefix of this direction's stored weight names, such as `layer1/forward`."""
        return f"layer{self.layer_index + 1}/{'backward' if self.is_backward else 'forward'}"

    @property
    def state_slice(self) -> slice:
        """This direction's columns in the model's state."""
        return slice(self.state_offset, self.state_offset + self.step.state_size)

    def get_stored_name(self, weight_name: str) -> str:
        return f"{self.name}/{weight_name}"

    def select_weights[Array](self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """Return this direction's entries of the model's `weights`, by their names in `step`."""
        return {name: weights[self.get_stored_name(name)] for name in self.step.weights}


type Layer = tuple[LayerDirection, ...]


def trace_layers(cell: Cell, config: Config, inputs: InputDimensions) -> tuple[Step, ...]:
    """Trace `cell` once for each layer, and return the steps from the bottom up."""
    steps = []
    input_width = inputs.get_width(config)
    for hidden_size in config.layer_widths:
        try:
            step = cell.trace(input_width, hidden_size, inputs.typical_length)
        except InputError:
            raise
        except Exception as error:  # the user's code may raise any exception
            raise InputError(f"--cell {config.cell} could not be built: {error}") from error
        steps.append(step)
        input_width = _get_layer_width(step, config)
    return tuple(steps)


@dataclass(frozen=True)
class Architecture:
    input_dimensions: InputDimensions
    embedding_shapes: Shapes  # channel -> (V, width); empty for float inputs
    layers: tuple[Layer, ...]  # from the bottom up, each with one or two directions
    head: Step  # its weights have their stored names
    objective: Objective
    per_step: bool  # one prediction for each time step, instead of one for each sequence

    @staticmethod
    def build(
        config: Config,
        inputs: InputDimensions,
        cells: Sequence[Step],
        objective: Objective,
        per_step: bool,
    ) -> Architecture:
        """Build and validate an architecture. `cells` come from `trace_layers` or a checkpoint."""
        _check_cell_widths(cells, config, inputs.get_width(config))
        top_width = _get_layer_width(cells[-1], config)
        readout_width = config.dense or top_width
        if config.tie_embeddings and readout_width != config.embedding:
            raise InputError(
                f"--tie-embeddings needs --embedding ({config.embedding}) to equal the width "
                f"before the readout ({readout_width}). Make them equal, or pass "
                "--no-tie-embeddings."
            )
        # Check a lower bound first: `make_head` rejects a huge readout with a less useful error.
        cell_parameters = sum(_count_elements(cell.weights.values()) for cell in cells)
        _check_parameter_count(cell_parameters + readout_width * objective.output_width)
        architecture = Architecture(
            input_dimensions=inputs,
            embedding_shapes={
                channel: (size, config.embedding)
                for channel, size in inputs.vocabulary_sizes.items()
            },
            layers=_build_layers(cells, config),
            head=make_head(
                top_width,
                config.dense,
                objective.output_width,
                config.tie_embeddings,
                config.dropout,
            ),
            objective=objective,
            per_step=per_step,
        )
        _check_parameter_count(architecture.parameter_count)
        return architecture

    @property
    def directions(self) -> list[LayerDirection]:
        """The directions of all layers, from the bottom up."""
        return [direction for layer in self.layers for direction in layer]

    @property
    def cell_steps(self) -> tuple[Step, ...]:
        """The unwrapped step of each layer, which a checkpoint stores."""
        return tuple(layer[0].cell_step for layer in self.layers)

    @property
    def unsupported_operation(self) -> str:
        """The operation that restricts the cell to the keras engine, or an empty string."""
        operations = (step.unsupported_operation for step in self.cell_steps)
        return next(filter(None, operations), "")

    @property
    def has_tied_embeddings(self) -> bool:
        return TIED_EMBEDDING_NAME in self.head.weights

    @property
    def embedding_weight_names(self) -> list[str]:
        """The stored name of each token channel's embedding table."""
        return [f"embedding/{channel}" for channel in self.embedding_shapes]

    @property
    def state_size(self) -> int:
        """The width of the model's state [B, state_size], which concatenates all directions'."""
        return sum(direction.step.state_size for direction in self.directions)

    @functools.cached_property
    def max_width(self) -> int:
        """The maximum number of floats per time step in any array between two layers."""
        widths = [self.head.inputs, *(direction.step.inputs for direction in self.directions)]
        if self.per_step:
            widths.append(self.objective.output_width)
        return max(widths)

    @functools.cached_property
    def weight_specs(self) -> dict[str, Weight]:
        """All weights by their stored names: embeddings, recurrent layers, then the head."""
        shapes = zip(self.embedding_weight_names, self.embedding_shapes.values(), strict=True)
        specs = {name: Weight(shape) for name, shape in shapes}
        for direction in self.directions:
            for name, spec in direction.step.weights.items():
                specs[direction.get_stored_name(name)] = spec
        return specs | dict(self.head.weights)

    @functools.cached_property
    def trainable_weight_names(self) -> list[str]:
        return [name for name, spec in self.weight_specs.items() if spec.trainable]

    def returns_sequences(self, layer_index: int) -> bool:
        """Return whether a layer outputs every time step, instead of only the last one."""
        return self.per_step or layer_index < len(self.layers) - 1

    def get_weight_shapes(self) -> Shapes:
        return {name: spec.shape for name, spec in self.weight_specs.items()}

    @property
    def parameter_count(self) -> int:
        """The number of trainable parameters."""
        return _count_elements(spec for spec in self.weight_specs.values() if spec.trainable)

    @functools.cached_property
    def decayed_weight_names(self) -> set[str]:
        """The weights to which --weight-decay applies: embeddings and matmul operands."""
        layer_weight_names = {
            direction.get_stored_name(name)
            for direction in self.directions
            for name in direction.step.matmul_weights
        }
        return layer_weight_names | self.head.matmul_weights | set(self.embedding_weight_names)

    @functools.cached_property
    def recurrent_weight_names(self) -> set[str]:
        """The weights to which --recurrent-lr applies."""
        return {
            direction.get_stored_name(name)
            for direction in self.directions
            for name in direction.cell_step.recurrent_weights
        }


def _get_layer_width(cell_step: Step, config: Config) -> int:
    """Return the output width of a layer, with its directions concatenated."""
    return cell_step.output.width * (2 if config.bidirectional else 1)


def _check_cell_widths(cell_steps: Sequence[Step], config: Config, input_width: int) -> None:
    if len(cell_steps) != config.layers:
        raise InputError(
            f"expected {config.layers} cell steps, one for each layer, got {len(cell_steps)}."
        )
    for layer_number, cell_step in enumerate(cell_steps, start=1):
        if cell_step.inputs != input_width:
            raise InputError(
                f"layer {layer_number} expects {cell_step.inputs} inputs, got {input_width}."
            )
        input_width = _get_layer_width(cell_step, config)


def _build_layers(cell_steps: Sequence[Step], config: Config) -> tuple[Layer, ...]:
    layers = []
    state_offset = 0
    for layer_index, cell_step in enumerate(cell_steps):
        is_top = layer_index == len(cell_steps) - 1
        directions = []
        for is_backward in (False, True) if config.bidirectional else (False,):
            step = _wrap_cell_step(cell_step, config, is_backward, is_top)
            direction = LayerDirection(layer_index, is_backward, cell_step, step, state_offset)
            directions.append(direction)
            state_offset += step.state_size
        layers.append(tuple(directions))
    return tuple(layers)


def _wrap_cell_step(cell_step: Step, config: Config, is_backward: bool, is_top: bool) -> Step:
    """Add the wrappers that `config` selects.

    A residual connection is omitted if the layer's input and output widths differ.
    """
    step = cell_step
    if config.residual and cell_step.inputs == _get_layer_width(cell_step, config):
        width = cell_step.output.width
        residual = cell_step.x[:, width:] if is_backward else cell_step.x[:, :width]
        step = wrappers.add_residual(step, residual)
    if config.norm:
        step = wrappers.add_layer_norm(step)
    if is_top and config.pool != "last":
        step = wrappers.add_pooling(step, config.pool)
    return step


def _count_elements(specs: Iterable[Weight]) -> int:
    return sum(math.prod(spec.shape) for spec in specs)


def _check_parameter_count(parameter_count: int) -> None:
    if parameter_count > MAX_PARAMETERS:
        raise InputError(
            f"this model has over {parameter_count:,} parameters, and the limit is "
            f"{MAX_PARAMETERS:,}. Lower --hidden, --layers or --vocab-size."
        )
