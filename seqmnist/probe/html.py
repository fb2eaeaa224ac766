"""Renders probes as one self-contained HTML page: probe.html, its CSS, script and JSON data."""

import base64
import json
import string
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.errors import InputError
from seqmnist.probe.data import ProbeData, to_json_floats
from seqmnist.probe.heatmaps import (
    compute_color_range,
    compute_unit_order,
    get_displayed_values,
    normalize_by_max,
    select_displayed_units,
)
from seqmnist.probe.summary import (
    describe_prediction,
    format_model_names,
    format_step_count,
    select_top_outputs,
)
from seqmnist.utils.plotting import COLORS
from seqmnist.utils.terminal import escape_to_single_line, truncate_left

MAX_PAGE_STEPS = 16_000  # near the maximum canvas width of browsers
MAX_PAGE_VALUE_COUNT = 30_000_000
_MAX_PREDICTION_BARS = 10
_MAX_PREDICTION_CURVES = 4
_MAX_INPUT_CURVES = 6
_MAX_LABEL_LENGTH = 14
_MAX_UINT16 = 65535


def render_probe_page(probes: Sequence[ProbeData]) -> str:
    """Return the page of the first probe. Several `probes` add a chart of all gradient norms."""
    _check_page_size(probes[0])
    page_data = json.dumps(_build_page_data(probes), separators=(",", ":"))
    directory = Path(__file__).parent
    template = string.Template((directory / "probe.html").read_text("utf-8"))
    return template.substitute(
        data=page_data.replace("<", "\\u003c"),  # user text must not close the script element
        style=(directory / "probe.css").read_text("utf-8"),
        script=(directory / "probe.js").read_text("utf-8"),
    )


def _check_page_size(probe: ProbeData) -> None:
    values_per_step = sum(len(select_displayed_units(probe, name)) for name in probe.signals)
    max_steps = min(MAX_PAGE_STEPS, MAX_PAGE_VALUE_COUNT // values_per_step)
    if probe.step_count > max_steps:
        raise InputError(
            f"the input has {probe.step_count:,} steps, and a page holds at most {max_steps:,} "
            "for this model. Give a shorter input, or use --plot or --output."
        )


def _build_page_data(probes: Sequence[ProbeData]) -> dict[str, Any]:
    """Return the object that probe.js reads as `data`."""
    probe = probes[0]
    model_names = format_model_names(probes)
    columns = select_top_outputs(probe, _MAX_PREDICTION_CURVES)
    column_names = [probe.labels[column] for column in columns]
    tokens = probe.example.tokens
    return {
        "title": f"Probe of {model_names[0]}",
        "description": describe_prediction(probe),
        "stepCount": probe.step_count,
        "stepIndex": probe.step - 1,
        "isClassification": probe.is_classification,
        "isBidirectional": probe.model.config.bidirectional,
        "predictionTitle": _get_prediction_title(probe),
        "predictionBars": _encode_prediction_bars(probe),
        "predictionCurves": _encode_curves(probe.answers.T[columns], column_names),
        "gradientCurves": _encode_curves([probe.gradient], [""]),
        "gradientComparison": _encode_gradient_comparison(probes, model_names),
        "sensitivity": normalize_by_max(probe.step_sensitivity).round(3).tolist(),
        "tokens": [escape_to_single_line(token) for token in tokens] if tokens else None,
        "inputCurves": None if tokens else _encode_input_curves(probe),
        "inputSubtitle": _get_input_subtitle(probe),
        "image": _encode_image(probe),
        "signals": [_encode_signal(probe, name) for name in probe.signals],
    }


def _encode_curves(
    curves: Iterable[np.ndarray], names: Sequence[str], max_name_length: int = _MAX_LABEL_LENGTH
) -> list[dict[str, Any]]:
    return [
        {
            "name": truncate_left(name, max_name_length),
            "values": to_json_floats(curve),
            "color": COLORS[index % len(COLORS)],
        }
        for index, (curve, name) in enumerate(zip(curves, names, strict=True))
    ]


def _encode_gradient_comparison(
    probes: Sequence[ProbeData], model_names: Sequence[str]
) -> dict[str, Any] | None:
    """Encode the gradient norms of several `probes`, padded so that their `step`s are aligned."""
    if len(probes) == 1:
        return None
    steps_before = max(probe.step - 1 for probe in probes)
    steps_after = max(probe.step_count - probe.step for probe in probes)
    curves = np.full((len(probes), steps_before + 1 + steps_after), np.nan)
    for curve, probe in zip(curves, probes, strict=True):
        start = steps_before - (probe.step - 1)
        curve[start : start + probe.step_count] = probe.gradient
    names = [
        f"{name}, {format_step_count(probe.step_count)}"
        for name, probe in zip(model_names, probes, strict=True)
    ]
    end_label = f"{format_step_count(steps_after)} after" if steps_after else "prediction"
    return {
        "curves": _encode_curves(curves, names, max_name_length=80),
        "axisLabels": [f"{format_step_count(steps_before)} before", end_label],
    }


def _encode_input_curves(probe: ProbeData) -> list[dict[str, Any]]:
    """Encode an image's mean value at each step, or the features of highest sensitivity."""
    if probe.example.image is not None:
        curves = probe.inputs.mean(axis=1)[None]
    else:
        feature_order = np.argsort(-probe.sensitivity.sum(axis=0), kind="stable")
        curves = probe.inputs.T[feature_order[:_MAX_INPUT_CURVES]]
    return _encode_curves(curves, [""] * len(curves))


def _get_input_subtitle(probe: ProbeData) -> str:
    if probe.example.image is not None:
        return "mean of pixels"
    feature_count = probe.inputs.shape[1]
    if feature_count > _MAX_INPUT_CURVES:
        return f"{_MAX_INPUT_CURVES} of {feature_count:,} features"
    return ""


def _get_prediction_title(probe: ProbeData) -> str:
    if probe.model.architecture.per_step:
        return "Prediction at this step"
    if probe.model.config.bidirectional:
        return "Prediction, reading from both ends"
    return "Prediction after this step"


def _encode_prediction_bars(probe: ProbeData) -> list[list[tuple[str, float | None]]]:
    """Return each step's (label, value) pairs. Of many classes, the most probable are kept."""
    if probe.is_classification and len(probe.labels) > _MAX_PREDICTION_BARS:
        columns_by_step = np.argsort(-probe.answers, axis=1)[:, :_MAX_PREDICTION_BARS]
    else:
        columns = np.sort(select_top_outputs(probe, _MAX_PREDICTION_BARS))
        columns_by_step = np.tile(columns, (probe.step_count, 1))
    labels = {
        column: truncate_left(probe.labels[column], _MAX_LABEL_LENGTH)
        for column in np.unique(columns_by_step)
    }
    bars = []
    for prediction, columns in zip(probe.answers, columns_by_step, strict=True):
        step_labels = [labels[column] for column in columns]
        bars.append(list(zip(step_labels, to_json_floats(prediction[columns]), strict=True)))
    return bars


def _encode_image(probe: ProbeData) -> dict[str, Any] | None:
    """Return the RGB value, step index and sensitivity of each pixel, in row-major order."""
    image = probe.example.image
    pixel_indices = probe.example.pixel_indices
    if image is None or pixel_indices is None:
        return None
    height, width, channel_count = image.shape
    rgb_channels = [0, 1, 2] if channel_count >= 3 else [0, 0, 0]
    step_indices = np.arange(pixel_indices.size) // pixel_indices.shape[1]
    return {
        "height": height,
        "width": width,
        "pixels": image[..., rgb_channels].reshape(-1, 3).tolist(),
        "stepIndices": probe.map_to_image(step_indices).ravel().tolist(),
        "sensitivity": normalize_by_max(probe.pixel_sensitivity).ravel().round(3).tolist(),
    }


def _encode_signal(probe: ProbeData, name: str) -> dict[str, Any]:
    """Encode signal `name`, with its [T, width] values quantized to uint16 between min and max."""
    values = np.nan_to_num(get_displayed_values(probe, name)).astype(np.float64)
    minimum = float(values.min())
    maximum = float(values.max())
    fractions = (values - minimum) / (maximum - minimum or 1)
    quantized = (fractions * _MAX_UINT16).round().astype("<u2")
    layer_name, _, signal_name = name.partition("/")
    return {
        "layer": layer_name.replace("layer", "Layer "),
        "name": signal_name,
        "width": values.shape[1],
        "totalWidth": probe.signals[name].shape[1],
        "unitNumbers": (select_displayed_units(probe, name) + 1).tolist(),
        "min": minimum,
        "max": maximum,
        "colorRange": compute_color_range(values),
        "unitOrder": compute_unit_order(probe, name).tolist(),
        "quantizedValues": base64.b64encode(quantized.tobytes()).decode(),
    }
