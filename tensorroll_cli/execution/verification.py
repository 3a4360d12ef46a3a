"""Checks an artifact against the checksums inside it and against its record."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from .. import journal, memory
from ..checkpoint.safetensors_file import ROLL_CHECKSUMS, is_container
from ..documents import Document
from ..errors import DamagedError, InputError, some
from ..memory import Need
from ..targets.gguf.container import HEADER_CHECKSUM, TENSOR_CHECKSUMS, Header, read_header
from ..targets.roll.container import Container
from .checksums import checksums
from .record import Record, record_path
from .replay import Replay


class Verification(Document):
    path: str
    ok: bool
    bytes: int
    sha256: str
    tensors_checked: int
    record: str | None
    """The record that it was compared with."""
    problems: tuple[str, ...]
    replay: Replay | None = None


@dataclass(frozen=True)
class _Contents:
    spans: dict[str, range] = field(default_factory=dict)
    problems: Callable[[dict[str, bytes]], list[str]] = lambda digests: []
    """From the digests of those spans."""


def _is_ours(path: Path) -> bool:
    """A key of ours marks it, even in a header that no longer parses."""
    if not path.is_file():
        raise InputError(f"{path}: not a file; give an artifact that `quantize` or `run` wrote")
    with path.open("rb") as file:
        start = file.read(256)
    return any(key.encode() in start for key in (HEADER_CHECKSUM, TENSOR_CHECKSUMS, ROLL_CHECKSUMS))


def _contents(path: Path) -> _Contents:
    try:
        if is_container(path):
            container = Container(path)
            return _Contents(container.spans(), lambda digests: container.problems(digests) if digests else [])
        header = read_header(path)
    except DamagedError as error:
        cause = str(error).removeprefix(f"{path}: ").removeprefix("it is damaged: ").partition("; ")[0]
        return _Contents(problems=lambda digests: [cause])
    if any(span.start >= header.file_bytes for span in header.spans().values()):
        return _Contents(problems=lambda digests: ["it is cut short"])
    with path.open("rb") as file:
        return _Contents(
            header.spans(), partial(_against_slots, header, file.read(min(header.bytes, header.file_bytes)))
        )


def refuse_damaged(path: Path, threads: int | None, header_only: bool = False) -> None:
    """By the checksums inside it."""
    if not _is_ours(path):
        raise InputError(
            f"{path}: it holds none of our checksums; give a container or a GGUF file that tensorroll wrote"
        )
    contents = _contents(path)
    spans = {} if header_only else contents.spans
    digests = checksums(path, list(spans.values()), threads, journal.section("Checking"))
    if problems := contents.problems(dict(zip(spans, digests, strict=True))):
        raise DamagedError(f"{path}: it is damaged: {'; '.join(problems)}; copy or build it again")


def verify_artifact(path: Path, threads: int | None) -> Verification:
    ours, problems, record = _is_ours(path), [], None
    if record_path(path).exists():
        try:
            record = Record.read(record_path(path))
        except InputError as error:
            problems.append(f"its record is damaged ({error}); remove the record to check the file on its own")
    if not (ours or record):
        raise InputError(f"{path}: it holds no checksums and has no record beside it; tensorroll did not write it")
    size, contents = path.stat().st_size, _contents(path) if ours else _Contents()
    memory.current().require(Need(4 << 20, "checking it"), 512 * len(contents.spans))
    whole, *digests = checksums(path, [range(size), *contents.spans.values()], threads)
    problems += contents.problems(dict(zip(contents.spans, digests, strict=True)))

    if record and (size, whole.hex()) not in [(artifact.bytes, artifact.sha256) for artifact in record.artifacts]:
        sizes = "".join(f" ({size:,} bytes, not {one.bytes:,})" for one in record.artifacts if one.bytes != size)
        problems.append(f"it is not the file that {record_path(path).name} records{sizes}")
    return Verification(
        path=str(path),
        ok=not problems,
        bytes=size,
        sha256=whole.hex(),
        tensors_checked=len(contents.spans),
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
    wanted = {one.name: slots[32 * i : 32 * i + 32] for i, one in enumerate(header.tensors)}
    wrong = [name for name, found in digests.items() if found != wanted[name]]
    if wrong:
        problems.append(f"these tensors do not match their checksums: {some(wrong)}")
    return problems
