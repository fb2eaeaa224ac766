"""The interface between a compiled recurrent layer and the frameworks that call it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol


class ScanResult[Array](NamedTuple):
    y: Array  # [N, H], or [B, H] without `return_sequences`
    final_state: Array  # [B, state_size]
    tape: Any  # the argument of `backward`; None if the scan has no GradientSpec


class ScanGradients[Array](NamedTuple):
    x: Array | None  # [N, I], if `GradientSpec.inputs`
    initial_state: Array | None  # [B, state_size], if `GradientSpec.states`
    weights: dict[str, Array]  # of each trainable weight


class Scan[Array](Protocol):
    """One direction of one layer, compiled from a Step, ScanOptions and a GradientSpec.

    A call leaves no state that a later call depends on. So any number of forward passes may
    precede their backward passes, and a tape may be used more than once.
    """

    def forward(
        self,
        x: Array,
        lengths: Array,
        state: Array | None,
        weights: Mapping[str, Array],
        seed: int = 0,
        reverse: bool = False,
    ) -> ScanResult[Array]:
        """Run the layer over a batch.

        Args:
            x: [N, I], the sequences concatenated without padding.
            lengths: [B] positive integers that sum to N.
            state: [B, state_size], or None for the step's own initial state.
            weights: by the step's names. They must not change before `backward` is called.
            seed: determines the step's random values.
            reverse: whether each sequence is read from its last step to its first.
        """

    def backward(
        self, tape: Any, d_y: Array, d_final_state: Array | None = None
    ) -> ScanGradients[Array]:
        """Backpropagate through the `forward` call that returned `tape`. None means zeros."""
