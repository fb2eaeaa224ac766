"""`seqmnist inspect`."""

from typing import Any

import click

from seqmnist.cli.checkpoints import load_model
from seqmnist.cli.help import TrainingCommand
from seqmnist.cli.options import (
    checkpoint_option,
    drop_unset_options,
    json_option,
    parse_training_options,
    run_argument,
    training_options,
)
from seqmnist.cli.output import print_json, print_lines, print_notes
from seqmnist.utils.terminal import format_columns


@click.command("inspect", cls=TrainingCommand)
@run_argument
@checkpoint_option
@training_options
@click.option(
    "--classes",
    type=click.IntRange(2, 50_000),
    default=10,
    show_default=True,
    help="The class count of a token task, when there is no --data.",
)
@json_option
def run_inspect_command(
    checkpoint: str | None, classes: int, as_json: bool, **option_values: Any
) -> None:
    """Show a model's shapes and parameter counts.

    Lists each layer's tensors and each gate's weights, for a checkpoint or for train's options.
    With --data, it also shows how that data is parsed.

    \b
    seqmnist inspect --layers 2 --hidden 256
    seqmnist inspect --task frames --data motion.csv
    seqmnist inspect runs/mine
    """
    if checkpoint is not None and drop_unset_options(option_values).keys() - {"cell"}:
        raise click.UsageError("give --checkpoint or train's options, not both.")
    settings = parse_training_options(option_values)

    from seqmnist.cli.formatting import format_data_summary
    from seqmnist.experiments.inspection import inspect_settings
    from seqmnist.inference.model_summary import describe_model, format_layer_rows

    if checkpoint is None:
        summary = inspect_settings(settings, classes)
    else:
        model = load_model(checkpoint, cell=settings.get("cell"))
        summary = describe_model(model.config, model.preprocessor, model.architecture)
    print_notes(summary.pop("notes", ()))
    if as_json:
        print_json(summary)
        return
    if "data" in summary:
        print_lines(*format_data_summary(summary["data"]), "")
    print_lines(*format_columns(format_layer_rows(summary), right=(3, 4)))
