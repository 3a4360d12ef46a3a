"""SHA-256 of parts of an open file."""

import hashlib
import os
from collections.abc import Sequence

from ..parallel import run_jobs

_READ_BYTES = 1 << 20


def sha256_of(descriptor: int, span: range) -> bytes:
    digest = hashlib.sha256()
    for at in range(span.start, span.stop, _READ_BYTES):
        digest.update(os.pread(descriptor, min(_READ_BYTES, span.stop - at), at))
    return digest.digest()


def checksums(descriptor: int, spans: Sequence[range], threads: int | None) -> list[bytes]:
    return run_jobs("Checksumming", lambda span: sha256_of(descriptor, span), spans, len, threads)
