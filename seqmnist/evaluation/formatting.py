"""Format scores and their baseline as terminal text or as HTML for a notebook."""

import html
from collections.abc import Mapping

from seqmnist.model.objectives.base import Metric, Scores
from seqmnist.model.objectives.confidence_intervals import APPROXIMATE_INTERVAL_METRICS

_TITLE_WIDTH = 12
_MAX_LINE_WIDTH = 100


def format_scores(
    title: str, scores: Scores, primary_metric: str, metrics: Mapping[str, Metric]
) -> list[str]:
    """Return the lines that report one split's `scores`, with `title` in the left margin."""
    metric = metrics[primary_metric]
    lines = [_format_primary_score(scores, primary_metric, metric)]
    lines += _format_secondary_scores(scores, primary_metric, metrics)
    if baseline_warning := _get_baseline_warning(scores, primary_metric, metric):
        lines.append(baseline_warning)
    elif (baseline := scores.get("baseline")) is not None:
        lines.append(f"baseline {metric.format_value(baseline)}, by {scores['baseline_name']}")
    lines += _get_constant_prediction_warning(scores)
    lines += _get_overlap_warning(scores, primary_metric, metric)
    margins = [title] + [""] * (len(lines) - 1)
    return [margin.ljust(_TITLE_WIDTH) + line for margin, line in zip(margins, lines, strict=True)]


def format_length_label(length: int | str) -> str:
    """Return the name of the test split at `length`, for a margin or a column header."""
    return f"T={length}"


def format_length_scores(
    test_by_length: Mapping[str, Scores], primary_metric: str, metrics: Mapping[str, Metric]
) -> list[str]:
    """Return a line with the primary score and the baseline at each test length."""
    metric = metrics[primary_metric]
    return [
        format_length_label(length).ljust(_TITLE_WIDTH)
        + _format_primary_score(scores, primary_metric, metric)
        + f", baseline {metric.format_value(scores['baseline'])}"
        for length, scores in test_by_length.items()
    ]


def render_scores_html(
    title: str,
    splits: Mapping[str, Scores | None],
    primary_metric: str,
    metrics: Mapping[str, Metric],
) -> str:
    """Return `title`, a table with a column for each scored split, and any warnings."""
    split_scores = {name: scores for name, scores in splits.items() if scores}
    primary_spec = metrics[primary_metric]

    def format_row(label: str, score_name: str, metric: Metric) -> list[str]:
        values = (scores.get(score_name) for scores in split_scores.values())
        return [label, *("" if value is None else metric.format_value(value) for value in values)]

    intervals = [
        _format_interval(scores, primary_metric, primary_spec) for scores in split_scores.values()
    ]
    rows = [
        format_row(primary_spec.label, primary_metric, primary_spec),
        [_get_interval_label(primary_metric), *intervals],
        format_row("baseline", "baseline", primary_spec),
    ]
    for name, metric in metrics.items():
        if name != primary_metric:
            rows.append(format_row(metric.label, name, metric))
    rows.append(["count", *(f"{scores['count']:,}" for scores in split_scores.values())])
    nonempty_rows = [row for row in rows if any(row[1:])]

    elements = [_render_element("p", title), render_html_table(["", *split_scores], nonempty_rows)]
    for split_name, scores in split_scores.items():
        warnings = [
            _get_baseline_warning(scores, primary_metric, primary_spec),
            *_get_constant_prediction_warning(scores),
            *_get_overlap_warning(scores, primary_metric, primary_spec),
        ]
        if text := " ".join(filter(None, warnings)):
            elements.append(_render_element("p", f"{split_name.capitalize()}: {text}"))
    return "".join(elements)


def render_html_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a table element. All entries are escaped."""

    def render_row(tag: str, entries: list[str]) -> str:
        return "<tr>" + "".join(_render_element(tag, entry) for entry in entries) + "</tr>"

    body = "".join(render_row("td", row) for row in rows)
    return f"<table>{render_row('th', header)}{body}</table>"


def _render_element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(text)}</{tag}>"


def _format_primary_score(scores: Scores, name: str, metric: Metric) -> str:
    text = _format_score_with_count(scores, name, metric)
    if interval := _format_interval(scores, name, metric):
        return f"{text} ({_get_interval_label(name)} {interval})"
    if f"{name}_interval" in scores:
        return f"{text} (too few independent examples or groups for an interval)"
    return text


def _format_secondary_scores(
    scores: Scores, primary_metric: str, metrics: Mapping[str, Metric]
) -> list[str]:
    """Return the other metrics as a comma-separated list, wrapped between its items."""
    lines = [""]
    for name, metric in metrics.items():
        if name == primary_metric or scores.get(name) is None:
            continue
        if metric.required_score and metric.required_score not in scores:
            continue
        item = f"{metric.label} {metric.format_value(scores[name])}"
        if _TITLE_WIDTH + len(f"{lines[-1]}, {item}") > _MAX_LINE_WIDTH:
            lines.append("")
        lines[-1] += f", {item}" if lines[-1] else item
    return lines


def _format_score_with_count(scores: Scores, name: str, metric: Metric) -> str:
    # The template may come from a run directory, so it must not reach `str.format`.
    count_text = metric.count_template.replace("{:,}", f"{scores['count']:,}")
    return f"{metric.label} {metric.format_value(scores[name])} {count_text}"


def _get_interval_label(metric_name: str) -> str:
    return "approximate interval" if metric_name in APPROXIMATE_INTERVAL_METRICS else "95% interval"


def _format_interval(scores: Scores, name: str, metric: Metric) -> str:
    """Return "LOWER to UPPER", or an empty string if the metric has no interval."""
    bounds = scores.get(f"{name}_interval") or ()
    return " to ".join(map(metric.format_value, bounds))


def _get_baseline_warning(scores: Scores, name: str, metric: Metric) -> str | None:
    """Return a warning unless the score's whole interval is better than the baseline."""
    baseline = scores.get("baseline")
    if baseline is None:
        return None
    score = scores[name]
    description = f"{scores['baseline_name']}, which scores {metric.format_value(baseline)}"
    is_better = metric.direction * (score - baseline) > 0  # False if the score is NaN
    if not is_better:
        return f"This model is no better than {description}."
    lower, upper = scores.get(f"{name}_interval") or (score, score)
    if lower <= baseline <= upper:
        return f"This model is not clearly better than {description}."
    return None


def _get_constant_prediction_warning(scores: Scores) -> list[str]:
    """Return one line if the data has several classes and the model predicts only one."""
    class_scores = scores.get("per_class", ())
    predicted_labels = [row["label"] for row in class_scores if row["precision"] is not None]
    target_class_count = sum(row["count"] > 0 for row in class_scores)
    if len(predicted_labels) == 1 and target_class_count > 1:
        return [f"It predicts {predicted_labels[0]!r} for every input."]
    return []


def _get_overlap_warning(scores: Scores, name: str, metric: Metric) -> list[str]:
    """Return two lines if some targets were in the training or validation data."""
    overlap_count = scores.get("trained_on")
    if not overlap_count:
        return []
    overlap_text = f"{overlap_count:,} of these are in the training or validation data."
    if remaining_scores := scores["without_trained_on"]:
        remaining_text = _format_score_with_count(remaining_scores, name, metric)
        return [overlap_text, f"Without them: {remaining_text}."]
    return [f"All {overlap_text}", "So this score does not measure generalization."]
