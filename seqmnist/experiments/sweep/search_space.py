"""Parses --grid and --tune into axes, each a list of values or a numeric range."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from seqmnist.config import Settings
from seqmnist.errors import InputError
from seqmnist.experiments.option_keys import OptionKey, find_option_key

MAX_RUNS = 10_000
_RESERVED_OPTIONS = {
    "seed": "--seeds",
    "threads": "--threads or --jobs",
}  # the flags to use instead
_RANGE_PATTERN = re.compile(r"([\d.e+-]*\d)\.\.([\d.e+-]+)", re.IGNORECASE)
_VALUE_SEPARATOR = re.compile(r",(?![^\[]*\])")  # a comma outside brackets
_PART_SEPARATOR = re.compile(r"(?<!\de)\+", re.IGNORECASE)  # a plus outside an exponent, 1e+3

type AxisSpecs = Mapping[str, Any] | Iterable[tuple[str, Any]]
"""Option names with their values: command-line text, a list or, for --tune, `(low, high)`."""


@dataclass(frozen=True)
class Range:
    """A closed numeric interval."""

    low: float
    high: float

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @property
    def is_logarithmic(self) -> bool:
        """Whether it spans a factor of 10 or more, and so is sampled log-uniformly."""
        return 0 < 10 * self.low <= self.high

    def sample(self, rng: random.Random) -> float:
        # A logarithmic range discards this value. Skipping it would change the points that a
        # seed gives, and stored random searches would be trained again.
        value = rng.uniform(self.low, self.high)
        if self.is_logarithmic:
            value = math.exp(rng.uniform(math.log(self.low), math.log(self.high)))
        return self.round_value(value)

    def interpolate(self, fraction: float) -> float:
        """Return the rounded value at `fraction` (0 to 1) of the range, on the range's scale."""
        if self.is_logarithmic:
            return self.round_value(self.low * (self.high / self.low) ** fraction)
        return self.round_value(self.low + (self.high - self.low) * fraction)

    def round_value(self, value: float) -> float:
        """Round to an integer, or else to three significant digits within the bounds."""
        if self.is_integer:
            return round(value)
        return min(max(float(f"{value:.3g}"), self.low), self.high)


@dataclass(frozen=True)
class Axis:
    """One option, or several that vary together, with the values to try."""

    keys: tuple[OptionKey, ...]
    values: list[tuple[Any, ...]] | Range  # each tuple has one value per key

    def make_settings(self, values: tuple[Any, ...]) -> Settings:
        return {key.name: key.parse(value) for key, value in zip(self.keys, values, strict=True)}

    def sample(self, rng: random.Random) -> Settings:
        if isinstance(self.values, Range):
            return self.make_settings((self.values.sample(rng),))
        return self.make_settings(rng.choice(self.values))

    def enumerate_values(self) -> list[Settings]:
        """Return every value of a list, or the two bounds of a range."""
        if isinstance(self.values, Range):
            return [self.make_settings((bound,)) for bound in (self.values.low, self.values.high)]
        return [self.make_settings(values) for values in self.values]

    def match_option_type(self, cell_options: Settings) -> Axis:
        """Convert an integer range, such as cell.dt=1..10, to floats if the option is a float."""
        is_float_option = isinstance(cell_options.get(self.keys[0].name), float)
        if isinstance(self.values, Range) and is_float_option:
            return Axis(self.keys, Range(float(self.values.low), float(self.values.high)))
        return self

    def is_near_bound(self, hyperparameters: Settings) -> bool:
        """Whether this axis's value is within 5% of a bound, other than a lower bound of 0."""
        if not isinstance(self.values, Range):
            return False
        value = _unwrap_scalar(hyperparameters[self.keys[0].name])
        if value > self.values.interpolate(0.95):
            return True
        return value < self.values.interpolate(0.05) and self.values.low != 0


def parse_axes(grid: AxisSpecs, tune: AxisSpecs) -> tuple[list[Axis], list[Axis]]:
    """Return the axes of --grid and those of --tune. An option may appear in only one axis."""
    grid_axes = _parse_specs("--grid", grid)
    tune_axes = _parse_specs("--tune", tune)
    names = [key.name for axis in grid_axes + tune_axes for key in axis.keys]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"the sweep names {name} twice. Give its values together: {name}=A,B")
    return grid_axes, tune_axes


def expand_grid(
    axes: list[Axis], sample_count: int | None, seed: int, runs_per_point: int
) -> list[Settings]:
    """Return the Cartesian product of `axes`, or up to `sample_count` distinct random points."""
    range_axes = [axis for axis in axes if isinstance(axis.values, Range)]
    if range_axes and not sample_count:
        raise InputError(
            f"--grid gives {range_axes[0].keys[0].name} a range. Search it with --tune instead "
            "of --grid; or, in a sweep without --tune, sample it randomly with --trials."
        )
    grid_size = math.prod(
        math.inf if isinstance(axis.values, Range) else len(axis.values) for axis in axes
    )
    point_count = int(min(grid_size, sample_count or grid_size))
    run_count = point_count * runs_per_point
    if run_count > MAX_RUNS:
        raise InputError(f"{run_count:,} runs exceed the limit of {MAX_RUNS:,}.")
    if point_count == grid_size:
        combinations = itertools.product(*(axis.enumerate_values() for axis in axes))
        return [combine_settings(combination) for combination in combinations]
    rng = random.Random(seed)
    points: dict[str, Settings] = {}
    for _ in range(100 * point_count):
        point = combine_settings(axis.sample(rng) for axis in axes)
        points[repr(point)] = point
        if len(points) == point_count:
            break
    return list(points.values())


def combine_settings(parts: Iterable[Settings]) -> Settings:
    return {name: value for part in parts for name, value in part.items()}


def _parse_specs(flag: str, specs: AxisSpecs) -> list[Axis]:
    pairs = specs.items() if isinstance(specs, Mapping) else specs
    return [_parse_axis(flag, names, values) for names, values in pairs]


def _parse_axis(flag: str, names: str, values: Any) -> Axis:
    keys = tuple(find_option_key(name) for name in names.split("+"))
    for key in keys:
        if key.name in _RESERVED_OPTIONS:
            raise InputError(f"{flag} cannot vary {key.name}. Use {_RESERVED_OPTIONS[key.name]}.")
        if flag == "--tune" and key.role in ("benchmark", "data"):
            raise InputError(
                f"--tune cannot choose {key.name}: scores on different problems are not "
                "comparable. Put it in --grid."
            )
    if len(keys) == 1 and (value_range := _parse_range(flag, keys[0], values)):
        return Axis(keys, value_range)
    if isinstance(values, str):
        rows = _split_values(f"{flag} {names}={values}", values, len(keys))
    else:
        items = values if isinstance(values, Iterable) else [values]
        rows = [item if len(keys) > 1 else [item] for item in items]
    if not rows:
        raise InputError(f"{flag} {names} has no values.")
    for row in rows:
        if not isinstance(row, list | tuple) or len(row) != len(keys):
            raise InputError(
                f"{flag} {names} pairs {len(keys)} options, so each value needs {len(keys)} "
                f"parts, as in cell+hidden=lstm+32,gru+38; got {row!r}."
            )
    parsed = [tuple(key.parse(value) for key, value in zip(keys, row, strict=True)) for row in rows]
    return Axis(keys, list(dict.fromkeys(parsed)))


def _split_values(location: str, text: str, key_count: int) -> list[list[str]]:
    """Split `a+b,c+d` into [[a, b], [c, d]]. `location` prefixes the error message."""
    rows = []
    for value in _VALUE_SEPARATOR.split(text):
        parts = _PART_SEPARATOR.split(value) if key_count > 1 else [value]
        rows.append([part.strip() for part in parts])
    if not all(part for row in rows for part in row):
        raise InputError(f"{location} has an empty value.")
    return rows


def _parse_range(flag: str, key: OptionKey, values: Any) -> Range | None:
    """Return the Range that `values` specifies, or None if it is not a numeric range."""
    if isinstance(values, str) and (match := _RANGE_PATTERN.fullmatch(values.strip())):
        raw_bounds = match.groups()
    elif flag == "--tune" and isinstance(values, tuple) and len(values) == 2:
        raw_bounds = values
    else:
        return None
    bounds = [_unwrap_scalar(key.parse(bound)) for bound in raw_bounds]
    if any(isinstance(bound, str | bool) for bound in bounds):
        return None
    return Range(*sorted(bounds))


def _unwrap_scalar(value: Any) -> Any:
    """--hidden parses to a tuple of widths, which has one element in a range."""
    return value[0] if isinstance(value, tuple) else value
