"""Plots of a classifier: its misclassifications, and its class probabilities over time."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.data.examples import Examples
from seqmnist.data.records import Records
from seqmnist.evaluation.evaluator import Evaluator
from seqmnist.evaluation.result import Evaluation
from seqmnist.utils.plotting import COLORS, create_figure, save_figure
from seqmnist.utils.terminal import truncate_left

_MAX_MATRIX_CLASSES = 30
_ERROR_GRID_SIZE = 5  # the rows, and the columns, of misclassified images
_MAX_IMAGES = 6
_MAX_PREFIXES = 56  # points on a probability curve
_MAX_CURVES = 4
_DIAGONAL_COLOR = "#dcefe6"


def plot_misclassifications(evaluation: Evaluation, path: Path) -> None:
    """Plot the confusion matrix beside the misclassified examples of the highest confidence."""
    with create_figure(11, 5.6) as figure:
        matrix_figure, errors_figure = figure.subfigures(1, 2)
        _draw_confusion_matrix(matrix_figure.subplots(), evaluation)
        _draw_confident_errors(errors_figure, evaluation)
        save_figure(figure, path)


def plot_class_probabilities(evaluator: Evaluator, records: Records, path: Path) -> None:
    """Plot the first images of `records`, each with the class probabilities of its prefixes."""
    records = records.take(np.arange(min(len(records), _MAX_IMAGES)))
    preprocessor = evaluator.preprocessor
    examples = evaluator.task.encode(records, preprocessor)
    positions = np.linspace(1, preprocessor.typical_length, _MAX_PREFIXES)
    prefix_lengths = np.unique(positions.round().astype(int))
    step_unit = evaluator.engine.config.sequence.replace("permuted", "pixels")
    with create_figure(8, 2.1 * len(records)) as figure:
        grid = figure.subplots(len(records), 2, width_ratios=(1, 3.2), squeeze=False)
        for index, (image_axes, curve_axes) in enumerate(grid):
            name = f"image {index + 1}"
            if records.file_names:
                name = Path(records.file_names[index]).name
            _draw_image(image_axes, records.items[index], f"{truncate_left(name, 20)}, as seen")
            prefixes = _make_prefix_examples(examples, index, prefix_lengths)
            probabilities = np.exp(evaluator.predict(prefixes))
            _draw_probability_curves(curve_axes, prefix_lengths, probabilities, preprocessor.labels)
            curve_axes.set_xlabel(f"{step_unit} read")
        save_figure(figure, path)


def _draw_confusion_matrix(axes: Any, evaluation: Evaluation) -> None:
    class_sizes = np.array([row["count"] for row in evaluation.per_class()])
    classes = np.sort(np.argsort(-class_sizes, kind="stable")[:_MAX_MATRIX_CLASSES])
    matrix = evaluation.confusion(classes)
    # Only errors set the color scale. The NaN diagonal shows the background.
    error_counts = np.where(np.eye(len(classes), dtype=bool), np.nan, matrix)
    max_error_count = max(1, np.nanmax(error_counts))
    axes.set_facecolor(_DIAGONAL_COLOR)
    axes.imshow(error_counts, cmap="Oranges", vmin=0, vmax=max_error_count)
    font_size = min(9, 100 / len(classes))
    for row, column in np.argwhere(matrix):
        color = "white" if error_counts[row, column] > 0.6 * max_error_count else "black"
        count = matrix[row, column]
        axes.text(column, row, count, ha="center", va="center", color=color, size=font_size)

    tick_labels = [truncate_left(evaluation.labels[index], 12) for index in classes]
    rotation = 90 if max(map(len, tick_labels)) > 2 else 0
    axes.set_xticks(range(len(classes)), tick_labels, rotation=rotation)
    axes.set_yticks(range(len(classes)), tick_labels)
    title = f"{evaluation.metrics['accuracy']:.2%} of {evaluation.metrics['count']:,} correct"
    if len(classes) < len(class_sizes):
        title += f" (the {len(classes)} largest classes)"
    axes.set(xlabel="predicted class", ylabel="true class", title=title)


def _draw_confident_errors(figure: Any, evaluation: Evaluation) -> None:
    """Draw a grid of images, or a list of text excerpts."""
    error_indices = evaluation.get_misclassified_indices()
    order = np.argsort(-evaluation.confidence[error_indices], kind="stable")
    title = f"The most confident of {len(error_indices):,} errors (true → predicted)"
    figure.suptitle(title, fontsize=10)
    items = evaluation.split.records.items
    for rank, index in enumerate(error_indices[order[: _ERROR_GRID_SIZE**2]]):
        true_label = truncate_left(evaluation.labels[evaluation.targets[index]], 10)
        predicted_label = truncate_left(evaluation.labels[evaluation.predicted[index]], 10)
        caption = f"{true_label} → {predicted_label}  {evaluation.confidence[index]:.0%}"
        if isinstance(items, np.ndarray):
            axes = figure.add_subplot(_ERROR_GRID_SIZE, _ERROR_GRID_SIZE, rank + 1)
            _draw_image(axes, items[index], caption)
        else:
            y = 0.9 - rank * 0.035
            figure.text(0.02, y, caption, fontsize=8)
            figure.text(0.36, y, _format_target_context(evaluation, index), fontsize=8, color="0.3")


def _format_target_context(evaluation: Evaluation, target_index: int) -> str:
    """Return the text around an unmasked target, or its position in a numeric sequence."""
    examples = evaluation.split.examples
    if examples.mask is not None:
        target_index = int(np.flatnonzero(examples.mask)[target_index])
    sequence_index = target_index
    if examples.per_step:
        sequence_index = int(np.searchsorted(examples.start_offsets, target_index, "right")) - 1
    item = evaluation.split.records.items[sequence_index]
    step = target_index - examples.start_offsets[sequence_index]
    if isinstance(item, str):
        return truncate_left(item[:30] + "…" if len(item) > 30 else item, 62)
    if isinstance(item, np.ndarray):
        frame_text = f", frame {step + 1}" if examples.per_step else ""
        return f"sequence {sequence_index + 1}{frame_text}"
    # In segmentation, the item is a list of words and a step is a character.
    tokens = item if len(item) == examples.lengths[sequence_index] else "".join(item)
    context = [*tokens[max(0, step - 3) : step], f"[{tokens[step]}]", *tokens[step + 1 : step + 3]]
    return truncate_left(" ".join(context), 55)


def _draw_image(axes: Any, image: np.ndarray, title: str) -> None:
    pixels = image[..., :3] if image.shape[-1] >= 3 else image[..., 0]
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
    axes.set_title(title, fontsize=8)
    axes.set_axis_off()


def _draw_probability_curves(
    axes: Any, prefix_lengths: np.ndarray, probabilities: np.ndarray, labels: list[str]
) -> None:
    """Draw the classes of `probabilities` [prefixes, C] with the highest peak plus final value."""
    final_probabilities = probabilities[-1]
    top_classes = np.argsort(-(probabilities.max(axis=0) + final_probabilities))[:_MAX_CURVES]
    legend_labels = []
    for class_index, color in zip(top_classes, COLORS, strict=False):
        axes.plot(prefix_lengths, probabilities[:, class_index], color=color)
        label = truncate_left(labels[class_index], 12)
        legend_labels.append(f"{label}: {final_probabilities[class_index]:.0%}")
    axes.legend(list(axes.lines), legend_labels, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.set(ylabel="probability", ylim=(0, 1.02), xlim=(0, prefix_lengths[-1]))


def _make_prefix_examples(examples: Examples, index: int, lengths: np.ndarray) -> Examples:
    """Return the prefixes of sequence `index` that have these `lengths`."""
    steps = examples.inputs[examples.start_offsets[index] :]
    inputs = np.concatenate([steps[:length] for length in lengths])
    targets = np.zeros_like(lengths)
    return dataclasses.replace(examples, inputs=inputs, lengths=lengths, targets=targets)
