"""`TableSchema`: the roles of a table's columns, from the options and from the training data."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from seqmnist.config import Config
from seqmnist.data.formats.file_io import format_name_list
from seqmnist.data.formats.string_array import StringArray
from seqmnist.data.formats.table import Table, normalize_name
from seqmnist.data.formats.table_spec import NUMBER, STRING
from seqmnist.data.records import ColumnRoles, FileSpec, Records
from seqmnist.data.schema import column_aliases
from seqmnist.data.schema.column_profile import ColumnProfile
from seqmnist.data.schema.context import ReadContext
from seqmnist.errors import InputError

FEATURE = "feature"
TEXT = "text"
LABEL = "label"
TARGET = "target"
ID = "sequence id"
GROUP = "group"
TIME = "time"
UNUSED = "unused"
_ROLE_BY_OPTION = {
    "ignore_column": UNUSED, "feature_column": FEATURE, "text_column": TEXT, "label_column": LABEL,
    "target_column": TARGET, "id_column": ID, "group_column": GROUP, "time_column": TIME,
}  # fmt: skip
_FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*")


def get_header_names(context: ReadContext, *aliases: Iterable[str]) -> set[str]:
    """Return the normalized column names that identify a row as the header."""
    options = _get_column_options(context.config)
    names = [part for *_, name in options for part in (name, *name.split(","))]
    if context.reference and context.reference.has_header:
        names += context.reference.columns
    normalized = {normalize_name(name) for name in names if name.lower() not in ("first", "last")}
    return normalized.union(column_aliases.LABEL, column_aliases.LIKELY_LABEL, *aliases) - {""}


def _get_column_options(config: Config) -> list[tuple[str, str, str]]:
    """Return (flag, role, column selector) for each column option that `config` sets."""
    options = []
    for option, role in _ROLE_BY_OPTION.items():
        value = getattr(config, option)
        selectors = [value] if isinstance(value, str) else value
        options += [("--" + option.replace("_", "-"), role, name) for name in selectors if name]
    return options


class TableSchema(ColumnProfile):
    """The roles of the columns of `table`, by column index.

    They are read from `file`, the table's first file. If it has none, the column options and then
    `infer` assign them, and they are recorded in `file`.
    """

    def __init__(
        self,
        table: Table,
        file: FileSpec,
        context: ReadContext,
        infer: Callable[[TableSchema], None],
    ) -> None:
        super().__init__(table)
        self.file = file
        self.context = context
        self.config = context.config
        self.reference = context.reference
        self.normalized_names = list(map(normalize_name, table.header or [""] * table.width))
        self.roles: dict[int, str] = {}
        self.reference_names: dict[int, str] = {}  # of the columns that match one of `reference`
        self.column_order: list[int] = []  # the columns that precede the others, in model order
        self.date_parts: dict[int, str] = {}  # the unit, such as year, of each part of a date
        self.layout = ""
        # One for each file. The files of one series share a name.
        self.series_names = [str(path) for _, path in table.files] or [str(table.path)]
        table.default_decimal = self.reference.decimal_mark if self.reference else ""
        if stored := file.parameters.get("schema"):
            self._restore_fields(stored)
        else:
            self._apply_options()
            infer(self)
            self.assign_role(
                UNUSED, self.get_unassigned(), "not a model input" if self.reference else ""
            )
            file.parameters["schema"] = self._serialize_fields()

    def _serialize_fields(self) -> dict[str, Any]:
        first_files = {name: index for index, name in reversed([*enumerate(self.series_names)])}
        return {
            "names": self.table.names,
            "types": self.types,
            "roles": [self.roles[column] for column in range(self.table.width)],
            "order": self.column_order,
            "date_parts": list(map(list, self.date_parts.items())),
            "layout": self.layout,
            "series": [first_files[name] for name in self.series_names],
        }

    def _restore_fields(self, stored: dict[str, Any]) -> None:
        if stored["names"] != self.table.names:
            raise self.make_error("its columns have changed since this model was trained.")
        self.types = stored["types"]
        self.roles = dict(enumerate(stored["roles"]))
        self.column_order = stored["order"]
        self.date_parts = dict(stored["date_parts"])
        self.layout = stored["layout"]
        self.series_names = [self.series_names[index] for index in stored["series"]]

    def _apply_options(self) -> None:
        for flag, role, selector in _get_column_options(self.config):
            for column in self._select_columns(flag, selector):
                if {role, self.roles.get(column, role)} not in ({role}, {ID, GROUP}):
                    raise self.make_error(
                        f"column {self.table.names[column]} cannot be both {self.roles[column]} "
                        f"and {role}. See {flag}."
                    )
                self.roles[column] = role

    @property
    def lacks_target(self) -> bool:
        return not self.get_columns(LABEL, TARGET)

    def get_columns(self, *roles: str) -> list[int]:
        """Return the columns that have any of `roles`, in model order."""
        order = dict.fromkeys([*self.column_order, *range(self.table.width)])
        return [column for column in order if self.roles.get(column) in roles]

    def get_names(self, *roles: str) -> tuple[str, ...]:
        return tuple(self.table.names[column] for column in self.get_columns(*roles))

    def get_unassigned(self, *types: str) -> list[int]:
        """Return the columns that have no role, and any of `types` if those are given."""
        return [
            column
            for column in range(self.table.width)
            if column not in self.roles and (not types or self.types[column] in types)
        ]

    def get_stem(self, column: int) -> str:
        return column_aliases.strip_suffixes(self.normalized_names[column])

    def find_by_name(self, names: Sequence[str]) -> list[int]:
        """Return the unassigned columns that have any of `names`, in the order of `names`."""
        columns = [c for c in self.get_unassigned() if self.normalized_names[c] in names]
        return sorted(columns, key=lambda column: names.index(self.normalized_names[column]))

    def find_by_stem(self, stems: Collection[str]) -> list[int]:
        """Return the unassigned columns whose name without a suffix such as _id is in `stems`."""
        return [column for column in self.get_unassigned() if self.get_stem(column) in stems]

    def find_row_ids(self) -> list[int]:
        """Return the columns named like a row id, and an unnamed index as pandas or R writes it."""
        has_index = self.table.header and not self.normalized_names[0] and 0 not in self.roles
        return self.find_by_name(column_aliases.ROW_ID) + ([0] if has_index else [])

    def assign_role(self, role: str, columns: Iterable[int], reason: str = "") -> None:
        """Give `role` to `columns`. A `reason` for leaving them unused becomes a warning."""
        columns = list(columns)
        self.roles |= dict.fromkeys(columns, role)
        if reason and columns:
            self.table.notes.append(f"not read: column {self.format_names(columns)} ({reason})")

    def assign_default(self, role: str, columns: Iterable[int]) -> None:
        """Give `role` to `columns`, unless a column has it already."""
        if not self.get_columns(role):
            self.assign_role(role, columns)

    def assign_first(self, role: str, columns: list[int], reason: str = "") -> None:
        """Give `role` to the first of `columns` as `assign_default` does. The others are unused."""
        self.assign_default(role, columns[:1])
        self.assign_role(UNUSED, [column for column in columns if column not in self.roles], reason)

    def assign_label(self, candidates: list[int]) -> None:
        """Make the first of `candidates` the label. Raise InputError unless all are equivalent."""
        if not self.are_equivalent(candidates):
            raise self.make_ambiguity_error("label", candidates, "--label-column")
        self.assign_role(LABEL, candidates[:1])

    def format_names(self, columns: Iterable[int]) -> str:
        return format_name_list(self.table.names[column] for column in columns)

    def make_error(self, cause: str) -> InputError:
        return InputError(f"{self.table.path}: {cause}")

    def make_ambiguity_error(self, role: str, columns: list[int], flag: str) -> InputError:
        names = " or ".join(self.table.names[column] for column in sorted(columns)[:8])
        return self.make_error(f"the {role} could be column {names}. Give {flag}.")

    def _select_columns(self, flag: str, selector: str) -> list[int]:
        """Return the columns of `selector`: a name, a 1-based index, or several with commas."""
        table = self.table
        reference = self.reference
        name = normalize_name(selector)
        if table.header and selector in table.names:
            return [table.names.index(selector)]
        if name and name in self.normalized_names:
            return [self.normalized_names.index(name)]
        if "," in selector:
            parts = selector.split(",")
            return [column for part in parts for column in self._select_columns(flag, part.strip())]
        keywords = {"first": 1, "last": table.width}
        position = int(selector) if selector.isdecimal() else keywords.get(selector.lower(), 0)
        is_label = flag == "--label-column"
        if reference and is_label and table.width == len(reference.get_columns(FEATURE)):
            return []  # an unlabeled test file
        if 1 <= position <= table.width:
            return [position - 1]
        if self.context.has_format_1_reference or (
            reference and name in map(normalize_name, reference.columns)
        ):
            return []  # the option applies to the training data only
        available = format_name_list(table.names, 12) if table.header else f"1 to {table.width}"
        raise self.make_error(f"{flag} {selector} is not among its columns ({available}).")

    def apply_reference(self, input_roles: Collection[str], by_position: bool = True) -> list[str]:
        """Assign the reference's roles. Return the names of its absent columns of `input_roles`."""
        reference = self.reference
        if not reference:
            return []
        if self.table.header and reference.has_header:
            matches = self._match_by_name(reference)
        else:
            matches = self._match_by_position(reference, input_roles) if by_position else {}
        overridden_roles = set(self.roles.values()) - {UNUSED, FEATURE}
        for name, column in matches.items():
            role = reference.columns[name]
            is_available = column not in self.roles and role not in overridden_roles
            is_matched = column in self.reference_names
            if not is_matched and (is_available or self.roles.get(column) == role):
                self.roles[column] = role
                self.reference_names[column] = name
        self.column_order = list(self.reference_names)
        matched_names = set(self.reference_names.values())
        return [
            name
            for name, role in reference.columns.items()
            if role in input_roles and name not in matched_names
        ]

    def _match_by_name(self, reference: ColumnRoles) -> dict[str, int]:
        """Return {reference name: column}. An exact name takes precedence over a normalized one."""
        names = reversed(list(enumerate(self.normalized_names)))
        normalized = {name: column for column, name in names if name}
        exact = {name: column for column, name in enumerate(self.table.names)}
        return {
            name: column
            for name in reference.columns
            if (column := exact.get(name, normalized.get(normalize_name(name)))) is not None
        }

    def _match_by_position(
        self, reference: ColumnRoles, input_roles: Collection[str]
    ) -> dict[str, int]:
        """Match all reference columns, all but the targets, inputs and targets, or only inputs."""
        target_roles = {LABEL, TARGET}
        all_roles = set(reference.columns.values())
        for roles in (
            all_roles,
            all_roles - target_roles,
            {*input_roles, *target_roles},
            set(input_roles),
        ):
            names = [name for name, role in reference.columns.items() if role in roles]
            if len(names) == self.table.width and (
                roles is all_roles
                or all(self._is_compatible(reference, *pair) for pair in enumerate(names))
            ):
                return {name: column for column, name in enumerate(names)}
        return {}

    def _is_compatible(self, reference: ColumnRoles, column: int, name: str) -> bool:
        """Return whether the values of `column` suit the role of the reference column `name`."""
        role = reference.columns[name]
        if role in (ID, GROUP, LABEL):
            return self.is_discrete(column)
        if role == TIME and self.types[column] == NUMBER:
            return bool((np.diff(self.get_values(column)) < 0).sum() < self.row_count / 3)
        is_categorical = name in reference.categories
        return role not in (FEATURE, TARGET) or (self.types[column] == STRING) == is_categorical

    def assign_label_by_name(self) -> None:
        """Assign a column such as `label`, or one such as `category` that has no alternative."""
        if self.lacks_target:
            names = self.table.names
            self.assign_role(
                TARGET, (c for c in self.get_unassigned() if names[c][:7] == "target:")
            )
        if not self.lacks_target:
            return
        likely = [
            column
            for column in self.find_by_name(column_aliases.LIKELY_LABEL)
            if not any(map(_FRACTION.fullmatch, self.table.sample[column]))
        ]
        candidates = self.find_by_name(column_aliases.LABEL) or (
            likely and likely + self.find_by_name(column_aliases.POSSIBLE_LABEL)
        )
        # A model of format 1 was trained on the candidate whose name has the highest priority.
        self.assign_label(candidates[:1] if self.context.has_format_1_reference else candidates)

    def join_fields(self, columns: list[int]) -> StringArray:
        """Return the fields of `columns` in each row, joined by spaces."""
        fields = list(map(self.get_fields, columns))
        if len(fields) == 1:
            return fields[0]
        return StringArray.from_iterable(map(" ".join, zip(*fields, strict=True)))

    def get_ids(self, role: str = ID) -> list[str] | None:
        """Return each row's id or group, as written; or None if no column has `role`."""
        return list(self.join_fields(self.get_columns(role))) or None

    def to_records(self, items: Any, labels: list[Any] | None, **role_fields: Any) -> Records:
        """Return `items` and `labels` with the table's metadata and the `role_fields`."""
        table = self.table
        self.file.table = table.spec  # parsing the columns has completed it
        roles = ColumnRoles(
            columns={name: self.roles[column] for column, name in enumerate(table.names)},
            has_header=table.header is not None,
            layout=self.layout,
            decimal_mark=table.spec.decimal or "",
            date_parts={table.names[column]: unit for column, unit in self.date_parts.items()},
            na_values=list(table.spec.na_values),
            **role_fields,
        )
        has_item_per_row = len(items) == len(table)
        return Records(
            str(table.path),
            items,
            labels,
            warnings=tuple(dict.fromkeys(table.notes)),
            roles=roles,
            text_encoding=table.spec.encoding,
            ids=self.get_ids() if has_item_per_row else None,
            groups=self.get_ids(GROUP) if has_item_per_row else None,
        )
