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
from ..targets.artifact import Artifact, Checksums
from .checksums import Span, checksums
from .record import Record, RecordedFile, record_path
from .replay import Replay


class Verification(Document):
    path: str
    ok: bool
    bytes: int
    sha256: str
    """Of the first file, where `files` lists several."""
    files: tuple[RecordedFile, ...] | None = None
    tensors_checked: int
    record: str | None
    """The record that it was compared with."""
    problems: tuple[str, ...]
    replay: Replay | None = None


def _stated_checksums(artifact: Artifact, file: Path) -> Checksums:
    """Those inside the file. A header that is too damaged to state any becomes a problem, and not an error."""
    try:
        return artifact.checksums(file)
    except DamagedError as error:
        cause = str(error).removeprefix(f"{file}: ").removeprefix("it is damaged: ").partition("; ")[0]
        return Checksums({}, {}, (cause,))


def _check(
    stated: Mapping[Path, Checksums], wholes: Sequence[Span], resources: Resources, section: Section | None = None
) -> tuple[list[str], list[bytes]]:
    """The files' problems, and the digests of `wholes`, which are taken in the same pass."""
    spans = [(path, span) for path, of_file in stated.items() for span in of_file.spans.values()]
    digests = iter(checksums([*wholes, *spans], resources, section))
    of_wholes = list(islice(digests, len(wholes)))
    problems = []
    for path, of_file in stated.items():
        by_tensor = dict(zip(of_file.spans, islice(digests, len(of_file.spans)), strict=True))
        prefix = f"{path.name}: " if len(stated) > 1 else ""
        problems += [prefix + problem for problem in of_file.problems(by_tensor)]
    return problems, of_wholes


def is_intact(artifact: Artifact, file: Path, resources: Resources) -> bool:
    """Whether one of its files matches the checksums inside it."""
    problems, _ = _check({file: _stated_checksums(artifact, file)}, [], resources)
    return not problems


def refuse_damaged(artifact: Artifact, resources: Resources, header_only: bool = False) -> None:
    """By the checksums inside it."""
    if len(artifact.ours) < len(artifact.files):
        cause = "it holds none of our checksums; give an artifact that tensorroll wrote"
        raise InputError(f"{artifact.path}: {file_type(artifact.path).fault or cause}")
    stated = {file: _stated_checksums(artifact, file) for file in artifact.files}
    if header_only:
        stated = {file: of_file._replace(spans={}) for file, of_file in stated.items()}
    problems, _ = _check(stated, [], resources, resources.section("Checking"))
    if problems:
        raise DamagedError(f"{artifact.path}: it is damaged: {'; '.join(problems)}; copy or build it again")


def verify_artifact(artifact: Artifact, resources: Resources) -> Verification:
    path, ours = artifact.path, artifact.ours
    problems = [f"{name} is missing" for name in artifact.missing]
    record = None
    recorded = record_path(artifact.written_as)
    if recorded.exists():
        try:
            record = Record.read(recorded)
        except InputError as error:
            problems.append(f"its record is damaged ({error}); remove the record to check the file on its own")
    if not (ours or record):
        cause = "it holds no checksums and has no record beside it; tensorroll did not write it"
        raise InputError(f"{path}: {file_type(path).fault or cause}")
    problems += [f"{file.name}: its checksums are missing" for file in artifact.files if ours and file not in ours]
    companions = {}
    with suppress(DamagedError):  # The file's own check will say so.
        companions = artifact.companions()
    problems += [f"{name} is missing" for name in companions if not (path / name).is_file()]
    companion_names = {path / name: name for name in companions}
    files = [*artifact.files, *filter(Path.is_file, companion_names)]

    stated = {file: _stated_checksums(artifact, file) for file in ours}
    tensor_count = sum(len(of_file.spans) for of_file in stated.values())
    resources.memory.require(Footprint(4 << 20, "checking it"), 512 * tensor_count)
    mismatches, digests = _check(stated, [(file, range(file.stat().st_size)) for file in files], resources)
    seen = [
        RecordedFile(path=companion_names.get(file, file.name), bytes=file.stat().st_size, sha256=digest.hex())
        for file, digest in zip(files, digests, strict=True)
    ]
    problems += mismatches
    problems += [f"{file.path} has changed" for file in seen if companions.get(file.path, file.sha256) != file.sha256]
    if record and (not problems or len(seen) == 1):
        problems += _against_record(seen, record, recorded.name)
    return Verification(
        path=str(path),
        ok=not problems,
        bytes=sum(file.bytes for file in seen if file.path not in companions),
        sha256=seen[0].sha256,
        files=tuple(seen) if len(seen) > 1 else None,
        tensors_checked=tensor_count,
        record=str(recorded) if record else None,
        problems=tuple(problems),
    )


def _against_record(seen: Sequence[RecordedFile], record: Record, name: str) -> list[str]:
    known = {(file.bytes, file.sha256) for file in record.artifacts}
    problems = []
    for file in seen:
        if (file.bytes, file.sha256) in known:
            continue
        other_sizes = [recorded.bytes for recorded in record.artifacts if recorded.bytes != file.bytes]
        if len(seen) > 1 or len(other_sizes) > 1:
            problems.append(f"{file.path} is not the file that {name} records")
        else:
            sizes = f" ({file.bytes:,} bytes, not {other_sizes[0]:,})" if other_sizes else ""
            problems.append(f"it is not the file that {name} records{sizes}")
    return problems
