"""What goes into an artifact, and where in its files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from ..formats.forms import StorageForm
from ..formats.protocol import RowFormat
from ..runtime.documents import Document, StatedSize
from ..sources.windows import Slices

FILE_NAME = r"^([\w-][\w.-]*|\w+/[\w-][^/\\\x00]*)$"


class Place(Document):
    tensor: str
    slices: Slices | None = None


@dataclass(frozen=True)
class Stored:
    name: str
    format: RowFormat
    shape: tuple[int, ...]
    form: StorageForm | None = None
    """In place of the format."""
    slices: Slices | None = None
    also: tuple[Place, ...] = ()

    @property
    def place(self) -> Place:
        return Place(tensor=self.name, slices=self.slices)

    @property
    def bytes(self) -> int:
        return (self.form or self.format).bytes_of(self.shape)


class File(Document):
    """One of an artifact's several."""

    name: Annotated[str, Field(pattern=FILE_NAME)]
    """In its folder, or in one within that; or, for a part of a file, what follows the stem of the output's name."""
    bytes: StatedSize
    header_bytes: StatedSize


@dataclass(frozen=True)
class Layout:
    header: bytes
    """With its checksum slots still zero. Of several files, one after another."""
    offsets: tuple[int, ...]
    bytes: int
    """Of all files that hold weights."""
    files: tuple[File, ...] = ()
    homes: tuple[int, ...] = ()
    """Where there are several files, each tensor's."""
    planes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """For a tensor whose planes do not follow one another, by its number: the offsets of all but the first."""
