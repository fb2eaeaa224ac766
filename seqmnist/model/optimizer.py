"""The optimizer's update equations, for TensorFlow tensors and CPU kernel vectors alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

BETA1 = 0.9
EPSILON = 1e-8
MOMENT_NAMES = {"adam": ("mean", "square"), "rmsprop": ("square",), "sgd": ()}


class OptimizerHyperparameters(NamedTuple):
    """The scalars of one update, in the engine's scalar type."""

    beta2: Any
    learning_rate: Any
    mean_bias_correction: Any
    square_bias_correction: Any


def make_hyperparameters(beta2: float, step: Any, learning_rate: Any) -> OptimizerHyperparameters:
    """Return the hyperparameters of update number `step`, counted from 0."""
    return OptimizerHyperparameters(
        beta2=beta2,
        learning_rate=learning_rate,
        mean_bias_correction=1 / (1 - BETA1 ** (step + 1)),
        square_bias_correction=1 / (1 - beta2 ** (step + 1)),
    )


def apply_update(
    weight: Any,
    gradient: Any,
    moments: dict[str, Any],
    hyperparameters: OptimizerHyperparameters,
    weight_decay: Any,
    sqrt: Callable[[Any], Any],
) -> tuple[Any, dict[str, Any]]:
    """Return the updated weight and moments. `gradient` must already be clipped.

    The keys of `moments` select the optimizer: see `MOMENT_NAMES`. Weight decay is decoupled.
    """
    update = gradient
    new_moments = {}
    if "mean" in moments:
        new_moments["mean"] = BETA1 * moments["mean"] + (1 - BETA1) * gradient
        update = new_moments["mean"] * hyperparameters.mean_bias_correction
    if "square" in moments:
        beta2 = hyperparameters.beta2
        new_moments["square"] = beta2 * moments["square"] + (1 - beta2) * (gradient * gradient)
        corrected_square = new_moments["square"] * hyperparameters.square_bias_correction
        update = update / (sqrt(corrected_square) + EPSILON)
    return weight - hyperparameters.learning_rate * (update + weight_decay * weight), new_moments
