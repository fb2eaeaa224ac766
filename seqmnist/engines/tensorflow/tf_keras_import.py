"""The guarded import of TensorFlow 1's cell classes from the package tf-keras.

They are the classes behind `tf.compat.v1.nn.rnn_cell`. That name works only if TF_USE_LEGACY_KERAS
is set before TensorFlow is imported, which would also change `tf.keras` for the user's code.
"""

import importlib.metadata
import warnings

from seqmnist.errors import InputError
from seqmnist.integrations.tensorflow.import_guard import report_import_failure
from seqmnist.integrations.tensorflow.tf_import import tf

__all__ = ["legacy_cell_wrappers", "legacy_cells"]


def _check_tf_keras_version() -> None:
    """Raise InputError unless tf-keras has TensorFlow's minor version."""
    try:
        installed_version = importlib.metadata.version("tf-keras")
    except importlib.metadata.PackageNotFoundError:
        installed_version = "none"
    required_version = ".".join(tf.__version__.split(".")[:2])
    if not installed_version.startswith(f"{required_version}."):
        raise InputError(
            f"--engine cells needs tf-keras {required_version} for TensorFlow {tf.__version__}, "
            f'found {installed_version}. Run: pip install "tf-keras=={required_version}.*"'
        )


_check_tf_keras_version()

with report_import_failure("tf-keras"):
    from tf_keras.src.layers.rnn import legacy_cell_wrappers, legacy_cells

warnings.filterwarnings("ignore", r"`tf\.nn\.rnn_cell\.LSTMCell` is deprecated")
warnings.filterwarnings("ignore", r"`layer\.updates` will be removed")
