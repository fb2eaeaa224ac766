"""Parsing and merging of `Settings`, the values of a subset of the options."""

import difflib
from collections.abc import Mapping
from typing import Any

from seqmnist.config.option import Option
from seqmnist.config.options import OPTIONS, Settings
from seqmnist.errors import InputError

# Pairs of mutually exclusive options. The second is active only when it is nonzero.
_EXCLUSIVE_OPTIONS = (("epochs", "steps"), ("hidden", "params"))


def find_option(name: str) -> Option:
    """Return the option for `name`, written as `batch_size`, `batch-size` or `--batch-size`."""
    normalized_name = name.strip().lstrip("-").replace("-", "_").lower()
    if normalized_name not in OPTIONS:
        suggestions = difflib.get_close_matches(normalized_name, OPTIONS, n=1)
        hint = f"Did you mean {suggestions[0]}?" if suggestions else "See seqmnist train --help."
        raise InputError(f"there is no option {name!r}. {hint}")
    return OPTIONS[normalized_name]


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Convert and validate `values`, omitting None. A key such as `cell.dt` is a cell option."""
    settings: Settings = {}
    cell_options = {}
    for name, value in values.items():
        if value is None:
            continue
        if name.startswith("cell."):
            cell_options[name.removeprefix("cell.")] = value
        else:
            option = find_option(name)
            settings[option.name] = option.parse(value)
    if cell_options:
        entries = OPTIONS["cell_option"].parse(cell_options)
        settings["cell_option"] = _merge_cell_options(settings, entries)
    if settings.get("steps") and "epochs" in settings:
        raise InputError("give --epochs or --steps, not both.")
    return settings


def merge_settings(*sources: Mapping[str, Any]) -> Settings:
    """Merge the parsed settings in `sources`. Later sources take precedence."""
    merged: Settings = {}
    for overrides in sources:
        for name, alternative_name in _EXCLUSIVE_OPTIONS:
            if name in overrides:
                merged.pop(alternative_name, None)
            if overrides.get(alternative_name):
                merged.pop(name, None)
        if "cell" in merged and "cell" in overrides and overrides["cell"] != merged["cell"]:
            merged.pop("cell_option", None)  # they were options of the replaced cell
        if "cell_option" in overrides:
            cell_options = _merge_cell_options(merged, overrides["cell_option"])
            overrides = {**overrides, "cell_option": cell_options}
        merged |= overrides
        width_count = len(overrides.get("hidden", ()))
        if width_count > 1 and "layers" not in overrides:
            merged["layers"] = width_count
    return merged


def _merge_cell_options(settings: Settings, entries: tuple[str, ...]) -> Any:
    """Return the KEY=VALUE cell options of `settings`, updated with `entries`."""
    return OPTIONS["cell_option"].parse((*settings.get("cell_option", ()), *entries))
