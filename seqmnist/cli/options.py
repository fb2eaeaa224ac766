"""Click options that several commands share. Training flags are generated from `OPTIONS`."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from seqmnist.config import FILE_OPTIONS, OPTIONS, Option, Settings
from seqmnist.config.data_sources import PATH_OPTIONS
from seqmnist.config.presets import PRESETS, collect_settings
from seqmnist.config.types import BOOLEAN, CELL

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


def _compose_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator equivalent to `decorators` written from top to bottom."""

    def apply_decorators(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def _complete_value(
    option: Option, ctx: click.Context, parameter: click.Parameter, prefix: str
) -> list[CompletionItem]:
    """Return the shell completions of a value of `option` that starts with `prefix`."""
    if option.name in PATH_OPTIONS:
        return [CompletionItem(prefix, type="file")]
    if option.value_type is CELL:
        from seqmnist.cells import BUILTIN_CELLS

        choices = list(BUILTIN_CELLS)
    else:
        # In a metavar such as "X|chrono", keywords are lowercase and placeholders uppercase.
        choices = [choice for choice in option.value_type.metavar.split("|") if choice.islower()]
    return [CompletionItem(choice) for choice in choices if choice.startswith(prefix)]


def make_flag(name: str, help_text: str | None = None) -> Decorator:
    """Return the click option for `OPTIONS[name]`, with `help_text` replacing its help if given.

    Click passes values on as strings, so that flags and TOML files share one parser.
    """
    option = OPTIONS[name]
    task_suffix = f" [{', '.join(option.tasks)}]" if option.tasks else ""
    help_text = (help_text or option.help) + task_suffix
    if option.value_type is BOOLEAN:
        negated_flag = "--no-" + option.flag.removeprefix("--")
        return click.option(f"{option.flag}/{negated_flag}", default=None, help=help_text)
    return click.option(
        option.flag,
        default=None,
        help=help_text,
        metavar=option.value_type.metavar,
        multiple=option.default == (),
        shell_complete=functools.partial(_complete_value, option),
    )


training_options = _compose_decorators(
    click.option(
        "--preset",
        type=click.Choice(list(PRESETS), case_sensitive=False),
        metavar="NAME",
        help=f"A predefined set of options: {', '.join(PRESETS)}.",
    ),
    click.option(
        "--config",
        type=click.Path(path_type=Path),
        metavar="FILE.toml",
        help="Options from a file, such as a run's config.toml.",
    ),
    *map(make_flag, OPTIONS),
)
file_options = _compose_decorators(*map(make_flag, FILE_OPTIONS))
runs_dir_option = click.option(
    "--runs-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default="runs",
    metavar="DIR",
    help="The parent directory of the new run.  [default: runs]",
)
name_option = click.option("--name", metavar="NAME", help="The name of the new directory.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
checkpoint_option = click.option(
    "--checkpoint",
    is_flag=False,
    flag_value="",
    type=click.Path(),
    metavar="[RUN|FILE]",
    help="A run, or a checkpoint file. Without one, the newest run under runs/.",
)
quiet_option = click.option(
    "-q", "--quiet", is_flag=True, help="Print no progress, only the result, notes and errors."
)
cell_option = make_flag("cell", "Allow importing this cell, if the checkpoint requires its code.")
model_options = _compose_decorators(
    checkpoint_option, make_flag("engine"), make_flag("device"), make_flag("threads"), cell_option
)


def run_argument(command: Callable[..., Any]) -> Callable[..., Any]:
    """Accept the value of --checkpoint as a positional argument too."""

    @functools.wraps(command)
    def call_command(
        *arguments: Any, run: str | None, checkpoint: str | None, **options: Any
    ) -> Any:
        if run and checkpoint:
            raise click.UsageError(f"got two models, {checkpoint} and {run}; expected one.")
        return command(*arguments, checkpoint=run or checkpoint, **options)

    return click.argument("run", required=False, metavar="[RUN|FILE]", type=click.Path())(
        call_command
    )


def drop_unset_options(option_values: dict[str, Any]) -> dict[str, Any]:
    """Return `option_values` without the options that are absent from the command line."""
    return {name: value for name, value in option_values.items() if value not in (None, ())}


def parse_training_options(option_values: dict[str, Any]) -> Settings:
    """Validate the values of `training_options`, and merge them with --preset and --config."""
    flags = drop_unset_options(option_values)
    preset = flags.pop("preset", None)
    config_path = flags.pop("config", None)
    return collect_settings(flags, preset, config_path)


def parse_key_value_pairs(flag: str, arguments: Iterable[str]) -> list[tuple[str, str]]:
    """Split each KEY=VALUE in `arguments`, the values of the repeatable option `flag`."""
    pairs = []
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator:
            raise click.UsageError(f"{flag} takes KEY=VALUE, not {argument!r}.")
        pairs.append((key, value))
    return pairs
