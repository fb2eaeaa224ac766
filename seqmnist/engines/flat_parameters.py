"""All weights of a model in one array, so that an optimizer updates them in one pass."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from seqmnist.model.architecture import Architecture

_ALIGNMENT_FLOATS = 16  # one cache line


class FlatParameters:
    """One array with an entry for every parameter of a model, and a view for each weight.

    The embeddings come first, and together form `embedding_table`.
    """

    def __init__(self, architecture: Architecture, allocate_zeros: Callable[[int], Any]) -> None:
        """`allocate_zeros(size)` returns a float32 vector: a NumPy array or a PyTorch tensor."""
        shapes = architecture.get_weight_shapes()
        self.offsets: dict[str, int] = {}
        size = 0
        for name, shape in shapes.items():
            if not name.startswith("embedding/"):
                size += -size % _ALIGNMENT_FLOATS
            self.offsets[name] = size
            size += math.prod(shape)
        self.array = allocate_zeros(size)
        self.views = {
            name: self._create_view(self.offsets[name], shape) for name, shape in shapes.items()
        }
        table_shapes = list(architecture.embedding_shapes.values()) or [(0, 0)]
        self._vocabulary_sizes = np.array([rows for rows, _ in table_shapes], np.int64)
        row_count = int(self._vocabulary_sizes.sum())
        self.embedding_table = self._create_view(0, (row_count, table_shapes[0][1]))

    def get_table_rows(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the rows of `embedding_table`, [N * channels], for `token_ids` [N, channels]."""
        sizes = self._vocabulary_sizes
        if token_ids.min() < 0 or (token_ids >= sizes).any():
            raise ValueError(
                f"token ids range from {token_ids.min(axis=0)} to {token_ids.max(axis=0)}; the "
                f"vocabulary sizes are {sizes}"
            )
        return (token_ids + (sizes.cumsum() - sizes)).ravel()

    def _create_view(self, offset: int, shape: tuple[int, ...]) -> Any:
        return self.array[offset : offset + math.prod(shape)].reshape(shape)


def get_moment_views(moments: dict[str, FlatParameters], weight_names: list[str]) -> dict[str, Any]:
    """Return each moment of each of `weight_names`, by its stored key `moment/weight`."""
    return {
        f"{moment_name}/{name}": moment.views[name]
        for moment_name, moment in moments.items()
        for name in weight_names
    }
