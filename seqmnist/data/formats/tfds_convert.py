"""The process that prepares a TensorFlow data set and writes its arrays.

Arguments: name, kind, data_directory, target. On failure, the last line of stdout is the cause.
"""

import functools
import io
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from seqmnist.data.formats.directories import get_split_name
from seqmnist.data.formats.file_io import MAX_BYTES
from seqmnist.errors import SeqmnistError
from seqmnist.utils.atomic_write import replace_file

_TIMEOUT = 10  # seconds without a response from a server


def _exit_with_error(code: int, cause: str) -> NoReturn:
    print(" ".join(cause.split()), flush=True)
    os._exit(code)  # without waiting for other downloads


def _select_feature_keys(tfds: Any, info: Any, kind: str) -> tuple[str, str]:
    """Return the keys of the features that hold the input and the label."""
    input_type = tfds.features.Image if kind == "image" else tfds.features.Text
    supervised_keys = [key for key in info.supervised_keys or () if isinstance(key, str)]
    keys = []
    for cls in (input_type, tfds.features.ClassLabel):
        matches = [key for key, feature in info.features.items() if isinstance(feature, cls)]
        matches = [key for key in matches if key in supervised_keys] or matches
        if len(matches) != 1:
            _exit_with_error(
                2, f"it does not have one {kind} and one class label. Is --task right?"
            )
        keys.append(matches[0])
    if kind == "image" and None in info.features[keys[0]].shape:
        _exit_with_error(
            2, "its images differ in size. Save them in a directory per class; see --image-shape."
        )
    return keys[0], keys[1]


def _download_dataset(tfds: Any, builder: Any, data_directory: Path) -> None:
    import requests
    from tensorflow_datasets.core.download import downloader

    request = functools.partialmethod(requests.Session.request, timeout=_TIMEOUT)
    requests.Session.request = request  # type: ignore[assignment]  # TFDS would wait for ever
    downloader.MAX_RETRIES = 0
    manual_directory = data_directory / "downloads" / "manual"
    try:
        options = tfds.download.DownloadConfig(manual_dir=manual_directory, try_download_gcs=False)
        builder.download_and_prepare(download_config=options)
    except Exception as error:
        _exit_with_error(
            1,
            f"it could not be downloaded ({type(error).__name__}: {str(error)[:200]}). Put its "
            f"original files in {manual_directory} and try again, or give your own files with "
            "--data PATH.",
        )


def main(name: str, kind: str, data_directory: str, target: str) -> None:
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(name, data_dir=data_directory)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:  # or no such part of a set
        guess = str(error).partition("Did you mean:")[2].strip().split("\n")[0]
        hint = f" Did you mean {guess}" if guess else ""
        _exit_with_error(2, f"TensorFlow Datasets has no such set.{hint}")
    x_key, y_key = _select_feature_keys(tfds, builder.info, kind)
    if not builder.is_prepared():
        _download_dataset(tfds, builder, Path(data_directory))
    if builder.info.dataset_size > MAX_BYTES:
        _exit_with_error(2, f"it holds more than {MAX_BYTES >> 30} GiB, the limit.")
    names = np.array(builder.info.features[y_key].names)
    arrays: dict[str, Any] = {}
    for split in builder.info.splits:
        if not (split_name := get_split_name(split)) or f"x_{split_name}" in arrays:
            continue
        data = tfds.as_numpy(builder.as_dataset(split=split, batch_size=-1))
        x, y = data[x_key], data[y_key]
        if (y < 0).any():
            continue  # its labels are withheld
        if kind == "text":
            texts = json.dumps([text.decode(errors="replace") for text in x], ensure_ascii=False)
            x = np.frombuffer(texts.encode(), np.uint8)[None]
        arrays |= {f"x_{split_name}": x, f"y_{split_name}": names[y]}
    content = io.BytesIO()
    np.savez(content, **arrays)
    try:
        replace_file(Path(target), content.getvalue(), shared=True)
    except SeqmnistError as error:
        _exit_with_error(1, f"{error} Set SEQMNIST_CACHE to another directory.")


if __name__ == "__main__":
    main(*sys.argv[1:])
