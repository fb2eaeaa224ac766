"""TensorFlow Datasets, converted once to a file in the cache. Later runs do not import TFDS."""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from seqmnist.data.formats.arrays import Arrays, open_npz
from seqmnist.errors import InputError, SeqmnistError
from seqmnist.utils.cache import get_cache_directory


def open_tfds(source: str, kind: str) -> dict[str, Callable[[], Arrays]]:
    """Return a loader of `x` and `y` per split. `kind` is image, or text for JSON bytes."""
    name = source.removeprefix("tfds:")
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d.*]+)?", name):
        raise InputError(f"{source} is not a data set's name. Try tfds:fashion_mnist.")
    data_directory = (
        Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser().absolute()
    )
    digest = hashlib.sha256(f"{data_directory} {name} {kind}".encode()).hexdigest()[:12]
    cache_path = get_cache_directory() / "tfds" / f"{re.split('[/:]', name)[0]}-{digest}.npz"
    info_paths = (data_directory / name.split(":")[0]).glob("**/dataset_info.json")
    if not cache_path.exists() or any(
        p.stat().st_mtime > cache_path.stat().st_mtime for p in info_paths
    ):
        _convert_dataset(name, kind, data_directory, cache_path)
    return open_npz(cache_path)


def decode_texts(x: np.ndarray) -> list[str]:
    return list(json.loads(x.tobytes()))


def _convert_dataset(name: str, kind: str, data_directory: Path, target: Path) -> None:
    """Convert in a subprocess: TFDS starts TensorFlow, and its downloads cannot be canceled."""
    print(f"Preparing tfds:{name}. This happens once.", file=sys.stderr)
    module = "seqmnist.data.formats.tfds_convert"
    command = [sys.executable, "-m", module, name, kind, str(data_directory), str(target)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        cause = (result.stdout.strip() or result.stderr.strip() or "it was stopped").splitlines()[
            -1
        ]
        raise (InputError if result.returncode == 2 else SeqmnistError)(f"tfds:{name}: {cause}")
