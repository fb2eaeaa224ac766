"""Option value types, with parsers that accept a flag's text, a TOML value or a Python value."""

import contextlib
import json
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from seqmnist.config.synthetic_problems import MAX_PROBLEM_LENGTH, MIN_PROBLEM_LENGTH
from seqmnist.errors import InputError

MAX_LAYERS = 32
MAX_WIDTH = 8192


@dataclass(frozen=True)
class OptionType:
    """The syntax and valid range of an option's value."""

    metavar: str  # the placeholder in --help
    expected: str  # completes the message "--flag must be ..."
    parse: Callable[[Any], Any]  # returns the converted value, or raises ValueError

    def parse_option(self, flag: str, value: Any) -> Any:
        """Return `value` converted. Raise an `InputError` that names `flag` if it is invalid."""
        try:
            return self.parse(value)
        except ValueError:
            raise InputError(f"{flag} must be {self.expected}, not {value!r}.") from None


def _require_condition(condition: object) -> None:
    if not condition:
        raise ValueError


def make_int_type(minimum: int, maximum: int) -> OptionType:
    """Return the type of integers from `minimum` to `maximum`, inclusive."""

    def parse_int(value: Any) -> int:
        number = int(str(value))
        _require_condition(minimum <= number <= maximum)
        return number

    return OptionType("N", f"an integer from {minimum:,} to {maximum:,}", parse_int)


def make_float_type(
    minimum: float, maximum: float, *, exclusive_min: bool = False, exclusive_max: bool = False
) -> OptionType:
    """Return the type of floats between `minimum` and `maximum`, inclusive by default."""

    def parse_float(value: Any) -> float:
        number = float(str(value))
        _require_condition(minimum < number if exclusive_min else minimum <= number)
        _require_condition(number < maximum if exclusive_max else number <= maximum)
        return number

    lower_bound = f"above {minimum:g}" if exclusive_min else f"at least {minimum:g}"
    upper_bound = f"below {maximum:g}" if exclusive_max else f"at most {maximum:g}"
    return OptionType("X", f"a number {lower_bound} and {upper_bound}", parse_float)


def make_choice_type(*choices: str) -> OptionType:
    """Return the type that accepts one of the lowercase `choices`, case-insensitively."""

    def parse_choice(value: Any) -> str:
        choice = str(value).lower()
        _require_condition(choice in choices)
        return choice

    return OptionType("|".join(choices), "one of " + ", ".join(choices), parse_choice)


def allow_keyword(keyword: str, base_type: OptionType) -> OptionType:
    """Return a type that accepts `keyword` in addition to the values of `base_type`."""

    def parse_keyword_or_value(value: Any) -> Any:
        return keyword if str(value).lower() == keyword else base_type.parse(value)

    metavar = f"{base_type.metavar}|{keyword}"
    return OptionType(metavar, f"{keyword}, or {base_type.expected}", parse_keyword_or_value)


def make_text_type(metavar: str) -> OptionType:
    return OptionType(metavar, "text", _parse_text)


def _parse_text(value: Any) -> str:
    _require_condition(not isinstance(value, list | tuple | dict | bool))
    return str(value)


def _parse_delimiter(value: Any) -> str:
    delimiter = _parse_text(value)
    is_character = len(delimiter) <= 1 and delimiter not in ("\n", "\r", '"', "'")
    _require_condition(is_character or delimiter in ("tab", "\\t", "space", "none"))
    return delimiter


def _parse_boolean(value: Any) -> bool:
    text = str(value).lower()
    _require_condition(text in ("true", "false"))
    return text == "true"


def _parse_widths(value: Any) -> tuple[int, ...]:
    widths = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
    _require_condition(0 < len(widths) <= MAX_LAYERS)
    width_type = make_int_type(1, MAX_WIDTH)
    return tuple(width_type.parse(width) for width in widths)


def _parse_lengths(value: Any) -> tuple[int, ...]:
    """Return the distinct lengths of a comma-separated text, or of a list of those, in order."""
    length_type = make_int_type(MIN_PROBLEM_LENGTH, MAX_PROBLEM_LENGTH)
    texts = (text for entry in _parse_string_list(value) for text in entry.split(","))
    return tuple(sorted(set(map(length_type.parse, texts))))


def _parse_string_list(value: Any) -> tuple[str, ...]:
    elements = value if isinstance(value, list | tuple) else [value]
    return tuple(str(element) for element in elements)


class CellClassReference(str):
    """The "module:Class" name of a cell passed as a class. It holds the class, and pickles it."""

    cell_class: type

    @staticmethod
    def from_class(cell_class: type) -> CellClassReference:
        reference = CellClassReference(f"{cell_class.__module__}:{cell_class.__name__}")
        reference.cell_class = cell_class
        return reference

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # unlike pickle, it serializes a class defined in a notebook

        return _unpickle_cell_reference, (cloudpickle.dumps(self.cell_class),)


def _unpickle_cell_reference(pickled_class: bytes) -> CellClassReference:
    return CellClassReference.from_class(pickle.loads(pickled_class))


def _parse_cell(value: Any) -> str:
    """Return a normalized cell name, a "package.module:Class" path or a `CellClassReference`."""
    if isinstance(value, type):
        package_name, _, module_name = value.__module__.rpartition(".")
        if package_name == "seqmnist.cells":
            return module_name.replace("_", "-")
        return CellClassReference.from_class(value)
    _require_condition(isinstance(value, str))
    if re.fullmatch(r"[\w-]+", value):
        return str(value).lower().replace("_", "-")
    _require_condition(re.fullmatch(r"\w+(\.\w+)*:\w+", value))
    return cast(str, value)  # str() would drop the class of a CellClassReference


def _parse_cell_options(value: Any) -> tuple[str, ...]:
    """Return KEY=VALUE entries, sorted and normalized so that equal options compare equal."""
    if isinstance(value, Mapping):
        raw_options = dict(value)
    else:
        raw_options = {}
        for entry in _parse_string_list(value):
            key, separator, text = entry.partition("=")
            _require_condition(separator)
            raw_options[key] = text
    options = {}
    for raw_key, raw_value in raw_options.items():
        key = str(raw_key).strip().replace("-", "_")
        _require_condition(key.isidentifier())
        options[key] = _normalize_cell_option_value(raw_value)
    return tuple(f"{key}={options[key]}" for key in sorted(options))


def _normalize_cell_option_value(value: Any) -> str:
    text = json.dumps(value) if isinstance(value, list | tuple) else str(value).strip()
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return str(number_type(text))
    return text.lower() if text.lower() in ("true", "false", "none") else text


def _parse_image_shape(value: Any) -> str:
    shape = re.sub("[X×,]", "x", str(value))
    _require_condition(re.fullmatch(r"([1-9]\d{0,5}(x[1-9]\d{0,5}){1,2})?", shape))
    return shape


BOOLEAN = OptionType("", "true or false", _parse_boolean)
COLUMN = make_text_type("COLUMN")
COLUMN_LIST = OptionType("COLUMN", "a list of columns", _parse_string_list)
DATA_SOURCE = make_text_type("SOURCE")
WIDTHS = OptionType(
    "N[,N...]", f"a width, or one per layer, from 1 to {MAX_WIDTH:,}", _parse_widths
)
LENGTHS = OptionType(
    "N[,N...]", f"lengths from {MIN_PROBLEM_LENGTH} to {MAX_PROBLEM_LENGTH:,}", _parse_lengths
)
CELL = OptionType("CELL", "a name such as lstm, package.module:Class, or a class", _parse_cell)
CELL_OPTIONS = OptionType("KEY=VALUE", "KEY=VALUE, such as dt=0.1", _parse_cell_options)
IMAGE_SHAPE = OptionType("HxW[xC]", "a shape such as 28x28 or 32x32x3", _parse_image_shape)
FRACTION = make_float_type(0, 1, exclusive_max=True)
SEED = make_int_type(0, 2**31 - 1)
VALUE_LIST = OptionType("VALUE", "one or more values", _parse_string_list)
DELIMITER = OptionType("CHAR", "one character, tab, space or none", _parse_delimiter)
