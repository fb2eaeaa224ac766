"""Printing. Results go to stdout, and notes and errors to stderr."""

import json
from collections.abc import Iterable
from typing import Any

import click

from seqmnist.utils.terminal import escape_control_characters


def print_lines(*lines: str, err: bool = False) -> None:
    """Print `lines` with control characters escaped, to stderr if `err` is true."""
    click.echo(escape_control_characters("\n".join(lines)), err=err)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print_lines(f"Note: {note}", err=True)


def print_json(value: Any) -> None:
    """Print `value` as JSON: indented if it is a dict, and otherwise on one line."""
    click.echo(json.dumps(value, indent=1 if isinstance(value, dict) else None))
