"""Reading and writing settings as TOML: presets, --config files and a run's config.toml."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from seqmnist.config.data_sources import make_paths_absolute
from seqmnist.config.options import Settings
from seqmnist.config.settings import parse_settings
from seqmnist.errors import InputError


def read_settings(path: Path) -> Settings:
    """Parse the TOML file at `path`. Relative data paths are resolved against its directory."""
    try:
        # TOML allows `cell` to be a string or a table but not both, so quote keys like `cell.dt`.
        toml_text = re.sub(r"(?m)^[ \t]*(cell\.[\w-]+)", r'"\1"', path.read_text("utf-8-sig"))
        return make_paths_absolute(parse_settings(tomllib.loads(toml_text)), path.parent)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: a TOML file must be saved as UTF-8.") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def format_settings_toml(settings: Settings) -> str:
    """Return `settings` as a TOML document that `read_settings` accepts."""
    import tomli_w

    return tomli_w.dumps({name: _to_toml_value(value) for name, value in settings.items()})


def _to_toml_value(value: Any) -> Any:
    """Convert tuples to lists, and encode strings with surrogates, which TOML cannot hold.

    Surrogates come from file names that are not UTF-8. Such a path becomes a file:// URL.
    """
    if isinstance(value, tuple):
        return [_to_toml_value(element) for element in value]
    if not isinstance(value, str) or not re.search("[\ud800-\udfff]", value):
        return value
    if os.path.isabs(value):
        return Path(value).as_uri()
    return ascii(value)[1:-1]
