"""Operators applied to torch's tensors, on as many threads as torch has."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._native import Operator

_IDENTITY_ROWS = 1024
"""Multiplied at once, so that decoding takes little more memory than its result."""


def multiplied(inputs: Tensor, matrix: Operator) -> Tensor:
    """The inputs times the transpose of the matrix."""
    if inputs.requires_grad:
        return _Product.apply(inputs, matrix)  # type: ignore[no-any-return, no-untyped-call]
    if inputs.dtype != torch.float32:
        return multiplied(inputs.float(), matrix).to(inputs.dtype)
    vectors = inputs.numpy()
    outputs = np.empty((*vectors.shape[:-1], matrix.rows), np.float32)
    flat = np.ascontiguousarray(vectors).reshape(-1, matrix.columns)
    matrix.multiply(flat, outputs.reshape(-1, matrix.rows), torch.get_num_threads())
    return torch.from_numpy(outputs)


class _Product(torch.autograd.Function):
    """Gradients pass to the inputs."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, matrix: Operator) -> Tensor:
        context.matrix = matrix
        return multiplied(inputs.detach(), matrix)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return multiplied(gradient, context.matrix.transposed()), None


def looked_up(rows: Tensor, matrix: Operator) -> Tensor:
    distinct, places = np.unique(rows.numpy().reshape(-1), return_inverse=True)
    values = np.empty((len(distinct), matrix.columns), np.float32)
    matrix.look_up(distinct.astype(np.int64), values, torch.get_num_threads())
    return torch.from_numpy(values[places].reshape(*rows.shape, matrix.columns))


def values_of(matrix: Operator) -> Tensor:
    """By a product with the identity, on the shorter side."""
    if matrix.rows > matrix.columns:
        return values_of(matrix.transposed()).T.contiguous()
    values = np.empty((matrix.rows, matrix.columns), np.float32)
    for first in range(0, matrix.rows, _IDENTITY_ROWS):
        window = values[first : first + _IDENTITY_ROWS]
        identity = np.eye(len(window), matrix.rows, first, np.float32)
        matrix.transposed().multiply(identity, window, torch.get_num_threads(), exact=True)
    return torch.from_numpy(values)
