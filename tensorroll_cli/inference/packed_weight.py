"""A torch tensor that holds operators in place of values.

Products and lookups use the operators. Any other use decodes the weight for good, so every model is right.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from .._native import Operator
from ..backends.cpu import CpuBackend
from ..runtime.errors import InputError
from .operators import OperatorBuilder
from .products import looked_up, multiplied, values_of

View = Callable[[Tensor], Tensor]

_KIND = torch.empty(0, dtype=torch.float32, device="cpu")
"""It has the dtype and the device of every packed weight."""


@dataclass(eq=False)
class _Contents:
    """What a weight shares with its views, so that a change made through one shows in all."""

    matrices: Sequence[Operator]
    shape: Sequence[int]
    values: Tensor | None = None

    def unpacked(self) -> Tensor:
        if self.values is None:
            with torch.inference_mode(False):
                self.values = torch.stack([values_of(matrix) for matrix in self.matrices]).reshape(*self.shape)
        return self.values


class PackedWeight(Tensor):
    """A matrix, or a stack of them, in F32 on the processor."""

    matrices: Sequence[Operator]
    stacked: bool
    _contents: _Contents
    _view: View
    """From the values of its contents to its own."""

    def __new__(
        cls,
        matrices: Sequence[Operator],
        stacked: bool,
        contents: _Contents | None = None,
        view: View = Tensor.detach,
        strides: Sequence[int] | None = None,
    ) -> "PackedWeight":
        shape = [matrices[0].rows, matrices[0].columns]
        if stacked:
            shape.insert(0, len(matrices))
        weight: PackedWeight = Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=_KIND.dtype, device=_KIND.device
        )
        weight.matrices = matrices
        weight.stacked = stacked
        weight._contents = contents or _Contents(matrices, shape)
        weight._view = view
        return weight

    @property
    def packed(self) -> bool:
        return self._contents.values is None

    def unpacked(self) -> Tensor:
        return self._view(self._contents.unpacked())

    def viewed(self, matrices: Sequence[Operator], stacked: bool, view: View, strides: Sequence[int]) -> "PackedWeight":
        earlier = self._view
        return PackedWeight(matrices, stacked, self._contents, lambda values: view(earlier(values)), strides)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight(shape={list(self.shape)}, packed={self.packed})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            shortcut = _SHORTCUTS.get(function)
            result = shortcut(*args, **kwargs) if shortcut else None
            if result is not None:
                return result
            if function in _NEED_MEMORY:
                return _with_values(function, args, kwargs)
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            weight = args[0]
            return PackedWeight(weight.matrices, weight.stacked, weight._contents, weight._view, weight.stride())
        return _with_values(function, args, kwargs or {})


def _with_values(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(PackedWeight, PackedWeight.unpacked, (args, kwargs))
    return function(*args, **kwargs)


def _is_packed(weight: Any) -> TypeGuard[PackedWeight]:
    """One that is being trained needs its values."""
    return isinstance(weight, PackedWeight) and weight.packed and not (weight.requires_grad and torch.is_grad_enabled())


def _is_matrix(weight: Any) -> bool:
    return _is_packed(weight) and not weight.stacked


def _suits(inputs: Any, length: int) -> bool:
    plain = isinstance(inputs, Tensor) and not isinstance(inputs, PackedWeight)
    return bool(plain and inputs.is_cpu and inputs.is_floating_point() and inputs.shape[-1:] == (length,))


# Each shortcut has the arguments of the function that it stands for, and gives None where it does not apply.


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    if not (_is_matrix(weight) and _suits(input, weight.matrices[0].columns)):
        return None
    outputs = multiplied(input, weight.matrices[0])
    return outputs if bias is None else outputs + bias


def _matmul(input: Tensor, other: Any, **options: Any) -> Tensor | None:
    if options or not (_is_matrix(other) and _suits(input, other.matrices[0].rows)):
        return None
    return multiplied(input, other.matrices[0].transposed())


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, **options: Any) -> Tensor | None:
    outputs = _matmul(mat1, mat2, **options)
    return None if outputs is None else outputs + input


def _embedding(input: Tensor, weight: Any, max_norm: float | None = None, **for_gradients: Any) -> Tensor | None:
    if max_norm is not None or not _is_matrix(weight) or input.is_floating_point():
        return None
    return looked_up(input, weight.matrices[0])


def _item(weight: Any, index: Any) -> Tensor | None:
    if not _is_packed(weight):
        return None
    if index is Ellipsis:
        return weight
    numbers = isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32)
    if not weight.stacked:
        return looked_up(index.where(index >= 0, index + len(weight)), weight.matrices[0]) if numbers else None
    if type(index) is not int and not (numbers and index.ndim == 0):
        return None
    number = int(index)
    return weight.viewed([weight.matrices[number]], False, lambda values: values[number], weight.stride()[1:])


def _transpose(weight: Any, dim0: int = 0, dim1: int = 1) -> Tensor | None:
    if not _is_packed(weight) or {dim if dim < 0 else dim - weight.ndim for dim in (dim0, dim1)} != {-2, -1}:
        return None
    matrices = [matrix.transposed() for matrix in weight.matrices]
    *leading, row_stride, column_stride = weight.stride()
    return weight.viewed(matrices, weight.stacked, lambda values: values.mT, (*leading, column_stride, row_stride))


def _contiguous(weight: Any, **options: Any) -> Tensor | None:
    if options or not _is_packed(weight):
        return None
    return weight if weight.is_contiguous() else PackedWeight(weight.matrices, weight.stacked)


def _can_join(tensors: Sequence[Tensor]) -> bool:
    """A plain one among them, such as an expert in another format, must not make all the others decode."""
    like_ours = all((tensor.dtype, tensor.device) == (_KIND.dtype, _KIND.device) for tensor in tensors)
    trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return like_ours and not trained and all(map(Tensor.numel, tensors)) and any(map(_is_packed, tensors))


def _matrices_of(tensor: Tensor) -> Sequence[Operator]:
    if _is_packed(tensor):
        return tensor.matrices
    builder = OperatorBuilder(CpuBackend())
    return [builder.of_values(values) for values in tensor.reshape(-1, *tensor.shape[-2:]).detach().numpy()]


def _stack(tensors: Sequence[Tensor], dim: int = 0, **options: Any) -> Tensor | None:
    if options or dim != 0 or not _can_join(tensors):
        return None
    if tensors[0].ndim != 2 or len({tensor.shape for tensor in tensors}) > 1:
        return None
    return PackedWeight([_matrices_of(tensor)[0] for tensor in tensors], True)


def _cat(tensors: Sequence[Tensor], dim: int = 0, **options: Any) -> Tensor | None:
    """Of rows, as transformers joins gates to their up projections."""
    if options or dim not in (-2, tensors[0].ndim - 2) or not _can_join(tensors):
        return None
    if len({(tensor.ndim, tensor.shape[:-2], tensor.shape[-1:]) for tensor in tensors}) > 1:
        return None
    groups = zip(*map(_matrices_of, tensors), strict=True)
    return PackedWeight([Operator.one_above_another(list(group)) for group in groups], tensors[0].ndim == 3)


def _unchanged_by(conversion: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    """In inference mode, even a conversion with nothing to do would reach `__torch_dispatch__`."""

    def shortcut(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        arguments = [_KIND if isinstance(argument, PackedWeight) else argument for argument in args]
        if not isinstance(tensor, PackedWeight):
            return conversion(tensor, *arguments, **kwargs)
        return tensor if conversion(_KIND, *arguments, **kwargs) is _KIND else None

    return shortcut


def _refuse_new_data(weight: Any, values: Tensor) -> None:
    raise InputError(
        "the `data` of a packed weight cannot be replaced; use `copy_`, or give the module a new parameter"
    )


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.addmm: _addmm,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    Tensor.__getitem__: _item,
    Tensor.transpose: _transpose,
    torch.transpose: _transpose,
    Tensor.t: _transpose,
    Tensor.T.__get__: _transpose,  # type: ignore[attr-defined]
    Tensor.contiguous: _contiguous,
    torch.stack: _stack,
    torch.cat: _cat,
    **{method: _unchanged_by(method) for method in (Tensor.to, Tensor.float, Tensor.cpu, Tensor.type_as)},
    Tensor.data.__set__: _refuse_new_data,  # type: ignore[attr-defined]
    # So that `Module.to` makes new parameters, and does not set `data`.
    torch._has_compatible_shallow_copy_type: lambda weight, other: False,
}
_NEED_MEMORY = {
    Tensor.numpy,
    Tensor.tolist,
    Tensor.__array__,
    Tensor.__deepcopy__,
    Tensor.__reduce_ex__,
    Tensor.data_ptr,
    Tensor.untyped_storage,
}
"""These read a tensor's memory without going through `__torch_dispatch__`."""
