"""The guarded import of TensorFlow. Other modules import `tf` from here."""

import contextlib
import sys
from collections.abc import Iterator

from seqmnist.integrations.tensorflow.import_guard import quiet_import, report_import_failure


@contextlib.contextmanager
def _block_keras_import() -> Iterator[None]:
    """Skip the optional import of Keras that ends TensorFlow's import. Some engines need none."""
    module_name = "keras.src.optimizers"
    sys.modules.setdefault(module_name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[module_name] is None:
            del sys.modules[module_name]


with report_import_failure("TensorFlow"), quiet_import(), _block_keras_import():
    import tensorflow as tf

    # The first device query writes to the log, so it belongs inside `quiet_import`.
    HAS_GPU = bool(tf.config.list_physical_devices("GPU"))
