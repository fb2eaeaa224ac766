"""Separates a handwritten digit from clutter: desk and paper edges, shadows, ruled lines, specks.

A morphological top-hat removes every region that is wider than a stroke, a Hough transform finds
ruled lines, and connected components separate strokes from specks.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

_MAX_STROKE_FRACTION = 0.25  # of the image's shorter side
_MIN_DIGIT_FRACTION = 0.04  # of the image's longer side
_INK_THRESHOLD = 0.35  # of the peak contrast
_MIN_CONTRAST = 8  # gray levels
_THUMBNAIL_SIZE = 40
_LINE_RADIUS = 4  # pixels; a ruled line is at most twice as wide
_HOUGH_COLUMN_COUNT = 64
_MIN_LINE_COVERAGE = 0.4  # of the sampled columns
_MIN_RULING_LINE_COUNT = 4  # a digit has at most three parallel strokes
_CONNECTIVITY = np.ones((3, 3), bool)


class IsolatedDigit(NamedTuple):
    ink: np.ndarray  # float [height, width]: contrast in gray levels, 0 outside `mask`
    mask: np.ndarray  # bool [height, width]: the strokes and a margin around them


def isolate_digit(rgb: np.ndarray) -> IsolatedDigit | None:
    """Locate the digit in `rgb`, float [height, width, 3].

    Return None if no stroke is distinct from the background. That includes a tightly cropped
    digit, whose strokes along the border are indistinguishable from a desk's edge.
    """
    gray = ndimage.gaussian_filter(rgb.mean(axis=2), max(rgb.shape) / 600)
    if min(gray.shape) < 2 * _LINE_RADIUS:
        return None
    kernel_size = int(_MAX_STROKE_FRACTION * min(gray.shape)) | 1
    gray, is_inverted = _make_ink_dark(gray, kernel_size)
    background = _estimate_background(gray, kernel_size)
    contrast = background - gray
    if not is_inverted:  # a shadow scales the paper and the ink by the same factor
        contrast *= np.minimum(background.max() / np.maximum(background, 1), 2)
    contrast -= np.median(contrast)
    noise_level = np.median(np.abs(contrast))
    contrast = np.maximum(contrast, 0)
    contrast, horizontal_line_count = _remove_ruled_lines(contrast)
    transposed_contrast, vertical_line_count = _remove_ruled_lines(contrast.T)
    contrast = transposed_contrast.T
    if contrast.max() < _MIN_CONTRAST + 10 * noise_level:
        return None

    strokes = _select_strokes(contrast)
    rows, columns = np.nonzero(strokes)
    digit_size = int(max(np.ptp(rows), np.ptp(columns)) + 1)
    if digit_size < _MIN_DIGIT_FRACTION * max(gray.shape):
        return None
    height, width = gray.shape
    margins = np.array([rows.min(), columns.min(), height - rows.max(), width - columns.max()])
    touched_border_count = (margins <= 0.05 * digit_size + 1).sum()
    if touched_border_count > 2:
        return None
    line_count = horizontal_line_count + vertical_line_count
    if touched_border_count and 0 < line_count < _MIN_RULING_LINE_COUNT:
        return None  # in a tight crop, a straight stroke reaches both borders like a ruled line
    mask = ndimage.maximum_filter(strokes, 2 * max(2, digit_size // 40) + 1)
    ink_level = np.percentile(gray[strokes], 20)
    paper_level = np.median(background[strokes])
    if background[mask].min() < ink_level + 0.2 * (paper_level - ink_level):
        return None  # a stroke continues into a region that was classified as background
    return IsolatedDigit(contrast * mask, mask)


def _estimate_background(gray: np.ndarray, kernel_size: int) -> np.ndarray:
    """Fill the dark regions of `gray` that are narrower than `kernel_size`.

    A desk's edge always covers a corner of the image. So a dark run along the border is extended
    outward only if it reaches a corner; any other is a stroke.
    """
    framed = np.pad(gray, 1, mode="edge")
    for border in (framed[0], framed[-1], framed[:, 0], framed[:, -1]):
        border[:] = np.minimum(
            np.maximum.accumulate(border), np.maximum.accumulate(border[::-1])[::-1]
        )
    closed = ndimage.grey_closing(np.pad(framed, kernel_size - 1, mode="edge"), kernel_size)
    return closed[kernel_size:-kernel_size, kernel_size:-kernel_size]


def _make_ink_dark(gray: np.ndarray, kernel_size: int) -> tuple[np.ndarray, bool]:
    """Return `gray`, inverted if its ink is lighter than the paper, and whether it was inverted.

    The gaps between strokes are as narrow as strokes, but equal the local median; ink does not.
    Dividing by the kernel's area weights strokes above the corners of a sheet of paper.
    """
    thumbnail = Image.fromarray(gray).reduce(max(1, min(gray.shape) // _THUMBNAIL_SIZE))
    smoothed = ndimage.median_filter(thumbnail, min(thumbnail.size) // 2 | 1, mode="nearest")
    median = np.asarray(Image.fromarray(smoothed).resize(gray.shape[::-1], Image.Resampling.BOX))

    def score_polarity(sign: int) -> float:
        score = 0.0
        for size in (kernel_size // 9 | 1, kernel_size // 3 | 1, kernel_size):
            background = np.minimum(_estimate_background(sign * gray, size), sign * median)
            score += float((np.maximum(background - sign * gray, 0) ** 2).sum()) / size**2
        return score

    is_inverted = score_polarity(-1) > score_polarity(1)
    return (255 - gray if is_inverted else gray), is_inverted


def _remove_ruled_lines(contrast: np.ndarray) -> tuple[np.ndarray, int]:
    """Return `contrast` without its near-horizontal (±45°) ruled lines, and their count.

    Strokes that cross a line are preserved where they are thicker or darker than it.
    """
    thick_strokes = ndimage.grey_opening(contrast, (2 * _LINE_RADIUS + 1, 1), mode="constant")
    thin_contrast = contrast - thick_strokes
    height, width = contrast.shape
    columns = np.arange(width)
    offsets = np.arange(-_LINE_RADIUS, _LINE_RADIUS + 1)[:, None]
    result = contrast.copy()
    lines = _find_ruled_lines(thin_contrast, max(_MIN_CONTRAST, 0.1 * contrast.max()))
    for line_rows in lines:
        rows = np.clip(line_rows + offsets, 0, height - 1)
        band = result[rows, columns]
        line_profile = ndimage.maximum_filter1d(np.median(band, axis=1), 3)[:, None]
        is_stroke = band > 1.3 * line_profile
        result[rows, columns] = np.where(is_stroke, band, thick_strokes[rows, columns])
    return result, len(lines)


def _find_ruled_lines(thin_contrast: np.ndarray, threshold: float) -> list[np.ndarray]:
    """Return each ruled line as int [width], its row in every column.

    A straight ridge is a ruled line if it reaches both borders or is one of many. A straight
    stroke of a digit is neither.
    """
    height, width = thin_contrast.shape
    sampled_columns = np.linspace(0, width - 1, _HOUGH_COLUMN_COUNT).astype(int)
    samples = ndimage.gaussian_filter1d(thin_contrast[:, sampled_columns], 1, axis=0)
    is_ridge = (samples > 0.6 * threshold) & (samples == ndimage.maximum_filter1d(samples, 5, 0))
    is_ridge[1:] &= ~is_ridge[:-1]
    rows, sample_indices = np.nonzero(is_ridge)
    columns = sampled_columns[sample_indices]

    slopes = np.linspace(-1, 1, width | 1)[:, None]
    intercepts = np.rint(rows - slopes * columns).astype(int) + width  # [slopes, points], >= 0
    bin_count = height + 2 * width
    bins = intercepts + bin_count * np.arange(len(slopes))[:, None]

    def count_votes(point_bins: np.ndarray) -> np.ndarray:
        counts = np.bincount(point_bins.ravel(), minlength=len(slopes) * bin_count)
        return counts[:-2] + counts[1:-1] + counts[2:]  # a tolerance of one pixel

    votes = count_votes(bins)
    is_unassigned = np.ones(len(rows), bool)
    lines = []
    full_width_lines = []
    while votes.max() >= _MIN_LINE_COVERAGE * _HOUGH_COLUMN_COUNT:
        slope_index, intercept = divmod(int(votes.argmax()) + 1, bin_count)
        is_inlier = is_unassigned & (np.abs(intercepts[slope_index] - intercept) <= 2)
        is_unassigned &= ~is_inlier
        votes -= count_votes(bins[:, is_inlier])
        if np.ptp(columns[is_inlier]) == 0:
            continue
        coefficients = np.polyfit(columns[is_inlier], rows[is_inlier], 1)
        lines.append(np.rint(np.polyval(coefficients, np.arange(width))).astype(int))
        if np.ptp(columns[is_inlier]) > 0.95 * width:
            full_width_lines.append(lines[-1])
    return lines if len(lines) >= _MIN_RULING_LINE_COUNT else full_width_lines


def _select_strokes(contrast: np.ndarray) -> np.ndarray:
    """Return the bool mask of the main connected component and of the strokes that belong to it."""
    labels, count = ndimage.label(contrast > _INK_THRESHOLD * contrast.max(), _CONNECTIVITY)
    masses = np.bincount(labels.ravel(), contrast.ravel(), count + 1)[1:]
    slices = ndimage.find_objects(labels)
    starts = np.array([(rows.start, columns.start) for rows, columns in slices])
    stops = np.array([(rows.stop, columns.stop) for rows, columns in slices])
    sizes = (stops - starts).max(axis=1)
    is_interior = ((starts > 0) & (stops < contrast.shape)).all(axis=1)
    # Weighting by size prefers a thin stroke to a compact blot of equal mass.
    main_index = np.argmax(masses * sizes * np.where(is_interior, 1, 0.5))

    is_selected = np.arange(count) == main_index
    is_eligible = masses > 0.01 * masses[main_index]
    while True:
        strokes = np.append(False, is_selected)[labels]
        digit_size = (stops[is_selected].max(axis=0) - starts[is_selected].min(axis=0)).max()
        distances = ndimage.distance_transform_cdt(~strokes)
        gaps = np.full(count + 1, np.inf)
        np.minimum.at(gaps, labels[labels > 0], distances[labels > 0].astype(float))
        # A separate stroke is long relative to its gap; a speck is not.
        max_gaps = np.minimum(0.5 * digit_size, np.maximum(sizes**2 * 4 / digit_size, 2))
        is_added = is_eligible & ~is_selected & (gaps[1:] <= max_gaps)
        if not is_added.any():
            return strokes
        is_selected |= is_added
