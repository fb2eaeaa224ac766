"""Process-wide TensorFlow settings for the engines. `seqmnist.layers` must not apply them."""

import contextlib

from seqmnist.integrations.tensorflow.tf_import import tf
from seqmnist.utils.allocator import configure_malloc


def configure_tensorflow(thread_count: int) -> None:
    """Set the thread count, GPU memory growth, full float32 precision and malloc's thresholds.

    TensorFlow accepts the first two only before its first operation. Later calls leave them as is.
    """
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(thread_count)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    with contextlib.suppress(RuntimeError, ValueError):  # ValueError: the GPU has logical devices
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    configure_malloc()
