"""Boxes within a tensor, as documents name them."""

import math

from ..errors import InputError
from .safetensors_file import Tensor, Values

Slices = tuple[tuple[int, int] | None, ...]
"""For each axis from the first, [lo, hi) or None for all of it."""


def spans_of(slices: Slices | None, shape: tuple[int, ...]) -> tuple[slice, ...]:
    if len(pairs := slices or ()) > len(shape):
        raise InputError(f"`slices` names {len(pairs)} axes, and {list(shape)} has {len(shape)}")
    for axis, pair in enumerate(pairs):
        if pair and not 0 <= pair[0] < pair[1] <= shape[axis]:
            raise InputError(f"the slice {list(pair)} of axis {axis} must have 0 <= lo < hi <= {shape[axis]}")
    pairs += (None,) * (len(shape) - len(pairs))
    return tuple(slice(*(pair or (0, length))) for pair, length in zip(pairs, shape, strict=True))


def shape_of(slices: Slices | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in spans_of(slices, shape))


def slices_of(spans: tuple[slice, ...], shape: tuple[int, ...]) -> Slices | None:
    """None for the whole."""
    pairs = tuple(None if s.stop - s.start == n else (s.start, s.stop) for s, n in zip(spans, shape, strict=True))
    return pairs if any(pairs) else None


def halves(slices: Slices | None, shape: tuple[int, ...], axis: int) -> tuple[Slices | None, Slices | None]:
    """The first has the odd one."""
    spans = spans_of(slices, shape)
    if not 0 <= axis < len(shape) or spans[axis].stop - spans[axis].start < 2:
        raise InputError(f"{list(shape_of(slices, shape))} cannot be halved along axis {axis}")
    middle = (spans[axis].start + spans[axis].stop + 1) // 2
    first, second = slice(spans[axis].start, middle), slice(middle, spans[axis].stop)
    before, after = spans[:axis], spans[axis + 1 :]
    return slices_of((*before, first, *after), shape), slices_of((*before, second, *after), shape)


def read_window(tensor: Tensor, slices: Slices | None) -> Values:
    """With all of its axes."""
    spans = spans_of(slices, tensor.shape)
    if len(spans) < 2:
        return tensor.read(range(1))[0, spans[0] if spans else slice(1)].reshape(shape_of(slices, tensor.shape))
    each = math.prod(tensor.shape[1:-1])
    return tensor.read(range(spans[0].start * each, spans[0].stop * each)).reshape(-1, *tensor.shape[1:])[:, *spans[1:]]
