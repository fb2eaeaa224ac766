"""Migrates the cell options of format 2, in which six built-in cells had other defaults."""

import math
from typing import Any

from seqmnist.config import Settings, merge_settings, parse_settings

_FORMER_CELL_DEFAULTS: dict[str, dict[str, Any]] = {
    "cornn": {"gamma": 20.0, "spread": 100.0, "epsilon": 1.0},
    "ln-lstm": {"joint_norm": True},
    "lmu": {"feedback": False, "rescale": True, "bias": True},
    "lru": {"max_angle": math.pi / 10, "log_spaced": True, "fused_readout": True},
    "mingru": {"linear_candidate": True},
    "ur-lstm": {"stretch": 0.0},
}


def add_former_cell_defaults(settings: Settings) -> Settings:
    """Return the stored `settings` with the former default of each cell option that they omit."""
    defaults = _FORMER_CELL_DEFAULTS.get(settings.get("cell", ""))
    if not defaults:
        return settings
    stored_options = parse_settings({"cell_option": settings.get("cell_option")})
    return settings | merge_settings(parse_settings({"cell_option": defaults}), stored_options)
