"""A tensor of a language model, and what it does there."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt

from ..runtime.documents import Document
from ..sources.tensor import Tensor
from ..sources.windows import Slices
from .steps import Step, Steps, Transposed, shape_before


@dataclass(frozen=True)
class Role:
    """A family may define more."""

    name: str
    norm: str | None = None
    """The standard name of the norm, in its layer, whose output it reads."""
    fused: str | None = None
    """Runtimes may make one matrix of those in a layer that have the same word here."""
    matrix: bool = True
    """Only matrices are quantized."""
    packs: bool = True
    """Whether runtimes that are built on torch take it quantized."""


EMBEDDING, HEAD = Role("embedding"), Role("head")
LAYER_EMBEDDING = Role("layer_embedding", packs=False)
"""A second table of tokens, with a part of each row for each layer."""
QUERY, KEY, VALUE = (Role(name, "attn_norm", "qkv") for name in ("query", "key", "value"))
QKV, ATTENTION_OUT = Role("qkv", "attn_norm"), Role("attention_out")
GATE, UP, DOWN = Role("gate", "ffn_norm", "gate_up"), Role("up", "ffn_norm", "gate_up"), Role("down")
STATE_IN, STATE_OUT = Role("state_in", "attn_norm", "state_in"), Role("state_out")
"""Of a recurrent layer."""
ROUTER = Role("router", matrix=False)
EXACT = Role("exact", matrix=False)
"""Norms, biases and position tables."""
MATRIX = Role("matrix")
"""One of which nothing more is known."""


Widths = dict[str, Annotated[int, Field(gt=0, lt=1 << 31)]]
"""Keys of a config, and what they are padded to."""


class Padding(Document):
    """Zeros that take an axis from one length to another. It is so many equal `runs`, and each gets its share."""

    axis: Literal[-2, -1]
    length: PositiveInt
    to: PositiveInt
    runs: PositiveInt = 1

    def _with(self, shape: tuple[int, ...], length: int) -> tuple[int, ...]:
        return (*shape[: self.axis], length, *shape[len(shape) + self.axis + 1 :])

    def grown(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._with(shape, self.to)

    def stripped(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._with(shape, self.length)


class Expert(NamedTuple):
    number: int
    of: int


class View(NamedTuple):
    """A tensor that the checkpoint holds within another, or under another name."""

    tensor: Tensor
    whole: str
    slices: Slices | None
    """Of the whole, naming every axis."""
    module: bool = True
    """Whether transformers would load it if it were saved under its own name."""
    parity: int | None = None
    """It is only the even outputs within those slices, for 0, or the odd ones, for 1."""
    transposed: bool = False
    """Whether its rows are columns of the whole."""
    within: str | None = None
    """Another view, of which it is one of the `runs`. Only a runtime that wants those apart uses it."""


@dataclass(frozen=True)
class Part:
    """What a family says of one parameter.

    Families spell a model in many ways, so each maps it to one standard spelling, which is llama.cpp's: its names,
    matrices as [outputs, inputs], its order of rotary rows, and norms that hold their whole gain.
    """

    name: str
    """As torch has it, without the prefixes of the class that saved it."""
    standard_name: str
    """Empty for a tensor that is no part of the language model. A layer's experts share one."""
    shape: tuple[int, ...]
    """In the standard spelling."""
    role: Role = EXACT
    steps: Steps = ()
    """From the checkpoint's layout to the standard one."""
    layer: int | None = None
    expert: Expert | None = None
    """Its place, where the standard spelling stacks matrices: a layer's experts, or its heads."""
    runs: int = 1
    """Its rows are so many matrices, one above the other, that have the same units."""

    @property
    def transposed(self) -> bool:
        return Transposed() in self.steps

    def then(self, step: Step) -> Self:
        return replace(self, steps=(*self.steps, step))

    def as_saved(self) -> Self:
        """For a runtime that takes the checkpoint's layout, but for wanting matrices as [outputs, inputs]."""
        kept = self.steps[:1] if self.transposed else ()
        return replace(self, shape=shape_before(self.steps[len(kept) :], self.shape), steps=kept)


@dataclass(frozen=True, kw_only=True)
class Parameter(Part):
    """A part, and the tensor of the checkpoint that fills it."""

    source: Tensor
    within: View | None = None
    twin: str | None = None
    """The source tensor that a runtime uses instead when this one is left out."""
    gain: "Parameter | None" = None
    """The norm whose output this matrix reads."""
    padding: Padding | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.padding.grown(self.shape) if self.padding else self.shape

    @property
    def source_names(self) -> list[str]:
        """Its own, and that of the tensor it lies in."""
        return [self.source.name, *([self.within.whole] if self.within else [])]
