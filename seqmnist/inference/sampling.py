"""Sampling from a categorical distribution over a large vocabulary."""

import numpy as np

_ROUNDING_MARGIN = 1e-2  # exceeds the float32 error of a score, at any allowed temperature


def sample_token_id(
    log_probabilities: np.ndarray, temperature: float, rng: np.random.Generator
) -> int:
    """Return the argmax of `log_probabilities + temperature * rng.gumbel(size=V)`.

    The noise -log(-log(1 - u)) is at most -log(u), which is cheap in float32. Only the tokens
    whose bound can reach the maximum get their exact noise.
    """
    uniform = rng.random(len(log_probabilities))

    def compute_scores(token_ids: np.ndarray) -> np.ndarray:
        noise = -np.log(-np.log(1 - uniform[token_ids]))
        return log_probabilities[token_ids] + temperature * noise

    bounds = log_probabilities - temperature * np.log(uniform, dtype=np.float32)
    min_score = float(compute_scores(bounds.argmax(keepdims=True))[0]) - _ROUNDING_MARGIN
    candidates = np.flatnonzero(bounds >= min_score)
    return int(candidates[compute_scores(candidates).argmax()])
