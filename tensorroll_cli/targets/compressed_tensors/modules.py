"""A module's weight as compressed-tensors stores it, and the tensors that it takes."""

import math
import struct
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...formats import fp4
from ...formats.arrays import Floats
from ...formats.codebook.levels import e4m3
from ...formats.group import GroupFormat, group_format, integers, unsigned
from ...formats.protocol import PlanarFormat, ScaleDtype
from ...models.families import is_embedding_module
from ...runtime.errors import InputError
from ...sources.safetensors.mxfp4 import FP4_LEVELS
from ...sources.tensor import Decoded, Tensor, widened
from ..artifact import Encoding
from ..folder.modules import Module, bytes_of, scales_of
from ..folder.weights_file import Run
from ..layout import Stored
from ..safetensors_header import Entry, native_entry

_CONSTANTS = ("_shape", "_global_scale")
_SUFFIXES = ("_packed", "_scale", "_zero_point", "_g_idx", *_CONSTANTS)
_SCALE_DTYPES: dict[str, ScaleDtype] = {"F16": "F16", "BF16": "BF16", "F8_E4M3": "F8_E4M3", "U8": "U8", "": "none"}


def run_of(tensor: Stored) -> Run:
    name, format = tensor.name, tensor.format
    entry = native_entry(tensor)
    if entry and not tensor.also:
        return Run([entry])
    held = isinstance(format, fp4.PlanarFp4) or (isinstance(format, GroupFormat) and format.family != "AFFINE")
    if not (held and len(tensor.shape) == 2 and name.endswith(".weight") and not tensor.also):
        raise InputError(
            f"{name}: compressed-tensors holds whole tensors: floats, or a module's matrix `.weight` that was "
            "quantized to one of its formats with a `scale_dtype`"
        )
    assert isinstance(format, PlanarFormat)
    if format.bare:
        return Run([Entry(name, "F8_E4M3", tensor.shape, tensor.bytes)])
    rows, columns = tensor.shape
    code_bytes, scale_bytes = (columns // format.block_size * width for width in format.plane_widths)
    groups = scale_bytes if isinstance(format, fp4.PlanarFp4) else scale_bytes // 2
    scales = Entry(f"{name}_scale", format.scale_dtype, (rows, groups), rows * scale_bytes)
    if isinstance(format, fp4.PlanarFp4):
        divisor = Entry(f"{name}_global_scale", "F32", (1,), 4), struct.pack("<f", format.divisor)
        packed = Entry(f"{name}_packed", "U8", (rows, code_bytes), rows * code_bytes)
        return Run([packed, scales], [divisor] if format.name == "NVFP4" else [])
    if format.name == "FP8":
        return Run([Entry(name, "F8_E4M3", tensor.shape, rows * code_bytes), scales])
    shape = Entry(f"{name}_shape", "I64", (2,), 16), struct.pack("<2q", rows, columns)
    return Run([Entry(f"{name}_packed", "I32", (rows, code_bytes // 4), rows * code_bytes), scales], [shape])


class CompressedModule(Module):
    """Its parts are keyed by what follows `.weight` in their names, which may be nothing."""

    @property
    def planes(self) -> list[Tensor]:
        return [self.parts.get("_packed") or self.parts[""], *filter(None, [self.scales])]

    @property
    def scales(self) -> Tensor | None:
        return self.parts.get("_scale")

    @property
    def quantized(self) -> bool:
        return bool(self.scales) or (self.codes.dtype == "F8_E4M3" and is_embedding_module(self.name))

    @property
    def _is_fp4(self) -> bool:
        return "_packed" in self.parts and self.codes.dtype == "U8" and len(self.codes.shape) == 2

    @property
    def shape(self) -> tuple[int, ...]:
        if self._is_fp4:
            return self.codes.shape[0], 2 * self.codes.shape[1]
        if "_packed" not in self.parts:
            return self.codes.shape
        stated = self.parts.get("_shape")
        shape = tuple(stated.raw().read(range(1))[0].view("<i8").tolist()) if stated and stated.bytes == 16 else (0, 0)
        if self.codes.shape not in [(shape[0], -(-shape[1] * bits // 32)) for bits in range(2, 9)] or min(shape) < 1:
            raise InputError(f"{self.codes.path}: {self.name} is not whole rows of 2- to 8-bit integers")
        return shape

    @property
    def _bits(self) -> int:
        return min(8 * self.codes.bytes // max(math.prod(self.shape), 1), 8)

    @property
    def format(self) -> str:
        if not self.scales:
            return "FP8" if self.quantized else self.codes.dtype
        if self._is_fp4:
            return "MXFP4" if self.scales.dtype == "U8" else "NVFP4"
        family = "FP8" if self.codes.dtype == "F8_E4M3" else f"INT{self._bits}"
        groups = self.scales.shape[-1] if self.scales.shape else 1
        name = f"{family}:{'channel' if groups <= 1 else math.prod(self.shape[-1:]) // groups}"
        return {"FP8:channel": "FP8"}.get(name, name.removesuffix(":32"))

    def encoding(self, ours: bool) -> Encoding:
        if not self.quantized:
            return Encoding(self.codes)
        dtype = _SCALE_DTYPES.get(self.scales.dtype if self.scales else "")
        if ours and dtype:
            return Encoding(self.whole, group_format(self.format, self.shape[-1], dtype))
        return Encoding(self.decoded())

    def decoded(self) -> Decoded:
        """Other tools write groups of any length, zero points and other divisors."""
        codes, scales, shape = self.codes, self.scales, self.shape
        known = len(shape) == 2 and codes.bytes and (codes.dtype in ("I32", "F8_E4M3") or self._is_fp4)
        divisor = self.parts.get("_global_scale")
        known = known and "_g_idx" not in self.parts and (not divisor or (divisor.numeric and divisor.bytes <= 4))
        by_rows = not scales or (len(scales.shape) == 2 and scales.shape[:1] == shape[:1] and scales.bytes)
        readable = not scales or scales.numeric or (self._is_fp4 and scales.dtype in ("U8", "F8_E4M3"))
        if not (known and by_rows and readable) or (scales and shape[1] % scales.shape[1]):
            raise InputError(
                f"{codes.path}: {self.name} is not packed integers, FP4 or FP8, with scales by groups or rows"
            )
        return Decoded.of(codes, shape, self._rows)

    def _rows(self, rows: range) -> Floats:
        codes = bytes_of(self.codes, rows)
        if self.codes.dtype == "I32":
            levels = np.ascontiguousarray(integers(codes, self._bits)[:, : self.shape[1]])
        else:
            levels = FP4_LEVELS[unsigned(codes, 4)] if self._is_fp4 else e4m3()[0][codes]
        if self.scales:
            groups = levels.reshape(len(rows), self.scales.shape[1], -1)
            zeros = self.parts.get("_zero_point")
            if zeros and zeros.dtype == "I32":  # Packed along the rows.
                by_groups = np.ascontiguousarray(bytes_of(zeros, range(zeros.shape[0])).view("<u4").T).view(np.uint8)
                groups -= integers(by_groups, self._bits).T[rows.start : rows.stop, :, None]
            groups *= scales_of(self.scales, rows, powers=self.scales.dtype == "U8")
        if divisor := self.parts.get("_global_scale"):
            levels /= widened(replace(divisor, shape=(1,)).read(range(1)))[0, 0]
        return levels


def modules_of(tensors: Sequence[Tensor]) -> dict[str, CompressedModule]:
    """In the order in which their codes are given."""
    names = {tensor.name for tensor in tensors}
    parts = dict[str, dict[str, Tensor]]()
    for tensor in sorted(tensors, key=lambda tensor: tensor.name.endswith(_CONSTANTS)):
        suffix = next((ending for ending in _SUFFIXES if tensor.name.endswith(f".weight{ending}")), "")
        name = tensor.name.removesuffix(suffix)
        if f"{name}_scale" not in names or not names & {name, f"{name}_packed"}:
            name, suffix = tensor.name, ""
        parts.setdefault(name, {})[suffix] = tensor
    return {name: CompressedModule(name, by_suffix) for name, by_suffix in parts.items()}
