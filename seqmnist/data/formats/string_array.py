"""A sequence of strings stored in an Arrow array."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from seqmnist.data.formats.arrow import ArrowArray, pa, pc

_BATCH_SIZE = 2048  # strings that exist as Python objects at one time


class StringArray(Sequence[str]):
    """It takes 4 bytes per string in addition to the characters, where a list takes about 60.

    Indexing with a slice or with an array of indices returns a `StringArray`.
    """

    def __init__(self, array: ArrowArray) -> None:
        self.array = array

    @staticmethod
    def from_iterable(strings: Iterable[str]) -> StringArray:
        batches = itertools.batched(strings, _BATCH_SIZE, strict=False)
        chunks = [pa.array(batch, pa.string()) for batch in batches]
        return StringArray(pa.chunked_array(chunks, pa.string()).combine_chunks())

    @property
    def text(self) -> str:
        """The strings joined by newlines."""
        return "\n".join(self)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, np.ndarray):
            select = self.array.filter if index.dtype == bool else self.array.take
            return StringArray(select(index))
        if isinstance(index, slice):
            return StringArray(self.array[index])
        return self.array[index].as_py()

    def __iter__(self) -> Iterator[str]:
        starts = range(0, len(self), _BATCH_SIZE)
        batches = (self.array.slice(start, _BATCH_SIZE).to_pylist() for start in starts)
        return itertools.chain.from_iterable(batches)

    def __contains__(self, value: object) -> bool:
        return self.count(value) > 0

    def count(self, value: Any) -> int:
        return int(pc.sum(pc.equal(self.array, value), min_count=0).as_py())

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        index = int(pc.index(self.array[start:stop], value).as_py())
        if index < 0:
            raise ValueError(f"{value!r} is not in the array")
        return start + index

    def factorize(self) -> tuple[np.ndarray, list[str]]:
        """Return each string's int32 code, and the unique strings in order of appearance."""
        codes = factorize(self.array)
        first_indices = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
        return codes, self.array.take(first_indices).to_pylist()


def factorize(values: ArrowArray | np.ndarray) -> np.ndarray:
    """Return int32 codes for `values`, in order of first appearance."""
    array = pa.array(values) if isinstance(values, np.ndarray) else values
    if pc.all(pc.less_equal(array[:-1], array[1:])).as_py():  # as dates are: no hashing is needed
        return np.append(False, pc.less(array[:-1], array[1:])).cumsum(dtype=np.int32)
    return np.asarray(array.dictionary_encode().indices)
