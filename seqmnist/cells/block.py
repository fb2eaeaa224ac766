"""The base class and initializers of the cells that wrap a linear recurrence in a block."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqmnist.cells.base import Cell
from seqmnist.cells.initializers import Initializer, normal, uniform

CONV_TAPS = 4
MAX_OPTION_VALUE = 4096  # of heads and state_size, which multiply the size of the initializers
SHORTEST_TIME_CONSTANT = 8  # in steps


@dataclass
class BlockCell(Cell):
    """A linear recurrence of several heads, between an input and an output projection."""

    heads: int = 4

    def __post_init__(self) -> None:
        _check_size("heads", self.heads)

    def get_head_size(self, width: float) -> int:
        """Return `width / heads`, rounded up so that every --hidden is valid."""
        return math.ceil(width / self.heads)

    def defaults(self, T: int) -> dict[str, Any]:
        tasks = {"image": {"pool": "mean", "dropout": 0.0, "lr": 4e-3}}
        return {"layers": 3, "residual": True, "norm": True, "lr": 1e-2, "tasks": tasks}


@dataclass
class StateSpaceCell(BlockCell):
    """A block whose state has `state_size` elements for each of 2 * H channels."""

    state_size: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_size("state_size", self.state_size)

    def defaults(self, T: int) -> dict[str, Any]:
        return super().defaults(T) | {"lr": 5e-3}


def _check_size(name: str, value: int) -> None:
    if not 1 <= value <= MAX_OPTION_VALUE:
        raise ValueError(f"{name} must be at least 1 and at most {MAX_OPTION_VALUE:,}, got {value}")


def make_kernel(rows: int, columns: int, gain: float = 1.0) -> Initializer:
    """Initialize a [rows, columns] projection that multiplies its input's scale by `gain`."""
    return normal(gain * rows**-0.5, rows, columns)


def make_bias(fan_in: int, width: int) -> Initializer:
    """Initialize a [width] bias. It is random, so that the units of a scalar input differ."""
    return uniform(-(fan_in**-0.5), fan_in**-0.5, width)


def make_decay_rates(
    count: int, longest: float, shortest: float = SHORTEST_TIME_CONSTANT
) -> np.ndarray:
    """Return `count` decay rates per step, for time constants from `longest` to `shortest` steps.

    The time constants are spaced geometrically, and each is at least 2.
    """
    return 1 / np.geomspace(max(longest, 2), max(shortest, 2), count)


def invert_softplus(values: np.ndarray) -> np.ndarray:
    return np.log(np.expm1(values))
