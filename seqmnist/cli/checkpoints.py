"""Loading the model that --checkpoint selects, and protecting its files from being overwritten."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from seqmnist.cli.output import print_lines

if TYPE_CHECKING:
    from seqmnist.inference.model import Model


def report_selected_checkpoint(requested: str | None, selected_path: Path) -> None:
    """Print the run of `selected_path`, unless `requested` names that file or that run."""
    if not requested or Path(requested) not in (selected_path, selected_path.parent):
        print_lines(f"Using the newest trained run: {selected_path.parent}", err=True)


def load_model(
    checkpoint: str | None,
    *,
    engine: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    cell: str | None = None,
) -> Model:
    """Load a model from the values of `model_options`, and report which run was selected."""
    from seqmnist.inference.model import Model

    model = Model(checkpoint, engine=engine, device=device, cell=cell, threads=threads)
    report_selected_checkpoint(checkpoint, model.path)
    return model


def check_output_paths(
    model: Model, output_paths: Iterable[Path | None], inputs: Iterable[str | None]
) -> None:
    """Apply `check_output` to each of `output_paths`, protecting `inputs` and `model`'s files."""
    from seqmnist.storage.private_paths import get_model_paths
    from seqmnist.utils.output_files import check_output

    input_paths = [os.path.expanduser(path) for path in inputs if path]
    for output_path in filter(None, output_paths):
        model_paths = get_model_paths(model.path, model.config, output_path)
        check_output(output_path, [*input_paths, *model_paths])
