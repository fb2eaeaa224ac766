"""Summaries of a dataset, printed before training and by `inspect --data`."""

from typing import Any

from seqmnist.data.input_spec import ForecastWindowSpec
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.data.timeseries.temporal_split import count_series_and_rows

_ROLE_ORDER = ("label", "target", "text", "sequence id", "group", "time", "feature", "unused")
_MAX_LISTED_COLUMNS = 8
_MAX_LISTED_UNUSED_COLUMNS = 30


def describe_roles(records: Records) -> str:
    """Return text such as "label: phase; features: lhx ... rwz (18)", or "" without a table."""
    descriptions = []
    for role in _ROLE_ORDER:
        heading = "features" if role == "feature" else role
        names = [
            f"{name} (words)" if name in records.roles.categories else name
            for name in records.roles.get_columns(role)
        ]
        if len(names) > _MAX_LISTED_COLUMNS and role != "unused":
            descriptions.append(f"{heading}: {names[0]} ... {names[-1]} ({len(names):,})")
        elif names:
            if len(names) > _MAX_LISTED_UNUSED_COLUMNS:
                names = [*names[:_MAX_LISTED_UNUSED_COLUMNS], "..."]
            descriptions.append(f"{heading}: {', '.join(names)}")
    return "; ".join(descriptions)


def describe_data(
    splits: dict[str, Records], step_count: int, preprocessor: Preprocessor
) -> dict[str, Any]:
    """Return the dataset's JSON summary. `step_count` is the total over all `splits`."""
    sequence_count = sum(map(len, splits.values()))
    if isinstance(preprocessor.input_spec, ForecastWindowSpec):
        sequence_count, step_count = count_series_and_rows(splits)
    return {
        "sequences": sequence_count,
        "steps": step_count,
        "features": len(preprocessor.feature_names) or preprocessor.feature_count or None,
        "classes": preprocessor.labels or None,
        "encoding": splits["train"].text_encoding,
        "columns": splits["train"].roles.columns,
    }
