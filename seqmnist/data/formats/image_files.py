"""Reading image files in any format that Pillow decodes, alone or in a directory per class."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from seqmnist.data.datasets.pixel_arrays import Shape, check_image_size, describe_shape
from seqmnist.data.formats.directories import describe_unread_files, list_entries, list_files
from seqmnist.data.formats.file_io import check_size, format_name_list, wrap_errors
from seqmnist.data.preprocessing.digits import normalize_digit
from seqmnist.data.preprocessing.preprocessor import Preprocessor
from seqmnist.data.records import Records
from seqmnist.errors import InputError

MAX_PIXELS = 120_000_000  # in an image file
_COMMON_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
)  # these need no search of all Pillow's formats, which is slow
_UNDECODED_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # Pillow only recognizes these
_DRAFT_SIZE = 512  # the minimum decoded size of an image that will be downscaled


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in _COMMON_SUFFIXES or path.suffix.lower() in _get_formats()


@functools.cache
def _get_formats() -> dict[str, str]:
    """Return {suffix: format name} for the formats that Pillow decodes."""
    formats = Image.registered_extensions().items()
    return {
        suffix: name
        for suffix, name in formats
        if name in Image.OPEN and name not in _UNDECODED_FORMATS
    }


def list_image_files(directory: Path) -> list[Path]:
    """Return the image files at any depth, sorted by name."""
    return list(filter(is_image_file, list_files([directory])))


def read_class_directories(
    directory: Path, expected_shape: Shape | None, preprocessor: Preprocessor | None
) -> Records:
    if unlabeled_paths := [path for path in list_entries(directory) if is_image_file(path)]:
        raise InputError(
            f"{unlabeled_paths[0]} has no class. Put each image in a directory named for one."
        )
    classes = [path for path in list_entries(directory) if path.is_dir()]
    files = [(file, path.name) for path in classes for file in list_image_files(path)]
    found_paths = list_files([directory])
    paths = [file for file, _ in files]
    if not files:
        actual = (
            f", only {format_name_list(path.name for path in found_paths)}" if found_paths else ""
        )
        raise InputError(f"{directory} holds no tables, arrays or images that can be read{actual}.")
    table_paths = [
        path for path in list_entries(directory) if path.suffix.lower() in (".csv", ".tsv", ".xlsx")
    ]
    if table_paths and len(classes) == 1 and not preprocessor:
        raise InputError(
            f"{directory}: images whose labels are in a table, such as {table_paths[0].name}, "
            "are not read. Put each image in a directory named for its class."
        )
    images = read_images(paths, expected_shape, preprocessor)
    notes = tuple(describe_unread_files(found_paths, paths))
    return Records(str(directory), images, [name for _, name in files], warnings=notes)


def read_images(
    paths: list[Path], expected_shape: Shape | None, preprocessor: Preprocessor | None
) -> np.ndarray:
    """Return uint8 [B, height, width, channels], resized to `expected_shape` if it is given."""
    get_white_level = functools.cache(lambda: _compute_white_level(paths))
    if preprocessor and preprocessor.has_centered_digits:
        digits = [
            normalize_digit(
                _read_rgba(path, True, get_white_level), path, preprocessor.removes_clutter
            )
            for path in paths
        ]
        return np.stack(digits)[..., None]
    images: list[np.ndarray] = []
    for path in paths:
        image = _convert_to_array(
            _read_rgba(path, bool(expected_shape), get_white_level), expected_shape
        )
        check_image_size(image.shape, path)
        check_size(path.parent, len(paths) * image.size)
        if images and image.shape != images[0].shape:
            raise InputError(
                f"{path} is {describe_shape(image.shape[:2])}, but {paths[0]} is "
                f"{describe_shape(images[0].shape[:2])}. To resize all, give --image-shape."
            )
        images.append(image)
    stack = np.stack(images)
    is_grayscale = not expected_shape and (stack == stack[..., :1]).all()
    return np.ascontiguousarray(stack[..., :1]) if is_grayscale else stack


def _is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether the pixels have more than 8 bits, which `convert` would clip."""
    return image.mode.startswith(("I", "F"))


def _compute_white_level(paths: list[Path]) -> float:
    """Return the scale shared by all high-bit-depth images: 1, 256 or a higher power of two."""
    images = filter(_is_high_bit_depth, (_decode_image(path, False) for path in paths))
    maximum = max(float(np.nan_to_num(np.asarray(image), posinf=0).max()) for image in images)
    return 1 if maximum <= 1.1 else max(256, 2 ** int(maximum).bit_length())


def _read_rgba(path: Path, allows_draft: bool, get_white_level: Callable[[], float]) -> Image.Image:
    image = _decode_image(path, allows_draft)
    if _is_high_bit_depth(image):
        values = np.nan_to_num(np.asarray(image, float))
        scaled = (
            np.rint(values * 255) if get_white_level() == 1 else values * 256 // get_white_level()
        )
        image = Image.fromarray(np.clip(scaled, 0, 255).astype(np.uint8))
    return image.convert("RGBA")


def _decode_image(path: Path, allows_draft: bool) -> Image.Image:
    """Decode `path`, applying its EXIF orientation."""
    with wrap_errors(path, "an image"), warnings.catch_warnings(action="ignore"):
        with contextlib.suppress(Image.DecompressionBombError), Image.open(path) as file:
            if file.width * file.height <= MAX_PIXELS:
                if allows_draft:
                    file.draft("RGB", (_DRAFT_SIZE, _DRAFT_SIZE))
                image = ImageOps.exif_transpose(file)
                return image if _is_high_bit_depth(image) else image.convert("RGBA")
        raise InputError(f"{path} has more than {MAX_PIXELS:,} pixels, the limit.")


def _convert_to_array(image: Image.Image, expected_shape: Shape | None) -> np.ndarray:
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if not expected_shape:
        return np.asarray(image)
    height, width, channels = expected_shape
    if channels not in (1, 3):
        raise InputError(f"images have 1 or 3 channels, not {channels}.")
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.LANCZOS)).reshape(
        expected_shape
    )
