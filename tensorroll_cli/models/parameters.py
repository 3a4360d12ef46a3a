"""A tensor of a language model, and what it does there."""

from dataclasses import dataclass
from typing import NamedTuple

from ..sources.tensor import Tensor
from ..sources.windows import Slices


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
    transposed: bool = False
    order: tuple[int, ...] = ()
    """A permutation of each run of that many rows; of values, in a vector."""
    column_order: tuple[int, ...] = ()
    """A permutation of each run of that many columns."""
    added: float = 0
    """To each of its values."""
    layer: int | None = None
    expert: Expert | None = None
    """Its place, where the standard spelling stacks matrices: a layer's experts, or its heads."""
    source_shape: tuple[int, ...] | None = None
    """Where the checkpoint has the same values along other axes."""
    logarithm: bool = False
    """The checkpoint has log(-x) for each value x."""


@dataclass(frozen=True, kw_only=True)
class Parameter(Part):
    """A part, and the tensor of the checkpoint that fills it."""

    source: Tensor
    within: View | None = None
    twin: str | None = None
    """The source tensor that a runtime uses instead when this one is left out."""
    gain: "Parameter | None" = None
    """The norm whose output this matrix reads."""

    @property
    def source_names(self) -> list[str]:
        """Its own, and that of the tensor it lies in."""
        return [self.source.name, *([self.within.whole] if self.within else [])]
