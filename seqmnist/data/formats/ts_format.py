"""Formats that hold whole series: .ts files, and a file per signal as in UCI HAR."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from seqmnist.config import Config
from seqmnist.data.formats import file_io
from seqmnist.data.formats.directories import describe_unread_files, get_split_name, get_stem
from seqmnist.data.formats.number_parsing import parse_number
from seqmnist.data.formats.table import Table
from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.data.records import ColumnRoles, Records
from seqmnist.errors import InputError

SIGNAL_FILES_LAYOUT = "a file per signal"
_ROLE_BY_FILE_NAME = {
    "y": "label", "label": "label", "labels": "label",
    "subject": "group", "subjects": "group", "groups": "group",
}  # fmt: skip


def strip_padding(series: np.ndarray, location: str) -> np.ndarray:
    """Return `series` [T, I] without its trailing steps that are all NaN."""
    valid_steps = np.flatnonzero(~np.isnan(series).all(axis=1))
    if not len(valid_steps):
        raise InputError(f"{location}: the series has no values.")
    return series[: valid_steps[-1] + 1]


def read_ts(path: Path, config: Config) -> tuple[Records, str]:
    """Read the format of the UCR and UEA archives. Also return its target type, as for --target."""
    text = file_io.read_text(path, TableSpec.from_config(config))
    lines = [(number, line.strip()) for number, line in enumerate(text.lines, 1)]
    lines = [(number, line) for number, line in lines if line and line[0] not in "#%"]
    start = next((i for i, (_, line) in enumerate(lines) if line.lower() == "@data"), len(lines))
    tags = {words[0]: words[1:] for _, line in lines[:start] if (words := line.lower().split())}
    if not lines[start + 1 :]:
        raise InputError(f"{path} has no series below a line @data, as a .ts file must.")
    if tags.get("@timestamps") == ["true"]:
        raise InputError(f"{path}: .ts files with time stamps are not read. Save it as CSV.")
    has_classes, *class_names = tags.get("@classlabel") or ["false"]
    has_targets = tags.get("@targetlabel", [])[:1] == ["true"]
    items: list[np.ndarray] = []
    labels = []
    for number, line in lines[start + 1 :]:
        location = f"{path}, line {number}"
        signals = line.split(":")
        if has_classes == "true" or has_targets:
            labels.append(signals.pop().strip())
        if has_classes == "true" and class_names and labels[-1].lower() not in class_names:
            raise InputError(
                f"{location}: the label {labels[-1][:40]!r} is not among @classLabel's."
            )
        values = [_parse_signal(signal, location, config.na_value) for signal in signals]
        if len(set(map(len, values))) != 1 or (items and len(values) != items[0].shape[1]):
            raise InputError(
                f"{location}: its signals differ in length, or in number from the rest."
            )
        items.append(strip_padding(np.array(values, np.float32).T, location))
    records = text.to_records(items, labels or None, per_sequence=True)
    return records, "numbers" if has_targets else "classes"


def _parse_signal(signal: str, location: str, na_values: tuple[str, ...]) -> list[float | None]:
    fields = [field.strip() for field in signal.split(",")]
    values = [parse_number("" if field in na_values else field, ".") for field in fields]
    if None in values:
        raise InputError(f"{location}: {fields[values.index(None)][:40]!r} is not a number.")
    return values


def _get_signal_name(path: Path) -> str:
    """Return the stem of `path` without its split: acc_x for acc_x_train.txt."""
    words = re.split(r"[\W_]+", get_stem(path))
    return "_".join(word for word in words if not get_split_name(word)).lower()


def are_signal_files(paths: list[Path], stored: ColumnRoles | None) -> bool:
    """Return whether `paths` are a file per signal, with the labels in a file of their own."""
    has_labels = any(_ROLE_BY_FILE_NAME.get(_get_signal_name(path)) == "label" for path in paths)
    return len(paths) > 1 and (has_labels or bool(stored and stored.layout == SIGNAL_FILES_LAYOUT))


def read_signal_files(
    paths: list[Path],
    config: Config,
    stored: ColumnRoles | None,
    read_table: Callable[[Path], Table],
) -> Records:
    """Read files that each have a row per sequence. Only the deepest files are signals."""
    roles = {path: _ROLE_BY_FILE_NAME.get(_get_signal_name(path)) for path in paths}
    role_paths = {role: path for path, role in roles.items() if role}
    other_paths = [path for path in paths if path not in role_paths.values()]
    max_depth = max((len(path.parts) for path in other_paths), default=0)
    signal_paths = {_get_signal_name(p): p for p in other_paths if len(p.parts) == max_depth}
    has_stored_names = stored and stored.layout == SIGNAL_FILES_LAYOUT
    names = stored.get_columns("feature") if stored and has_stored_names else list(signal_paths)
    if (missing_names := [name for name in names if name not in signal_paths]) or not names:
        expected = file_io.format_name_list(missing_names) or "its signals"
        raise InputError(f"{paths[0].parent} lacks the files of {expected}.")
    signals = [read_table(signal_paths[name]) for name in names]
    role_tables = {role: read_table(path) for role, path in role_paths.items()}
    first = signals[0]
    if len(names) == 1 and config.rows != "series" and not config.per_sequence and not stored:
        raise InputError(
            f"{first.path} has its labels in another file. If each row is a whole series, give "
            "--rows series. If it is a frame, put the labels in a column beside it."
        )
    tables = [*signals, *role_tables.values()]
    for index, table in enumerate(tables):
        width = first.width if index < len(signals) else 1
        if (len(table), table.width) != (len(first), width):
            raise InputError(
                f"{table.path} has {len(table):,} rows of {table.width} fields, where "
                f"{len(first):,} rows of {width} are needed to match {first.path}."
            )
    values = [t.parse_numbers(range(t.width), np.float32, allow_missing=True) for t in signals]
    series = np.stack(values, axis=2)  # [B, T, I]
    fields = {role: list(table.get_column(0)) for role, table in role_tables.items()}
    columns = dict.fromkeys(names, "feature")
    columns |= {_get_signal_name(role_paths[r]): r for r in ("label", "group") if r in role_paths}
    records = Records(
        str(paths[0].parent),
        [strip_padding(item, first.get_location(row)) for row, item in enumerate(series)],
        fields.get("label"),
        tuple(names),
        per_sequence=True,
        roles=ColumnRoles(columns, layout=SIGNAL_FILES_LAYOUT),
        text_encoding=first.spec.encoding,
        groups=fields.get("group"),
    )
    notes = [note for table in tables for note in table.notes]
    return records.add_warnings(*notes, *describe_unread_files(paths, [t.path for t in tables]))
