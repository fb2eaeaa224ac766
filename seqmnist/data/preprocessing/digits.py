"""Normalizes a drawn or photographed digit to MNIST's conventions.

An MNIST digit is light on black, scaled to fit 20x20 pixels, and centered by mass in 28x28.
"""

import numpy as np
from PIL import Image

from seqmnist.errors import InputError

IMAGE_SIZE = 28
DIGIT_SIZE = 20
_WORKING_SIZE = 400  # larger images are downsampled to about this many pixels on the longer side
_MIN_CROP_CONTRAST = 50  # gray levels; below it, a tight crop cannot be told from noise
_BORDER_MARGIN = 8  # pixels
_STROKE_WIDTH_FRACTION = 0.11  # MNIST's typical stroke width, relative to the digit's size


def are_centered_digits(images: np.ndarray) -> bool:
    """Return whether `images`, uint8 [N, height, width, channels], follow MNIST's conventions."""
    if images.shape[1:] != (IMAGE_SIZE, IMAGE_SIZE, 1):
        return False
    return bool(_is_normalized(images[:500, :, :, 0]).mean() > 0.9)


def normalize_digit(image: Image.Image, source: object, remove_clutter: bool = False) -> np.ndarray:
    """Convert the RGBA `image` to uint8 [28, 28]. `source` names it in error messages.

    An image that is already normalized is unchanged. `remove_clutter` is the model's
    `Encoding.removes_clutter`; without it, the paper is assumed to be plain.
    """
    if image.size == (IMAGE_SIZE, IMAGE_SIZE) and np.asarray(image)[..., 3].min() == 255:
        gray = np.asarray(image.convert("L"))
        for candidate in (gray, 255 - gray):
            if _is_normalized(candidate[None])[0]:
                return candidate
    downsampled = image.reduce(max(1, round(max(image.size) / _WORKING_SIZE)))
    ink = _compute_ink(np.asarray(downsampled, np.float32), remove_clutter)
    return _scale_and_center(_thicken_strokes(_extract_digit(ink, source)))


def _compute_centers_of_mass(images: np.ndarray) -> np.ndarray:
    """Return the row and column, [N, 2], of each center of mass of `images`, [N, 28, 28]."""
    profiles = np.stack([images.sum(axis=2, dtype=float), images.sum(axis=1, dtype=float)], axis=1)
    return profiles @ np.arange(IMAGE_SIZE) / np.maximum(profiles.sum(axis=2), 1)


def _is_normalized(images: np.ndarray) -> np.ndarray:
    """Return bool [N]: whether each of `images` has MNIST's digit size, position and intensity."""
    is_ink = images > 40
    sizes = np.maximum(is_ink.any(axis=1).sum(axis=1), is_ink.any(axis=2).sum(axis=1))
    is_centered = (np.abs(_compute_centers_of_mass(images) - IMAGE_SIZE / 2) < 1).all(axis=1)
    is_bright = images.max(axis=(1, 2)) > 200
    return is_centered & is_bright & (sizes >= DIGIT_SIZE - 5) & (sizes <= DIGIT_SIZE)


def _compute_ink(rgba: np.ndarray, remove_clutter: bool) -> np.ndarray:
    """Return each pixel's distance from the paper's color, in gray levels.

    Strokes that touch the border get a blank margin, so that `_extract_digit` selects them.
    """
    from seqmnist.data.preprocessing.clutter import isolate_digit  # imports SciPy, which is slow

    rgb = rgba[..., :3]
    alpha = rgba[..., 3] / 255
    if (alpha < 0.5).any():
        opaque_colors = rgb[alpha >= alpha.max() / 2]
        if (alpha < 0.5).mean() > 0.5 and opaque_colors.std(axis=0).max() < 40:
            return alpha * 255  # one ink color on a transparent background
        rgb = rgb * alpha[..., None] + np.median(opaque_colors, axis=0) * (1 - alpha[..., None])

    ink = np.abs(rgb - _fit_paper_color(rgb)).mean(axis=2)
    if not remove_clutter:
        return ink
    if digit := isolate_digit(rgb):
        has_clutter = (ink[~digit.mask] > 0.25 * digit.ink.max()).any()
        touches_border = digit.mask.sum() > digit.mask[1:-1, 1:-1].sum()
        return np.pad(digit.ink if has_clutter else ink, _BORDER_MARGIN if touches_border else 0)
    # In a tight crop, thick strokes distort the fitted surface, but the corners show the paper.
    corners = ([0, 0, -1, -1], [0, -1, 0, -1])
    corner_distances = np.abs(rgb - np.median(rgb[corners], axis=0)).mean(axis=2)
    is_ink = corner_distances > 0.3 * corner_distances.max()
    spans_image = min(is_ink.any(axis=0).mean(), is_ink.any(axis=1).mean()) > 0.8
    if spans_image and ink.max() > _MIN_CROP_CONTRAST and is_ink[corners].sum() <= 1:
        return np.pad(corner_distances * is_ink, max(ink.shape) // 4)
    return ink


def _fit_paper_color(rgb: np.ndarray) -> np.ndarray:
    """Fit a quadratic surface to `rgb`, excluding outliers, to model unevenly lit paper."""
    axes = (np.linspace(-1, 1, size, dtype=np.float32) for size in rgb.shape[:2])
    y, x = np.meshgrid(*axes, indexing="ij")
    features = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)
    stride = max(1, min(rgb.shape[:2]) // 40)
    sample_features = features[::stride, ::stride].reshape(-1, 6)
    sample_colors = rgb[::stride, ::stride].reshape(-1, 3)
    residuals = np.abs(sample_colors - np.median(sample_colors, axis=0)).max(axis=1)
    for _ in range(5):
        is_inlier = residuals <= max(2 * np.median(residuals), 2)
        coefficients = np.linalg.lstsq(sample_features[is_inlier], sample_colors[is_inlier])[0]
        residuals = np.abs(sample_colors - sample_features @ coefficients).max(axis=1)
    return features @ coefficients


def _extract_digit(ink: np.ndarray, source: object) -> np.ndarray:
    """Return the main connected component of `ink` and its neighbors, cropped, in [0, 1]."""
    from scipy import ndimage

    smoothed = ndimage.gaussian_filter(ink, max(ink.shape) / 500)
    noise_level = float(np.median(smoothed))
    if smoothed.max() < 2 * noise_level + 4:
        raise InputError(f"{source} looks blank: there is no digit in it.")
    threshold = noise_level + 0.3 * (smoothed.max() - noise_level)
    labels, component_count = ndimage.label(smoothed > threshold, np.ones((3, 3)))
    masses = np.bincount(labels.ravel(), smoothed.ravel(), component_count + 1)[1:]
    slices = ndimage.find_objects(labels)
    starts = np.array([(rows.start, columns.start) for rows, columns in slices])
    stops = np.array([(rows.stop, columns.stop) for rows, columns in slices])

    # A component that touches the border is selected only if no interior one is comparable.
    is_interior = ((starts > 0) & (stops < ink.shape)).all(axis=1)
    main_index = int(np.argmax(masses * np.where(is_interior, 1, 0.15)))
    digit_size = (stops[main_index] - starts[main_index]).max()
    gaps = np.maximum(starts - stops[main_index], starts[main_index] - stops).max(axis=1)
    is_selected = (masses > 0.03 * masses[main_index]) & (gaps < 0.5 * digit_size)
    is_selected &= is_interior | ~is_interior[main_index]
    strokes = np.append(False, is_selected)[labels]

    ink = (ink - noise_level) / (np.percentile(ink[strokes], 80) - noise_level)
    mask = ndimage.binary_dilation(strokes, iterations=max(1, digit_size // 30))
    return _crop_to_ink(np.clip(ink, 0, 1) * mask)


def _thicken_strokes(ink: np.ndarray) -> np.ndarray:
    """Dilate thin strokes to MNIST's stroke width, so that downsampling preserves them."""
    from scipy import ndimage

    perimeter = np.hypot(*np.gradient(np.pad(ink, 1))).sum()
    stroke_width = 2 * ink.sum() / perimeter
    missing_width = _STROKE_WIDTH_FRACTION * max(ink.shape) - stroke_width
    if missing_width <= stroke_width / 2 or missing_width < 2:
        return ink
    radius = round(missing_width / 2)
    distances = ndimage.distance_transform_edt(np.pad(ink, radius + 1) < 0.4)
    return _crop_to_ink(np.clip(radius + 1 - distances, 0, 1).astype(np.float32))


def _crop_to_ink(ink: np.ndarray) -> np.ndarray:
    rows, columns = np.nonzero(ink > 0.2)
    return ink[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def _scale_and_center(ink: np.ndarray) -> np.ndarray:
    """Scale `ink` to fit 20x20 pixels and center it by mass in uint8 [28, 28]."""
    height, width = (max(1, round(size * DIGIT_SIZE / max(ink.shape))) for size in ink.shape)
    image = Image.fromarray(ink.astype(np.float32))
    resized = np.clip(np.asarray(image.resize((width, height), Image.Resampling.LANCZOS)), 0, 1)
    digit = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    digit[:height, :width] = np.rint(resized * 255 / max(resized.max(), 1e-6))
    shift = np.rint(IMAGE_SIZE / 2 - _compute_centers_of_mass(digit[None])[0]).astype(int)
    max_shift = (IMAGE_SIZE - height, IMAGE_SIZE - width)
    return np.roll(digit, np.clip(shift, 0, max_shift), axis=(0, 1))
