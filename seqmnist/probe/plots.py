"""Draws probes with Matplotlib: one model's activations, or several models' gradient norms."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from seqmnist.probe.data import ProbeData
from seqmnist.probe.heatmaps import (
    compute_color_range,
    compute_unit_order,
    get_displayed_values,
    normalize_by_max,
)
from seqmnist.probe.summary import (
    describe_prediction,
    format_model_name,
    format_model_names,
    select_top_outputs,
)
from seqmnist.utils.plotting import COLORS, create_figure
from seqmnist.utils.terminal import truncate_left

_MAX_HEATMAPS = 14
_MAX_CURVES = 4
_MAX_TOKEN_LABELS = 60
_MAX_HORIZONTAL_LABEL_CHARACTERS = 90  # in all token labels; longer ones are rotated


@contextlib.contextmanager
def draw_probe_figure(probes: Sequence[ProbeData]) -> Iterator[Any]:
    """Yield the figure of `probes`. Encode it inside the block, where its style applies."""
    if len(probes) > 1:
        with create_figure(6.4, 3.8) as figure:
            _draw_gradient_comparison(figure.subplots(), probes)
            yield figure
        return
    (probe,) = probes
    signal_names = _select_signals(probe)
    row_heights = [0.8] * 3 + [0.75] * len(signal_names)
    with create_figure(9.5, sum(row_heights) * 1.1 + 1) as figure:
        _draw_single_probe(figure, probe, signal_names, row_heights)
        yield figure


def _draw_single_probe(
    figure: Any, probe: ProbeData, signal_names: list[str], row_heights: list[float]
) -> None:
    """Draw rows with one time axis: input, predictions, gradient norm, and each signal."""
    title = f"Probe of {format_model_name(probe)}\n{describe_prediction(probe)}"
    figure.suptitle(title, fontsize=10, wrap=True)
    row_count = len(row_heights)
    grid = figure.add_gridspec(row_count, 2, height_ratios=row_heights, width_ratios=(5, 1))
    rows = [figure.add_subplot(grid[index, 0]) for index in range(row_count)]
    input_axes, prediction_axes, gradient_axes, *heatmap_axes = rows

    _draw_input(input_axes, probe)
    _draw_predictions(prediction_axes, probe)
    gradient_axes.plot(_get_step_numbers(probe), _mask_nonpositive(probe.gradient), color=COLORS[0])
    _set_log_scale(gradient_axes, tick_count=4)
    for axes, name in zip(heatmap_axes, signal_names, strict=True):
        _draw_heatmap(axes, probe, name)

    row_names = ["input", "prediction", "gradient\nnorm", *signal_names]
    for axes, name in zip(rows, row_names, strict=True):
        axes.set_ylabel(name.replace("/", "\n"), rotation=0, ha="right", va="center")
        axes.set_xlim(0.5, probe.step_count + 0.5)
        axes.tick_params(labelbottom=axes is rows[-1], labelsize=8)
    rows[-1].set_xlabel("step")
    _set_token_labels(input_axes, probe)
    if probe.example.image is not None:
        _draw_images(figure, grid, probe.example.image, probe.pixel_sensitivity)
    figure.align_ylabels(rows)


def _select_signals(probe: ProbeData) -> list[str]:
    """Return at most `_MAX_HEATMAPS` signal names: complete layers, the top layer first to fit."""
    names_by_layer: dict[str, list[str]] = {}
    for name in probe.signals:
        names_by_layer.setdefault(name.partition("/")[0], []).append(name)
    selected: list[str] = []
    for names in reversed(names_by_layer.values()):
        if not selected or len(selected) + len(names) <= _MAX_HEATMAPS:
            selected = names[:_MAX_HEATMAPS] + selected
    return selected


def _get_step_numbers(probe: ProbeData) -> np.ndarray:
    return np.arange(1, probe.step_count + 1)


def _mask_nonpositive(values: np.ndarray) -> np.ndarray:
    """Replace the `values` that a log scale cannot show with NaN, which is not drawn."""
    return np.where((values > 0) & np.isfinite(values), values, np.nan)


def _set_log_scale(axes: Any, tick_count: int) -> None:
    """Make the y axis logarithmic. Its limits are powers of ten, so it has at least two labels."""
    low, high = axes.dataLim.intervaly
    if 0 < low <= high:
        axes.set_yscale("log")
        axes.set_ylim(10 ** np.floor(np.log10(low)), 10 ** (np.floor(np.log10(high)) + 1))
        axes.yaxis.get_major_locator().set_params(numticks=tick_count)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()


def _draw_gradient_comparison(axes: Any, probes: Sequence[ProbeData]) -> None:
    lines = []
    for index, probe in enumerate(probes):
        lags = probe.step - _get_step_numbers(probe)
        color = COLORS[index % len(COLORS)]
        lines += axes.plot(lags, _mask_nonpositive(probe.gradient), color=color)
    _set_log_scale(axes, tick_count=9)
    axes.legend(lines, [truncate_left(name, 60) for name in format_model_names(probes)])
    axes.grid(axis="y", color="0.92")
    axes.margins(x=0)
    axes.set(
        title="Gradient of the loss with respect to the top layer's state",
        xlabel="steps before the prediction",
        ylabel="gradient norm",
    )


def _draw_input(axes: Any, probe: ProbeData) -> None:
    """Draw each step's sensitivity: as bars for tokens, otherwise behind the input curves."""
    step_numbers = _get_step_numbers(probe)
    sensitivity = normalize_by_max(probe.step_sensitivity)
    if probe.example.tokens:
        axes.bar(step_numbers, sensitivity, color=COLORS[1], width=0.8)
        caption = "sensitivity\nto each token"
    else:
        is_image = probe.example.image is not None
        curves = probe.inputs.mean(axis=1) if is_image else probe.inputs[:, :_MAX_CURVES]
        axes.plot(step_numbers, curves, color="0.15", linewidth=0.7)
        extent = (0.5, probe.step_count + 0.5, *axes.get_ylim())
        axes.imshow(sensitivity[None], "Oranges", vmin=0, vmax=1.5, aspect="auto", extent=extent)
        caption = "" if is_image else "orange:\nsensitivity"
    axes.set_yticks([])
    axes.text(1.02, 0.5, caption, transform=axes.transAxes, va="center", size=8, in_layout=False)


def _set_token_labels(axes: Any, probe: ProbeData) -> None:
    tokens = probe.example.tokens
    if not tokens or len(tokens) > _MAX_TOKEN_LABELS:
        return
    labels = [truncate_left(token, 12) for token in tokens]
    character_count = max(map(len, labels)) * len(labels)
    rotation = 0 if character_count <= _MAX_HORIZONTAL_LABEL_CHARACTERS else 90
    axes.set_xticks(_get_step_numbers(probe), labels, rotation=rotation)
    axes.tick_params(labeltop=True, bottom=False)


def _draw_predictions(axes: Any, probe: ProbeData) -> None:
    step_numbers = _get_step_numbers(probe)
    columns = select_top_outputs(probe, _MAX_CURVES)
    lines = []
    for column, color in zip(columns, COLORS, strict=False):
        lines += axes.plot(step_numbers, probe.answers[:, column], color=color, linewidth=1.2)
    axes.legend(
        lines,
        [truncate_left(probe.labels[column], 10) for column in columns],
        fontsize=8,
        labelspacing=0.2,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        handlelength=1,
    )
    if probe.is_classification:
        axes.set_ylim(-0.03, 1.03)


def _draw_heatmap(axes: Any, probe: ProbeData, name: str) -> None:
    values = get_displayed_values(probe, name)
    step_count, unit_count = values.shape
    low, high = compute_color_range(values)
    heatmap = axes.imshow(
        values.T[compute_unit_order(probe, name)],
        "RdBu_r" if low < 0 else "YlGnBu",
        vmin=low,
        vmax=high,
        aspect="auto",
        extent=(0.5, step_count + 0.5, unit_count, 0),
        interpolation="nearest",
    )
    axes.set_yticks([])
    axes.spines[:].set_visible(False)
    colorbar = axes.figure.colorbar(heatmap, cax=axes.inset_axes((1.012, 0.1, 0.012, 0.8)))
    colorbar.set_ticks([low, high], labels=[f"{low:g}", f"{high:g}"], size=8)
    colorbar.outline.set_visible(False)


def _draw_images(figure: Any, grid: Any, image: np.ndarray, sensitivity: np.ndarray) -> None:
    """Draw `image` [height, width, channels] and its `sensitivity` in the second grid column."""
    height, width, channel_count = image.shape
    image_axes = figure.add_subplot(grid[:2, 1])
    sensitivity_axes = figure.add_subplot(grid[2:4, 1])
    pixels = image[..., :3] if channel_count >= 3 else image[..., 0]
    image_axes.imshow(pixels, "gray", vmin=0, vmax=255)
    image_axes.set_title("input image", fontsize=8)
    image_axes.set_axis_off()
    sensitivity_axes.imshow(sensitivity, "Oranges", vmin=0)
    if min(height, width) > 1:
        sensitivity_axes.contour(image.mean(axis=2), [128], colors="0.2", linewidths=0.6)
    sensitivity_axes.set_title("sensitivity", fontsize=8)
    sensitivity_axes.set_axis_off()
