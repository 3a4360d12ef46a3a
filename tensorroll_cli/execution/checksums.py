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
    digest = kind()
    buffer = memoryview(bytearray(min(_READ_BYTES, max(map(len, spans)))))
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


def checksums(spans: Sequence[Span], resources: Resources, section: Section | None = None) -> list[bytes]:
    jobs = Jobs[Span]("Checksumming", _digest, key=lambda job: f"{job[0].name} {job[1]}", size=lambda job: len(job[1]))
    digests = jobs.run([(path.absolute(), span) for path, span in spans], section or Section(), resources)
    return list(map(bytes.fromhex, digests))
