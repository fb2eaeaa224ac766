"""The exceptions that users see. Each message names the location, the cause and the remedy."""

import importlib
from types import ModuleType


class SeqmnistError(Exception):
    """The base class. Raised directly when valid input could not be processed."""

    exit_code = 1


class InputError(SeqmnistError, ValueError):
    """An option or a file is invalid."""

    exit_code = 2


class IneffectiveOptionError(InputError):
    """An option was given that has no effect. A sweep drops it for that grid point."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option  # such as forget_bias, or cell.dt


class DivergenceError(SeqmnistError):
    """The training loss became non-finite or too large."""


class TrainingInterrupted(KeyboardInterrupt):
    """Training stopped on Ctrl-C or SIGTERM, after writing a checkpoint."""


def import_optional_dependency(module: str) -> ModuleType:
    """Import the optional dependency `module`, or raise `InputError` with the pip command."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs {module}, which could not be imported ({error}). "
            f"Run: pip install {module.partition('.')[0]}"
        ) from error
