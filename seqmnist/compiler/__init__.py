"""The target-independent compiler: from a cell's equations to forward and backward scan graphs.

It has no notion of bytes, threads or devices; those belong to `seqmnist.backends`.
"""

# Imported for their side effects: they register the operations, pickling and `Value.reshape`.
from seqmnist.compiler import primitives, serialization, tensor  # noqa: F401
