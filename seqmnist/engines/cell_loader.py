"""Creates a Cell from `--cell` and `--cell-option`. No other module imports a user's code."""

import contextlib
import dataclasses
import importlib
import json
import os
import sys
from typing import Any

from seqmnist.cells import BUILTIN_CELLS, Cell, get_builtin_cell
from seqmnist.config import Config
from seqmnist.errors import IneffectiveOptionError, InputError
from seqmnist.integrations.tensorflow.import_guard import format_import_error, quiet_import

_KEYWORD_VALUES = {"true": True, "false": False, "none": None}
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


def load_cell(config: Config) -> Cell:
    """Instantiate `config.cell`. Any callable but a Cell subclass is treated as a Keras cell."""
    # The Python API may pass a class, which the option's value then carries.
    cell_class = getattr(config.cell, "cell_class", None) or _resolve_cell_class(config.cell)
    options = {key: _parse_option_value(text) for key, text in config.cell_options.items()}
    if not (isinstance(cell_class, type) and issubclass(cell_class, Cell)):
        return _load_keras_cell(cell_class, options, config.threads)

    defaults = {field.name: field.default for field in dataclasses.fields(cell_class)}
    for key, value in options.items():
        if key not in defaults:
            hint = f"Its options are {', '.join(defaults)}." if defaults else "It has none."
            raise IneffectiveOptionError(
                f"--cell {config.cell} has no option {key!r}. {hint}", f"cell.{key}"
            )
        options[key] = _coerce_option_value(key, value, type(defaults[key]))
    try:
        return cell_class(**options)
    except Exception as error:  # the user's code may raise any type
        raise InputError(f"--cell {config.cell} could not be built: {error}") from error


def _load_keras_cell(factory: Any, options: dict[str, Any], thread_count: int) -> Cell:
    from seqmnist.engines.tensorflow.setup import configure_tensorflow
    from seqmnist.integrations.keras import KerasCell
    from seqmnist.integrations.tensorflow.keras_import import check_keras_backend

    configure_tensorflow(thread_count)  # must precede the operations that build the cell
    check_keras_backend()
    return KerasCell(factory, options)


def _resolve_cell_class(name: str) -> Any:
    """Return the class for a built-in cell name, or import it from `package.module:Class`."""
    if name in BUILTIN_CELLS:
        return get_builtin_cell(name)
    if ":" not in name:
        raise InputError(
            f"there is no cell {name!r}. Choose from {', '.join(BUILTIN_CELLS)}, or give your own "
            "as package.module:Class."
        )
    module_name, _, class_name = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with quiet_import():
            return getattr(importlib.import_module(module_name), class_name)
    except Exception as error:  # the user's code may raise any type
        cause = format_import_error(error)
        raise InputError(f"--cell {name} could not be built: {cause}") from error


def _parse_option_value(text: str) -> Any:
    """Parse true, false, none, a number or JSON. Return any other `text` unchanged."""
    if text.lower() in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text.lower()]
    for parse in (int, float, json.loads):
        with contextlib.suppress(ValueError):
            return parse(text)
    return text


def _coerce_option_value(key: str, value: Any, expected_type: type) -> Any:
    """Check `value` against the type of the option's default. An int is accepted for a float."""
    if expected_type is float and type(value) is int:
        return float(value)
    if expected_type in _TYPE_DESCRIPTIONS and type(value) is not expected_type:
        description = _TYPE_DESCRIPTIONS[expected_type]
        raise InputError(f"--cell-option {key} must be {description}, not {value!r}.")
    return value
