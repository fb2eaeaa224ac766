"""`seqmnist sweep`."""

from pathlib import Path
from typing import Any

import click

from seqmnist.cli.help import TrainingCommand
from seqmnist.cli.options import (
    drop_unset_options,
    json_option,
    name_option,
    parse_key_value_pairs,
    quiet_option,
    runs_dir_option,
    training_options,
)
from seqmnist.cli.output import print_json, print_lines


@click.command("sweep", cls=TrainingCommand)
@click.option(
    "--grid",
    multiple=True,
    metavar="KEY=A,B...",
    help="Values to try. Lists: hidden=[256,64],[128,128]. Pairs: cell+hidden=lstm+32,gru+38.",
)
@click.option(
    "--tune",
    multiple=True,
    metavar="KEY=LOW..HIGH",
    help="Search this range, or a list A,B..., for each grid point. Only the best trials, "
    "retrained on new seeds, are compared.",
)
@click.option(
    "--seeds",
    type=click.IntRange(1, 1000),
    default=3,
    show_default=True,
    help="The number of seeds for each grid point, counting up from --seed.",
)
@click.option(
    "--trials",
    type=click.IntRange(1),
    help="With --tune, the number of trials in each search (12 by default). Without it, sample "
    "this many random points of the grid, which may then have ranges.",
)
@click.option(
    "--jobs",
    type=click.IntRange(1, 1024),
    help="Worker processes, which share the cores.  [default: one for each core; on a GPU, one]",
)
@click.option("--scheduler", metavar="ADDRESS", help="Train on this Dask cluster.")
@training_options
@runs_dir_option
@name_option
@quiet_option
@json_option
@click.pass_context
def run_sweep_command(
    ctx: click.Context,
    grid: tuple[str, ...],
    tune: tuple[str, ...],
    seeds: int,
    trials: int | None,
    jobs: int | None,
    scheduler: str | None,
    runs_dir: Path,
    name: str | None,
    quiet: bool,
    as_json: bool,
    **option_values: Any,
) -> None:
    """Train and compare a grid of settings.

    Each grid point is optionally tuned, then trained on several seeds. Repeating the command skips
    finished runs and resumes the others.

    \b
    seqmnist sweep --grid hidden=64,128,256 --grid dropout=0,0.25 --seeds 5
    seqmnist sweep --grid cell=lstm,gru --params 50000 --tune lr=1e-4..3e-2 --trials 12
    """
    from seqmnist.experiments.sweep.runner import run_sweep

    comparison = run_sweep(
        drop_unset_options(option_values),
        parse_key_value_pairs("--grid", grid),
        parse_key_value_pairs("--tune", tune),
        trials=trials,
        seeds=seeds,
        jobs=jobs,
        scheduler=scheduler,
        runs_dir=runs_dir,
        name=name,
        progress=not quiet,
    )
    if as_json:
        print_json(comparison.as_json())
    else:
        print_lines(comparison.render())
    if comparison.failures:
        run_name, cause = next(iter(comparison.failures.items()))
        other_count = len(comparison.failures) - 1
        failed_runs = f"{run_name} and {other_count} more" if other_count else run_name
        print_lines(f"Error: {failed_runs} failed: {cause}", err=True)
        ctx.exit(1)
