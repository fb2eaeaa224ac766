"""The guarded import of Keras. Other modules import `keras` from here."""

# Keras would otherwise import TensorFlow without the guard.
import seqmnist.integrations.tensorflow.tf_import  # noqa: F401
from seqmnist.errors import InputError
from seqmnist.integrations.tensorflow.import_guard import report_import_failure

with report_import_failure("Keras"):
    import keras


def check_keras_backend() -> None:
    """Raise InputError if Keras was imported with another backend, which cannot be undone."""
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise InputError(
            f"Keras cells and --engine keras need the Keras backend 'tensorflow', got {backend!r}. "
            "Set KERAS_BACKEND=tensorflow, and restart Python."
        )
