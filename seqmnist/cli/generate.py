"""`seqmnist generate`."""

from typing import Any

import click

from seqmnist.cli.checkpoints import load_model
from seqmnist.cli.options import model_options, run_argument
from seqmnist.cli.output import print_lines


@click.command("generate")
@run_argument
@model_options
@click.option("--prompt", default="", help="The text to continue.")
@click.option("--length", default=100, show_default=True, help="The number of tokens to generate.")
@click.option(
    "--temperature", default=1.0, show_default=True, help="Sampling temperature; 0 is greedy."
)
@click.option("--seed", default=0, show_default=True, help="The random seed for sampling.")
def run_generate_command(
    prompt: str, length: int, temperature: float, seed: int, **model_arguments: Any
) -> None:
    """Sample text from a language model.

    \b
    seqmnist generate runs/words --prompt "the market" --length 30
    """
    model = load_model(**model_arguments)
    print_lines(model.generate(prompt=prompt, length=length, temperature=temperature, seed=seed))
