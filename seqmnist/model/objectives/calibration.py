"""Calibrate class probabilities to the frequencies observed in the validation data."""

import numpy as np

MIN_CALIBRATION_TARGETS = 20
_MAX_TEMPERATURE_FIT_FLOATS = 1 << 20  # larger predictions are subsampled
_MIN_TEMPERATURE = 0.2
_MAX_TEMPERATURE = 100.0
_MAX_PRIOR_FIT_FLOATS = 1 << 18  # lower, because each exponent tried needs its own temperature
_MIN_PRIOR_EXPONENT = -1.0
_MAX_PRIOR_EXPONENT = 3.0
_BISECTION_STEPS = 12
_CONFIDENCE_BIN_COUNT = 15


def fit_temperature(logits: np.ndarray, targets: np.ndarray) -> float:
    """Return the divisor of `logits` [N, C] that minimizes the cross-entropy at `targets` [N].

    If all predictions were correct, the optimum would be 0. As in Platt scaling, the targets are
    therefore smoothed by 1 / (N + 2). With fewer than `MIN_CALIBRATION_TARGETS`, the result is 1.
    """
    if len(targets) < MIN_CALIBRATION_TARGETS or logits.shape[1] < 2:
        return 1.0
    stride = _get_stride(logits, _MAX_TEMPERATURE_FIT_FLOATS)
    logits = logits[::stride] - logits[::stride].max(axis=1, keepdims=True)
    targets = targets[::stride]
    observed_logit = _average_at_targets(logits, targets, 1 / (len(targets) + 2))
    return _solve_temperature(logits, np.float32(0), observed_logit)


def fit_prior_correction(
    logits: np.ndarray, log_prior: np.ndarray, targets: np.ndarray
) -> tuple[float, float]:
    """Return the `temperature` and `exponent` that minimize the cross-entropy at `targets` [N].

    The calibrated logits are `logits [N, C] / temperature + exponent * log_prior [C]`. The exponent
    is 1 in theory, but a network that memorizes its training data is less biased by class weights.
    For two classes this is Platt scaling, whose smoothed targets keep the solution finite.
    """
    stride = _get_stride(logits, _MAX_PRIOR_FIT_FLOATS)
    logits = logits[::stride] - logits[::stride].max(axis=1, keepdims=True)
    targets = targets[::stride]
    class_counts = np.bincount(targets)
    class_count = np.count_nonzero(class_counts)
    if len(targets) < MIN_CALIBRATION_TARGETS or class_count < 2:
        return 1.0, 1.0
    smoothing = 2 / class_count / (class_counts[targets] + 2)
    observed_logit = _average_at_targets(logits, targets, smoothing)
    observed_prior = _average_at_targets(
        np.broadcast_to(log_prior, logits.shape), targets, smoothing
    )

    low = _MIN_PRIOR_EXPONENT
    high = _MAX_PRIOR_EXPONENT
    for _ in range(_BISECTION_STEPS):
        exponent = (low + high) / 2
        offsets = exponent * log_prior
        temperature = _solve_temperature(logits, offsets, observed_logit)
        if _compute_expectation(log_prior, logits / temperature + offsets) > observed_prior:
            high = exponent
        else:
            low = exponent
    return temperature, exponent


def _get_stride(logits: np.ndarray, max_floats: int) -> int:
    """Return the row stride that leaves about `max_floats` values, and at least 5,000 rows."""
    return max(1, min(logits.size // max_floats, len(logits) // 5000))


def _average_at_targets(
    values: np.ndarray, targets: np.ndarray, smoothing: np.ndarray | float
) -> float:
    """Average `values` [N, C] at `targets`, moving the fraction `smoothing` to other classes."""
    at_targets = values[np.arange(len(targets)), targets].astype(np.float64)
    at_others = (values.sum(axis=1, dtype=np.float64) - at_targets) / (values.shape[1] - 1)
    return float(np.mean(at_targets + smoothing * (at_others - at_targets)))


def _compute_expectation(values: np.ndarray, logits: np.ndarray) -> float:
    """Return the mean over rows of the expectation of `values` under softmax(`logits` [N, C])."""
    weights = np.exp(logits)
    weighted_sums = np.einsum("nc,nc->n", weights, np.broadcast_to(values, logits.shape))
    return float((weighted_sums / weights.sum(axis=1)).mean())


def _solve_temperature(
    logits: np.ndarray, offsets: np.ndarray | np.float32, observed_logit: float
) -> float:
    """Bisect for the temperature at which the expected logit is `observed_logit`.

    The cross-entropy has its minimum there. Each row of `logits` has the maximum 0.
    """
    low = _MIN_TEMPERATURE
    high = _MAX_TEMPERATURE
    for _ in range(_BISECTION_STEPS):
        temperature = (low * high) ** 0.5
        scaled_logits = logits / np.float32(temperature) + offsets
        if _compute_expectation(logits, scaled_logits) > observed_logit:
            low = temperature
        else:
            high = temperature
    return float(f"{(low * high) ** 0.5:.4g}")


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error of `confidence` [N], over bins of equal width."""
    scaled_confidence = np.nan_to_num(confidence) * _CONFIDENCE_BIN_COUNT
    bin_indices = np.clip(scaled_confidence, 0, _CONFIDENCE_BIN_COUNT - 1).astype(np.int64)
    bin_errors = np.bincount(bin_indices, confidence - is_correct)
    return float(np.abs(bin_errors).sum() / len(is_correct))
