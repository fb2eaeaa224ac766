"""The command line. Each command parses its arguments, calls the library and prints the result.

Commands import the library inside their functions, so that --help loads no numerical library.
"""

import os
from typing import Any

import click

from seqmnist.cli.compare import run_compare_command
from seqmnist.cli.eval import run_eval_command
from seqmnist.cli.export import run_export_command
from seqmnist.cli.generate import run_generate_command
from seqmnist.cli.import_ import run_import_command
from seqmnist.cli.inspect import run_inspect_command
from seqmnist.cli.output import print_lines
from seqmnist.cli.predict import run_predict_command
from seqmnist.cli.probe import run_probe_command
from seqmnist.cli.sweep import run_sweep_command
from seqmnist.cli.train import run_train_command
from seqmnist.errors import SeqmnistError
from seqmnist.utils.terminal import configure_output_encoding

_EXIT_CODE_INTERRUPTED = 130
_STDOUT_DESCRIPTOR = 1


class _CommandGroup(click.Group):
    """Reports expected errors as a message and an exit code, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        configure_output_encoding()
        exit_code = SeqmnistError.exit_code
        try:
            return super().invoke(ctx)
        except SeqmnistError as error:
            message = f"Error: {error}"
            exit_code = error.exit_code
        except KeyboardInterrupt as error:
            message = str(error) or "Interrupted."
            exit_code = _EXIT_CODE_INTERRUPTED
        except MemoryError:
            message = "Error: out of memory. Try a smaller --batch-size or model."
        except BrokenPipeError:
            raise  # click exits without a message
        except OSError as error:
            message = f"Error: {error.filename or 'output'}: {error.strerror or error}."
            # Discard buffered output, or the flush at interpreter exit could fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT_DESCRIPTOR)
        print_lines(message, err=True)
        return ctx.exit(exit_code)

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the command names in registration order instead of alphabetical order."""
        return list(self.commands)


@click.group(
    cls=_CommandGroup,
    commands=[
        run_train_command,
        run_eval_command,
        run_predict_command,
        run_probe_command,
        run_compare_command,
        run_sweep_command,
        run_inspect_command,
        run_generate_command,
        run_export_command,
        run_import_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="seqmnist")
def main() -> None:
    """Train, evaluate and compare recurrent networks on sequential MNIST and other sequences.

    \b
    seqmnist train --layers 2 --hidden 256
    seqmnist eval
    seqmnist compare runs/
    """
