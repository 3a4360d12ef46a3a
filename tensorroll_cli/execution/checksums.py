"""Digests of parts of files."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..runtime.jobs import Jobs, Resources
from ..runtime.journal import Section
from ..runtime.parallel import check_wanted

Span = tuple[Path, range]
_READ_BYTES = 1 << 20


def digest_of(path: Path, *spans: range, kind: Callable[[], Any] = hashlib.sha256) -> str:
    digest, buffer = kind(), memoryview(bytearray(min(_READ_BYTES, max(map(len, spans)))))
    with path.open("rb", buffering=0) as file:
        for span in spans:
            file.seek(span.start)
            left = len(span)
            while count := file.readinto(buffer[:left]):
                check_wanted()
                digest.update(buffer[:count])
                left -= count
    return str(digest.hexdigest())


def _digest(span: Span) -> str:
    return digest_of(*span)


def checksums(spans: Sequence[Span], resources: Resources, kept: Section | None = None) -> list[bytes]:
    jobs = Jobs[Span]("Checksumming", _digest, key=lambda one: f"{one[0].name} {one[1]}", size=lambda one: len(one[1]))
    digests = jobs.run([(path.absolute(), span) for path, span in spans], kept or Section(), resources)
    return list(map(bytes.fromhex, digests))
