"""Laying a GGUF file out, with checksum slots. The `gguf` package cannot say a header's size before writing it."""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ...formats.block import BlockFormat
from ...formats.forms import Raw
from ...runtime.errors import InputError
from ...runtime.sizes import rounded
from ...sources.gguf.header import ALIGNMENT, encode_metadata, encode_strings
from ...sources.gguf.types import ggml_type
from ...sources.windows import Slices
from ..layout import Layout, Stored

TENSOR_CHECKSUMS = "tensorroll.tensor_sha256"
HEADER_CHECKSUM = "tensorroll.header_sha256"
_DIGEST_BYTES = 32


def _type_number(tensor: Stored) -> int | None:
    if isinstance(tensor.form, Raw):
        return kind.number if (kind := ggml_type(tensor.form.dtype)) else None
    return tensor.format.ggml_type if isinstance(tensor.format, BlockFormat) and not tensor.form else None


def refusal(tensor: Stored) -> str | None:
    in_part = tensor.also or (tensor.slices and not _is_expert(tensor))
    if in_part or _type_number(tensor) is None:
        return "GGUF holds a whole tensor in one of its own formats; write a .safetensors"
    if not math.prod(tensor.shape):
        return f"a tensor of shape {list(tensor.shape)} has no values to store"
    if not 1 <= len(tensor.shape) <= 4 or len(tensor.name.encode(errors="replace")) > 63:
        return "a GGUF tensor has 1 to 4 axes and a name of at most 63 bytes"
    return None


def place_in_stack(number: int) -> Slices:
    return (number, number + 1), None, None


def _is_expert(tensor: Stored) -> bool:
    return len(tensor.shape) == 2 and len(tensor.slices or ()) == 3


def _stacked(tensors: Sequence[Stored]) -> list[tuple[Stored, int]]:
    """The tensors of the file, each with the number of its parts: a layer's experts are one tensor."""
    stacks = {}
    for name, group in groupby(tensors, key=lambda tensor: tensor.name):
        whole, *others = parts = list(group)
        if cause := next(filter(None, map(refusal, parts)), None):
            raise InputError(f"{name}: {cause}")
        places = [part.slices for part in parts]
        if name in stacks or places not in ([None], list(map(place_in_stack, range(len(parts))))):
            raise InputError(f"{name}: EMIT its experts one after another, from the slices [[0, 1], null, null] on")
        if odd := next((one for one in others if (one.format, one.shape) != (whole.format, whole.shape)), None):
            raise InputError(
                f"{name}: GGUF stacks a layer's experts, so they need one format and shape, but the first is "
                f"{whole.format.name} {list(whole.shape)} and expert {parts.index(odd)} is {odd.format.name} "
                f"{list(odd.shape)}; give them all the same"
            )
        stacks[name] = replace(whole, shape=(len(parts), *whole.shape)) if whole.slices else whole, len(parts)
    return list(stacks.values())


def file_type(tensors: Sequence[Stored]) -> int:
    """That of the format with the most weights, among those that are not just copied."""
    weights: Counter[int] = Counter()
    for tensor in tensors:
        if isinstance(tensor.format, BlockFormat) and not tensor.form:
            weights[tensor.format.file_type] += math.prod(tensor.shape)
    return weights.most_common(1)[0][0] if weights else 0


def lay_out(entries: Sequence[bytes], tensors: Sequence[Stored], mostly: int | None = None) -> Layout:
    """The checksum slots come first, where `seal` can find them without parsing."""
    infos, offsets, data_bytes = [], list[int](), 0
    for tensor, parts in _stacked(tensors):
        rank, size = len(tensor.shape), tensor.bytes
        fields = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), _type_number(tensor), data_bytes)
        infos.append(encode_strings([tensor.name]) + fields)
        offsets += range(data_bytes, data_bytes + size, size // parts)
        data_bytes += rounded(size, ALIGNMENT)
    entries = [*_slots(bytes(_DIGEST_BYTES), bytes(_DIGEST_BYTES * len(infos))), *entries]
    entries += encode_metadata({"general.file_type": file_type(tensors) if mostly is None else mostly})
    header = b"".join([b"GGUF", struct.pack("<IQQ", 3, len(infos), len(entries)), *entries, *infos])
    header = header.ljust(rounded(len(header), ALIGNMENT), b"\0")
    return Layout(header, tuple(len(header) + offset for offset in offsets), len(header) + data_bytes)


def _slots(header_digest: bytes, tensor_digests: bytes) -> list[bytes]:
    return encode_metadata({HEADER_CHECKSUM: header_digest, TENSOR_CHECKSUMS: tensor_digests})


def seal(header: bytes, tensor_digests: Sequence[bytes]) -> bytes:
    """The header's own checksum is taken with the tensors' filled in and itself zero."""

    def filled(header_digest: bytes) -> bytes:
        slots = b"".join(_slots(header_digest, b"".join(tensor_digests)))
        return header[:24] + slots + header[24 + len(slots) :]

    return filled(hashlib.sha256(filled(bytes(_DIGEST_BYTES))).digest())
