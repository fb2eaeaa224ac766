"""Formats probes as text: the terminal summary, and the titles of the figure and the page."""

from collections.abc import Sequence

import numpy as np

from seqmnist.probe.data import ProbeData
from seqmnist.utils.terminal import format_columns, truncate_left

_SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█"
_MAX_SPARKLINE_LENGTH = 28
_VANISHING_THRESHOLD = 0.01  # relative to the gradient norm at the prediction step
_TOP_STEP_COUNT = 5


def format_model_name(probe: ProbeData) -> str:
    """Return the cell and the size of the model, such as "lstm 2×256"."""
    config = probe.model.config
    if len(config.hidden) == 1:
        size = f"{config.layers}×{config.hidden[0]}"
    else:
        size = ",".join(map(str, config.hidden))
    prefix = "bidirectional " if config.bidirectional else ""
    return f"{prefix}{config.cell} {size}"


def format_model_names(probes: Sequence[ProbeData]) -> list[str]:
    """Return each probe's model name. Equal names get the run's name, or else the full path."""
    run_names = [probe.model.path.parent.name for probe in probes]
    full_paths = [str(probe.model.path) for probe in probes]
    base_names = [format_model_name(probe) for probe in probes]
    names = base_names
    for qualifiers in (run_names, full_paths):
        if len(set(names)) < len(names):
            names = [
                f"{name} ({qualifier})"
                for name, qualifier in zip(base_names, qualifiers, strict=True)
            ]
    return names


def describe_prediction(probe: ProbeData) -> str:
    """Return one line that states the input, the prediction and any known target."""
    source = truncate_left(probe.example.source, 60)
    step_suffix = f" at step {probe.step:,}" if probe.model.architecture.per_step else ""
    description = (
        f"Input: {source}, {format_step_count(probe.step_count)}. "
        f"Prediction{step_suffix}: {_format_prediction(probe)}."
    )
    if probe.target is None:
        return description
    if probe.is_classification:
        target = _quote_label(probe.labels[int(probe.target)])
    else:
        target = _format_values(probe.target)
    return f"{description} Target: {target}."


def select_top_outputs(probe: ProbeData, count: int) -> np.ndarray:
    """Return the indices of at most `count` columns of `probe.answers` to plot.

    These are the most probable classes, or evenly spaced regression outputs.
    """
    if not probe.is_classification:
        return np.unique(np.linspace(0, len(probe.labels) - 1, count).round().astype(int))
    scores = probe.answers.mean(axis=0) + probe.prediction
    return np.argsort(-scores, kind="stable")[:count]


def summarize_probes(probes: Sequence[ProbeData]) -> list[str]:
    """Return the lines that `seqmnist probe` prints. Several probes compare only gradients."""
    names = format_model_names(probes)
    descriptions = [
        f"{name}. {describe_prediction(probe)}" for name, probe in zip(names, probes, strict=True)
    ]
    gradient_table = _format_gradient_table(probes, names)
    if len(probes) > 1:
        return [*descriptions, "", *gradient_table]
    signal_table = _format_signal_table(probes[0])
    sensitivity_line = f"Highest input sensitivity: {_format_most_sensitive_steps(probes[0])}."
    return [*descriptions, "", *signal_table, "", *gradient_table, "", sensitivity_line]


def _format_signal_table(probe: ProbeData) -> list[str]:
    rows = [["signal", "units", "min", "mean", "max", "mean |value| by step"]]
    for name, values in probe.signals.items():
        statistics = [f"{value:.3g}" for value in (values.min(), values.mean(), values.max())]
        sparkline = _format_sparkline(np.abs(values).mean(axis=1))
        rows.append([name, str(values.shape[1]), *statistics, sparkline])
    return format_columns(rows, right=(1, 2, 3, 4))


def _format_gradient_table(probes: Sequence[ProbeData], names: Sequence[str]) -> list[str]:
    rows = [["model", "norm at step 1", "at prediction", "decay length", "by step (log scale)"]]
    for name, probe in zip(names, probes, strict=True):
        log_norms = np.log(np.maximum(probe.gradient, np.finfo(np.float32).tiny))
        rows.append(
            [
                name,
                f"{probe.gradient[0]:.2e}",
                f"{probe.gradient[probe.step - 1]:.2e}",
                format_step_count(_count_steps_above_threshold(probe)),
                _format_sparkline(log_norms),
            ]
        )
    return [
        "Gradient of the loss with respect to the top layer's state",
        *format_columns(rows, right=(1, 2, 3)),
        f"Decay length: how far back the norm stays above {_VANISHING_THRESHOLD:.0%} of its value "
        "at the prediction.",
    ]


def _count_steps_above_threshold(probe: ProbeData) -> int:
    """Count the steps back from `probe.step` until the gradient norm first vanishes."""
    norms = probe.gradient[: probe.step][::-1]
    is_above = (norms >= _VANISHING_THRESHOLD * norms[0]) & (norms > 0)
    return len(norms) if is_above.all() else int(is_above.argmin())


def _format_most_sensitive_steps(probe: ProbeData) -> str:
    indices = np.argsort(-probe.step_sensitivity, kind="stable")[:_TOP_STEP_COUNT]
    tokens = probe.example.tokens
    if tokens:
        return ", ".join(f"{_quote_label(tokens[index])} (step {index + 1})" for index in indices)
    noun = "steps" if len(indices) > 1 else "step"
    return f"{noun} {', '.join(str(index + 1) for index in indices)}"


def _format_sparkline(values: np.ndarray) -> str:
    bins = np.array_split(values, min(_MAX_SPARKLINE_LENGTH, len(values)))
    means = np.array([bin_values.mean() for bin_values in bins])
    if not np.isfinite(means).all():
        return "not finite"
    fractions = (means - means.min()) / (np.ptp(means) or 1)
    max_level = len(_SPARKLINE_CHARACTERS) - 1
    return "".join(_SPARKLINE_CHARACTERS[round(fraction * max_level)] for fraction in fractions)


def _format_prediction(probe: ProbeData) -> str:
    if not probe.is_classification:
        return _format_values(probe.prediction)
    index = probe.predicted_index
    return f"{_quote_label(probe.labels[index])} ({probe.prediction[index]:.1%})"


def format_step_count(count: int) -> str:
    return "1 step" if count == 1 else f"{count:,} steps"


def _quote_label(label: str) -> str:
    return f'"{truncate_left(label, 30)}"'


def _format_values(values: np.ndarray) -> str:
    """Format the first two `values`. NaN is a missing target."""
    text = ", ".join("missing" if np.isnan(value) else f"{value:.4g}" for value in values[:2])
    return f"{text} and {len(values) - 2:,} more" if len(values) > 2 else text
