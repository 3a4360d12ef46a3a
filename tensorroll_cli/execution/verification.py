"""Checks an artifact against the checksums inside it and against its record."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..runtime.documents import Document
from ..runtime.errors import DamagedError, InputError
from ..runtime.jobs import Resources
from ..runtime.journal import Section
from ..runtime.memory import Footprint
from ..sources.file_type import file_type
from ..targets import artifact as targets
from ..targets.artifact import Checksums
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


def _contents(artifact: targets.Artifact, file: Path) -> Checksums:
    try:
        return artifact.checksums(file)
    except DamagedError as error:
        cause = str(error).removeprefix(f"{file}: ").removeprefix("it is damaged: ").partition("; ")[0]
        return Checksums({}, {}, (cause,))


def _checked(
    contents: Mapping[Path, Checksums], wholes: Sequence[Span], resources: Resources, kept: Section | None = None
) -> tuple[list[str], list[bytes]]:
    """The files' problems, and the digests of `wholes`."""
    spans = [(path, span) for path, own in contents.items() for span in own.spans.values()]
    digests = iter(checksums([*wholes, *spans], resources, kept))
    of_wholes, problems = list(islice(digests, len(wholes))), []
    for path, own in contents.items():
        found = own.problems(dict(zip(own.spans, islice(digests, len(own.spans)), strict=True)))
        problems += [f"{path.name}: " * (len(contents) > 1) + problem for problem in found]
    return problems, of_wholes


def is_intact(artifact: targets.Artifact, file: Path, resources: Resources) -> bool:
    """Whether one of its files matches the checksums inside it."""
    problems, _ = _checked({file: _contents(artifact, file)}, [], resources)
    return not problems


def refuse_damaged(artifact: targets.Artifact, resources: Resources, header_only: bool = False) -> None:
    """By the checksums inside it."""
    if len(artifact.ours) < len(artifact.files):
        cause = "it holds none of our checksums; give an artifact that tensorroll wrote"
        raise InputError(f"{artifact.path}: {file_type(artifact.path).fault or cause}")
    contents = {file: _contents(artifact, file) for file in artifact.files}
    contents = {file: own._replace(spans={}) if header_only else own for file, own in contents.items()}
    if problems := _checked(contents, [], resources, resources.section("Checking"))[0]:
        raise DamagedError(f"{artifact.path}: it is damaged: {'; '.join(problems)}; copy or build it again")


def verify_artifact(artifact: targets.Artifact, resources: Resources) -> Verification:
    path, files, problems = artifact.path, [*artifact.files], [f"{name} is missing" for name in artifact.missing]
    ours, record, recorded = artifact.ours, None, record_path(artifact.written_as)
    if recorded.exists():
        try:
            record = Record.read(recorded)
        except InputError as error:
            problems.append(f"its record is damaged ({error}); remove the record to check the file on its own")
    if not (ours or record):
        cause = "it holds no checksums and has no record beside it; tensorroll did not write it"
        raise InputError(f"{path}: {file_type(path).fault or cause}")
    problems += [f"{file.name}: its checksums are missing" for file in files if ours and file not in ours]
    companions = {}
    with suppress(DamagedError):  # The file's own check will say so.
        companions = artifact.companions()
    problems += [f"{name} is missing" for name in companions if not (path / name).is_file()]
    named = {path / name: name for name in companions}
    files += filter(Path.is_file, named)

    contents = {file: _contents(artifact, file) for file in ours}
    resources.memory.require(Footprint(4 << 20, "checking it"), 512 * sum(len(own.spans) for own in contents.values()))
    found, digests = _checked(contents, [(file, range(file.stat().st_size)) for file in files], resources)
    seen = [
        Artifact(path=named.get(file, file.name), bytes=file.stat().st_size, sha256=digest.hex())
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
