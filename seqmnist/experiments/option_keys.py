"""Option keys as typed in a grid, a search or a filter: the options of `train`, and cell.KEY."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqmnist.config import OPTIONS, Option, Settings, find_option
from seqmnist.config.data_sources import make_source_absolute
from seqmnist.config.types import DATA_SOURCE

CELL_OPTION_PREFIX = "cell."


@dataclass(frozen=True)
class OptionKey:
    name: str
    option: Option | None = None  # None for a cell option

    @property
    def role(self) -> str:
        return self.option.role if self.option else "setting"

    def parse(self, value: Any) -> Any:
        """Return `value` converted to the option's type, in hashable form."""
        if self.option:
            return self.option.parse(value)
        (assignment,) = OPTIONS["cell_option"].parse(
            {self.name.removeprefix(CELL_OPTION_PREFIX): value}
        )
        value_text = assignment.partition("=")[2]
        try:
            return make_hashable(json.loads(value_text))
        except ValueError:
            return value_text

    def matches(self, stored: Any, requested: Any) -> bool:
        """Return whether a run's `stored` value satisfies a filter's `requested` value.

        A data source matches by path or by file name. A single stored width matches any number of
        layers of that width.
        """
        if self.option and self.option.value_type is DATA_SOURCE:
            return (
                stored in (requested, make_source_absolute(requested))
                or Path(stored).name == requested
            )
        if isinstance(stored, tuple) and isinstance(requested, tuple) and len(stored) == 1:
            return set(requested) == set(stored)
        return bool(stored == requested)


def find_option_key(name: str) -> OptionKey:
    """Return the key for `name`. Raises InputError if it is neither an option nor cell.KEY."""
    name = name.strip()
    if name.lower().startswith(CELL_OPTION_PREFIX):
        return OptionKey(CELL_OPTION_PREFIX + name[len(CELL_OPTION_PREFIX) :].replace("-", "_"))
    option = find_option(name)
    return OptionKey(option.name, option)


def make_hashable(value: Any) -> Any:
    """Convert a cell option's JSON value: lists to tuples, and dicts and None to strings."""
    if value is None:
        return "none"
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    if isinstance(value, list | tuple):
        return tuple(map(make_hashable, value))
    return value


def get_sort_key(value: Any) -> tuple[Any, ...]:
    """Return a key that sorts option values: numbers first, then strings."""
    parts = value if isinstance(value, tuple) else (value,)
    return tuple((0, part) if isinstance(part, int | float) else (1, str(part)) for part in parts)


def format_value(value: Any) -> str:
    """Format an option's value in command-line syntax."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def format_options(options: Settings) -> list[str]:
    """Return one KEY=VALUE string per option."""
    return [f"{name}={format_value(value)}" for name, value in options.items()]
