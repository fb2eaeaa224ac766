"""Random distortions of training images and sequences."""

import functools

import numpy as np

_GRID_SIZE = 5  # control points per side of the elastic displacement field


def distort_images(images: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Apply a random affine and elastic distortion to each of `images` [B, height, width, C].

    Returns float32 images of the same shape. `strength` multiplies every distortion's range.
    """
    image_count, height, width, _ = images.shape

    def sample_uniform(bound: float, shape: tuple[int, ...] = (1, 1)) -> np.ndarray:
        unit_samples = rng.random((image_count, *shape), np.float32) * 2 - 1
        return unit_samples * np.float32(bound * strength)

    # The order of these draws determines the results of seeded runs.
    rotation = sample_uniform(0.17)  # radians
    control_points = sample_uniform(0.04, (2, _GRID_SIZE, _GRID_SIZE))
    y_scale = 1 + sample_uniform(0.1)
    y_shift = sample_uniform(0.06)
    x_scale = 1 + sample_uniform(0.12)
    shear = sample_uniform(0.1)
    x_shift = sample_uniform(0.06)

    displacement = _get_grid_weights(height) @ control_points @ _get_grid_weights(width).T
    y = _make_centered_coordinates(height)[:, None]
    x = _make_centered_coordinates(width)[None, :]
    source_y = y_scale * y + rotation * x + (y_shift + displacement[:, 0]) * height
    source_x = x_scale * x + (shear - rotation) * y + (x_shift + displacement[:, 1]) * width
    return _sample_bilinear(images, source_y + (height - 1) / 2, source_x + (width - 1) / 2)


def warp_time(
    frames: np.ndarray, lengths: np.ndarray, strength: float, rng: np.random.Generator
) -> np.ndarray:
    """Randomly shift and scale each of `frames` [B, T, I] in time, by up to 5% times `strength`.

    Frames are interpolated linearly. Times outside a sequence's length are clamped to its ends.
    """
    shift, scale = (rng.random((2, len(frames), 1), np.float32) * 2 - 1) * np.float32(strength)
    last_time = (lengths[:, None] - 1).astype(np.float32)
    times = (np.arange(frames.shape[1], dtype=np.float32) - last_time / 2) * (1 + 0.05 * scale)
    times = np.clip(times + last_time / 2 + 0.05 * shift * last_time, 0, last_time)
    floor_times = np.floor(times)
    sequence_indices = np.arange(len(frames))[:, None]
    floor_frames = frames[sequence_indices, floor_times.astype(np.int64)]
    ceil_frames = frames[sequence_indices, np.ceil(times).astype(np.int64)]
    return floor_frames + (ceil_frames - floor_frames) * (times - floor_times)[..., None]


def _sample_bilinear(images: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Sample `images` at pixel coordinates `y` and `x` [B, height, width], clamped to the edges."""
    image_count, height, width, channel_count = images.shape
    y = np.clip(y, 0, height - 1)
    x = np.clip(x, 0, width - 1)
    top = np.floor(y)
    left = np.floor(x)
    y_fraction = (y - top)[..., None]
    x_fraction = (x - left)[..., None]

    # The extra row and column keep the neighbors of edge pixels in bounds; their weight is 0.
    row_stride = width + 1
    padded = np.zeros((image_count, height + 1, row_stride, channel_count), np.float32)
    padded[:, :-1, :-1] = images
    pixels = padded.reshape(-1, channel_count)
    image_offsets = np.arange(image_count)[:, None, None] * ((height + 1) * row_stride)
    indices = image_offsets + (top * row_stride + left).astype(np.int64)
    top_left = np.take(pixels, indices, axis=0)
    top_right = np.take(pixels, indices + 1, axis=0)
    bottom_left = np.take(pixels, indices + row_stride, axis=0)
    bottom_right = np.take(pixels, indices + (row_stride + 1), axis=0)
    top_values = top_left + (top_right - top_left) * x_fraction
    bottom_values = bottom_left + (bottom_right - bottom_left) * x_fraction
    return top_values + (bottom_values - top_values) * y_fraction


def _make_centered_coordinates(size: int) -> np.ndarray:
    return np.arange(size, dtype=np.float32) - (size - 1) / 2


@functools.cache
def _get_grid_weights(size: int) -> np.ndarray:
    """Return the Gaussian interpolation weights [size, _GRID_SIZE] of the control points."""
    distances = np.linspace(0, _GRID_SIZE - 1, size)[:, None] - np.arange(_GRID_SIZE)
    weights = np.exp(-2 * distances**2)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
