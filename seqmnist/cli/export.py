"""`seqmnist export`."""

from pathlib import Path

import click

from seqmnist.cli.checkpoints import report_selected_checkpoint
from seqmnist.cli.options import OUTPUT_FILE, cell_option, checkpoint_option, run_argument
from seqmnist.cli.output import print_lines


@click.command("export")
@run_argument
@checkpoint_option
@click.option(
    "--output",
    required=True,
    type=OUTPUT_FILE,
    metavar="FILE.onnx|FILE.keras",
    help="The file to write. Its extension selects the format.",
)
@click.option(
    "--stateful",
    is_flag=True,
    help="Add a state input and output, so that a sequence can be processed in chunks.",
)
@cell_option
def run_export_command(
    checkpoint: str | None, output: Path, stateful: bool, cell: str | None
) -> None:
    """Export a model for ONNX Runtime or Keras.

    \b
    seqmnist export runs/mine --output model.onnx
    """
    from seqmnist.export.exporter import export_model
    from seqmnist.storage.lookup import find_checkpoint

    checkpoint_path = find_checkpoint(checkpoint)
    report_selected_checkpoint(checkpoint, checkpoint_path)
    export_model(checkpoint_path, output, stateful, cell)
    print_lines(f"Wrote {output}")
