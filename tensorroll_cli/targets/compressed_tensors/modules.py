"""A module's weight as compressed-tensors stores it: codes, scales and a shape, each a tensor of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...formats.codebook.levels import e4m3
from ...formats.group import ScaleDtype, integers
from ...formats.hessian import Floats
from ...formats.kernels import Blocks
from ...models.families.base import Family
from ...runtime.errors import InputError
from ...sources.tensor import Decoded, Tensor, widened

_SUFFIXES = ("_packed", "_scale", "_shape", "_zero_point", "_g_idx")
_SCALE_DTYPES: dict[str, ScaleDtype] = {"F16": "F16", "BF16": "BF16", "": "none"}


def _bytes(tensor: Tensor, rows: range) -> Blocks:
    return replace(tensor, dtype="U8", shape=(tensor.shape[0], tensor.bytes // max(tensor.shape[0], 1))).read(rows)


@dataclass(frozen=True)
class Module:
    """A tensor of the source, and those that hold it, by their suffixes. `""` is the one with its own name."""

    name: str
    parts: dict[str, Tensor]

    @property
    def codes(self) -> Tensor:
        return self.parts.get("_packed") or self.parts[""]

    @property
    def scales(self) -> Tensor | None:
        return self.parts.get("_scale")

    @property
    def is_embedding(self) -> bool:
        return Family.bare_name(self.name) == "embed_tokens.weight"

    @property
    def quantized(self) -> bool:
        return bool(self.scales) or (self.is_embedding and self.codes.dtype == "F8_E4M3")

    @property
    def scale_dtype(self) -> ScaleDtype | None:
        return _SCALE_DTYPES.get(self.scales.dtype if self.scales else "")

    @property
    def shape(self) -> tuple[int, ...]:
        if "_packed" not in self.parts:
            return self.codes.shape
        stated = self.parts.get("_shape")
        shape = tuple(stated.raw().read(range(1))[0].view("<i8").tolist()) if stated and stated.bytes == 16 else (0, 0)
        if shape[:1] != self.codes.shape[:1] or math.prod(shape) not in (self.codes.bytes, 2 * self.codes.bytes):
            raise InputError(f"{self.codes.path}: {self.name} is not whole rows of 4- or 8-bit integers")
        return shape

    @property
    def _bits(self) -> int:
        return 8 * self.codes.bytes // max(math.prod(self.shape), 1)

    @property
    def format(self) -> str:
        if not self.scales:
            return "FP8" if self.quantized else self.codes.dtype
        family = "FP8" if self.codes.dtype == "F8_E4M3" else f"INT{self._bits}"
        groups = self.scales.shape[-1] if self.scales.shape else 1
        name = f"{family}:{'channel' if groups <= 1 else math.prod(self.shape[-1:]) // groups}"
        return {"FP8:channel": "FP8"}.get(name, name.removesuffix(":32"))

    @property
    def whole(self) -> Tensor:
        """Of our own files: its codes and scales as one run of bytes."""
        size = self.codes.bytes + (self.scales.bytes if self.scales else 0)
        return replace(self.codes, name=self.name, dtype="U8", shape=(size,), bytes=size)

    def decoded(self) -> Decoded:
        """Other tools write groups of any length, and zero points."""
        codes, scales, shape = self.codes, self.scales, self.shape
        known = len(shape) == 2 and codes.bytes and codes.dtype in ("I32", "F8_E4M3") and "_g_idx" not in self.parts
        by_rows = not scales or (scales.numeric and len(scales.shape) == 2 and scales.shape[:1] == shape[:1])
        if not (known and by_rows) or (scales and shape[1] % scales.shape[1]):
            raise InputError(f"{codes.path}: {self.name} is not packed integers or FP8, with scales by groups or rows")
        return Decoded.of(codes, shape, self._rows)

    def _rows(self, rows: range) -> Floats:
        codes = _bytes(self.codes, rows)
        levels = integers(codes, self._bits) if self.codes.dtype == "I32" else e4m3()[0][codes]
        if self.scales:
            groups = levels.reshape(len(rows), self.scales.shape[1], -1)
            if (zeros := self.parts.get("_zero_point")) and zeros.dtype == "I32":  # Packed along the rows.
                by_groups = np.ascontiguousarray(_bytes(zeros, range(zeros.shape[0])).view("<u4").T).view(np.uint8)
                groups -= integers(by_groups, self._bits).T[rows.start : rows.stop, :, None]
            groups *= widened(self.scales.read(rows))[..., None]
        return levels


def modules_of(tensors: Sequence[Tensor]) -> dict[str, Module]:
    """In the order in which their codes are given."""
    names, parts = {tensor.name for tensor in tensors}, dict[str, dict[str, Tensor]]()
    for tensor in sorted(tensors, key=lambda tensor: tensor.name.endswith(".weight_shape")):
        suffix = next((one for one in _SUFFIXES if tensor.name.endswith(f".weight{one}")), "")
        name = tensor.name.removesuffix(suffix)
        if f"{name}_scale" not in names or not names & {name, f"{name}_packed"}:
            name, suffix = tensor.name, ""
        parts.setdefault(name, {})[suffix] = tensor
    return {name: Module(name, own) for name, own in parts.items()}
