"""The presets in this directory, and their precedence relative to --config files and flags."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seqmnist.config import OPTIONS, Config, Settings, merge_settings, parse_settings
from seqmnist.config.data_sources import add_implied_task, make_paths_absolute
from seqmnist.config.toml_files import read_settings
from seqmnist.errors import IneffectiveOptionError, InputError

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


class RequestedSettings(dict[str, Any]):
    """Settings that record which options the user set explicitly. Those must have an effect.

    A preset's options are exempt, so that `--preset pixels --cell rnn` is valid.
    """

    flag_option_names: frozenset[str] = frozenset()
    # The options with a non-default value in the user's --config file.
    file_option_names: frozenset[str] = frozenset()

    def __or__(self, other: Any) -> RequestedSettings:  # type: ignore[override]
        merged = RequestedSettings({**self, **other})
        merged.flag_option_names = self.flag_option_names
        merged.file_option_names = self.file_option_names
        return merged


def collect_settings(
    flags: Mapping[str, Any], preset: str | None = None, file: str | os.PathLike[str] | None = None
) -> RequestedSettings:
    """Parse and merge the user's options. `flags` override the TOML `file`, and both `preset`."""
    preset_settings = _read_preset(preset) if preset else {}
    flag_settings = make_paths_absolute(parse_settings(flags))
    if flag_settings.get("params") and "hidden" in flag_settings:
        raise IneffectiveOptionError(
            "--params determines the width. Give --hidden or --params, not both.", "hidden"
        )
    file_settings = read_settings(Path(file)) if file else {}
    merged = merge_settings(preset_settings, file_settings, flag_settings)
    requested = RequestedSettings(add_implied_task(merged))
    requested.flag_option_names = frozenset(flag_settings)

    is_run_config = file and Path(file).with_name("run.json").exists()
    # A flag that overrides the file may legitimately make its other options ineffective.
    overridden_names = flag_settings.keys() & {*file_settings, "task", "cell"}
    if not is_run_config and not overridden_names:
        requested.file_option_names = frozenset(
            name for name, value in file_settings.items() if value != OPTIONS[name].default
        )

    inherits_task = "init_from" in requested and "task" not in requested
    if not inherits_task:
        for name in sorted(requested.flag_option_names | requested.file_option_names):
            check_option_applies(name, requested.get("task", Config.task))
    return requested


def _read_preset(name: str) -> Settings:
    if name.lower() not in PRESETS:
        raise InputError(f"there is no preset {name!r}. Choose from {', '.join(PRESETS)}.")
    return read_settings(PRESETS[name.lower()])


def check_option_applies(name: str, task: str) -> None:
    """Raise `IneffectiveOptionError` if the option `name` does not apply to `task`."""
    option = OPTIONS[name]
    if not option.applies_to(task):
        expected_tasks = " or ".join(option.tasks)
        raise IneffectiveOptionError(
            f"{option.flag} belongs to --task {expected_tasks}, and the task is {task}.", name
        )
