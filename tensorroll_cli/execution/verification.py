"""Checks an artifact against the checksums inside it and against its record."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

from ..runtime import journal, memory
from ..runtime.documents import Document
from ..runtime.errors import DamagedError, InputError, some
from ..runtime.journal import Section
from ..runtime.memory import Footprint
from ..sources.gguf.header import Header, read_header
from ..sources.safetensors.file import ROLL_CHECKSUMS, is_container, starts_with_key
from ..targets.artifacts import locate
from ..targets.compressed_tensors import folder
from ..targets.compressed_tensors.weights_file import CHECKSUMS
from ..targets.gguf.container import HEADER_CHECKSUM, TENSOR_CHECKSUMS
from ..targets.roll.container import Container
from ..targets.safetensors_header import mismatches
from .checksums import Span, checksums
from .record import Artifact, Record, record_path
from .replay import Replay


class Verification(Document):
    path: str
    ok: bool
    bytes: int
    sha256: str
    """Of the first file, where `files` lists several."""
    files: tuple[Artifact, ...] | None = None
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
    return any(key.encode() in start for key in (HEADER_CHECKSUM, TENSOR_CHECKSUMS, ROLL_CHECKSUMS, CHECKSUMS))


def _contents(path: Path) -> _Contents:
    try:
        if is_container(path):
            container = Container(path)
            return _Contents(container.spans(), container.problems)
        if starts_with_key(path, CHECKSUMS):
            spans, slots = folder.checked_spans(path)
            return _Contents(spans, partial(mismatches, slots))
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


def _checked(
    contents: Mapping[Path, _Contents], wholes: Sequence[Span], threads: int | None, kept: Section | None = None
) -> tuple[list[str], list[bytes]]:
    """The files' problems, and the digests of `wholes`."""
    spans = [(path, span) for path, own in contents.items() for span in own.spans.values()]
    digests = iter(checksums([*wholes, *spans], threads, kept))
    of_wholes, problems = list(islice(digests, len(wholes))), []
    for path, own in contents.items():
        found = own.problems(dict(zip(own.spans, islice(digests, len(own.spans)), strict=True)))
        problems += [f"{path.name}: " * (len(contents) > 1) + problem for problem in found]
    return problems, of_wholes


def refuse_damaged(path: Path, threads: int | None, header_only: bool = False) -> None:
    """By the checksums inside it."""
    if not all(map(_is_ours, files := locate(path).whole().files)):
        raise InputError(f"{path}: it holds none of our checksums; give an artifact that tensorroll wrote")
    contents = {file: replace(_contents(file), spans={}) if header_only else _contents(file) for file in files}
    if problems := _checked(contents, [], threads, journal.section("Checking"))[0]:
        raise DamagedError(f"{path}: it is damaged: {'; '.join(problems)}; copy or build it again")


def verify_artifact(path: Path, threads: int | None) -> Verification:
    artifact, record = locate(path), None
    path, files, problems = artifact.path, [*artifact.files], [f"{name} is missing" for name in artifact.missing]
    ours, recorded = list(filter(_is_ours, files)), record_path(artifact.written_as)
    if recorded.exists():
        try:
            record = Record.read(recorded)
        except InputError as error:
            problems.append(f"its record is damaged ({error}); remove the record to check the file on its own")
    if not (ours or record):
        raise InputError(f"{path}: it holds no checksums and has no record beside it; tensorroll did not write it")
    problems += [f"{file.name}: its checksums are missing" for file in files if ours and file not in ours]
    companions = {}
    with suppress(DamagedError):  # The file's own check will say so.
        companions = folder.companions_of(ours[0]) if path.is_dir() and ours else {}
    problems += [f"{name} is missing" for name in companions if not (path / name).is_file()]
    files += [path / name for name in companions if (path / name).is_file()]

    contents = {file: _contents(file) for file in ours}
    memory.current().require(Footprint(4 << 20, "checking it"), 512 * sum(len(own.spans) for own in contents.values()))
    found, digests = _checked(contents, [(file, range(file.stat().st_size)) for file in files], threads)
    seen = [
        Artifact(path=file.name, bytes=file.stat().st_size, sha256=digest.hex())
        for file, digest in zip(files, digests, strict=True)
    ]
    problems += found
    problems += [f"{one.path} has changed" for one in seen if companions.get(one.path, one.sha256) != one.sha256]
    if record and (not problems or not seen[1:]):
        problems += _against_record(seen, record, recorded.name)
    return Verification(
        path=str(path),
        ok=not problems,
        bytes=sum(one.bytes for one in seen if one.path not in companions),
        sha256=seen[0].sha256,
        files=tuple(seen) if seen[1:] else None,
        tensors_checked=sum(len(own.spans) for own in contents.values()),
        record=str(recorded) if record else None,
        problems=tuple(problems),
    )


def _against_record(seen: Sequence[Artifact], record: Record, name: str) -> list[str]:
    known, problems = {(one.bytes, one.sha256) for one in record.artifacts}, []
    for one in (one for one in seen if (one.bytes, one.sha256) not in known):
        sizes = [f" ({one.bytes:,} bytes, not {own.bytes:,})" for own in record.artifacts if own.bytes != one.bytes]
        subject, size = (one.path, "") if seen[1:] or sizes[1:] else ("it", "".join(sizes))
        problems.append(f"{subject} is not the file that {name} records{size}")
    return problems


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
