"""Training options: their definitions, parsing and merging. `options.py` defines each option."""

from seqmnist.config.option import Option
from seqmnist.config.options import (
    COLUMN_OPTIONS,
    FILE_OPTIONS,
    OPTIONS,
    TASK_DESCRIPTIONS,
    Config,
    Settings,
)
from seqmnist.config.settings import find_option, merge_settings, parse_settings

__all__ = [
    "COLUMN_OPTIONS",
    "FILE_OPTIONS",
    "OPTIONS",
    "TASK_DESCRIPTIONS",
    "Config",
    "Option",
    "Settings",
    "parse_settings",
    "find_option",
    "merge_settings",
]
