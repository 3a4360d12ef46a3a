"""Checks an artifact against the checksums inside it and against its record."""

import hashlib
import os
from pathlib import Path

from ..documents import Document
from ..errors import InputError, some
from ..targets.gguf.container import HEADER_CHECKSUM, TENSOR_CHECKSUMS, DamagedHeaderError, Header, read_header
from .checksums import checksums
from .record import Record, record_path


class Verification(Document):
    path: str
    ok: bool
    bytes: int
    sha256: str
    tensors_checked: int
    record: str | None
    """The record that it was compared with."""
    problems: tuple[str, ...]


def verify_artifact(path: Path, threads: int | None) -> Verification:
    if not path.is_file():
        raise InputError(f"{path}: not a file; give an artifact that `quantize` or `run` wrote")
    problems, header, record = [], None, None
    if record_path(path).exists():
        try:
            record = Record.read(record_path(path))
        except InputError as error:
            problems.append(f"its record is damaged ({error}); remove the record to check the file on its own")
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        # Either key, even in a header that no longer parses, marks the file as ours.
        start = file.read(256)
        if not record and not any(key.encode() in start for key in (HEADER_CHECKSUM, TENSOR_CHECKSUMS)):
            raise InputError(f"{path}: it holds no checksums and has no record beside it; tensorroll did not write it")
        try:
            header = read_header(path)
        except DamagedHeaderError as error:
            problems.append(str(error).removeprefix(f"{path}: "))
        spans = header.spans() if header else {}
        inside = [range(min(span.start, size), min(span.stop, size)) for span in spans.values()]
        whole, *digests = checksums(file.fileno(), [range(size), *inside], threads)
        if any(span.start >= size for span in spans.values()):
            problems.append("it is cut short")
        elif header:
            file.seek(0)
            problems += _against_slots(
                header, file.read(min(header.bytes, size)), dict(zip(spans, digests, strict=True))
            )

    if record and (size, whole.hex()) not in [(artifact.bytes, artifact.sha256) for artifact in record.artifacts]:
        sizes = "".join(f" ({size:,} bytes, not {one.bytes:,})" for one in record.artifacts if one.bytes != size)
        problems.append(f"it is not the file that {record_path(path).name} records{sizes}")
    return Verification(
        path=str(path),
        ok=not problems,
        bytes=size,
        sha256=whole.hex(),
        tensors_checked=len(spans),
        record=str(record_path(path)) if record else None,
        problems=tuple(problems),
    )


def _against_slots(header: Header, raw: bytes, digests: dict[str, bytes]) -> list[str]:
    own, slots = header.metadata.get(HEADER_CHECKSUM), header.metadata.get(TENSOR_CHECKSUMS)
    if not isinstance(own, bytes) or not isinstance(slots, bytes):
        return ["its checksums are missing"]
    problems = []
    if hashlib.sha256(raw.replace(own, bytes(len(own)), 1)).digest() != own:
        problems.append("its header does not match its checksum")
    wrong = [one.name for i, one in enumerate(header.tensors) if digests[one.name] != slots[32 * i : 32 * i + 32]]
    if wrong:
        problems.append(f"these tensors do not match their checksums: {some(wrong)}")
    return problems
