"""Laying a GGUF file out, with checksum slots. The `gguf` package cannot say a header's size before writing it."""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Sequence

from ...formats.block import BlockFormat
from ...formats.forms import Raw
from ...runtime.errors import InputError
from ...runtime.sizes import rounded
from ...sources.gguf.header import ALIGNMENT, encode_metadata, encode_strings
from ...sources.gguf.types import ggml_type
from ..layout import Layout, Stored
from ..stacks import stacked

TENSOR_CHECKSUMS = "tensorroll.tensor_sha256"
HEADER_CHECKSUM = "tensorroll.header_sha256"
_DIGEST_BYTES = 32


def _type_number(tensor: Stored) -> int | None:
    if isinstance(tensor.form, Raw):
        kind = ggml_type(tensor.form.dtype)
        return kind.number if kind else None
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


def _is_expert(tensor: Stored) -> bool:
    return len(tensor.shape) == 2 and len(tensor.slices or ()) == 3


def file_type(tensors: Sequence[Stored]) -> int:
    """That of the format with the most weights, among those that are not just copied."""
    weights: Counter[int] = Counter()
    for tensor in tensors:
        if isinstance(tensor.format, BlockFormat) and not tensor.form:
            weights[tensor.format.file_type] += math.prod(tensor.shape)
    return weights.most_common(1)[0][0] if weights else 0


def lay_out(entries: Sequence[bytes], tensors: Sequence[Stored], mostly: int | None = None) -> Layout:
    """The checksum slots come first, where `seal` can find them without parsing."""
    infos = []
    offsets = list[int]()
    data_bytes = 0
    for tensor in tensors:
        if cause := refusal(tensor):
            raise InputError(f"{tensor.name}: {cause}")
    for tensor, parts in stacked(tensors, "GGUF"):
        rank = len(tensor.shape)
        size = tensor.bytes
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
