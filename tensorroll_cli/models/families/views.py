"""Cutting the matrices that were saved together."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ...sources.tensor import Decoded, Tensor, Values, as_matrix
from ..parameters import View


def band(whole: Tensor, name: str, rows: range) -> View:
    """Of a matrix that transformers loads only whole."""
    return View(whole.part(name, rows), whole.name, ((rows.start, rows.stop), (0, whole.shape[1])), module=False)


def every_other_column(whole: Tensor, name: str, parity: int) -> Tensor:
    rows, columns = as_matrix(whole.shape)
    shape = (*whole.shape[:-1], columns // 2)
    size = whole.bytes // 2
    return Decoded(
        name, whole.dtype, shape, whole.path, whole.offset, size, size // rows, partial(_every_other, whole, parity)
    )


def _every_other(whole: Tensor, parity: int, rows: range) -> Values:
    return np.ascontiguousarray(whole.read(rows)[:, parity::2])


def unstacked(stack: Tensor, prefix: str, matrices: Sequence[str], module: bool) -> Iterator[View]:
    """Each matrix of the stack is one expert's `matrices`, one above the other."""
    experts, height, columns = stack.shape
    for expert in range(experts):
        for at, matrix in enumerate(matrices):
            low = at * height // len(matrices)
            high = (at + 1) * height // len(matrices)
            part = stack.part(
                f"{prefix}.{expert}.{matrix}.weight", range(expert * height + low, expert * height + high)
            )
            yield View(part, stack.name, ((expert, expert + 1), (low, high), (0, columns)), module)
