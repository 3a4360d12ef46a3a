"""What every artifact tells its readers: its files, its checksums, and how its tensors come back."""

import builtins
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import NonNegativeInt, PositiveInt

from ..formats.forms import StorageForm
from ..formats.protocol import RowFormat
from ..models.language import LanguageModel
from ..models.parameters import Padding
from ..models.steps import Steps, shape_before
from ..runtime.documents import Document
from ..runtime.errors import DamagedError, InputError, some
from ..sources.file_type import file_type
from ..sources.tensor import Tensor
from ..sources.windows import Slices


class OtherModelError(InputError):
    """An artifact was not made from the model that it is compared with."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; give the checkpoint that it was made from with --against")
        self.cause = cause


class Encoding(NamedTuple):
    """Stored bytes, and what they hold. With neither a format nor a form, they are the tensor as it is."""

    data: Tensor
    format: RowFormat | None = None
    form: StorageForm | None = None
    slices: Slices | None = None
    """The box that it fills, if not all."""
    padding: Padding | None = None
    """What it holds beyond that box."""


@dataclass(frozen=True)
class Restorable:
    """A source tensor, and what was done to it on its way in."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    """As stored, but for any padding."""
    parts: tuple[Encoding, ...]
    steps: Steps = ()
    slices: Slices | None = None
    """Its place, naming every axis, where it is only one band of the tensor of that name."""

    @property
    def restored_shape(self) -> tuple[int, ...]:
        return shape_before(self.steps, self.shape)


class StoredTensor(Document):
    name: str
    format: str
    shape: tuple[int, ...]
    offset: int | None = None
    bytes: int
    file: str | None = None


class Checksums(NamedTuple):
    spans: dict[str, range]
    """Each stored tensor's bytes in the file."""
    wanted: dict[str, bytes]
    """Their SHA-256, in hexadecimal."""
    of_header: tuple[str, ...] = ()

    def problems(self, digests: dict[str, bytes]) -> list[str]:
        wrong = [name for name, digest in digests.items() if digest.hex().encode() != self.wanted[name]]
        problems = list(self.of_header)
        if wrong:
            problems.append(f"these tensors do not match their checksums: {some(wrong)}")
        return problems


class Files(NamedTuple):
    path: Path
    """The file or the folder that stands for the whole."""
    written_as: Path
    """The OUT that its record lies beside."""
    weights: list[Path]
    """Whether they are there or not."""


class Overhead(Document):
    """The bytes that a runtime takes beside the weights."""

    context: PositiveInt
    trained: PositiveInt | None = None
    """The longest context that the model was trained on."""
    cache: NonNegativeInt
    """Keys, values and recurrent states."""
    compute: NonNegativeInt

    @property
    def bytes(self) -> int:
        return self.cache + self.compute


class ArtifactKind:
    """What those who read an artifact know of the target that writes it."""

    name: ClassVar[str]
    noun: ClassVar[str]
    """What one artifact is called."""
    suffix: ClassVar[str]
    """Empty for a folder."""
    holds_trees: ClassVar[bool] = False
    """Whether it holds every decision, and splits."""


class Artifact(ABC):
    marks: ClassVar[tuple[str, ...]]
    """The keys that our files of this kind start with."""
    runs_in_llama_cpp: ClassVar[bool] = False
    """Whether it has the standard spelling, which only a family of ours can undo."""
    only_ours: ClassVar[bool] = False
    """Whether no other tool writes or edits it, so that a wrong checksum always means damage."""

    def __init__(self, target: type[ArtifactKind], files: Files) -> None:
        self.target, self.path, self.written_as = target, files.path, files.written_as
        self.files = [path for path in files.weights if path.exists()]
        self.missing = [path.name for path in files.weights if not path.exists()]

    @classmethod
    def marked(cls, path: Path) -> bool:
        return not file_type(path).marks.isdisjoint(cls.marks)

    @classmethod
    def find(cls, path: Path) -> Files | None:
        """None unless the path is such an artifact, or a part of one. No header is read yet."""
        return Files(path, path, [path]) if cls.marked(path) else None

    @cached_property
    def ours(self) -> list[Path]:
        return list(filter(self.marked, self.files))

    @property
    def recognised(self) -> bool:
        """Whether it is sure to be of its kind, and not just a checkpoint that could be read as one."""
        return True

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def check_whole(self) -> None:
        if self.missing:
            raise DamagedError(f"{self.written_as}: its part {self.missing[0]} is missing; keep the parts together")

    @abstractmethod
    def checksums(self, file: Path) -> Checksums:
        """Of one of `ours`. Raises DamagedError for its header."""

    @abstractmethod
    def restorables(self, language: LanguageModel | None = None) -> list[Restorable]:
        """With the model that it was made from, it may be anyone's, and comes back as its runtime would see it."""

    def companions(self) -> dict[str, str]:
        """The other files of its folder that were written with it, and their SHA-256."""
        return {}

    @property
    def carried(self) -> dict[str, Tensor]:
        """The source's small files that lie within it, each as it is stored."""
        return {}

    def carried_file(self, name: str) -> builtins.bytes:
        raise KeyError(name)

    def restored_metadata(self) -> dict[str, str]:
        return {"format": "pt"}

    @property
    def source_name(self) -> str | None:
        return None

    @property
    def label(self) -> str | None:
        """The preset or the format that runtimes show for it."""
        return None

    def overhead(self, context: int | None) -> Overhead | None:
        return None

    def differences(self, language: LanguageModel) -> list[str]:
        """What, beside the weights, its runtime would take from it otherwise than the model has it."""
        return []

    def stored_tensors(self) -> list[StoredTensor]:
        return [
            StoredTensor(
                name=tensor.name, format=format.name if format else data.dtype, shape=tensor.shape, bytes=data.bytes
            )
            for tensor in self.restorables()
            for data, format, *_ in tensor.parts
        ]

    def listing(self) -> dict[str, Any]:
        """What `inspect --json` adds to its kind and its size."""
        return {"tensors": [tensor.as_json() for tensor in self.stored_tensors()]}
