"""A storage form says how an array is stored: a section of bytes for itself, then its parts, which are forms too."""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ...runtime.documents import Document
from ...runtime.errors import InputError
from ...runtime.limits import MOST_DEPTH
from ...runtime.sizes import rounded
from ...sources.gguf.types import ggml_type
from ...sources.tensor import DTYPE_BITS
from .. import FormatName, format_named
from ..codebook.scales import scale_bytes
from ..protocol import Format, Shape, matrix_of

Seed = Annotated[int, Field(ge=0, lt=1 << 63)]
Shots = Annotated[int, Field(ge=1, le=1 << 31)]
Qubits = Annotated[int, Field(ge=1, le=8)]
HaarSize = Annotated[int, Field(ge=2, le=1024)]
Angles = float | Annotated[tuple[float, ...], Field(min_length=1, max_length=8)]
"""One for all qubits, or one for each."""
Depth = Annotated[int, Field(ge=0, le=MOST_DEPTH)]


class BaseForm(Document):
    form: str
    parts: tuple["StorageForm", ...] = Field((), exclude_if=lambda parts: not parts)

    @property
    def height(self) -> int:
        return 1 + max((part.height for part in self.parts), default=0)

    @property
    def leaves(self) -> int:
        return sum([part.leaves for part in self.parts]) or 1

    def own_bytes(self, shape: Shape) -> int:
        return 0

    def part_shapes(self, shape: Shape) -> list[Shape]:
        return []

    def inside(self, shape: Shape) -> list[tuple["StorageForm", Shape]]:
        shapes = self.part_shapes(shape)
        if len(shapes) != len(self.parts):
            raise InputError(f"a {self.form} form has {len(shapes)} parts, not {len(self.parts)}")
        return list(zip(self.parts, shapes, strict=True))

    def bytes_of(self, shape: Shape) -> int:
        """Within a form, each section starts on a multiple of 4 bytes."""
        sizes = [self.own_bytes(shape), *(part.bytes_of(inner) for part, inner in self.inside(shape))]
        return sum(rounded(size, 4) for size in sizes) if self.parts else sizes[0]


class Raw(BaseForm):
    """Bytes that are only ever copied."""

    form: Literal["raw"] = "raw"
    dtype: str

    def own_bytes(self, shape: Shape) -> int:
        if self.dtype in DTYPE_BITS:
            return math.prod(shape) * DTYPE_BITS[self.dtype] // 8
        kind = ggml_type(self.dtype)
        if not kind:
            raise InputError(f"neither safetensors nor GGUF has the dtype {self.dtype!r}")
        return math.prod(shape) // kind.block_size * kind.block_bytes


class Leaf(BaseForm):
    form: Literal["leaf"] = "leaf"
    format: FormatName
    by_columns: Literal[True] | None = None
    """The order that error feedback needs."""

    @classmethod
    def of(cls, format: Format, shape: Shape, with_feedback: bool) -> Self:
        return cls(format=format.name, by_columns=(with_feedback and format.feeds_back_by_columns(shape)) or None)

    def own_bytes(self, shape: Shape) -> int:
        if 0 in shape:
            raise InputError(f"{list(shape)} has no values to store in {self.format}")
        return format_named(self.format).bytes_of(shape, bool(self.by_columns))


class Balanced(BaseForm):
    """Each column divided by a scale and given a random sign."""

    form: Literal["balanced"] = "balanced"
    transposed: Literal[True] | None = None
    seed: Seed
    block: PositiveInt | None = Field(None, exclude=True)
    """For the encoder: runs of so many columns are given equal energy, as a rotation will mix only within them."""

    def own_bytes(self, shape: Shape) -> int:
        return scale_bytes(self.part_shapes(shape)[0][1])

    def part_shapes(self, shape: Shape) -> list[Shape]:
        return [matrix_of(shape)[::-1] if self.transposed else matrix_of(shape)]


def in_blocks(shape: Shape, size: int) -> tuple[int, int]:
    """The matrix, if its rows are whole blocks; else a row for each block of all its values, padded with zeros."""
    rows, columns = matrix_of(shape)
    return (rows, columns) if rows > 1 and columns % size == 0 else (-(-rows * columns // size), size)


class Circuit(BaseForm):
    form: Literal["circuit"] = "circuit"
    n_qubits: Qubits
    angles: Angles | None = None
    """None for no RY gates."""
    entangled: bool
    shots: Shots | None = None
    seed: Seed | None = None

    @model_validator(mode="after")
    def _an_angle_a_qubit(self) -> Self:
        check_angles(self.angles, self.n_qubits)
        return self

    def part_shapes(self, shape: Shape) -> list[Shape]:
        return [in_blocks(shape, 1 << self.n_qubits)]


def check_angles(angles: Angles | None, n_qubits: int | None) -> None:
    if isinstance(angles, tuple) and n_qubits not in (None, len(angles)):
        raise ValueError(
            f"{len(angles)} angles do not suit {n_qubits} qubits; give one for each, or one number for all"
        )


def usual_qubits(shape: Shape) -> int:
    """The largest blocks that fill the rows, unless those are too small to spread anything."""
    rows, columns = matrix_of(shape)
    fitting = (columns & -columns).bit_length() - 1
    return min(fitting if fitting >= 4 else max((rows * columns - 1).bit_length(), 1), 8)


class Haar(BaseForm):
    form: Literal["haar"] = "haar"
    size: HaarSize
    seed: Seed

    def part_shapes(self, shape: Shape) -> list[Shape]:
        return [in_blocks(shape, self.size)]


def usual_haar_size(shape: Shape) -> int:
    return next((size for size in range(64, 15, -1) if matrix_of(shape)[1] % size == 0), 64)


class Routed(BaseForm):
    """Rows in groups, the most sensitive first."""

    form: Literal["routed"] = "routed"
    counts: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=256)]

    @property
    def index_bits(self) -> int:
        return (len(self.counts) - 1).bit_length()

    def own_bytes(self, shape: Shape) -> int:
        return -(-sum(self.counts) * self.index_bits // 8)

    def part_shapes(self, shape: Shape) -> list[Shape]:
        rows, columns = matrix_of(shape)
        if sum(self.counts) != rows:
            raise InputError(f"groups of {list(self.counts)} rows do not add up to the {rows} that there are")
        return [(count, columns) for count in self.counts]


class Product(BaseForm):
    """The transpose of the first part times the second."""

    form: Literal["product"] = "product"
    rank: PositiveInt

    def part_shapes(self, shape: Shape) -> list[Shape]:
        return [(self.rank, length) for length in matrix_of(shape)]


class Sparse(BaseForm):
    """The values of greatest magnitude, and where they go."""

    form: Literal["sparse"] = "sparse"
    keep: NonNegativeInt

    def listed(self, shape: Shape) -> bool:
        """Whether a list of positions is shorter than a mask."""
        return 32 * self.keep < math.prod(shape) <= 1 << 32 or not self.keep

    def own_bytes(self, shape: Shape) -> int:
        if self.keep > math.prod(shape):
            raise InputError(f"it cannot keep {self.keep} of {math.prod(shape)} values")
        return 4 * self.keep if self.listed(shape) else -(-math.prod(shape) // 8)

    def part_shapes(self, shape: Shape) -> list[Shape]:
        return [(self.keep,)] if self.keep else []


class Sum(BaseForm):
    """A first stage, and what it missed."""

    form: Literal["sum"] = "sum"

    def part_shapes(self, shape: Shape) -> list[Shape]:
        return [shape, shape]


class Split(BaseForm):
    form: Literal["split"] = "split"
    axis: NonNegativeInt

    def part_shapes(self, shape: Shape) -> list[Shape]:
        if self.axis >= len(shape) or shape[self.axis] < 2:
            raise InputError(f"{list(shape)} cannot be halved along axis {self.axis}")
        first = first_half(shape[self.axis])
        return [(*shape[: self.axis], length, *shape[self.axis + 1 :]) for length in (first, shape[self.axis] - first)]


def first_half(length: int) -> int:
    return (length + 1) // 2


StorageForm = Annotated[
    Raw | Leaf | Balanced | Circuit | Haar | Routed | Product | Sparse | Sum | Split, Field(discriminator="form")
]
OPEN = Leaf(format="F32")


def grown(form: StorageForm, shape: Shape, grow: Callable[[Shape], StorageForm]) -> StorageForm:
    """With each leaf replaced. A sum's first stage is left alone, since its residual depends on it."""
    if isinstance(form, Leaf):
        return grow(shape)
    kept = int(isinstance(form, Sum))
    parts = [grown(part, inner, grow) for part, inner in form.inside(shape)[kept:]]
    return form.model_copy(update={"parts": (*form.parts[:kept], *parts)})


def every_form(form: StorageForm) -> Iterator[StorageForm]:
    yield form
    for part in form.parts:
        yield from every_form(part)


def circuits_in(form: StorageForm, shape: Shape) -> Iterator[tuple[Circuit, int]]:
    """Each with the number of its blocks."""
    if isinstance(form, Circuit):
        yield form, math.prod(form.part_shapes(shape)[0]) >> form.n_qubits
    for part in form.inside(shape):
        yield from circuits_in(*part)


def family_names(form: StorageForm) -> str:
    names = [format_named(leaf.format).label for leaf in every_form(form) if isinstance(leaf, Leaf)]
    return "+".join(dict.fromkeys(names)) or "zeros"


_DECISIONS = {
    "sum": "RECONSTRUCTED",
    "product": "FACTORIZE",
    "sparse": "PRUNED",
    "routed": "ROUTED",
    "circuit": "QUANTUM-ENCODED",
}


def decision_of(form: StorageForm, dtype: str) -> str:
    """Forms combine. The decision is named after the first of these that is there."""
    if isinstance(form, Raw) or (isinstance(form, Leaf) and form.format == dtype):
        return "PRESERVE"
    present = {inner.form for inner in every_form(form)}
    return next((decision for name, decision in _DECISIONS.items() if name in present), "QUANTIZE")
