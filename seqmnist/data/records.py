"""`Records`, the result of every reader: a user's data before it is encoded as numbers."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, cast

import numpy as np

from seqmnist.data.formats.table_spec import TableSpec
from seqmnist.errors import InputError
from seqmnist.utils.serialization import Key

_PER_ITEM_FIELDS = ("file_names", "ids", "groups")
_PER_STEP_FIELDS = ("times", "row_indices", "row_ids", "missing_masks")

type ItemList = np.ndarray | list[np.ndarray] | list[str] | list[list[str]]
type Label = str | list[str] | np.ndarray | int


@dataclass(frozen=True)
class ColumnRoles:
    """The schema of a table. A checkpoint stores it, and reads new tables the same way.

    A role is feature, text, label, target, sequence id, group, time or unused. In a table with no
    header, the columns are named 1, 2, 3...
    """

    # Column name -> role, in column order.
    columns: Annotated[dict[str, str], Key("columns")] = field(default_factory=dict)
    has_header: Annotated[bool, Key("header")] = False
    # Identifies the data layout, where a reader supports several.
    layout: Annotated[str, Key("form")] = ""
    # Empty if no number in the table has a decimal mark.
    decimal_mark: Annotated[str, Key("decimal")] = ""
    # A strftime format.
    date_format: Annotated[str, Key("dates")] = ""
    # Column name -> unit, where a date is spread over several columns.
    date_parts: Annotated[dict[str, str], Key("calendar")] = field(default_factory=dict)
    # Name of a categorical feature -> its categories.
    categories: Annotated[dict[str, list[str]], Key("words")] = field(default_factory=dict)
    # False in formats 1 and 2, which store the label 7.0 as 7.
    has_verbatim_labels: Annotated[bool, Key("verbatim_labels")] = False
    # The --na-value options of training, which also apply to new files.
    na_values: Annotated[list[str], Key("na_values")] = field(default_factory=list)

    def get_columns(self, role: str) -> list[str]:
        return [name for name, column_role in self.columns.items() if column_role == role]


@dataclass
class FileSpec:
    """How one file is read. Reading infers and records what is absent, and uses what is present.

    Of several files that make one table, the first has the parameters of that table.
    """

    source: Any  # a Path; or, in a specification that is never stored, a DataFrame or a name
    table: TableSpec | None = None  # None if it is neither text nor a table
    # JSON values by name, such as the layout and the schema. The names are part of the file format.
    parameters: dict[str, Any] = field(default_factory=dict)

    def resolve[T](self, name: str, infer: Callable[..., T], *arguments: Any) -> T:
        """Return the parameter `name`. If it is absent, record `infer(*arguments)` first."""
        if name not in self.parameters:
            self.parameters[name] = infer(*arguments)
        return cast(T, self.parameters[name])


@dataclass(frozen=True)
class Records[ItemsT: ItemList = Any, LabelT: Label = Any]:
    """Items and their labels, in source order. The frames of a sequence are in time order.

    The type parameters depend on the task. Code that serves every task omits them.

    | Task         | `items`                                  | Each of `labels`                |
    |--------------|------------------------------------------|---------------------------------|
    | image        | uint8 array [N, height, width, channels] | str                             |
    | text         | list[str]                                | str                             |
    | tag          | list[list[str]] of words                 | list[str]                       |
    | segment      | list[list[str]] of words                 | (no labels)                     |
    | frames       | list of float32 arrays [T, I]            | list[str], or str               |
    | (regression) | as for its task                          | float32 array [T, K], or [K]    |
    | forecast     | list of float32 arrays [T, I]            | int: see `split_by_time`        |
    | lm           | list[str] of lines                       | (no labels)                     |

    A missing value in a frame holds the feature's last observed value, or NaN if there is none. A
    categorical feature holds an index into `roles.categories[name]`, or -1 for an unknown category.
    """

    source: str  # names the data in messages
    items: ItemsT
    labels: list[LabelT] | None = None
    feature_names: tuple[str, ...] = ()  # empty if the source has no names
    warnings: tuple[str, ...] = ()  # what the reader skipped or assumed
    target_names: tuple[str, ...] = ()  # of the K numeric targets; empty for classification
    per_sequence: bool = False  # one label per sequence instead of one per step
    roles: ColumnRoles = field(default_factory=ColumnRoles)
    file_specs: tuple[FileSpec, ...] = ()  # of all files of the split, if they are known
    text_encoding: str | None = None  # of a text file, such as utf-8
    feature_offsets: tuple[float, ...] = ()  # already subtracted from the frames; empty if all 0

    # One entry per item, or None if the source has no such information:
    file_names: list[str] | None = None  # where each item is a file
    ids: list[str] | None = None
    groups: list[str] | None = None  # such as the subject; a group stays within one split

    # Per item, one entry per step, or None if the source has no such information:
    times: list[np.ndarray] | None = None  # datetime64 or float64, ascending
    row_indices: list[np.ndarray] | None = None  # zero-based index among the source's rows
    row_ids: list[np.ndarray] | None = None  # the row's id or time, verbatim
    missing_masks: list[np.ndarray] | None = None  # bool [T, I]: True where a value is missing

    def __len__(self) -> int:
        return len(self.items)

    @property
    def time_format(self) -> str:
        """The strftime format of the source's dates."""
        return self.roles.date_format

    @property
    def file_spec(self) -> FileSpec:
        """The specification that has the parameters of the whole split."""
        return self.file_specs[0] if self.file_specs else FileSpec(self.source)

    def take(self, indices: np.ndarray) -> Records[ItemsT, LabelT]:
        """Return the items at `indices`, with their labels and metadata."""
        index_list = indices.tolist()
        changes: dict[str, Any] = {
            name: [values[index] for index in index_list]
            for name, values in self._get_list_fields().items()
        }
        if isinstance(self.items, np.ndarray):
            changes["items"] = self.items[indices]
        return dataclasses.replace(self, **changes)

    def slice_steps(self, slices: list[slice]) -> Records[ItemsT, LabelT]:
        """Return steps `slices[i]` of each sequence `i`, with their labels and metadata."""
        sliced_fields = ["items", *_PER_STEP_FIELDS]
        if not self.per_sequence:
            sliced_fields.append("labels")
        changes: dict[str, Any] = {
            name: [steps[step_slice] for steps, step_slice in zip(values, slices, strict=True)]
            for name, values in self._get_list_fields().items()
            if name in sliced_fields
        }
        return dataclasses.replace(self, **changes)

    def add_warnings(self, *warnings: str) -> Records[ItemsT, LabelT]:
        return dataclasses.replace(self, warnings=self.warnings + warnings)

    def _get_list_fields(self) -> dict[str, list[Any]]:
        """Return the fields that are lists with one entry per item, by name."""
        names = ("items", "labels", *_PER_ITEM_FIELDS, *_PER_STEP_FIELDS)
        fields = {name: getattr(self, name) for name in names}
        return {name: values for name, values in fields.items() if isinstance(values, list)}


type SeriesRecords = Records[list[np.ndarray], int]
"""The records of a forecast: each item is a time series [T, I]."""

SplitLoaders = dict[str, Callable[[], Records]]
"""A lazy loader for each split of a source: some of train, val and test, or only `all`."""


def concatenate_records(parts: list[Records]) -> Records:
    """Concatenate the records of several files. A field that any part lacks becomes None."""
    if not parts:
        raise InputError("there is no input.")
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts:
        if _get_item_shape(part) != _get_item_shape(first):
            raise InputError(
                f"{part.source} holds items of shape {_get_item_shape(part)}, but {first.source} "
                f"holds {_get_item_shape(first)}."
            )
        if (part.labels is None) != (first.labels is None):
            raise InputError(f"only one of {first.source} and {part.source} has labels.")
    fields_by_part = [part._get_list_fields() for part in _offset_row_indices(parts)]
    changes: dict[str, Any] = dict.fromkeys(fields_by_part[0])
    for name in changes:
        if all(name in fields for fields in fields_by_part):
            changes[name] = [value for fields in fields_by_part for value in fields[name]]
    if isinstance(first.items, np.ndarray):
        changes["items"] = np.concatenate([part.items for part in parts])
    warnings = itertools.chain.from_iterable(part.warnings for part in parts)
    return dataclasses.replace(
        first,
        source=f"{first.source} and {len(parts) - 1:,} more",
        warnings=tuple(dict.fromkeys(warnings)),
        **changes,
    )


def _offset_row_indices(parts: list[Records]) -> list[Records]:
    """Return `parts` with each one's `row_indices` continuing from the previous one's."""
    offset_parts = []
    offset = 0
    for part in parts:
        if part.row_indices is None:
            offset_parts.append(part)
            continue
        row_indices = [indices + offset for indices in part.row_indices]
        offset_parts.append(dataclasses.replace(part, row_indices=row_indices))
        offset += sum(map(len, row_indices))
    return offset_parts


def _get_item_shape(records: Records) -> tuple[int, ...]:
    """Return the shape of one image or one frame, or () for text."""
    if isinstance(records.items, np.ndarray):
        return records.items.shape[1:]
    return getattr(records.items[0], "shape", ())[1:] if records.items else ()
