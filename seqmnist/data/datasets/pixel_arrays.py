"""Converting arrays of pixels to images: inferring their shape and their value range."""

import math
from collections.abc import Callable

import numpy as np

from seqmnist.data.formats.table import Table
from seqmnist.data.records import FileSpec, Records
from seqmnist.data.schema.context import ReadContext
from seqmnist.data.schema.labels import read_labels
from seqmnist.data.schema.pixels import infer_pixel_roles
from seqmnist.data.schema.table_schema import FEATURE, LABEL, TableSchema
from seqmnist.errors import InputError

MAX_VALUES = 512 * 512 * 3  # in an image that a model reads
Shape = tuple[int, ...]


def get_expected_shape(context: ReadContext) -> Shape | None:
    """Return the (height, width, channels) of the model or of --image-shape, if there is one."""
    if context.preprocessor:
        return tuple(context.preprocessor.image_shape)
    text = context.config.image_shape
    return (*map(int, text.split("x")), 1)[:3] if text else None


def _find_shape(size: int, expected_shape: Shape | None) -> Shape | None:
    if expected_shape:
        return expected_shape if math.prod(expected_shape) == size else None
    if size < 4:
        return None
    squares = [(math.isqrt(size // c), math.isqrt(size // c), c) for c in (1, 3)]
    return next((shape for shape in squares if math.prod(shape) == size), None)


def check_image_size(shape: Shape, source: object) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise InputError(
            f"{source}: images of {describe_shape(shape)} exceed the limit of 512x512x3 values. "
            "For image files, --image-shape resizes them."
        )


def describe_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def convert_to_images(
    values: np.ndarray,
    file: FileSpec,
    context: ReadContext,
    notes: list[str],
    get_location: Callable[[int], str],
) -> np.ndarray:
    """Return uint8 [N, height, width, channels] from flat or shaped pixels. Append to `notes`.

    `get_location` gives an image's location in messages, from its index.
    """
    expected_shape = get_expected_shape(context)
    *shape, is_planar = file.resolve("pixel_layout", _infer_layout, values, context)
    is_valid = len(shape) == 3 and math.prod(shape) == values[0].size
    if not is_valid or tuple(shape) != (expected_shape or tuple(shape)):
        remedy = (
            f"Expected {describe_shape(expected_shape)}" if expected_shape else "Give --image-shape"
        )
        raise InputError(
            f"{get_location(0)}: the image has shape {describe_shape(values.shape[1:])}. {remedy}."
        )
    check_image_size(tuple(shape), file.source)
    if is_planar and values.ndim == 2:
        notes.append("each row was read as a red, a green and a blue plane")
    if is_planar:
        values = values.reshape(-1, shape[2], *shape[:2]).transpose(0, 2, 3, 1)
    flat = values.reshape(len(values), -1)
    low, high = file.resolve("pixel_range", _infer_range, flat)
    return _scale_to_uint8(flat, low, high, notes, get_location).reshape(-1, *shape)


def _infer_layout(values: np.ndarray, context: ReadContext) -> list[int]:
    """Return the height, width and channels, and 1 if each channel is a plane of its own, else 0.

    A model of format 1 was trained on pixels in the file's order.
    """
    shape = values.shape[1:]
    square = _find_shape(values[0].size, get_expected_shape(context))
    is_rearranged = not context.has_format_1_reference
    if square and len(shape) == 1:
        return [*square, int(is_rearranged and square[2] == 3 and _is_planar(values, square))]
    if square and is_rearranged and shape[1:] == square[2:] and shape[0] >= 64:
        return [*square, 0]  # a list of pixels, each with its channels
    if len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4:
        return [*shape[1:], shape[0], 1]
    return [*shape, 1, 0] if len(shape) == 2 else [*shape, 0]


def _is_planar(flat: np.ndarray, shape: Shape) -> bool:
    """Return whether `flat` is planar RGB, as in CIFAR: that reading has less total variation."""

    def compute_variation(images: np.ndarray) -> float:
        return sum(float(np.abs(np.diff(images, axis=axis)).sum()) for axis in (1, 2))

    sample = flat[:: 1 + len(flat) // 100].astype(np.float32)
    planes = sample.reshape(-1, 3, *shape[:2]).transpose(0, 2, 3, 1)
    return compute_variation(planes) < 0.8 * compute_variation(sample.reshape(-1, *shape))


def _infer_range(flat: np.ndarray) -> list[int]:
    """Return the values of black and white: [0, 255], [0, 1] or [-1, 1]."""
    maximum = float(flat.max())
    is_large = maximum > 8 or (maximum >= 2 and not (flat % 1).any())
    if is_large and (flat.dtype == np.uint8 or maximum > 32 or (np.abs(flat) > 1).mean() > 0.01):
        return [0, 255]
    return [-1, 1] if flat.min() < -0.5 else [0, 1]


def _scale_to_uint8(
    flat: np.ndarray, low: int, high: int, notes: list[str], get_location: Callable[[int], str]
) -> np.ndarray:
    """Scale `flat` from `low`..`high` to uint8. Clip a small overshoot from resizing."""
    if flat.dtype == np.uint8 and high == 255:
        return flat
    minimum = float(flat.min())
    maximum = float(flat.max())
    tolerance = 0.1 * (high - low) if flat.dtype.kind == "f" else 0
    if not low - tolerance <= minimum <= maximum <= high + tolerance:
        is_in_range = (flat.min(axis=1) >= low - tolerance) & (flat.max(axis=1) <= high + tolerance)
        row = int(np.argmin(is_in_range))
        raise InputError(
            f"{get_location(row)}: values run from {flat[row].min():g} to "
            f"{flat[row].max():g}. Pixels must all lie in 0-255, in 0-1, or from -1 to 1."
        )
    if (low, high) != (0, 255):
        flat = (flat - np.float32(low)) * np.float32(255 / (high - low))
    if minimum < low or maximum > high:
        flat = np.clip(flat, 0, 255)
        notes.append(f"pixels from {minimum:g} to {maximum:g} were clipped to {low} to {high}")
    return np.add(flat, 0.5, out=np.empty(flat.shape, np.uint8), casting="unsafe")


def read_pixel_table(table: Table, file: FileSpec, context: ReadContext) -> Records:
    """Read an image from each row of `table`, with any label and id."""
    expected_shape = get_expected_shape(context)

    def is_image_size(count: int) -> bool:
        return _find_shape(count, expected_shape) is not None

    schema = TableSchema(table, file, context, lambda new: infer_pixel_roles(new, is_image_size))
    columns = schema.get_columns(FEATURE)
    if not is_image_size(len(columns)):
        expected = f"{math.prod(expected_shape)} pixels" if expected_shape else "a square image"
        raise table.make_error(
            0,
            f"{table.width} fields do not make {expected}, with or without a label. See "
            "--ignore-column and --image-shape; for other kinds of data, see --task.",
        )
    are_bytes = all(table.data.column(column).type == "uint8" for column in columns)
    values = np.ascontiguousarray(
        table.parse_numbers(columns, np.uint8 if are_bytes else np.float32)
    )
    images = convert_to_images(values, file, context, table.notes, table.get_location)
    has_labels = context.is_labeled and schema.get_columns(LABEL)
    return schema.to_records(images, read_labels(schema) if has_labels else None)
