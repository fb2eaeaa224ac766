"""Conversion between dataclasses and the JSON objects of checkpoints and run files.

Each stored field declares its key, as in `std: Annotated[list[float], Key("std")]`. The key is part
of the file format, so renaming the field changes no file.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Key:
    """The JSON key of the annotated dataclass field."""

    name: str


@functools.cache
def get_key_map(cls: type) -> dict[str, str]:
    """Return {stored key: field name} for the fields of the dataclass `cls` that declare a key."""
    return {
        annotation.name: field.name
        for field in dataclasses.fields(cls)
        for annotation in getattr(field.type, "__metadata__", ())
        if isinstance(annotation, Key)
    }


def serialize_fields(instance: object) -> dict[str, Any]:
    """Return {stored key: value} for the fields of `instance` that declare a key."""
    cls: type = type(instance)
    return {key: getattr(instance, name) for key, name in get_key_map(cls).items()}


def deserialize_fields(cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored` with field names in place of keys, as keyword arguments for `cls`."""
    key_map = get_key_map(cls)
    if unknown_keys := stored.keys() - key_map.keys():
        raise ValueError(
            f"{cls.__name__}: expected keys among {list(key_map)}, got {sorted(unknown_keys)}"
        )
    return {key_map[key]: value for key, value in stored.items()}
