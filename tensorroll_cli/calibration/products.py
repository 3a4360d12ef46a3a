"""Sees each product with a model's matrices, and each lookup, however its code spells it. A hook sees only modules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..statistics.file import rank_for

_PRODUCTS = {torch.matmul, torch.mm, torch.bmm, torch.addmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm}


class Stack(NamedTuple):
    """A parameter, as matrices that lie one after another: one, or a layer's experts."""

    length: int
    shape: tuple[int, int]
    """Outputs and inputs."""
    transposed: bool = False

    @property
    def rank(self) -> int | None:
        return rank_for(self.shape, expert=self.length > 1)

    def matrix(self, values: Tensor, number: int) -> Tensor:
        flat = values.reshape(self.length, -1)[number]
        return flat.view(self.shape[::-1]).T if self.transposed else flat.view(self.shape)


class Product(NamedTuple):
    name: str
    stack: Stack
    number: int
    inputs: Tensor
    """For a lookup, the numbers of the rows."""
    result: Tensor
    outputs: Callable[[Tensor], Tensor]
    """Picks this matrix's [..., outputs] from the result, or from its gradient."""


class Products(TorchFunctionMode):
    def __init__(self, parameters: Mapping[int, str], seen: Callable[[Product], None]) -> None:
        """`parameters` has their names by their `id`."""
        super().__init__()
        self._parameters, self._seen = parameters, seen

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.nn.functional.linear and len(args) > 1:
            self._note(args[1], args[0], result, lambda whole: whole)
        elif function is torch.nn.functional.embedding and (name := self._parameters.get(id(args[1]))):
            result.requires_grad_(torch.is_grad_enabled())
            self._seen(Product(name, Stack(1, tuple(args[1].shape)), 0, args[0], result, lambda whole: whole))
            return result.clone()
        elif function in _PRODUCTS and len(args) > 1 and min(args[-2].dim(), args[-1].dim()) > 1:
            self._note(args[-1].mT, args[-2], result, lambda whole: whole)
            self._note(args[-2], args[-1].mT, result, lambda whole: whole.mT)
        return result

    def _note(self, weights: Tensor, inputs: Tensor, result: Tensor, outputs: Callable[[Tensor], Tensor]) -> None:
        """`weights` is [..., outputs, inputs], and may be any view of a parameter."""
        whole = weights if weights._base is None else weights._base
        name = self._parameters.get(id(whole))
        if name is None:
            return
        if weights.dim() == 3 == inputs.dim() and len(weights) == len(inputs):
            for at, matrix in enumerate(weights):
                self._note(matrix, inputs[at], result, lambda all, at=at: outputs(all)[at])  # type: ignore[misc]
        elif weights.dim() == 2 and (weights.is_contiguous() or weights.T.is_contiguous()):
            size = weights.numel()
            number, within = divmod(int(weights.storage_offset() - whole.storage_offset()), size)
            if not (within or whole.numel() % size):
                stack = Stack(whole.numel() // size, (len(weights), weights.shape[1]), not weights.is_contiguous())
                self._seen(Product(name, stack, number, inputs, result, outputs))
