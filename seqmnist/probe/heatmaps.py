"""Color ranges and row order of the heatmaps, shared by the figure and the HTML page."""

import math

import numpy as np

from seqmnist.probe.data import ProbeData

_COLOR_LIMIT_QUANTILE = 0.98
_MAX_SAMPLED_STEPS = 200
_MAX_DISPLAYED_UNITS = 256


def select_displayed_units(probe: ProbeData, name: str) -> np.ndarray:
    """Return the ascending indices of the units of signal `name` that its heatmap shows.

    A signal wider than `_MAX_DISPLAYED_UNITS` and than its layer's `h`, such as a matrix state, is
    reduced to evenly spaced units.
    """
    width = probe.signals[name].shape[1]
    max_unit_count = max(_MAX_DISPLAYED_UNITS, _get_hidden_state(probe, name).shape[1])
    return np.linspace(0, width - 1, min(width, max_unit_count)).round().astype(int)


def get_displayed_values(probe: ProbeData, name: str) -> np.ndarray:
    """Return the [T, units] values of signal `name` that its heatmap shows."""
    return probe.signals[name][:, select_displayed_units(probe, name)]


def _get_hidden_state(probe: ProbeData, name: str) -> np.ndarray:
    """Return the signal `h` of the layer that has the signal `name`."""
    return probe.signals[f"{name.partition('/')[0]}/h"]


def compute_color_range(values: np.ndarray) -> tuple[float, float]:
    """Return the (low, high) limits of the color scale of `values`.

    The range is (0, 1) if it contains all values, as for a gate. Otherwise it excludes outliers,
    and is symmetric around 0 if a value is negative.
    """
    values = values[np.isfinite(values)]
    if not values.size or 0 <= values.min() <= values.max() <= 1:
        return 0.0, 1.0
    magnitudes = np.abs(values)
    limit = np.quantile(magnitudes, _COLOR_LIMIT_QUANTILE) or magnitudes.max()
    high = float(f"{limit:.2g}")
    low = -high if values.min() < 0 else 0.0
    return low, high


def compute_unit_order(probe: ProbeData, name: str) -> np.ndarray:
    """Return a permutation of the displayed units of `name` that makes correlated ones adjacent.

    Units are sorted by their angle in the plane of the top two singular vectors. All signals with
    the shape of their layer's `h` use the order of `h`, so a row is the same unit in each heatmap.
    """
    values = get_displayed_values(probe, name)
    hidden_state = _get_hidden_state(probe, name)
    if hidden_state.shape == probe.signals[name].shape:
        values = hidden_state
    stride = math.ceil(len(values) / _MAX_SAMPLED_STEPS)
    sample = np.nan_to_num(values[::stride], posinf=0, neginf=0).astype(np.float64)
    components = np.linalg.eigh(sample @ sample.T).eigenvectors[:, -2:]
    projections = components.T @ sample  # [2, width], or [1, width] if T is 1
    return np.argsort(np.arctan2(projections[0], projections[-1]), kind="stable")


def normalize_by_max(values: np.ndarray) -> np.ndarray:
    """Scale the non-negative `values` to the range 0 to 1. NaN becomes 0."""
    values = np.nan_to_num(values)
    return values / (values.max() or 1)
