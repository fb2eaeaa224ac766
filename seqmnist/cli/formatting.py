"""Terminal formatting of dataset summaries and evaluation results."""

from typing import Any, NamedTuple

from seqmnist.data.formats.file_io import format_name_list
from seqmnist.evaluation.result import Evaluation
from seqmnist.utils.terminal import format_columns, get_terminal_width, truncate_left

_MAX_LISTED_CLASSES = 60
_MAX_LISTED_CONFUSIONS = 20
_MAX_LABEL_WIDTH = 40
_MATRIX_TITLE = "Confusion matrix: a row for each true class, a column for each predicted class"


class _MatrixLayout(NamedTuple):
    header_width: int  # in characters
    column_spacing: int


_MATRIX_LAYOUTS = (_MatrixLayout(12, 2), _MatrixLayout(5, 1), _MatrixLayout(3, 1))  # widest first


def format_data_summary(summary: dict[str, Any]) -> list[str]:
    """Return one line for each nonempty field of `summary`, the `data` of `inspect --json`."""
    split_sizes = ", ".join(f"{count:,} {name}" for name, count in summary["splits"].items())
    classes = summary["classes"] or []
    class_names = format_name_list((truncate_left(name, 20) for name in classes), max_count=12)
    fields = {
        "Sequences": f"{summary['sequences']:,} ({split_sizes})",
        "Steps": f"{summary['steps']:,}",
        "Features": summary["features"],
        "Classes": f"{len(classes):,}: {class_names}" if classes else None,
        "Encoding": summary["encoding"],
        "Columns": summary["roles"],
    }
    return [f"{title:<12}{value}" for title, value in fields.items() if value]


def format_evaluation(evaluation: Evaluation) -> list[str]:
    """Return the overall scores and, for a classifier, per-class scores and confusions."""
    lines = evaluation.format_lines()
    class_scores = evaluation.metrics.get("per_class")
    if not class_scores:
        return lines
    confusion_lines = _format_confusion_matrix(evaluation) or _format_top_confusions(evaluation)
    return [*lines, "", *_format_class_scores(class_scores), "", *confusion_lines]


def _format_class_scores(class_scores: list[dict[str, Any]]) -> list[str]:
    title_lines = []
    if len(class_scores) > _MAX_LISTED_CLASSES:
        title_lines = [f"The {_MAX_LISTED_CLASSES} largest of {len(class_scores):,} classes:", ""]
        largest_first = sorted(class_scores, key=lambda scores: -scores["count"])
        class_scores = largest_first[:_MAX_LISTED_CLASSES]
    rows = [["class", "count", "precision", "recall"]]
    for scores in class_scores:
        label = truncate_left(scores["label"], _MAX_LABEL_WIDTH)
        precision = _format_percentage(scores["precision"])
        recall = _format_percentage(scores["recall"])
        rows.append([label, f"{scores['count']:,}", precision, recall])
    return [*title_lines, *format_columns(rows, right=(1, 2, 3))]


def _format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def _format_confusion_matrix(evaluation: Evaluation) -> list[str] | None:
    """Return the matrix in the widest layout that fits the terminal, or None if none fits."""
    labels = evaluation.labels
    if len(labels) > _MAX_LISTED_CLASSES:
        return None
    rows = [
        [truncate_left(label, 12), *(str(count or ".") for count in counts)]
        for label, counts in zip(labels, evaluation.confusion().tolist(), strict=True)
    ]
    for layout in _MATRIX_LAYOUTS:
        header = ["", *(label[: layout.header_width] for label in labels)]
        count_columns = range(1, len(header))
        lines = format_columns([header, *rows], right=count_columns, gap=layout.column_spacing)
        if max(map(len, lines)) <= get_terminal_width():
            return [_MATRIX_TITLE, *lines]
    return None


def _format_top_confusions(evaluation: Evaluation) -> list[str]:
    """Return a table of the largest off-diagonal entries of the confusion matrix."""
    rows = [["true", "predicted", "count"]]
    for true_label, predicted_label, count in evaluation.get_top_confusions(_MAX_LISTED_CONFUSIONS):
        labels = [truncate_left(label, _MAX_LABEL_WIDTH) for label in (true_label, predicted_label)]
        rows.append([*labels, f"{count:,}"])
    return ["The most frequent confusions", *format_columns(rows, right=(2,))]
