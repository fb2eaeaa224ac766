"""Computes a probe: the activations, predictions and gradients of a model on one sequence."""

import numpy as np
from numpy.typing import ArrayLike

from seqmnist.compiler.autodiff import compute_gradients
from seqmnist.compiler.interpreter import NUMPY_OPERATIONS, evaluate_graph
from seqmnist.compiler.ir import make_input
from seqmnist.compiler.step import Arrays
from seqmnist.config.types import make_int_type
from seqmnist.data.examples import MISSING_TARGET
from seqmnist.data.input_spec import ForecastWindowSpec
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.errors import InputError
from seqmnist.model.architecture import Architecture
from seqmnist.probe.activation_capture import CapturedActivations, get_cell_signals
from seqmnist.probe.data import ProbedModel, ProbeExample, compute_row_norms
from seqmnist.probe.example_selection import select_example
from seqmnist.probe.result import Probe

MAX_VALUE_COUNT = 100_000_000  # in the signals and predictions of all steps


def run_probe(
    model: ProbedModel, input_records: Records | None, example_number: int, step: int | None
) -> Probe:
    """Run one sequence through `model`, and backpropagate the loss of one prediction.

    Args:
        input_records: the user's inputs, or None for the model's test or validation split.
        example_number: the 1-based index of the sequence.
        step: the 1-based step of the prediction, or None for the last step.
    """
    architecture = model.architecture
    preprocessor = model.preprocessor
    if architecture.unsupported_operation:
        raise InputError(
            f"probe cannot record the signals of --cell {model.config.cell}, because its "
            f"operation {architecture.unsupported_operation} could not be traced."
        )
    example = select_example(model, input_records, example_number)
    batch = model.task.preprocess_batch(example.batch, preprocessor, None)
    step_count = int(batch.lengths[0])
    _check_step_count(architecture, step_count)
    step = _resolve_step(architecture, step, step_count)
    target_index = step - 1 if architecture.per_step else 0
    has_target = example.is_labeled and batch.loss_weights[target_index] > 0
    is_classification = bool(preprocessor.labels)

    inputs = batch.inputs[0, :step_count]
    activations = CapturedActivations.capture(architecture, model.checkpoint.weights, inputs)
    head = _NumpyHead(architecture, model.checkpoint.weights)
    head_inputs = _reverse_backward_direction(architecture, activations.outputs)
    predictions = head.compute_predictions(head_inputs)
    prediction = predictions[step - 1]
    predicted_index = architecture.objective.get_decision_scores(prediction).argmax()

    preprocessed_target = batch.targets[target_index] if has_target else None
    if is_classification:
        loss_target = predicted_index if preprocessed_target is None else preprocessed_target
    else:
        loss_target = _get_regression_loss_target(prediction, preprocessed_target)
    head_gradient = np.zeros_like(head_inputs)
    head_gradient[step - 1] = head.compute_loss_gradient(head_inputs[step - 1], loss_target)
    gradients = activations.backward(_reverse_backward_direction(architecture, head_gradient))
    baseline_inputs = _make_baseline_inputs(model, example)

    target = example.batch.targets[target_index] if has_target else None
    if is_classification:
        answers = np.exp(predictions)
    else:
        outputs = model.task.decoder.postprocess_outputs(predictions, example.batch, preprocessor)
        answers = outputs * example.target_scale
        if target is not None:
            is_missing = preprocessed_target == MISSING_TARGET
            target = np.where(is_missing, np.nan, target * example.target_scale)
    return Probe(
        signals=activations.signals,
        gradient=compute_row_norms(gradients.states),
        sensitivity=np.abs(gradients.inputs * (activations.inputs - baseline_inputs)),
        answers=answers,
        inputs=inputs,
        step=step,
        labels=_get_output_labels(preprocessor, answers.shape[1]),
        is_classification=is_classification,
        predicted_index=int(predicted_index),
        target=target,
        example=example,
        model=model,
    )


class _NumpyHead:
    """The model's head and objective, evaluated by the NumPy interpreter."""

    def __init__(self, architecture: Architecture, weights: Arrays) -> None:
        self._step = architecture.head.specialize_mode(training=False)
        self._objective = architecture.objective
        self._weight_bindings = {
            node: weights[name].reshape(node.shape)
            for name, node in self._step.weight_values.items()
        }

    def compute_predictions(self, head_inputs: np.ndarray) -> np.ndarray:
        """Map `head_inputs` [T, H] to log probabilities or regression outputs [T, C]."""
        prediction = self._objective.compute_prediction(self._step.output)
        bindings = self._weight_bindings | {self._step.x: head_inputs}
        return evaluate_graph([prediction], bindings, NUMPY_OPERATIONS)[0]

    def compute_loss_gradient(self, head_input: np.ndarray, target: ArrayLike) -> np.ndarray:
        """Return the gradient [H] of the loss for `target` with respect to `head_input` [H]."""
        x = self._step.x
        target_node = make_input("target", self._objective.target_width)
        loss_gradient_node = make_input("loss_gradient", 1)
        loss = self._objective.compute_training_metrics(self._step.output, target_node)["loss"]
        gradient = compute_gradients([(loss, loss_gradient_node)], [x])[x]
        bindings = self._weight_bindings | {
            x: head_input[None],
            target_node: np.reshape(target, (1, -1)),
            loss_gradient_node: np.ones((1, 1), np.float32),
        }
        return evaluate_graph([gradient], bindings, NUMPY_OPERATIONS)[0][0]


def _check_step_count(architecture: Architecture, step_count: int) -> None:
    signal_width = sum(
        signal.width
        for direction in architecture.directions
        for signal in get_cell_signals(direction.cell_step).values()
    )
    max_steps = MAX_VALUE_COUNT // (signal_width + architecture.objective.output_width)
    if step_count > max_steps:
        raise InputError(
            f"the input has {step_count:,} steps, and probe can store at most {max_steps:,} for "
            "this model. Give a shorter input."
        )


def _resolve_step(architecture: Architecture, step: int | None, step_count: int) -> int:
    if step is None:
        return step_count
    if not architecture.per_step:
        raise InputError(
            "--step needs a model that predicts at every step, and this one predicts only at the "
            "last. Omit --step."
        )
    return int(make_int_type(1, step_count).parse_option("--step", step))


def _reverse_backward_direction(architecture: Architecture, array: np.ndarray) -> np.ndarray:
    """Convert `array` [T, width] between the top layer's output order and the head's input order.

    A sequence-level head reads the final output of each direction, so the columns of a backward
    direction are reversed in time. The conversion is its own inverse.
    """
    if architecture.per_step or len(architecture.layers[-1]) == 1:
        return array
    forward, backward = np.split(array, 2, axis=1)
    return np.hstack([forward, backward[::-1]])


def _get_regression_loss_target(prediction: np.ndarray, target: np.ndarray | None) -> np.ndarray:
    """Return the target [C] of the backpropagated loss.

    A missing element of `target` becomes the prediction, which gives it no gradient. An unknown
    target becomes `prediction - 1`, so that the gradient is nonzero.
    """
    if target is None:
        return prediction - 1
    return np.where(target == MISSING_TARGET, prediction, target)


def _make_baseline_inputs(model: ProbedModel, example: ProbeExample) -> np.ndarray | float:
    """Return the reference input of the sensitivity: a preprocessed black image, or zero."""
    if example.image is None:
        return 0.0
    black_batch = example.batch._replace(inputs=np.zeros_like(example.batch.inputs))
    return model.task.preprocess_batch(black_batch, model.preprocessor, None).inputs[0]


def _get_output_labels(preprocessor: Preprocessor, output_count: int) -> list[str]:
    if isinstance(preprocessor.input_spec, ForecastWindowSpec):
        return [f"{horizon} ahead" for horizon in range(1, output_count + 1)]
    return preprocessor.labels or preprocessor.target_names
