"""`seqmnist compare`."""

from pathlib import Path

import click

from seqmnist.cli.options import OUTPUT_FILE, json_option, parse_key_value_pairs
from seqmnist.cli.output import print_json, print_lines


@click.command("compare")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option("--each", is_flag=True, help="List individual runs instead of groups.")
@click.option("--where", multiple=True, metavar="KEY=VALUE", help="Include only matching runs.")
@click.option(
    "--sort-by", metavar="KEY", help="An option, or val, test, time, parameters, state, n or name."
)
@click.option(
    "--pivot", metavar="KEY", help="A row for each value of this option, a column for each dataset."
)
@json_option
@click.option("--csv", is_flag=True, help="Print CSV.")
@click.option("--md", is_flag=True, help="Print Markdown.")
@click.option("--latex", is_flag=True, help="Print LaTeX, for booktabs.")
@click.option(
    "--plot", type=OUTPUT_FILE, help="Plot the learning curves to a .png, .svg or .pdf file."
)
@click.option(
    "--metric",
    metavar="NAME",
    help="The metric to plot, such as loss, for training and validation.  "
    "[default: the ranked metric, on validation]",
)
@click.option(
    "--x-axis",
    type=click.Choice(["steps", "epochs", "seconds"]),
    default="steps",
    show_default=True,
    help="The x-axis of the learning curves.",
)
@click.option("--html", type=OUTPUT_FILE, help="Write a self-contained HTML page.")
def run_compare_command(
    paths: tuple[Path, ...],
    each: bool,
    where: tuple[str, ...],
    sort_by: str | None,
    pivot: str | None,
    plot: Path | None,
    metric: str | None,
    x_axis: str,
    html: Path | None,
    **format_flags: bool,
) -> None:
    """Compare runs.

    Shows the mean and standard deviation over seeds, and which differences are significant.

    \b
    seqmnist compare runs/
    seqmnist compare runs/ --where layers=2 --plot curves.pdf --metric loss
    seqmnist compare runs/ --pivot cell --latex
    """
    from seqmnist.experiments.compare.comparison import compare_paths
    from seqmnist.utils.output_files import check_output, write_output
    from seqmnist.utils.plotting import check_figure_path

    selected_formats = [name for name, is_set in format_flags.items() if is_set]
    if len(selected_formats) > 1:
        raise click.UsageError("choose one of --json, --csv, --md and --latex.")
    if metric and not (plot or html):
        raise click.UsageError("--metric selects the metric to plot. Add --plot or --html.")
    if plot:
        check_figure_path(plot)
    if html:
        check_output(html)

    conditions = parse_key_value_pairs("--where", where)
    comparison = compare_paths(list(paths or [Path("runs")]), each, conditions, sort_by, pivot)
    if plot or html:
        from seqmnist.experiments.compare.curves import build_panels

        # This also validates `metric`, before anything is printed.
        panels = build_panels(comparison.rankings, comparison.pivot, metric)

    if format_flags["as_json"]:
        print_json(comparison.as_json())
    else:
        table_format = selected_formats[0] if selected_formats else "text"
        print_lines(comparison.render(table_format).rstrip("\n"))
    if plot:
        from seqmnist.experiments.compare.curves import PIVOT_COLORS, plot_curves
        from seqmnist.experiments.compare.heatmap import plot_heatmap

        if (
            comparison.pivot
            and len(comparison.pivot.option_values) > len(PIVOT_COLORS)
            and not metric
        ):
            plot_heatmap(comparison.pivot, plot)
        else:
            plot_curves(panels, x_axis, plot)
    if html:
        from seqmnist.experiments.compare.html import render_page

        page = render_page(
            comparison.rankings, comparison.pivot, comparison.unreadable, x_axis, metric
        )
        write_output(html, page)
