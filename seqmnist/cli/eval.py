"""`seqmnist eval`."""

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
    model_options,
    run_argument,
)
from seqmnist.cli.output import print_json, print_lines, print_notes
from seqmnist.config import OPTIONS


@click.command("eval")
@run_argument
@model_options
@make_flag("data", "Evaluate on this data instead of the run's.")
@click.option(
    "--split",
    type=click.Choice(["test", "val", "train"]),
    help="The split to evaluate.  [default: test, or val if there is no test data]",
)
@make_flag("test_lengths", "Also score generated data at these lengths.")
@file_options
@make_flag("batch_size", "The maximum sequences (for a language model, steps) per batch.")
@click.option(
    "--plot",
    type=OUTPUT_FILE,
    help="Plot the errors: a confusion matrix, or predicted against true values.",
)
@json_option
def run_eval_command(
    checkpoint: str | None,
    engine: str | None,
    device: str | None,
    threads: int | None,
    cell: str | None,
    test_lengths: tuple[str, ...],
    plot: Path | None,
    as_json: bool,
    **evaluation_options: Any,
) -> None:
    """Evaluate a model.

    Prints the score with its confidence interval and the baseline's score, then per-class scores
    and the confusion matrix.

    \b
    seqmnist eval
    seqmnist eval runs/mine --split val --plot errors.png
    """
    from seqmnist.cli.formatting import format_evaluation
    from seqmnist.evaluation.evaluator import DEFAULT_BATCH_SIZE
    from seqmnist.evaluation.formatting import format_length_scores
    from seqmnist.loading.length_generalization import evaluate_test_lengths
    from seqmnist.utils.plotting import check_figure_path

    if plot:
        check_figure_path(plot)
    model = load_model(checkpoint, engine=engine, device=device, threads=threads, cell=cell)
    check_output_paths(model, [plot], [evaluation_options["data"]])
    if plot and model.task.is_single_sequence:
        raise click.UsageError("--plot draws a confusion matrix, which a language model lacks.")

    evaluation = model.evaluate(**drop_unset_options(evaluation_options))
    scores = evaluation.metrics
    lines = format_evaluation(evaluation)
    if test_lengths:
        test_by_length = evaluate_test_lengths(
            model.checkpoint,
            model.evaluator,
            source=evaluation_options["data"] or model.config.data,
            lengths=OPTIONS["test_lengths"].parse(test_lengths),
            batch_size=int(evaluation_options["batch_size"] or DEFAULT_BATCH_SIZE),
        )
        scores = scores | {"test_by_length": test_by_length}
        metrics = evaluation.objective.metric_specs
        lines += ["", *format_length_scores(test_by_length, evaluation.primary_metric, metrics)]
    print_notes(evaluation.notes)
    if as_json:
        print_json(scores)
    else:
        print_lines(*lines)

    if plot and model.preprocessor.target_names:
        from seqmnist.evaluation.regression_plots import plot_regression

        plot_regression(evaluation, model.preprocessor, plot)
    elif plot:
        from seqmnist.evaluation.classification_plots import plot_misclassifications

        plot_misclassifications(evaluation, plot)
