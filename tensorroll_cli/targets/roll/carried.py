"""The checkpoint's small files, as a container carries them.

They are compressed with bzip2 because every build of it writes the same bytes, which builds of zlib do not.
"""

import bz2
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from ...runtime import limits
from ...runtime.errors import InputError
from ...runtime.sizes import rounded
from ...sources.tensor import Tensor
from .manifest import CarriedFile


def compressed(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Each padded to a multiple of 8 bytes, so that the tensors after them stay aligned."""
    limits.CARRIED_BYTES.check("the checkpoint", sum(map(len, files.values())))
    with ThreadPoolExecutor(4) as pool:
        streams = dict(zip(files, pool.map(bz2.compress, files.values()), strict=True))
    return {name: stream.ljust(rounded(len(stream), 8), b"\0") for name, stream in streams.items()}


def expanded(carried: CarriedFile, stored: Tensor) -> bytes:
    stream = bz2.BZ2Decompressor()
    try:
        data = stream.decompress(stored.raw().read(range(1)).tobytes(), carried.bytes + 1)
    except OSError as error:
        raise InputError(f"{carried.data} is not bzip2") from error
    if len(data) != carried.bytes or not stream.eof:
        raise InputError(f"{carried.data} does not hold {carried.bytes:,} bytes")
    return data
