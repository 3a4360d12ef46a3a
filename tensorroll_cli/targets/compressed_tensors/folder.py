"""Reading a compressed-tensors folder: ours, or anyone's with integer or FP8 weights by groups or by rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...formats.codebook.levels import e4m3
from ...formats.group import integers
from ...formats.hessian import Floats
from ...models.language import bare_name
from ...runtime import limits
from ...runtime.documents import load_json
from ...runtime.errors import DamagedError, InputError
from ...sources import Tensor
from ...sources.safetensors.file import read_metadata, read_tensors, starts_with_key
from ...sources.safetensors.shards import find_tensors
from ...sources.tensor import widened
from ..model import Parameter, Role
from ..safetensors_header import is_sealed
from .weights_file import CHECKSUMS, COMPANIONS, SOURCE_DTYPES

_SUFFIXES = ("_packed", "_scale", "_shape", "_zero_point", "_g_idx")


def our_files(folder: Path) -> list[Path]:
    """The weight files that we wrote."""
    return sorted(path for path in folder.glob("model*.safetensors") if starts_with_key(path, CHECKSUMS))


def companions_of(path: Path) -> dict[str, str]:
    """The other files that were written with this weight file, and their SHA-256."""
    return {Path(name).name: digest for name, digest in _listed(path, COMPANIONS).items()}


def source_dtypes(path: Path) -> dict[str, str]:
    return _listed(path, SOURCE_DTYPES)


def _listed(path: Path, key: str) -> dict[str, str]:
    try:
        return {name: str(text) for name, text in load_json(read_metadata(path)[key], path).items()}
    except (InputError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"{path}: its header is damaged, or it is cut short; copy or build it again") from error


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.raw().read(range(1)).reshape(tensor.shape[0], -1)


@dataclass(frozen=True)
class PackedWeight:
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
        return bare_name(self.name) == "embed_tokens.weight"

    @property
    def is_bare_embedding(self) -> bool:
        return self.is_embedding and not self.scales and self.codes.dtype == "F8_E4M3"

    @property
    def shape(self) -> tuple[int, ...]:
        if "_packed" not in self.parts:
            return self.codes.shape
        stated = self.parts.get("_shape")
        shape = tuple(_bytes(stated).view("<i8").ravel().tolist()) if stated and stated.bytes == 16 else (0, 0)
        if shape[:1] != self.codes.shape[:1] or math.prod(shape) not in (self.codes.bytes, 2 * self.codes.bytes):
            raise InputError(f"{self.codes.path}: {self.name} is not whole rows of 4- or 8-bit integers")
        return shape

    @property
    def format(self) -> str:
        if not self.scales:
            return "FP8" if self.is_bare_embedding else self.codes.dtype
        shape = self.shape
        family = "FP8" if self.codes.dtype == "F8_E4M3" else f"INT{8 * self.codes.bytes // max(math.prod(shape), 1)}"
        groups = self.scales.shape[-1] if self.scales.shape else 1
        name = f"{family}:{'channel' if groups <= 1 else shape[-1] // groups}"
        return {"FP8:channel": "FP8"}.get(name, name.removesuffix(":32"))

    @property
    def whole(self) -> Tensor:
        """Of our own files: its codes and scales as one run of bytes."""
        size = self.codes.bytes + (self.scales.bytes if self.scales else 0)
        return replace(self.codes, name=self.name, dtype="U8", shape=(size,), bytes=size)

    def read(self) -> Floats:
        codes, scales, shape = self.codes, self.scales, self.shape
        if self.is_bare_embedding:
            return e4m3()[0].take(_bytes(codes))
        if not scales and codes.numeric:
            return widened(codes.read(range(math.prod(shape[:-1])))).reshape(shape)
        by_rows = scales and scales.numeric and len(shape) == len(scales.shape) == 2 and scales.shape[0] == shape[0]
        known = codes.dtype in ("I32", "F8_E4M3") and "_g_idx" not in self.parts
        if not (scales and by_rows and known and shape[1] % scales.shape[1] == 0):
            raise InputError(f"{codes.path}: {self.name} is not packed integers or FP8, with scales by groups or rows")
        bits = 8 * codes.bytes // math.prod(shape)
        levels = integers(_bytes(codes), bits) if codes.dtype == "I32" else e4m3()[0][_bytes(codes)]
        groups = levels.reshape(*scales.shape, -1)
        if (zeros := self.parts.get("_zero_point")) and zeros.dtype == "I32":  # Packed along the rows.
            by_groups = np.ascontiguousarray(_bytes(zeros).view("<u4").T).view(np.uint8)
            groups -= integers(by_groups, bits).T[: shape[0], :, None]
        groups *= widened(scales.read(range(shape[0])))[..., None]
        return levels


def weights_of(tensors: Sequence[Tensor]) -> dict[str, PackedWeight]:
    """In the order in which their codes are given."""
    names, parts = {tensor.name for tensor in tensors}, dict[str, dict[str, Tensor]]()
    for tensor in sorted(tensors, key=lambda tensor: tensor.name.endswith(".weight_shape")):
        suffix = next((one for one in _SUFFIXES if tensor.name.endswith(f".weight{one}")), "")
        name = tensor.name.removesuffix(suffix)
        if f"{name}_scale" not in names or not names & {name, f"{name}_packed"}:
            name, suffix = tensor.name, ""
        parts.setdefault(name, {})[suffix] = tensor
    return {name: PackedWeight(name, own) for name, own in parts.items()}


def weights_in(path: Path) -> dict[str, PackedWeight]:
    return weights_of(read_tensors(path))


def checked_spans(path: Path) -> tuple[dict[str, range], str]:
    """Of one of our weight files, whose header must be intact: each tensor's bytes, and the checksums' slots."""
    try:
        wholes, slots = [weight.whole for weight in weights_in(path).values()], str(read_metadata(path)[CHECKSUMS])
    except (InputError, KeyError, TypeError) as error:
        raise DamagedError(f"{path}: its header is damaged, or it is cut short") from error
    size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(min([min(size, limits.HEADER_BYTES.most), *(one.offset for one in wholes)]))
    if not is_sealed(CHECKSUMS, header):
        raise DamagedError(f"{path}: its header does not match its checksum")
    if size != len(header) + sum(one.bytes for one in wholes):
        raise DamagedError(f"{path}: it has bytes that belong to no tensor")
    return {one.name: range(one.offset, one.offset + one.bytes) for one in wholes}, slots


class FolderWeights:
    """A folder as `eval` sees it."""

    def __init__(self, path: Path, parameters: Sequence[Parameter]) -> None:
        tensors = list(find_tensors(path, None).values())
        self.path, self.bytes = path, sum(file.stat().st_size for file in {tensor.path for tensor in tensors})
        self._weights = {bare_name(name): weight for name, weight in weights_of(tensors).items()}
        self._embedding = next(parameter for parameter in parameters if parameter.role == Role.EMBEDDING)
        for parameter in parameters:
            found = self._weights.get(bare_name(parameter.source.name))
            if (found.shape != parameter.source.shape) if found else parameter.role != Role.HEAD:
                raise InputError(
                    f"{path}: it has no {parameter.source.name} of the shape {list(parameter.source.shape)}; "
                    "give the checkpoint that it was made from with --against"
                )

    def of_head(self) -> Floats:
        head = self._weights.get("lm_head.weight")
        return head.read() if head else self.in_source_order(self._embedding)

    def in_source_order(self, parameter: Parameter) -> Floats:
        return self.of_head() if parameter.role == Role.HEAD else self._weights[bare_name(parameter.source.name)].read()
