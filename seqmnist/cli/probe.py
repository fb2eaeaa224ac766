"""`seqmnist probe`."""

from pathlib import Path
from typing import Any

import click

from seqmnist.cli.checkpoints import check_output_paths, load_model
from seqmnist.cli.options import (
    OUTPUT_FILE,
    drop_unset_options,
    file_options,
    json_option,
    make_flag,
)
from seqmnist.cli.output import print_json, print_lines


@click.command("probe")
@click.option(
    "--checkpoint",
    "checkpoints",
    multiple=True,
    is_flag=False,
    flag_value="",
    type=click.Path(),
    metavar="[RUN|FILE]",
    help="A run, or a checkpoint file. Repeat it to compare gradients. "
    "Without one, the newest run under runs/.",
)
@click.argument("arguments", nargs=-1, metavar="[RUN]... [INPUT]", type=click.Path())
@click.option(
    "--example",
    default=1,
    metavar="N",
    help="The 1-based index of the test example, or of the example in INPUT.",
)
@click.option(
    "--step",
    type=int,
    metavar="N",
    help="For per-step predictions, the step to backpropagate from.  [default: the last]",
)
@make_flag("threads", "The maximum number of CPU threads. One sequence runs on one thread.")
@file_options
@click.option("--plot", type=OUTPUT_FILE, help="Write a figure: .png, .svg or .pdf.")
@click.option("--html", type=OUTPUT_FILE, help="Write a self-contained interactive HTML page.")
@click.option("--output", type=OUTPUT_FILE, help="Write the arrays as a NumPy .npz file.")
@json_option
def run_probe_command(
    checkpoints: tuple[str, ...],
    arguments: tuple[str, ...],
    example: int,
    step: int | None,
    threads: int | None,
    plot: Path | None,
    html: Path | None,
    output: Path | None,
    as_json: bool,
    **reader_options: Any,
) -> None:
    """Show a model's activations on one sequence.

    Shows every gate and state at every step, the gradient's decay through time, and the
    prediction's sensitivity to each input. Without an INPUT, it uses a test example.

    \b
    seqmnist probe runs/mine --html inside.html
    seqmnist probe runs/reviews "A fine film." --plot inside.png
    seqmnist probe runs/rnn runs/lstm --plot gradients.png
    """
    from seqmnist.probe.output import save_probes
    from seqmnist.probe.summary import summarize_probes
    from seqmnist.storage.lookup import is_model_path
    from seqmnist.utils.plotting import check_figure_path

    checkpoints += tuple(filter(is_model_path, arguments))
    inputs = [argument for argument in arguments if not is_model_path(argument)]
    if len(inputs) > 1:
        raise click.UsageError(
            f"expected one INPUT, but {', '.join(map(repr, inputs))} are not runs."
        )
    if output and len(checkpoints) > 1:
        raise click.UsageError(
            f"--output holds one model's arrays. Give it one model, not {len(checkpoints)}."
        )
    models = [load_model(checkpoint, threads=threads) for checkpoint in checkpoints or [None]]
    if plot:
        check_figure_path(plot)
    for model in models:
        check_output_paths(model, [plot, html, output], inputs)

    parsed_input = None
    if inputs:
        reader = models[0].task.reader_class(models[0].config)
        parsed_input = reader.parse_argument(inputs[0])
    reader_options = drop_unset_options(reader_options)
    probes = [
        model.probe(parsed_input, example=example, step=step, **reader_options) for model in models
    ]

    if not as_json:
        print_lines(*summarize_probes(probes))
    elif len(probes) == 1:
        print_json(probes[0].to_json())
    else:
        print_json([probe.to_json() for probe in probes])
    # A format of None is inferred from the file extension.
    for path, file_format in ((output, "npz"), (plot, None), (html, "html")):
        if path:
            save_probes(probes, path, file_format)
            print_lines(f"Wrote {path}", err=True)
