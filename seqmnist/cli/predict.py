"""`seqmnist predict`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from seqmnist.cli.checkpoints import check_output_paths, load_model
from seqmnist.cli.options import (
    OUTPUT_FILE,
    drop_unset_options,
    file_options,
    json_option,
    model_options,
)
from seqmnist.cli.output import print_json, print_lines, print_notes
from seqmnist.utils.terminal import format_columns

if TYPE_CHECKING:
    from collections.abc import Callable

    from seqmnist.data.records import Records
    from seqmnist.inference.model import Model
    from seqmnist.tasks.decoding import Decoder, Prediction


@click.command("predict")
@model_options
@click.argument("inputs", nargs=-1, metavar="[INPUT]...", type=click.Path())
@file_options
@click.option(
    "--output",
    type=OUTPUT_FILE,
    help="Write a CSV file with the input's ids, the predictions and their probabilities. "
    "For images, ImageId,Label.",
)
@click.option(
    "--plot",
    type=OUTPUT_FILE,
    help="Plot a forecast, or the preprocessed images with their class probabilities.",
)
@json_option
def run_predict_command(
    checkpoint: str | None,
    engine: str | None,
    device: str | None,
    threads: int | None,
    cell: str | None,
    inputs: tuple[str, ...],
    output: Path | None,
    plot: Path | None,
    as_json: bool,
    **reader_options: Any,
) -> None:
    """Label files, texts or standard input, or forecast a series.

    There is one prediction for each input, in order. The first argument may be a run.

    \b
    seqmnist predict my7.jpg
    seqmnist predict runs/mine test.csv --output submission.csv
    seqmnist predict runs/reviews "A fine film."
    """
    from seqmnist.inference.predict import make_prediction_rows
    from seqmnist.utils.output_files import write_output
    from seqmnist.utils.plotting import check_figure_path
    from seqmnist.utils.table_formats import render_csv

    checkpoint, inputs = _assign_arguments(checkpoint, inputs)
    if not inputs and sys.stdin.isatty():
        raise click.UsageError("give inputs as arguments, or on standard input.")
    if plot:
        check_figure_path(plot)
    model = load_model(checkpoint, engine=engine, device=device, threads=threads, cell=cell)
    check_output_paths(model, [output, plot], inputs)
    write_plot = _make_plot_writer(model, plot) if plot else None

    task = model.task
    reader = task.reader_class(model.config)
    parsed_inputs = [reader.parse_argument(argument) for argument in inputs or ["-"]]
    records = model.read_inputs(parsed_inputs, **drop_unset_options(reader_options))
    print_notes(f"{records.source}: {warning}." for warning in records.warnings)
    print_notes(f"{warning}." for warning in task.get_model_warnings(model.preprocessor))
    predictions = model.predict(records)

    if output:
        rows = make_prediction_rows(task, model.preprocessor, records, predictions)
        write_output(output, render_csv(rows))
        print_lines(f"Wrote {len(rows) - 1:,} predictions to {output}", err=True)
    if as_json:
        print_json(predictions)
    elif predictions and not output:
        _print_predictions(task.decoder, predictions, records.file_names)
    if write_plot:
        write_plot(records, predictions)


def _assign_arguments(
    checkpoint: str | None, inputs: tuple[str, ...]
) -> tuple[str | None, tuple[str, ...]]:
    """Return (checkpoint, inputs), for `predict RUN FILE` and for `predict --checkpoint FILE`."""
    from seqmnist.storage.checkpoint import is_checkpoint_file
    from seqmnist.storage.lookup import is_model_path
    from seqmnist.storage.run import Run

    if checkpoint and os.path.isfile(checkpoint) and not is_checkpoint_file(Path(checkpoint)):
        has_one_suffix = len({Path(path).suffix.lower() for path in (checkpoint, *inputs)}) == 1
        if has_one_suffix and not Run(Path(checkpoint).parent).exists():
            return None, (checkpoint, *inputs)
    if not checkpoint and inputs and is_model_path(inputs[0]):
        return inputs[0], inputs[1:]
    return checkpoint, inputs


def _print_predictions(
    decoder: Decoder, predictions: list[Prediction], file_names: list[str] | None
) -> None:
    """Print a table in a terminal. For a pipe, print tabs, and send the header to stderr."""
    header = decoder.list_column_names(predictions[0])
    lines = list(map(decoder.format_prediction, predictions))
    if file_names:
        header = header and ["file", *header]
        lines = [f"{name}\t{line}" for name, line in zip(file_names, lines, strict=True)]
    if sys.stdout.isatty() and all(line.count("\t") + 1 == len(header) for line in lines):
        lines = format_columns([header, *(line.split("\t") for line in lines)])
    elif header:
        print_lines("\t".join(header), err=True)
    print_lines(*lines)


def _make_plot_writer(model: Model, path: Path) -> Callable[[Records, list[Any]], None]:
    """Return a function that plots (records, predictions) to `path`, for `model`'s input type."""
    from seqmnist.data.input_spec import ForecastWindowSpec, ImageSpec

    match model.preprocessor.input_spec:
        case ImageSpec():
            from seqmnist.evaluation.classification_plots import plot_class_probabilities

            return lambda records, _: plot_class_probabilities(model.evaluator, records, path)
        case ForecastWindowSpec():
            from seqmnist.evaluation.regression_plots import plot_forecast

            return lambda records, predictions: plot_forecast(records, predictions, path)
    raise click.UsageError(
        f"--plot draws images and forecasts, and this model's task is {model.config.task}."
    )
