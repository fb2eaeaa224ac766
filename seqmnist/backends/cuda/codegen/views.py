"""Strided views of a value's row. A kernel holds the elements of one view in one Triton tensor."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from seqmnist.compiler.ir import PRIMITIVES, Value

_MAX_SEGMENTS = 16
_PROPAGATION_SWEEPS = 12


class Axis(NamedTuple):
    size: int
    stride: int
    is_split: bool = False  # whether each program of a sequence has only its part of the axis


class View(NamedTuple):
    """The columns `offset + sum(index * stride)`. Strides decrease, and sizes exceed 1."""

    offset: int
    axes: tuple[Axis, ...]

    @property
    def stop(self) -> int:
        return self.offset + 1 + _get_extent(self.axes)

    def shift(self, column_count: int) -> View:
        return View(self.offset + column_count, self.axes)

    def split_first_axis(self) -> View:
        first = tuple(axis._replace(is_split=True) for axis in self.axes[:1])
        return View(self.offset, first + self.axes[1:])

    def remove_split(self) -> View:
        return View(self.offset, tuple(axis._replace(is_split=False) for axis in self.axes))


SCALAR = View(0, ())


def _get_extent(axes: Iterable[Axis]) -> int:
    return sum((axis.size - 1) * axis.stride for axis in axes)


def _make_axes(width: int, strides: Iterable[int]) -> tuple[Axis, ...]:
    """Factor `width` at `strides`. A stride that conflicts with an earlier one is ignored."""
    bounds = {1, width}
    for stride in strides:
        if stride < width and all(stride % bound == 0 or bound % stride == 0 for bound in bounds):
            bounds.add(stride)
    pairs = itertools.pairwise(sorted(bounds, reverse=True))
    return tuple(Axis(span // stride, stride) for span, stride in pairs)


def map_through_expand(view: View, length: int, inner: int) -> tuple[View, list[bool]] | None:
    """Return the view of an `expand`'s operand, and whether it keeps each axis of `view`.

    Return None if an axis of `view` crosses a boundary of [outer, length, inner].
    """
    group = length * inner
    outer_axes = [axis for axis in view.axes if axis.stride >= group]
    repeated_axes = [axis for axis in view.axes if inner <= axis.stride < group]
    inner_axes = [axis for axis in view.axes if axis.stride < inner]
    if (
        any(axis.stride % group for axis in outer_axes)
        or any(axis.stride % inner for axis in repeated_axes)
        or view.offset % group + _get_extent(repeated_axes) >= group
        or view.offset % inner + _get_extent(inner_axes) >= inner
    ):
        return None
    axes = (*(axis._replace(stride=axis.stride // length) for axis in outer_axes), *inner_axes)
    offset = view.offset // group * inner + view.offset % inner
    return View(offset, axes), [axis not in repeated_axes for axis in view.axes]


class _Hint(NamedTuple):
    """Some operation treats the columns from `start` to `stop` as groups of `stride`."""

    start: int
    stop: int
    stride: int


class Layouts:
    """Chooses the views of each value, so that connected values agree and need no data movement.

    The choice affects only speed: a kernel converts between any two views through memory.
    """

    def __init__(self, computed: list[Value], next_values: Mapping[Value, Value]) -> None:
        self._hints: dict[Value, set[_Hint]] = defaultdict(set)
        links = [(state, value, 0) for state, value in next_values.items()]
        links += [link for value in computed for link in _list_links(value)]
        grouped = [value for value in computed if value.operation in ("expand", "reduce")]
        for _ in range(_PROPAGATION_SWEEPS):
            for value in grouped:
                self._propagate_groups(value)
            for part, whole, offset in links:
                self._propagate_columns(part, whole, offset)
            links.reverse()

    def list_views(self, value: Value) -> list[View]:
        """Return views that cover each column of `value` once."""
        hints = self._hints[value]
        if value.operation in ("expand", "reduce"):
            _, length, inner = value.attributes
            required = [inner, inner * length] if value.operation == "expand" else [inner]
            return [View(0, _make_axes(value.width, required + self._list_strides(value)))]
        cuts = {0, value.width, *(bound for hint in hints for bound in hint[:2])}
        if len(cuts) > _MAX_SEGMENTS + 1:
            cuts = {0, value.width}
        return [
            View(start, _make_axes(stop - start, self._list_strides(value, start, stop)))
            for start, stop in itertools.pairwise(sorted(cuts))
        ]

    def map_through_reduce(self, value: Value, view: View) -> tuple[View, range]:
        """Return the view of the operand for the whole `view` of `value`, and the summed axes."""
        _, length, inner = value.attributes
        strides = [s // inner for s in self._list_strides(value.arguments[0]) if s % inner == 0]
        outer_axes = [a._replace(stride=a.stride * length) for a in view.axes if a.stride >= inner]
        summed_axes = [Axis(a.size, a.stride * inner) for a in _make_axes(length, strides)]
        axes = (*outer_axes, *summed_axes, *view.axes[len(outer_axes) :])
        return View(0, axes), range(len(outer_axes), len(outer_axes) + len(summed_axes))

    def _list_strides(self, value: Value, start: int = 0, stop: int | None = None) -> list[int]:
        return sorted(
            hint.stride
            for hint in self._hints[value]
            if hint.start <= start
            and hint.stop >= (stop or value.width)
            and (start - hint.start) % hint.stride == 0
        )

    def _propagate_columns(self, part: Value, whole: Value, offset: int) -> None:
        """`part` corresponds to the columns of `whole` from `offset` on."""
        for start, stop, stride in [_Hint(0, part.width, 1), *self._hints[part]]:
            self._hints[whole].add(_Hint(start + offset, stop + offset, stride))
        for start, stop, stride in list(self._hints[whole]):
            clipped = _Hint(max(start - offset, 0), min(stop - offset, part.width), stride)
            if clipped.start < clipped.stop and (clipped.start + offset - start) % stride == 0:
                self._hints[part].add(clipped)

    def _propagate_groups(self, value: Value) -> None:
        _, length, inner = value.attributes
        small, large = sorted([value, value.arguments[0]], key=lambda entry: entry.width)
        for stride in [inner, *self._list_strides(small)]:
            scaled = [stride] * (stride <= inner) + [stride * length] * (stride >= inner)
            self._hints[large].update(_Hint(0, large.width, entry) for entry in scaled)
        for stride in self._list_strides(large):
            if stride <= inner or stride % (length * inner) == 0:
                scaled_stride = stride if stride <= inner else stride // length
                self._hints[small].add(_Hint(0, small.width, scaled_stride))


def _list_links(value: Value) -> list[tuple[Value, Value, int]]:
    """Return (part, whole, offset) for each operand that shares columns with `value`."""
    if value.operation == "slice":
        return [(value, value.arguments[0], value.attributes.start)]
    if value.operation == "concat":
        offsets = itertools.accumulate((part.width for part in value.arguments), initial=0)
        return [(part, value, next(offsets)) for part in value.arguments]
    if PRIMITIVES[value.operation].is_elementwise:
        operands = [operand for operand in value.arguments if not operand.is_batch_invariant]
        return [(operand, value, 0) for operand in operands if operand.width == value.width]
    return []
