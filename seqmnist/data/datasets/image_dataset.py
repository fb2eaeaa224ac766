"""Image datasets: bundled MNIST, TFDS, IDX, .npz, tables, and directories of image files."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqmnist.data.datasets.base import NumericReader
from seqmnist.data.datasets.in_memory import is_data_frame
from seqmnist.data.datasets.pixel_arrays import (
    convert_to_images,
    get_expected_shape,
    read_pixel_table,
)
from seqmnist.data.formats import directories, file_io
from seqmnist.data.formats.arrays import ARRAY_SUFFIXES, Arrays, parse_array_labels, read_idx
from seqmnist.data.formats.image_files import (
    is_image_file,
    list_image_files,
    read_class_directories,
    read_images,
)
from seqmnist.data.formats.table_formats import TABLE_SUFFIXES
from seqmnist.data.formats.tfds import open_tfds
from seqmnist.data.records import FileSpec, Records, SplitLoaders, concatenate_records
from seqmnist.data.schema import column_aliases
from seqmnist.errors import InputError

MNIST_DIRECTORY = Path(__file__).parent.parent / "mnist"
_IDX_IMAGES = re.compile(r"(.*)images.idx\d.ubyte(\.gz)?", re.IGNORECASE)
_IDX_LABELS = re.compile(r".*labels.idx\d.ubyte(\.gz)?", re.IGNORECASE)


class ImageReader(NumericReader):
    def find_splits(self, source: str) -> SplitLoaders:
        if source.startswith("tfds:"):
            loaders = open_tfds(source, "image").items()
            return {
                split: functools.partial(self._read_tfds, source, load) for split, load in loaders
            }
        path = MNIST_DIRECTORY if source == "mnist" else directories.require_existing_path(source)
        if file_io.get_suffix(path) in ARRAY_SUFFIXES:
            return self.open_array_file(path)
        if not (data_paths := _find_data_paths(path) if path.is_dir() else []):
            return {"all": functools.partial(self.load_paths, [path])}
        groups = directories.group_by_split(data_paths)
        splits: SplitLoaders = {
            split: functools.partial(self.load_paths, paths) for split, paths in groups.items()
        }
        if len(data_paths) == 1 and not directories.get_split_name(data_paths[0].name):
            splits = self.find_splits(str(data_paths[0]))  # which may hold splits of its own
        used_paths = [entry for group in groups.values() for entry in group]
        entries = [p for p in directories.list_entries(path) if not _IDX_LABELS.fullmatch(p.name)]
        warnings = directories.describe_unread_files(entries, used_paths)
        return directories.add_source_warnings(splits, [] if path == MNIST_DIRECTORY else warnings)

    def load_files(self, files: list[FileSpec]) -> Records:
        """The bundled MNIST has no path to store."""
        records = super().load_files(files)
        is_mnist = files[0].source.parent == MNIST_DIRECTORY
        return dataclasses.replace(records, source="mnist", file_specs=()) if is_mnist else records

    def read_file(self, file: FileSpec) -> Records:
        path = file.source
        suffix = file_io.get_suffix(path)
        if path.is_dir():
            return read_class_directories(path, get_expected_shape(self), self.preprocessor)
        if suffix in ARRAY_SUFFIXES:
            return self.read_array_file(file)
        if _IDX_IMAGES.fullmatch(path.name):
            return self._transpose_emnist(file, self.convert_arrays(file, _read_idx_pair(path)))
        if suffix not in TABLE_SUFFIXES and is_image_file(path):
            raise InputError(f"{path} is one image. Give a directory per class, or use predict.")
        return self._transpose_emnist(file, self._read_pixel_table(file))

    def _read_inputs(self, inputs: Sequence[Any]) -> Records:
        """Read files, directories of image files, DataFrames, or arrays of pixels."""
        if any(isinstance(item, str | os.PathLike) or is_data_frame(item) for item in inputs):
            return concatenate_records(list(map(self._read_input, inputs)))
        values = np.asarray(inputs)
        is_one_image = len(values) > 1 and values.size == math.prod(get_expected_shape(self) or ())
        return self.convert_arrays(
            FileSpec("input"), {"x": values[None] if is_one_image else values}
        )

    def convert_arrays(self, file: FileSpec, arrays: Arrays) -> Records:
        source = str(file.source)
        notes: list[str] = []
        images = convert_to_images(
            arrays["x"], file, self, notes, lambda index: f"{source}, image {index + 1}"
        )
        has_labels = self.is_labeled and "y" in arrays
        labels = parse_array_labels(arrays["y"], len(images), source) if has_labels else None
        return Records(source, images, labels, warnings=tuple(notes))

    def _read_pixel_table(self, file: FileSpec) -> Records:
        return read_pixel_table(self.read_table(file, column_aliases.ROW_ID), file, self)

    def _read_tfds(self, source: str, load_arrays: Callable[[], Arrays]) -> Records:
        file = FileSpec(source)
        return self._transpose_emnist(file, self.convert_arrays(file, load_arrays()))

    def _read_input(self, value: Any) -> Records:
        if is_data_frame(value):
            return self._read_pixel_table(FileSpec(value))
        path = Path(value)
        paths = directories.list_files([path])
        if image_paths := list(filter(is_image_file, paths)):
            images = read_images(image_paths, get_expected_shape(self), self.preprocessor)
            records = Records(str(path), images, file_names=list(map(str, image_paths)))
            return records.add_warnings(*directories.describe_unread_files(paths, image_paths))
        if path == file_io.STDIN:
            return self.load_paths([path])
        loaders = self.find_splits(str(path))
        return loaders.get("test", next(iter(loaders.values())))()

    def _transpose_emnist(self, file: FileSpec, records: Records) -> Records:
        """Transpose EMNIST's images, except for a model of format 1, which never did."""
        is_emnist = re.match(r"(?i)tfds:emnist|(.*[/\\])?emnist[^/\\]*$", str(file.source))
        is_transposed = is_emnist and records.items.shape[1:] == (28, 28, 1)
        if not file.resolve(
            "is_transposed", bool, is_transposed and not self.has_format_1_reference
        ):
            return records
        images = np.ascontiguousarray(records.items.transpose(0, 2, 1, 3))
        return dataclasses.replace(records, items=images).add_warnings(
            "EMNIST's images were transposed, so that they are upright"
        )


def _find_data_paths(directory: Path) -> list[Path]:
    """Return the data files or split directories in `directory`, with each IDX set once."""
    all_paths = directories.list_entries(directory)
    idx_paths: dict[str, Path] = {}
    for path in all_paths:
        if path.is_file() and (match := _IDX_IMAGES.fullmatch(path.name)):
            idx_paths.setdefault(match[1].lower(), path)
    if len({directories.get_split_name(prefix) for prefix in idx_paths}) < len(idx_paths):
        raise InputError(
            f"{directory} holds several IDX sets ({', '.join(idx_paths)}). "
            "Name one's image files with --data and --test-data."
        )
    if idx_paths:
        return list(idx_paths.values())
    subdirectories = [path for path in all_paths if path.is_dir()]
    splits = [path for path in subdirectories if directories.get_split_name(path.name)]
    if splits and not any(map(is_image_file, directories.list_entries(splits[0]))):
        return splits  # otherwise a class happens to be called train
    if any(map(list_image_files, subdirectories)):
        return []
    if len(all_paths) == 1 and subdirectories:
        return subdirectories  # as torchvision's MNIST/raw
    if any(path.name.startswith("data_batch_") for path in all_paths):
        raise InputError(
            f"{directory} is in CIFAR's own format, which is not read. Use tfds:cifar10."
        )
    readable = (*TABLE_SUFFIXES, *ARRAY_SUFFIXES, ".txt", ".arff")
    return [
        path
        for path in directories.select_data_paths(all_paths)
        if file_io.get_suffix(path) in readable
    ]


def _read_idx_pair(path: Path) -> Arrays:
    prefix = re.escape(_IDX_IMAGES.sub(r"\1", path.name))
    pattern = re.compile(prefix + r"labels.idx\d.ubyte(\.gz)?", re.IGNORECASE)
    labels = [
        p
        for p in directories.list_entries(path.parent)
        if p.is_file() and pattern.fullmatch(p.name)
    ]
    arrays = {"x": read_idx(path)}
    if arrays["x"].ndim < 2:
        raise InputError(f"{path} holds labels, not images.")
    return arrays | ({"y": read_idx(labels[0])} if labels else {})
