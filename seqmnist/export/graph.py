"""The graph of a whole model, from raw inputs to predictions, for any export format.

A stateful model's `state` has one row for each sequence: a flag that is 1 once the sequence has
started, the transforms' states, and the cells' states. So a row of zeros starts a sequence, even
if the cells' initial states are not zero.
"""

import itertools
from typing import NamedTuple, cast

import numpy as np

from seqmnist.compiler.ops import exp
from seqmnist.data.input_spec import FeatureSpec, ForecastWindowSpec, ImageSpec, TokenSpec
from seqmnist.data.preprocessing import transforms
from seqmnist.data.preprocessing.array_ops import Array, ArrayOps
from seqmnist.data.preprocessing.stateful_ops import StatefulOps, make_initial_states
from seqmnist.data.preprocessing.transforms import MaskedSequences, apply_transforms
from seqmnist.export.builder import BoundStep, GraphBuilder, GraphOutput, RnnOutput, Shape
from seqmnist.inference.model import Model
from seqmnist.model.architecture import LayerDirection
from seqmnist.model.forward_pass import embed_tokens, run_layer_stack


class StateInput(NamedTuple):
    """The `state` input of a stateful model, split into its parts."""

    shape: Shape
    has_started: Array  # [B, 1]
    transform_states: list[Array]  # each [B, 1, width]
    cell_states: dict[str, list[Array]]  # by the direction's name; each [B, width]


def build_graph(builder: GraphBuilder, model: Model, stateful: bool) -> dict[str, GraphOutput]:
    """Add `model` to `builder`, and return its outputs by name."""
    inputs = _add_sequence_inputs(builder, model)
    state = _add_state_input(builder, model) if stateful else None
    stateful_ops = StatefulOps(builder, state.transform_states if state else [], inputs.mask)
    inputs, postprocess_outputs = apply_transforms(
        model.preprocessor.transforms, cast(ArrayOps, stateful_ops) if state else builder, inputs
    )
    y, final_states = _add_recurrent_layers(builder, model, inputs, state)
    head_output = _add_head(builder, model, y)
    name = "probabilities" if model.preprocessor.labels else "values"
    outputs = {name: GraphOutput(postprocess_outputs(head_output.tensor), head_output.shape)}
    if state:
        transform_states = [builder.take(x, np.array(0), 1) for x in stateful_ops.next_states]
        parts = [_make_ones_column(builder, state.has_started), *transform_states, *final_states]
        outputs["next_state"] = GraphOutput(builder.concat(parts, 1), state.shape)
    return outputs


def _add_sequence_inputs(builder: GraphBuilder, model: Model) -> MaskedSequences:
    """Add the data inputs. Return them as [B, T, I], embedded but not yet transformed."""
    match spec := model.preprocessor.input_spec:
        case ImageSpec():
            shape = _get_image_input_shape(spec, model.preprocessor.transforms)
            images = builder.add_input("images", "float32", shape)
            return MaskedSequences(builder.flatten_images(images, spec.channel_count), None)
        case TokenSpec(vocabularies):
            tokens = builder.add_input("tokens", "int32", ("B", "T", len(vocabularies)))

            def lookup_channel(table: np.ndarray, index: int) -> Array:
                return builder.embed_tokens(table, builder.take(tokens, np.array(index), 2))

            embeddings = embed_tokens(
                model.architecture,
                model.checkpoint.weights,
                lookup_channel,
                lambda parts: builder.concat(parts, 2),
            )
            return MaskedSequences(embeddings, builder.add_mask_input(tokens))
        case ForecastWindowSpec(feature_count):  # all windows have one length, so no padding
            shape = ("B", model.config.lookback, feature_count)
            frames = builder.add_input("frames", "float32", shape)
            return MaskedSequences(frames, _make_ones_column(builder, frames))
        case FeatureSpec(feature_count):
            shape = ("B", "T", feature_count)
            offsets = model.preprocessor.feature_offsets
            frames = builder.add_input("frames", "float64" if offsets else "float32", shape)
            if offsets:
                frames = builder.subtract_offsets(frames, np.array(offsets))
            return MaskedSequences(frames, builder.add_mask_input(frames))


def _get_image_input_shape(spec: ImageSpec, image_transforms: list[transforms.Transform]) -> Shape:
    """An axis is dynamic unless a transform depends on its size."""
    transform_types = {type(transform) for transform in image_transforms}
    sides: list[int | str] = ["height", "width"]
    if transforms.Permute in transform_types:
        sides = [spec.height, spec.width]
    elif transforms.Transpose in transform_types:
        sides[0] = spec.height
    elif transforms.Patch in transform_types:
        sides[1] = spec.width
    return ["B", *sides, spec.channel_count] if spec.channel_count > 1 else ["B", *sides]


def _add_state_input(builder: GraphBuilder, model: Model) -> StateInput:
    transform_widths = []
    if isinstance(spec := model.preprocessor.input_spec, FeatureSpec):
        initial_states = make_initial_states(model.preprocessor.transforms, spec.feature_count)
        transform_widths = [state.shape[2] for state in initial_states]
    directions = model.architecture.directions
    cell_widths = [
        state.width for direction in directions for state in direction.step.state_inputs.values()
    ]
    offsets = list(itertools.accumulate([1, *transform_widths, *cell_widths], initial=0))
    shape = ("B", offsets[-1])
    state = builder.add_input("state", "float32", shape)
    parts = (
        builder.operations["slice"](state, 1, start, stop)
        for start, stop in itertools.pairwise(offsets)
    )
    has_started = next(parts)
    transform_states = [builder.add_time_axis(next(parts)) for _ in transform_widths]
    cell_states = {
        direction.name: [next(parts) for _ in direction.step.states] for direction in directions
    }
    return StateInput(shape, has_started, transform_states, cell_states)


def _add_recurrent_layers(
    builder: GraphBuilder, model: Model, inputs: MaskedSequences, state: StateInput | None
) -> RnnOutput:
    """Return the top layer's output, and the final states of all layers from the bottom up."""
    architecture = model.architecture
    batch_reference = builder.take(inputs.values, np.array(0), 1)  # [B, I]

    def run_direction(direction: LayerDirection, x: Array) -> RnnOutput:
        step = direction.step.specialize_mode(False)
        layer = BoundStep(step, direction.select_weights(model.checkpoint.weights))
        constants = layer.evaluate_constants([carry.initial for carry in step.states.values()])
        if state:
            initial_states = [
                builder.where(state.has_started, previous, constant)
                for previous, constant in zip(
                    state.cell_states[direction.name], constants, strict=True
                )
            ]
        else:
            broadcast_batch = builder.operations["broadcast_batch"]
            initial_states = [broadcast_batch(constant, batch_reference) for constant in constants]
        return builder.apply_rnn(
            layer,
            MaskedSequences(x, inputs.mask),
            initial_states,
            direction.is_backward,
            architecture.returns_sequences(direction.layer_index),
        )

    def concatenate(results: list[RnnOutput]) -> Array:
        return builder.concat([result.y for result in results], -1)

    stack = run_layer_stack(architecture, inputs.values, run_direction, concatenate)
    results = itertools.chain.from_iterable(stack.layer_results)
    return RnnOutput(stack.output, [final for result in results for final in result.final_states])


def _add_head(builder: GraphBuilder, model: Model, y: Array) -> GraphOutput:
    """Return class probabilities, or regression values before any transform postprocesses them."""
    architecture = model.architecture
    head = BoundStep(architecture.head.specialize_mode(False), model.checkpoint.weights)
    prediction = architecture.objective.compute_prediction(head.step.output)
    if model.preprocessor.labels:
        prediction = exp(prediction)
    [tensor] = head.apply_step([prediction], [y], builder.operations)
    leading_axes = ["B", "steps"] if architecture.per_step else ["B"]
    return GraphOutput(tensor, (*leading_axes, prediction.width))


def _make_ones_column(builder: GraphBuilder, reference: Array) -> Array:
    """Return ones in the shape of `reference`, but with a last axis of size 1."""
    return builder.operations["broadcast_batch"](np.ones((1, 1), np.float32), reference)
