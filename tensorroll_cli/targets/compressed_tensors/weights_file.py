"""One safetensors file of the folder. A module's scales follow its codes, so that it is one run of bytes.

The `weight_shape` tensors come first, as part of the header. The metadata holds checksums like a roll container's,
and the SHA-256 of each other file of the folder.
"""

import hashlib
import struct
from collections.abc import Mapping, Sequence

from ...formats.group import GroupFormat
from ...runtime.errors import InputError
from ...sources.tensor import DTYPE_BITS
from .. import safetensors_header
from ..layout import Layout, Stored
from ..safetensors_header import DIGITS, Entry, blank_slots, compact, native_entry

CHECKSUMS, COMPANIONS = "tensorroll.weights_sha256", "tensorroll.files"
SOURCE_DTYPES = "tensorroll.source_dtypes"
"""By tensor, and under "" that of all the others. One that is named here but not stored is the embedding."""


def entries(tensor: Stored) -> list[Entry]:
    """In the order of the file."""
    name, format = tensor.name, tensor.format
    if isinstance(format, GroupFormat) and len(tensor.shape) == 2 and name.endswith(".weight") and not tensor.slices:
        if format.bare:
            return [Entry(name, "F8_E4M3", tensor.shape, format.bytes_of(tensor.shape))]
        rows, columns = tensor.shape
        code_bytes, scale_bytes = (columns // format.block_size * width for width in format.plane_widths)
        scales = Entry(f"{name}_scale", format.scale_dtype, (rows, columns // format.block_size), rows * scale_bytes)
        if format.floating:
            return [Entry(name, "F8_E4M3", tensor.shape, rows * code_bytes), scales]
        packed = Entry(f"{name}_packed", "I32", (rows, code_bytes // 4), rows * code_bytes)
        return [Entry(f"{name}_shape", "I64", (2,), 16), packed, scales]
    if not (entry := native_entry(tensor)) or tensor.slices or tensor.also:
        raise InputError(
            f"{name}: compressed-tensors holds whole tensors: floats, or a module's matrix `.weight` that was "
            "quantized with a `scale_dtype`"
        )
    return [entry]


def data_bytes(tensor: Stored) -> int:
    return sum(entry.bytes for entry in entries(tensor))


def entry_bytes(name: str, shape: tuple[int, ...], quantizable: bool, most_bytes: int) -> int:
    """The most that a tensor adds to the header."""
    one = len(compact({f"{name}_packed": {"dtype": "F8_E4M3", "shape": shape, "data_offsets": [most_bytes] * 2}}))
    return DIGITS + (3 * one + 16 if quantizable else one + 8)


def _alignment(own: Sequence[Entry]) -> int:
    """What its first dtype needs, unless its size would spoil that for the next."""
    size, width = sum(entry.bytes for entry in own), max(DTYPE_BITS[own[0].dtype] // 8, 2 * (len(own) > 1), 1)
    return 2 * width - bool(size % width)


def lay_out(tensors: Sequence[Stored], metadata: Mapping[str, str], companions: Mapping[str, bytes]) -> Layout:
    listed = [entries(tensor) for tensor in tensors]
    shapes = [(own.pop(0), tensor.shape) for own, tensor in zip(listed, tensors, strict=True) if len(own) == 3]
    stated = [entry for entry, _ in shapes]
    in_file = [*stated, *(entry for own in sorted(listed, key=lambda own: -_alignment(own)) for entry in own)]
    if len({entry.key for entry in in_file}) < len(in_file):
        raise InputError("two tensors have one name, counting `_packed`, `_scale` and `_shape`; rename one")
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in companions.items()}
    ours = blank_slots(CHECKSUMS, len(tensors)) | {COMPANIONS: compact(digests)}
    in_header = [*stated, *(entry for own in listed for entry in own)]
    whole = safetensors_header.lay_out(ours | dict(metadata), in_header, in_file)
    starts = {entry.key: offset for entry, offset in zip(in_header, whole.offsets, strict=True)}
    header = whole.header + b"".join(struct.pack("<2q", *shape) for _, shape in shapes)
    return Layout(header, tuple(starts[own[0].key] for own in listed), whole.bytes)
