"""The specification of how one file is parsed into a table."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from seqmnist.config import Config
from seqmnist.utils.serialization import Key, deserialize_fields, serialize_fields

NUMBER = "number"
DATETIME = "datetime"
STRING = "string"
EMPTY = "empty"

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "none": ""}
_QUOTES = {"double": '"', "single": "'", "none": ""}
_DECIMAL_SEPARATORS = {"point": ".", "comma": ","}


@dataclass(frozen=True)
class TableSpec:
    """The parsing parameters of one file.

    A reader uses each field that is set, infers each field that is None, and records the result in
    `Table.spec`. Reading the same file with that result repeats none of the inference.
    """

    encoding: Annotated[str | None, Key("encoding")] = None
    # "" for a single column, and " " for runs of whitespace.
    delimiter: Annotated[str | None, Key("delimiter")] = None
    quote: Annotated[str | None, Key("quote")] = None  # "" if fields are not quoted
    row_terminator: Annotated[str | None, Key("row_terminator")] = None  # ";" or ""
    # The nonempty rows are title, header, data, totals and footer rows, in this order.
    title_row_count: Annotated[int | None, Key("title_rows")] = None
    header_row_count: Annotated[int | None, Key("header_rows")] = None
    totals_row_count: Annotated[int | None, Key("totals_rows")] = None
    footer_row_count: Annotated[int | None, Key("footer_rows")] = None
    # NUMBER, DATETIME, STRING or EMPTY for each column.
    column_types: Annotated[tuple[str, ...] | None, Key("column_types")] = None
    decimal: Annotated[str | None, Key("decimal")] = None  # "." or ","
    date_format: Annotated[str | None, Key("date_format")] = None  # as for strptime
    na_values: Annotated[tuple[str, ...], Key("na_values")] = ()  # in addition to NA, NaN, etc.

    @staticmethod
    def from_config(config: Config) -> TableSpec:
        """Return the specification that sets only the fields given as options in `config`."""
        return TableSpec(
            encoding=config.encoding or None,
            delimiter=_DELIMITER_NAMES.get(config.delimiter, config.delimiter or None),
            quote=_QUOTES.get(config.quote),
            decimal=_DECIMAL_SEPARATORS.get(config.decimal),
            date_format=config.date_format or None,
            na_values=config.na_value,
        )

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> TableSpec:
        fields = deserialize_fields(TableSpec, stored)
        tuples: dict[str, Any] = {
            name: tuple(value) for name, value in fields.items() if isinstance(value, list)
        }
        return TableSpec(**fields | tuples)

    def to_json(self) -> dict[str, Any]:
        return serialize_fields(self)

    def replace(self, **changes: Any) -> TableSpec:
        return dataclasses.replace(self, **changes)
