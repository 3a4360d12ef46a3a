"""A container's tensors as torch's, packed wherever there is a kernel."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..backends.cpu import CpuBackend
from ..formats.forms import Raw
from ..formats.protocol import matrix_of
from ..sources.tensor import Values, as_matrix
from ..sources.windows import shape_of
from ..targets.artifact import Restorable
from .operators import OperatorBuilder, has_kernel
from .packed_weight import PackedWeight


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


def packed_if_possible(tensor: Restorable) -> PackedWeight | None:
    """One tensor as `state_of` gives it, or None if that would decode it."""
    return packed_weight(tensor, OperatorBuilder(CpuBackend())) if can_stay_packed(tensor) else None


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
