"""What a container's header says of the tensors that safetensors itself cannot describe."""

from typing import Annotated, Literal

from ...formats.forms import StorageForm
from ...runtime import limits
from ...runtime.documents import Document, StatedShape, StatedSize, within
from ...sources.windows import Slices


class Part(Document):
    data: str
    """The key of its bytes in the file. Parts that are the same share one."""
    slices: Slices | None = None
    form: StorageForm


class ManifestTensor(Document):
    dtype: str
    shape: StatedShape
    parts: tuple[Part, ...]


class CarriedFile(Document):
    data: str
    """The key of its bzip2 stream in the file."""
    bytes: StatedSize
    """Once it is expanded."""


class ContainerManifest(Document):
    roll_version: Literal[1, 2] = 2
    """One that has no `files` says 1."""
    name: str | None = None
    revision: str | None = None
    license: str | None = None
    tensors: Annotated[dict[str, ManifestTensor], within(limits.TENSORS)]
    files: dict[str, CarriedFile] | None = None
