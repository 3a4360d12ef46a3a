"""A container's tensors as torch's, packed wherever there is a kernel."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from .._native import Operator
from ..backends.cpu import CpuBackend
from ..formats.arrays import Floats
from ..formats.forms import Raw
from ..formats.protocol import matrix_of
from ..sources.tensor import Values, as_matrix
from ..sources.windows import shape_of
from ..targets.artifact import Restorable
from .operators import OperatorBuilder, has_kernel
from .packed_weight import PackedWeight

_FEW_VALUES = 1 << 20


def can_stay_packed(tensor: Restorable) -> bool:
    """A matrix, or a stack of them."""
    shaped = len(tensor.shape) in (2, 3) and matrix_of(tensor.shape) == as_matrix(tensor.shape)
    return shaped and any(part.form and has_kernel(part.form) for part in tensor.parts)


def packed_weight(tensor: Restorable, builder: OperatorBuilder) -> PackedWeight:
    boxes = []
    for part in tensor.parts:
        data = part.data.raw().read(range(1)).reshape(-1)
        form = part.form or Raw(dtype=tensor.dtype)
        boxes.append((part.slices, (form, shape_of(part.slices, tensor.shape), data)))
    cut = builder.of_boxes(tensor.shape, boxes)
    height, width = tensor.shape[-2:]
    starts = range(0, as_matrix(tensor.shape)[0], height)
    matrices = [cut(slice(start, start + height), slice(0, width)) for start in starts]
    return PackedWeight(matrices, stacked=len(tensor.shape) == 3)


class _MostlyDecodedError(Exception):
    """Ends the building of an operator early."""


class _SparingBuilder(OperatorBuilder):
    def __init__(self, most_values: int) -> None:
        super().__init__(CpuBackend())
        self._values_left = most_values

    def of_values(self, values: Floats) -> Operator:
        self._values_left -= values.size
        if self._values_left < 0:
            raise _MostlyDecodedError
        return OperatorBuilder(CpuBackend()).of_values(values)


def packed_if_possible(tensor: Restorable) -> PackedWeight | None:
    """One tensor as `state_of` gives it, or None if that would decode more than half of a large one.

    Building an operator from values takes twice their memory, so this never needs much more than decoding does.
    """
    if not can_stay_packed(tensor):
        return None
    try:
        return packed_weight(tensor, _SparingBuilder(max(math.prod(tensor.shape) // 2, _FEW_VALUES)))
    except _MostlyDecodedError:
        return None


def state_of(tensors: list[Restorable], restored: Mapping[str, Values]) -> dict[str, Tensor]:
    """Tensors that the container stores once share their operators, but a change to one leaves the others alone."""
    builder = OperatorBuilder(CpuBackend())
    by_content = dict[object, PackedWeight]()
    state = dict[str, Tensor]()
    for tensor in tensors:
        if not can_stay_packed(tensor):
            state[tensor.name] = torch.from_numpy(np.require(restored[tensor.name], requirements="W"))
            continue
        content = tensor.shape, tensor.parts
        if content not in by_content:
            by_content[content] = packed_weight(tensor, builder)
        state[tensor.name] = PackedWeight(by_content[content].matrices, by_content[content].stacked)
    return state
