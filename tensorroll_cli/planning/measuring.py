"""The loss of each format on a sample of a tensor's rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.safetensors_file import Values, widened
from ..formats import Format
from ..targets.model import Slot

Measure = Callable[[Values, Format], NDArray[np.float32]]
"""The squared error of each row, once encoded in a format."""

_LEAST_WEIGHTS, _MOST_WEIGHTS, _SHARE = 1 << 14, 1 << 20, 64


def sample_rows(shape: tuple[int, ...]) -> list[int]:
    """Spread by the golden ratio, which falls in step with no period in the rows, such as that of the heads."""
    rows, columns = shape
    weights = min(max(rows * columns // _SHARE, _LEAST_WEIGHTS), _MOST_WEIGHTS)
    count = -(-weights // (16 * columns)) * 16
    if 2 * count >= rows:
        return list(range(rows))
    return sorted((i * 0x9E3779B9 & 0xFFFFFFFF) * rows >> 32 for i in range(1, count + 1))


def read_rows(slot: Slot, rows: Sequence[int]) -> Values:
    if slot.transposed:
        return slot.source.read(range(slot.source.shape[0])).take(rows, axis=1).T
    return slot.source.read(*(range(row, row + 1) for row in rows))


def relative_errors(slot: Slot, formats: Sequence[Format], measure: Measure) -> dict[Format, float]:
    """Squared error over the sample's own energy."""
    sample = read_rows(slot, sample_rows(slot.shape))
    energy = float(np.square(widened(sample), dtype=np.float64).sum()) or 1.0
    # A row's error can overflow single precision where its values do not.
    return {format: min(math.fsum(measure(sample, format).tolist()) / energy, 1.0) for format in formats}
