"""The program: ops placed on back ends, and every byte's place in the artifact."""

import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from ..runtime import limits
from ..runtime.claims import Claim
from ..runtime.documents import JSON_SEAL, Document, OutputDocument, StatedShape, StatedSize, read_text, within
from ..runtime.errors import InputError
from ..runtime.files import sha256_of, write_whole
from ..targets.layout import File
from .ops import Ir
from .values import ValueType

MANIFEST, HEADER = "program.json", "header.bin"
FileName = Annotated[str, Field(pattern=r"^(src/)?\w[\w.-]*$")]


class ProgramOutput(Document):
    """Where one EMIT's bytes go. Each window of `piece_rows` rows is a piece, made on its own."""

    seq: NonNegativeInt
    tensor: str
    format: str
    shape: StatedShape
    file: NonNegativeInt | None = None
    """Its index in the manifest's `files`."""
    offset: StatedSize
    planes: tuple[StatedSize, ...] | None = None
    """Where its scales and then its offsets start, unless they follow its codes: a stack keeps each kind together."""
    bytes: StatedSize
    piece_rows: PositiveInt

    @property
    def rows(self) -> int:
        return max(math.prod(self.shape[:-1]), 1)

    def spans(self, value: ValueType, rows: range) -> tuple[range, ...]:
        """Where these rows of its value lie in the file, for each plane."""
        if not self.planes:
            return tuple(range(self.offset + span.start, self.offset + span.stop) for span in value.spans(rows))
        planes = zip((self.offset, *self.planes), value.spans(range(0)), value.spans(rows), strict=True)
        return tuple(range(at + span.start - first.start, at + span.stop - first.start) for at, first, span in planes)


class ProgramManifest(OutputDocument):
    program_version: Literal[1] = 1
    target: str = "gguf"
    backend: str
    bytes: StatedSize
    header_sha256: str
    files: Annotated[tuple[File, ...], Field(min_length=1)] | None = None
    """Of an artifact that has several. Their headers follow one another in header.bin."""
    outputs: Annotated[tuple[ProgramOutput, ...], within(limits.TENSORS)]
    placement: tuple[str, ...]
    """The back end of each op."""
    sources: dict[FileName, tuple[int, ...]] = {}
    """The kernel sources in the program's folder, and the ops that use each."""
    source_sha256: dict[FileName, str] | None = None
    """Of those sources as they were written, so that `lower` does not replace one that has been edited."""
    ir: Ir
    open_ir: Ir | None = None
    """The IR as it was written, if it named no target: it is lowered again for an output of another kind."""


@dataclass(frozen=True)
class Program:
    manifest: ProgramManifest
    header: bytes
    sources: dict[str, str]
    """The text of each kernel source that is present, by its name."""

    @property
    def files(self) -> tuple[File, ...]:
        return self.manifest.files or (File(name="OUT", bytes=self.manifest.bytes, header_bytes=len(self.header)),)

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        manifest = ProgramManifest.read(Path(folder, MANIFEST))
        path = Path(folder, HEADER)
        limits.HEADER_BYTES.check(path, path.stat().st_size if path.is_file() else 0)
        header = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(header).hexdigest() != manifest.header_sha256:
            raise InputError(f"{path}: missing, or not the one that {MANIFEST} was written with; run `lower` again")
        present = [name for name in manifest.sources if Path(folder, name).is_file()]
        return cls(manifest, header, {name: read_text(Path(folder, name)) for name in present})

    def write(self, folder: str | Path, force: bool = False) -> None:
        """Without `force`, it refuses to replace a file that we did not write, or that has been edited."""
        folder = Path(folder)
        contents = {HEADER: self.header} | {name: text.encode() for name, text in self.sources.items()}
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
        earlier = _earlier_digests(folder)

        def is_as_written(path: Path) -> bool:
            name = path.relative_to(folder).as_posix()
            if name == MANIFEST:
                return JSON_SEAL.is_intact(path)
            return sha256_of(path) in (earlier.get(name), digests.get(name))

        Claim(is_as_written, force).check(folder / name for name in dict.fromkeys([MANIFEST, *contents, *earlier]))
        for name in earlier.keys() - contents.keys():  # An earlier program's sources would pass for this one's.
            (folder / name).unlink(missing_ok=True)
        for name, data in contents.items():
            write_whole(folder / name, data)
        source_digests = {name: digests[name] for name in self.sources}
        manifest = self.manifest.model_copy(update={"source_sha256": source_digests or None})
        manifest.write(folder / MANIFEST, force)


def _earlier_digests(folder: Path) -> dict[str, str | None]:
    """The files of the program that is there, beside its manifest."""
    with suppress(InputError):
        manifest = ProgramManifest.read(folder / MANIFEST)
        known = manifest.source_sha256 or {}
        return {HEADER: manifest.header_sha256} | {name: known.get(name) for name in manifest.sources}
    return {}
