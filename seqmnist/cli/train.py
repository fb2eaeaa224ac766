"""`seqmnist train`."""

from pathlib import Path
from typing import Any

import click

from seqmnist.cli.help import TrainingCommand
from seqmnist.cli.options import (
    json_option,
    name_option,
    parse_training_options,
    quiet_option,
    runs_dir_option,
    training_options,
)
from seqmnist.cli.output import print_json, print_lines
from seqmnist.config import Settings
from seqmnist.config.toml_files import format_settings_toml
from seqmnist.utils.terminal import quote_for_shell


@click.command("train", cls=TrainingCommand)
@training_options
@runs_dir_option
@name_option
@click.option(
    "--resume", type=click.Path(path_type=Path), metavar="RUN", help="Continue a stopped run."
)
@click.option("--print-config", is_flag=True, help="Print the resolved options, and exit.")
@quiet_option
@json_option
def run_train_command(
    runs_dir: Path,
    name: str | None,
    resume: Path | None,
    print_config: bool,
    quiet: bool,
    as_json: bool,
    **option_values: Any,
) -> None:
    """Train a model in a new run directory.

    With no options, it trains two LSTM layers of 256 units on MNIST. Omitted options get defaults
    that depend on the task and the data; --print-config shows them.

    \b
    seqmnist train --layers 2 --hidden 256
    seqmnist train --sequence permuted --epochs 1
    seqmnist train --task text --data reviews.csv
    """
    if resume and (name or print_config):
        raise click.UsageError("--resume takes neither --name nor --print-config.")
    settings = parse_training_options(option_values)
    if print_config:
        _print_resolved_config(settings, as_json)
        return

    from seqmnist.training import trainer
    from seqmnist.training.progress import ProgressCallback

    callback = ProgressCallback(shows_only_notes=quiet)
    if resume:
        result = trainer.resume_run(resume, settings, callback)
    else:
        result = trainer.start_run(settings, runs_dir, name, callback)
    if as_json:
        print_json(result)
        return
    eval_command = f"seqmnist eval --checkpoint {quote_for_shell(result['run'])}"
    if result.needs_cell_code and "cell" in settings:
        eval_command += f" --cell {settings['cell']}"
    print_lines(*result.format_lines(), f"Next: {eval_command}")


def _print_resolved_config(settings: Settings, as_json: bool) -> None:
    from seqmnist.training.plan import make_plan

    resolved_settings = make_plan(settings).config.to_settings()
    if as_json:
        print_json(resolved_settings)
    else:
        print_lines(format_settings_toml(resolved_settings).rstrip())
