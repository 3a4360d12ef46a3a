"""One safetensors file of a folder. A module's scales follow its codes, so that it is one run of bytes.

Its constants, such as its shape, come before all the runs, as part of the header. The metadata holds checksums like a
roll container's, and the SHA-256 of each other file of the folder.
"""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from ...runtime.errors import InputError
from ...sources.tensor import DTYPE_BITS
from .. import safetensors_header
from ..layout import Layout
from ..safetensors_header import DIGITS, Entry, blank_slots, compact

COMPANIONS = "tensorroll.files"


class Run(NamedTuple):
    """What the file has for one tensor of the model, or for one stack."""

    planes: Sequence[Entry]
    constants: Sequence[tuple[Entry, bytes]] = ()
    parts: int = 1

    @property
    def entries(self) -> list[Entry]:
        return [*(entry for entry, _ in self.constants), *self.planes]

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.entries)


def entry_bytes(name: str, shape: tuple[int, ...], quantizable: bool, most_bytes: int) -> int:
    """The most that a tensor adds to the header."""
    entry_size = len(
        compact({f"{name}_packed": {"dtype": "F8_E4M3", "shape": shape, "data_offsets": [most_bytes] * 2}})
    )
    return DIGITS + (3 * entry_size + 16 if quantizable else entry_size + 8)


def _alignment(planes: Sequence[Entry]) -> int:
    """What its widest dtype needs, unless its size would spoil that for the next."""
    size = sum(entry.bytes for entry in planes)
    width = max(max(DTYPE_BITS[entry.dtype] for entry in planes) // 8, 1)
    return 2 * width - bool(size % width)


def lay_out(key: str, runs: Sequence[Run], metadata: Mapping[str, str], companions: Mapping[str, bytes]) -> Layout:
    """With an offset for each part. `key` is that of the checksums."""
    constants = [constant for run in runs for constant in run.constants]
    constants.sort(key=lambda constant: -DTYPE_BITS[constant[0].dtype])
    stated = [entry for entry, _ in constants]
    aligned = sorted(runs, key=lambda run: -_alignment(run.planes))
    in_file = [*stated, *(entry for run in aligned for entry in run.planes)]
    if len({entry.key for entry in in_file}) < len(in_file):
        raise InputError("two tensors have one name, counting those of their scales and shapes; rename one")
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in companions.items()}
    ours = blank_slots(key, len(runs)) | {COMPANIONS: compact(digests)}
    in_header = [*stated, *(entry for run in runs for entry in run.planes)]
    whole = safetensors_header.lay_out(ours | dict(metadata), in_header, in_file)
    starts = {entry.key: offset for entry, offset in zip(in_header, whole.offsets, strict=True)}
    offsets = list[int]()
    planes = dict[int, tuple[int, ...]]()
    for run, first in zip(runs, accumulate((run.parts for run in runs), initial=0), strict=False):
        for part in range(run.parts):
            codes, *others = (starts[entry.key] + part * entry.bytes // run.parts for entry in run.planes)
            offsets.append(codes)
            if others and run.parts > 1:
                planes[first + part] = tuple(others)
    return Layout(whole.header + b"".join(data for _, data in constants), tuple(offsets), whole.bytes, planes=planes)
