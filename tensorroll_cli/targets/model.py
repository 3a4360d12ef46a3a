"""What a target says of a checkpoint: which tensors it stores, how, and where in its file."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, NamedTuple, Protocol

from pydantic import Field, PositiveInt

from ..formats.forms import StorageForm
from ..formats.protocol import RowFormat
from ..runtime.documents import Document, StatedSize
from ..sources import Tensor
from ..sources.windows import Slices


class TargetOptions(Document):
    pre_tokenizer: str | None = None
    metadata: tuple[tuple[str, str], ...] | None = None
    """Keys and values, as --metadata takes them."""
    split_bytes: PositiveInt | None = None


class Role(StrEnum):
    EMBEDDING = "embedding"
    HEAD = "head"
    QUERY = "query"
    KEY = "key"
    VALUE = "value"
    QKV = "qkv"
    ATTENTION_OUT = "attention_out"
    GATE = "gate"
    UP = "up"
    DOWN = "down"
    EXACT = "exact"
    """Norms, biases, routers and position tables, which are never quantized."""


class Expert(NamedTuple):
    number: int
    of: int


def place_in_stack(number: int) -> Slices:
    return (number, number + 1), None, None


@dataclass(frozen=True)
class Parameter:
    """A place in the artifact, and the source tensor that fills it."""

    name: str
    source: Tensor
    role: Role
    layer: int | None = None
    transposed: bool = False
    order: tuple[int, ...] = ()
    """A permutation of each run of that many rows; of values, in a vector."""
    twin: str | None = None
    """The source tensor that the runtime uses instead when this one is left out."""
    gain: str | None = None
    """The source tensor of the norm whose output this matrix reads."""
    together: str | None = None
    """Slots with the same word here must have the same format."""
    standard_name: str | None = None
    """llama.cpp's name for it, if it is part of the language model."""
    added: float = 0
    """To each of its values."""
    gain_added: float = 0
    """To the values of `gain`, to make them gains."""
    expert: Expert | None = None
    within: "Place | None" = None
    """Where the checkpoint has the source, if that is one of its views."""

    @property
    def slices(self) -> Slices | None:
        """Its place in GGUF's stack of experts."""
        return place_in_stack(self.expert.number) if self.expert and self.name == self.standard_name else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[::-1] if self.transposed else self.source.shape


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


class File(Document):
    """One of an artifact's several."""

    name: Annotated[str, Field(pattern=r"^[\w-][\w.-]*$")]
    """In its folder; or, for a part of a GGUF file, what follows the stem of the output's name."""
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


class Model(Protocol):
    @property
    def parameters(self) -> Sequence[Parameter]: ...

    @property
    def constants(self) -> dict[str, tuple[float, ...]]:
        """F32 tensors that come from the config."""

    @property
    def settings(self) -> dict[str, str | bool | int | float]:
        """What, beside the tensors, decides the model's outputs, under the target's own names."""

    @property
    def dropped(self) -> dict[str, str]:
        """Source tensor to reason."""

    @property
    def layers(self) -> int: ...

    def padded(self, tensor_bytes: int) -> int:
        """What a tensor of this size adds to the file."""

    def layout(self, tensors: Sequence[Stored]) -> Layout: ...
