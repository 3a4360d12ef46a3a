"""A module's weight as MLX stores it: `.weight` holds the codes, beside `.scales` and `.biases`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import PositiveInt, model_validator

from ...formats import fp4
from ...formats.arrays import Floats
from ...formats.codebook.levels import e4m3
from ...formats.group import GroupFormat, unsigned
from ...formats.protocol import PlanarFormat
from ...runtime.documents import ExternalDocument
from ...runtime.errors import InputError
from ...sources.safetensors.mxfp4 import FP4_LEVELS
from ...sources.tensor import DTYPE_BITS, Decoded, Tensor, as_matrix
from ..artifact import Encoding
from ..folder.modules import Module, bytes_of, scales_of
from ..folder.weights_file import Run
from ..layout import Stored
from ..safetensors_header import Entry, native_entry

_SUFFIXES = ("weight", "scales", "biases")
_USUAL = {"mxfp4": (32, 4), "nvfp4": (16, 4), "mxfp8": (32, 8)}
"""The group and the bits of the modes other than affine."""


class Scheme(ExternalDocument):
    """As config.json has it, for all modules and for those that differ."""

    group_size: PositiveInt
    bits: PositiveInt
    mode: str = "affine"

    @model_validator(mode="before")
    @classmethod
    def _as_usual_for_the_mode(cls, stated: dict[str, object]) -> dict[str, object]:
        """mlx-lm's mixed recipes write null for what they leave to it."""
        size, bits = _USUAL.get(str(stated.get("mode")), (64, 4))
        return {"group_size": size, "bits": bits} | {key: value for key, value in stated.items() if value is not None}

    @classmethod
    def of(cls, format: PlanarFormat) -> "Scheme":
        mode = "affine" if isinstance(format, GroupFormat) else format.name.lower()
        return cls(group_size=format.block_size, bits=format.code_bits, mode=mode)


def run_of(tensor: Stored) -> Run:
    name, format = tensor.name, tensor.format
    entry = native_entry(tensor)
    if entry and not tensor.also:
        return Run([entry])
    held = format == fp4.FP4_FORMATS["MXFP4"] or (isinstance(format, GroupFormat) and format.family == "AFFINE")
    if not (held and len(tensor.shape) in (2, 3) and name.endswith(".weight") and not tensor.also):
        raise InputError(
            f"{name}: MLX holds whole tensors: floats, or a module's `.weight` that was quantized to an AFFINE format "
            "with a `scale_dtype`"
        )
    assert isinstance(format, PlanarFormat)
    rows, columns = as_matrix(tensor.shape)
    dtypes = ("U32", format.scale_dtype, format.scale_dtype)
    planes = []
    for suffix, dtype, width in zip(_SUFFIXES, dtypes, format.plane_widths, strict=False):
        row_bytes = columns // format.block_size * width
        shape = (*tensor.shape[:-1], 8 * row_bytes // DTYPE_BITS[dtype])
        planes.append(Entry(name.removesuffix("weight") + suffix, dtype, shape, rows * row_bytes))
    return Run(planes)


@dataclass(frozen=True)
class MlxModule(Module):
    schemes: Callable[[str], Scheme]
    """Asked only when needed: the checksums do not depend on the config."""

    @property
    def scheme(self) -> Scheme:
        return self.schemes(self.name.removesuffix(".weight"))

    @property
    def planes(self) -> list[Tensor]:
        return [self.parts[suffix] for suffix in _SUFFIXES if suffix in self.parts]

    @property
    def shape(self) -> tuple[int, ...]:
        codes, *others = self.planes
        if not others:
            return codes.shape
        groups = others[0].shape
        size, bits, mode = self.scheme.model_dump().values()
        dtypes = [plane.numeric if mode == "affine" else plane.dtype == "U8" for plane in others]
        known = bits <= 8 if mode == "affine" else _USUAL.get(mode) == (size, bits)
        alike = len(groups) > 1 and all(plane.shape == groups for plane in others) and codes.dtype == "U32"
        fits = alike and codes.shape == (*groups[:-1], groups[-1] * size * bits / 32) and codes.bytes
        if not (
            fits and known and dtypes == [True] * (2 if mode == "affine" else 1) and "global_scale" not in self.parts
        ):
            raise InputError(
                f"{codes.path}: {self.name} is not {mode} codes of {bits} bits in groups of {size}, which is what "
                "config.json says; use the config that belongs to these weights"
            )
        return (*groups[:-1], groups[-1] * size)

    @property
    def format(self) -> str:
        if "scales" not in self.parts:
            return self.codes.dtype
        size, bits, mode = self.scheme.model_dump().values()
        return f"AFFINE{bits}:{size}".removesuffix(":64") if mode == "affine" else str(mode).upper()

    def encoding(self, ours: bool) -> Encoding:
        return Encoding(Decoded.of(self.codes, self.shape, self._rows) if "scales" in self.parts else self.codes)

    def matrix(self, number: int | None, shape: tuple[int, ...] | None = None) -> Encoding:
        """One of a stack, or else all of it, along other axes if they are given."""
        data = self.encoding(ours=False).data
        if number is None:
            return Encoding(replace(data, shape=shape or data.shape))
        return Encoding(data.part(f"{self.name}#{number}", range(number * data.shape[1], (number + 1) * data.shape[1])))

    def _rows(self, rows: range) -> Floats:
        (codes, scales, *biases), mode = self.planes, self.scheme.mode
        stored = unsigned(bytes_of(codes, rows), self.scheme.bits)
        if biases:
            levels = stored.astype(np.float32)
        else:
            table = e4m3()[0] if mode == "mxfp8" else FP4_LEVELS
            levels = table[stored]
        groups = levels.reshape(len(rows), -1, self.scheme.group_size)
        groups *= scales_of(scales, rows, powers=mode != "nvfp4")
        for bias in biases:
            groups += scales_of(bias, rows, powers=False)
        return levels


def modules_of(tensors: Sequence[Tensor], schemes: Callable[[str], Scheme]) -> dict[str, MlxModule]:
    names = {tensor.name for tensor in tensors}
    parts = dict[str, dict[str, Tensor]]()
    for tensor in tensors:
        module, _, suffix = tensor.name.rpartition(".")
        if suffix in (*_SUFFIXES, "global_scale") and {f"{module}.weight", f"{module}.scales"} <= names:
            parts.setdefault(f"{module}.weight", {})[suffix] = tensor
        else:
            parts[tensor.name] = {"weight": tensor}
    return {name: MlxModule(name, by_suffix, schemes) for name, by_suffix in parts.items()}
