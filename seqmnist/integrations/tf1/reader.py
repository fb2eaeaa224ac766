"""Finding and reading the files of a TensorFlow 1 checkpoint."""

import re
from pathlib import Path

import numpy as np

from seqmnist.errors import InputError

_OPTIMIZER_SLOT_PATTERN = re.compile(
    r".*/(Adam|AdamW|Adamax|Nadam|RMSProp|Momentum|Adagrad|Adadelta|Ftrl|ExponentialMovingAverage)"
    r"(_\d+)?",
    re.IGNORECASE,
)
_FILE_SUFFIX_PATTERN = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")


def find_checkpoint_prefix(source: Path) -> Path:
    """Return the checkpoint's path prefix, given that prefix, any of its files or its directory."""
    if source.is_dir():
        return _find_latest_prefix(source)
    prefix = _strip_file_suffix(source)
    if not prefix.is_file() and not Path(f"{prefix}.index").is_file():
        raise InputError(f"{source}: there is no such checkpoint, in one file or with an .index.")
    return prefix


def _find_latest_prefix(directory: Path) -> Path:
    """Return the prefix with the highest step number."""
    metadata_files = [*directory.glob("*.index"), *directory.glob("*.meta")]
    prefixes = set(map(_strip_file_suffix, metadata_files))
    if not prefixes:  # a V1 checkpoint is a single file
        prefixes = {path for path in directory.iterdir() if re.search(r"(\.ckpt|-\d+)$", path.name)}
    if not prefixes:
        raise InputError(f"{directory} contains no TensorFlow checkpoint.")
    if len({re.sub(r"-\d+$", "", prefix.name) for prefix in prefixes}) > 1:
        names = ", ".join(sorted(prefix.name for prefix in prefixes))
        raise InputError(f"{directory} contains several checkpoints ({names}). Name one.")
    return max(prefixes, key=lambda prefix: (len(prefix.name), prefix.name))


def _strip_file_suffix(path: Path) -> Path:
    return Path(_FILE_SUFFIX_PATTERN.sub("", str(path)))


def read_tensors(prefix: Path) -> dict[str, np.ndarray]:
    """Return the variables by name, without optimizer slots and scalars. No graph is loaded."""
    from seqmnist.integrations.tensorflow.tf_import import tf

    try:
        reader = tf.compat.v1.train.NewCheckpointReader(str(prefix.absolute()))
        names = [
            name
            for name, shape in reader.get_variable_to_shape_map().items()
            if shape and not _OPTIMIZER_SLOT_PATTERN.fullmatch(name)
        ]
        return {name: reader.get_tensor(name) for name in sorted(names)}
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        cause = getattr(error, "message", str(error)).splitlines()[0]
        raise InputError(f"{prefix} is damaged or is not a checkpoint ({cause}).") from error
