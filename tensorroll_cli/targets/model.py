"""What a target says of a checkpoint: which tensors it stores, how, and where in its file."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from ..checkpoint import Tensor
from ..checkpoint.windows import Slices
from ..documents import Document
from ..formats import Format
from ..formats.forms import Form


class TargetOptions(Document):
    pre_tokenizer: str | None = None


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
    """Norms, biases and position tables, which the runtime reads as F32 only."""


@dataclass(frozen=True)
class Slot:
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

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[::-1] if self.transposed else self.source.shape


class Place(Document):
    tensor: str
    slices: Slices | None = None


@dataclass(frozen=True)
class Stored:
    name: str
    format: Format
    shape: tuple[int, ...]
    form: Form | None = None
    """In place of the format."""
    slices: Slices | None = None
    also: tuple[Place, ...] = ()

    @property
    def place(self) -> Place:
        return Place(tensor=self.name, slices=self.slices)


@dataclass(frozen=True)
class Layout:
    header: bytes
    """With its checksum slots still zero."""
    offsets: tuple[int, ...]
    bytes: int


class Model(Protocol):
    @property
    def slots(self) -> Sequence[Slot]: ...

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

    def layout(self, tensors: Sequence[Stored]) -> Layout:
        """The size of a GGUF header does not depend on the formats."""
