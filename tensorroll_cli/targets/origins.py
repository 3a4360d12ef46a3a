"""What a file with its runtime's own names says of where its tensors came from, so that `restore` can put them back."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import PositiveInt

from ..models.parameters import Padding, Parameter, Widths
from ..runtime.documents import Document, StatedShape, load_json, parse
from ..runtime.errors import InputError
from ..sources.windows import Slices
from .artifact import Encoding, Restorable
from .safetensors_header import compact

KEY = "tensorroll.origins"


class Origin(Document):
    source: str
    dtype: Literal["F32", "F16", "BF16"]
    transposed: Literal[True] | None = None
    order: tuple[int, ...] | None = None
    twin: str | None = None
    """The tensor of the file that stands for it, if it is left out."""
    added: float | None = None
    """What the file's values exceed the source's by."""
    experts: Literal[True] | None = None
    """It is a stack of source tensors, and a `#` in `source` stands for the number of each."""
    rows: tuple[int, int] | None = None
    """It is these rows of the source; or, as a stack, of each matrix of a source that is a stack too."""
    step: PositiveInt | None = None
    """It is a stack and the source is not: each of its matrices has `rows` within a run of this many."""
    parity: Literal[0, 1] | None = None
    """It has only the source's even outputs, or its odd ones."""
    column_order: tuple[int, ...] | None = None
    shape: StatedShape | None = None
    """The source's, where that has other axes."""
    logarithm: Literal[True] | None = None
    """The source has log(-x) for each value x."""
    padding: Padding | None = None


class Origins(Document):
    origins_version: Literal[1] = 1
    tensors: dict[str, Origin]
    """A `*` in both names stands for any layer."""
    padded: Widths | None = None

    def of(self, name: str) -> Origin | None:
        if name in self.tensors or not (layer := re.search(r"\.(\d+)\.", name)):
            return self.tensors.get(name)
        found = self.tensors.get(name.replace(layer[0], ".*.", 1))
        return found and found.model_copy(update={"source": found.source.replace("*", layer[1], 1)})


def _source(one: Parameter, heights: Mapping[str, int]) -> dict[str, object]:
    if view := one.within:
        rows, in_matrix = view.slices and view.slices[-2], len(view.slices or ()) == 2
        step = heights[view.whole] // one.expert.of if one.expert and in_matrix else None
        return {"source": view.whole, "rows": rows, "step": step, "parity": view.parity}
    if one.expert:
        return {"source": one.source.name.replace(".experts.0.", ".experts.#.", 1), "experts": True}
    return {"source": one.source.name}


def describe(parameters: Sequence[Parameter], named: Callable[[Parameter], str], padded: Widths | None = None) -> str:
    """`named` gives a parameter's name in the file."""
    names, tensors = {one.source.name: named(one) for one in parameters}, dict[str, Origin]()
    dtypes, heights = defaultdict(set), Counter[str]()
    for one in parameters:
        dtypes[named(one)].add(one.source.dtype if one.source.numeric else "F32")
        heights[one.source_names[-1]] += one.source.shape[0]
    for one in (one for one in parameters if not (one.expert and one.expert.number)):
        changes: dict[str, object] = {
            "transposed": one.transposed or (one.within and one.within.transposed),
            "order": one.order,
            "column_order": one.column_order,
            "padding": one.padding,
        }
        changes |= {"added": one.added, "shape": one.source_shape, "logarithm": one.logarithm}
        facts = {key: value for key, value in changes.items() if value} | {"twin": names.get(one.twin or "")}
        dtype = "F32" if len(own := dtypes[named(one)]) > 1 else min(own)
        origin = Origin.model_validate({"dtype": dtype, **facts, **_source(one, heights)})
        name, source = (text.replace(f".{one.layer}.", ".*.", 1) for text in (named(one), origin.source))
        general = origin.model_copy(update={"source": source})
        if tensors.setdefault(name, general) != general:
            tensors[named(one)] = origin
    return compact(Origins(tensors=tensors, padded=padded).as_json())


def read_origins(path: Path, text: object) -> Origins:
    """`text` is what the file has under KEY, if anything."""
    try:
        return Origins(tensors={}) if text is None else parse(Origins, load_json(str(text), f"{path}: {KEY}"), path)
    except ValueError as error:
        raise InputError(f"{path}: its {KEY} is damaged; copy or build it again") from error


class Held(NamedTuple):
    """A tensor of the file."""

    shape: tuple[int, ...]
    encoding: Callable[[int | None], Encoding]
    """Of all of it, or of one matrix of a stack."""


def restorables_of(path: Path, origins: Origins, held: Mapping[str, Held]) -> list[Restorable]:
    """A file that does not say where its tensors came from gives them in F32, under its own names."""
    twins = {name: held[one.twin] for name, one in origins.tensors.items() if one.twin and one.twin in held}
    bands = defaultdict[str, list[Restorable]](list)
    for name, tensor in (*held.items(), *(one for one in twins.items() if one[0] not in held)):
        if origin := origins.of(name) if origins.tensors else Origin(source=name, dtype="F32"):
            if (origin.experts or origin.rows) and len(tensor.shape) not in ((3,) if origin.experts else (2, 3)):
                raise InputError(f"{path}: {name} is said to be a stack of experts, but is not; build it again")
            for band in _of_origin(tensor, origin):
                bands[band.name].append(band)
    return [band for own in bands.values() for band in _in_order(own)]


def _of_origin(tensor: Held, origin: Origin) -> Iterator[Restorable]:
    whole = Restorable(
        origin.source,
        origin.dtype,
        shape := tensor.shape,
        (tensor.encoding(None),),
        bool(origin.transposed),
        origin.order or (),
        origin.added or 0,
        column_order=origin.column_order or (),
        source_shape=origin.shape,
        logarithm=bool(origin.logarithm),
    )
    if not (origin.experts or origin.rows):
        yield _as_half(whole, origin.parity, -1)
        return
    columns = 0, shape[-2 if origin.transposed else -1] * (1 if origin.parity is None else 2)
    if len(shape) == 2:
        yield replace(whole, slices=(origin.rows, columns))
        return
    for number in range(shape[0]):
        name, parts = origin.source.replace("#", str(number), 1), (tensor.encoding(number),)
        slices: Slices | None = origin.rows and ((number, number + 1), origin.rows, columns)
        if origin.rows and (step := origin.step):
            slices = (number * step + origin.rows[0], number * step + origin.rows[1]), columns
        yield _as_half(replace(whole, name=name, shape=shape[1:], parts=parts, slices=slices), origin.parity, 0)


def _as_half(tensor: Restorable, parity: int | None, axis: int) -> Restorable:
    """Of one with twice the outputs: all the even ones, and then all the odd ones. `axis` is the first or the last."""
    if parity is None:
        return tensor
    shape, slices = list(tensor.shape), list[tuple[int, int] | None]([None] * len(tensor.shape))
    length = shape[axis]
    shape[axis], slices[axis] = 2 * length, (parity * length, (parity + 1) * length)
    order = (*range(0, 2 * length, 2), *range(1, 2 * length, 2))
    half = replace(tensor, shape=tuple(shape), parts=(tensor.parts[0]._replace(slices=tuple(slices)),))
    return replace(half, column_order=order) if axis else replace(half, order=order)


def _in_order(bands: list[Restorable]) -> Iterator[Restorable]:
    """The two halves of a band become one."""
    for _, group in groupby(sorted(bands, key=lambda band: band.slices or ()), key=lambda band: band.slices):
        first, *others = group
        if first.parts[0].slices:
            yield replace(first, parts=tuple(part for half in (first, *others) for part in half.parts))
        else:
            yield from (first, *others)
