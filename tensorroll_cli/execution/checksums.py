"""Digests of parts of a file."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..jobs import Jobs
from ..journal import Section
from ..parallel import check_wanted

_READ_BYTES = 1 << 20


def digest_of(path: Path, span: range, kind: Callable[[], Any] = hashlib.sha256) -> str:
    digest, buffer = kind(), memoryview(bytearray(min(_READ_BYTES, len(span))))
    with path.open("rb", buffering=0) as file:
        file.seek(span.start)
        left = len(span)
        while count := file.readinto(buffer[:left]):
            check_wanted()
            digest.update(buffer[:count])
            left -= count
    return str(digest.hexdigest())


def checksums(path: Path, spans: Sequence[range], threads: int | None, kept: Section | None = None) -> list[bytes]:
    jobs = Jobs[range]("Checksumming", partial(digest_of, path.absolute()), key=repr, size=len)
    return list(map(bytes.fromhex, jobs.run(spans, kept or Section(), threads)))
