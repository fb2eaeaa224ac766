"""`seqmnist import`."""

from pathlib import Path

import click

from seqmnist.cli.options import json_option, name_option, runs_dir_option
from seqmnist.cli.output import print_json, print_lines, print_notes
from seqmnist.utils.terminal import quote_for_shell


@click.command("import")
@click.argument("source", type=click.Path(path_type=Path), metavar="TF1_CHECKPOINT")
@click.option(
    "--forget-bias",
    default=1.0,
    show_default=True,
    help="The forget_bias of the training script's cells. Checkpoints do not store it.",
)
@runs_dir_option
@name_option
@json_option
def run_import_command(
    source: Path, forget_bias: float, runs_dir: Path, name: str | None, as_json: bool
) -> None:
    """Convert a TensorFlow 1 MNIST checkpoint into a run.

    \b
    seqmnist import old/model.ckpt-2000 --name old
    """
    from seqmnist.evaluation.formatting import format_scores
    from seqmnist.integrations.tf1.importer import import_checkpoint

    result, notes = import_checkpoint(source, forget_bias, runs_dir, name)
    print_notes(notes)
    if as_json:
        print_json(result)
        return
    print_lines(
        f"Imported {result['parameters']:,} parameters.",
        *format_scores("Test", result["test"], result.primary_metric, result.metric_specs),
        f"Next: seqmnist eval --checkpoint {quote_for_shell(result['run'])}",
    )
