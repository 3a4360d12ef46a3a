"""Boxes within a tensor, as documents name them."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from ..runtime.errors import InputError
from .scan import read_run
from .tensor import Tensor, Values

Slices = tuple[tuple[int, int] | None, ...]
"""For each axis from the first, [lo, hi) or None for all of it."""


def spans_of(slices: Slices | None, shape: tuple[int, ...]) -> tuple[slice, ...]:
    pairs = slices or ()
    if len(pairs) > len(shape):
        raise InputError(f"`slices` names {len(pairs)} axes, and {list(shape)} has {len(shape)}")
    for axis, pair in enumerate(pairs):
        if pair and not 0 <= pair[0] < pair[1] <= shape[axis]:
            raise InputError(f"the slice {list(pair)} of axis {axis} must have 0 <= lo < hi <= {shape[axis]}")
    pairs += (None,) * (len(shape) - len(pairs))
    return tuple(slice(*(pair or (0, length))) for pair, length in zip(pairs, shape, strict=True))


def shape_of(slices: Slices | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in spans_of(slices, shape))


def slices_of(spans: tuple[slice, ...], shape: tuple[int, ...]) -> Slices | None:
    """The spans as documents name them. None where they are the whole tensor."""
    pairs = tuple(None if s.stop - s.start == n else (s.start, s.stop) for s, n in zip(spans, shape, strict=True))
    return pairs if any(pairs) else None


def halves(slices: Slices | None, shape: tuple[int, ...], axis: int) -> tuple[Slices | None, Slices | None]:
    """The box's two halves along an axis. Where its length is odd, the first half is the longer."""
    spans = spans_of(slices, shape)
    if not 0 <= axis < len(shape) or spans[axis].stop - spans[axis].start < 2:
        raise InputError(f"{list(shape_of(slices, shape))} cannot be halved along axis {axis}")
    middle = (spans[axis].start + spans[axis].stop + 1) // 2
    first, second = slice(spans[axis].start, middle), slice(middle, spans[axis].stop)
    before, after = spans[:axis], spans[axis + 1 :]
    return slices_of((*before, first, *after), shape), slices_of((*before, second, *after), shape)


def enclosing_run(slices: Slices | None, shape: tuple[int, ...]) -> tuple[Slices | None, Slices | None]:
    """The least box around these slices whose values are neighbours in the file, and the slices within that box."""
    spans = spans_of(slices, shape)
    cut = next((axis + 1 for axis, span in enumerate(spans) if span.stop - span.start > 1), len(spans))
    outer = slices_of((*spans[:cut], *spans_of(None, shape)[cut:]), shape)
    inner = shape_of(outer, shape)
    return outer, slices_of((*spans_of(None, inner)[:cut], *spans[cut:]), inner)


def extent_in_file(slices: Slices | None, shape: tuple[int, ...]) -> range:
    """From a box's first value to its last, counted through the whole tensor."""
    first = last = 0
    for span, length in zip(spans_of(slices, shape), shape, strict=True):
        first, last = first * length + span.start, last * length + span.stop - 1
    return range(first, last + 1)


def read_window(tensor: Tensor, slices: Slices | None) -> Values:
    """The values in that box, with all of the tensor's axes."""
    outer, inner = enclosing_run(slices, tensor.shape)
    values = read_run(tensor, extent_in_file(outer, tensor.shape), None).reshape(shape_of(outer, tensor.shape))
    return values[spans_of(inner, values.shape)] if inner else values


def bands(shape: tuple[int, ...], most: int, slices: Slices | None = None) -> list[Slices | None]:
    """Halves of halves, each of at most so many values."""
    if math.prod(shape_of(slices, shape)) <= most:
        return [slices]
    parts = halves(slices, shape, band_axis(slices, shape))
    return [band for half in parts for band in bands(shape, most, half)]


def band_axis(slices: Slices | None, shape: tuple[int, ...]) -> int:
    """The first that can be halved, which keeps neighbours in the file together."""
    return next(axis for axis, length in enumerate(shape_of(slices, shape)) if length > 1)


def in_runs(order: Sequence[int], length: int) -> list[int]:
    """The permutation of `length` places that permutes each run of them so."""
    if length % len(order) or sorted(order) != list(range(len(order))):
        raise InputError(f"its order does not permute runs that fill {length} places")
    return [first + at for first in range(0, length, len(order)) for at in order]


def check_tiling(shape: tuple[int, ...], windows: Sequence[Slices | None]) -> None:
    """In time linear in the parts, however they are cut.

    Boxes tile the shape exactly if their volumes add up to its own under every stretching of the axes. One random
    stretching stands for all: a tiling always passes, and anything else less than once in 2^56 times.
    """
    boxes = [spans_of(slices, shape) for slices in windows]
    volume = sum(math.prod(span.stop - span.start for span in box) for box in boxes)
    if not boxes or volume < math.prod(shape):
        raise InputError(f"its parts do not fill its shape, {list(shape)}")
    if len(boxes) == 1:
        return
    draw = partial(random.Random().getrandbits, 64)
    axes = [defaultdict[int, int](draw) for _ in shape]

    def stretched(box: Sequence[slice]) -> int:
        return math.prod(at[span.stop] - at[span.start] for at, span in zip(axes, box, strict=True))

    if sum(map(stretched, boxes)) != stretched(spans_of(None, shape)):
        raise InputError("two of its parts overlap")
