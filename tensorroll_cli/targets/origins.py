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
from ..models.steps import (
    ColumnsReordered,
    NegativeExponential,
    Raised,
    Reshaped,
    RowsReordered,
    Step,
    Steps,
    Transposed,
    reordering_columns,
    reordering_rows,
)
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

    def steps(self, shape: tuple[int, ...]) -> Steps:
        """For a tensor that the file has in that shape. The stored keys leave only this order of steps."""
        steps: list[Step] = [Transposed()] if self.transposed else []
        steps += [Reshaped(self.shape, shape)] if self.shape else []
        steps += [*reordering_rows(self.order or ()), *reordering_columns(self.column_order or ())]
        steps += [Raised(self.added)] if self.added else []
        steps += [NegativeExponential()] if self.logarithm else []
        return tuple(steps)


def _stored_keys(step: Step) -> dict[str, object]:
    match step:
        case Transposed():
            return {"transposed": True}
        case Reshaped():
            return {"shape": step.before}
        case RowsReordered():
            return {"order": step.order}
        case ColumnsReordered():
            return {"column_order": step.order}
        case Raised():
            return {"added": step.by}
        case NegativeExponential():
            return {"logarithm": True}
    raise NotImplementedError(f"{KEY} has no key for {step}")


class Origins(Document):
    origins_version: Literal[1] = 1
    tensors: dict[str, Origin]
    """A `*` in both names stands for any layer."""
    padded: Widths | None = None

    def of(self, name: str) -> Origin | None:
        layer = re.search(r"\.(\d+)\.", name)
        if name in self.tensors or not layer:
            return self.tensors.get(name)
        general = self.tensors.get(name.replace(layer[0], ".*.", 1))
        return general and general.model_copy(update={"source": general.source.replace("*", layer[1], 1)})


def _place_in_source(parameter: Parameter, heights: Mapping[str, int]) -> dict[str, object]:
    view, expert = parameter.within, parameter.expert
    if view:
        rows = view.slices and view.slices[-2]
        in_matrix = len(view.slices or ()) == 2
        step = heights[view.whole] // expert.of if expert and in_matrix else None
        turned = {"transposed": True} if view.transposed else {}
        return {"source": view.whole, "rows": rows, "step": step, "parity": view.parity, **turned}
    if expert:
        return {"source": parameter.source.name.replace(".experts.0.", ".experts.#.", 1), "experts": True}
    return {"source": parameter.source.name}


def describe(parameters: Sequence[Parameter], named: Callable[[Parameter], str], padded: Widths | None = None) -> str:
    """`named` gives a parameter's name in the file."""
    names = {parameter.source.name: named(parameter) for parameter in parameters}
    dtypes = defaultdict(set)
    heights = Counter[str]()
    for parameter in parameters:
        dtypes[named(parameter)].add(parameter.source.dtype if parameter.source.numeric else "F32")
        heights[parameter.source_names[-1]] += parameter.source.shape[0]
    tensors = dict[str, Origin]()
    for parameter in parameters:
        if parameter.expert and parameter.expert.number:  # The first stands for its stack.
            continue
        name = named(parameter)
        keys = {key: value for step in parameter.steps for key, value in _stored_keys(step).items()}
        keys |= _place_in_source(parameter, heights)
        keys |= {"padding": parameter.padding, "twin": names.get(parameter.twin or "")}
        origin = Origin.model_validate(keys | {"dtype": "F32" if len(dtypes[name]) > 1 else min(dtypes[name])})
        any_layer = f".{parameter.layer}.", ".*.", 1
        general = origin.model_copy(update={"source": origin.source.replace(*any_layer)})
        if tensors.setdefault(name.replace(*any_layer), general) != general:
            tensors[name] = origin
    return compact(Origins(tensors=tensors, padded=padded).as_json())


def read_origins(path: Path, text: object) -> Origins:
    """`text` is what the file has under KEY, if anything."""
    try:
        return Origins(tensors={}) if text is None else parse(Origins, load_json(str(text), f"{path}: {KEY}"), path)
    except ValueError as error:
        raise InputError(f"{path}: its {KEY} is damaged; copy or build it again") from error


class FileTensor(NamedTuple):
    """A tensor of the file."""

    shape: tuple[int, ...]
    encoding: Callable[[int | None], Encoding]
    """Of all of it, or of one matrix of a stack."""


def restorables_of(path: Path, origins: Origins, held: Mapping[str, FileTensor]) -> list[Restorable]:
    """A file that does not say where its tensors came from gives them in F32, under its own names."""
    tensors = dict(held)
    for name, twin in ((name, origin.twin) for name, origin in origins.tensors.items()):
        if twin and twin in held:
            tensors.setdefault(name, held[twin])
    bands = defaultdict[str, list[Restorable]](list)
    for name, tensor in tensors.items():
        if origin := origins.of(name) if origins.tensors else Origin(source=name, dtype="F32"):
            if (origin.experts or origin.rows) and len(tensor.shape) not in ((3,) if origin.experts else (2, 3)):
                raise InputError(f"{path}: {name} is said to be a stack of experts, but is not; build it again")
            for band in _of_origin(tensor, origin):
                bands[band.name].append(band)
    return [band for of_one_source in bands.values() for band in _in_order(of_one_source)]


def _of_origin(tensor: FileTensor, origin: Origin) -> Iterator[Restorable]:
    shape = tensor.shape
    whole = Restorable(origin.source, origin.dtype, shape, (tensor.encoding(None),), origin.steps(shape))
    if not (origin.experts or origin.rows):
        yield _as_half(whole, origin.parity, -1)
        return
    columns = 0, shape[-2 if origin.transposed else -1] * (1 if origin.parity is None else 2)
    if len(shape) == 2:
        yield replace(whole, slices=(origin.rows, columns))
        return
    for number in range(shape[0]):
        name = origin.source.replace("#", str(number), 1)
        parts = (tensor.encoding(number),)
        slices: Slices | None = origin.rows and ((number, number + 1), origin.rows, columns)
        if origin.rows and origin.step:
            first = number * origin.step
            slices = (first + origin.rows[0], first + origin.rows[1]), columns
        yield _as_half(replace(whole, name=name, shape=shape[1:], parts=parts, slices=slices), origin.parity, 0)


def _as_half(tensor: Restorable, parity: int | None, axis: int) -> Restorable:
    """Places it in a tensor with twice the outputs, stored as all the even ones and then all the odd ones.

    `axis` is that of the outputs: the first or the last.
    """
    if parity is None:
        return tensor
    shape = list(tensor.shape)
    slices = list[tuple[int, int] | None]([None] * len(tensor.shape))
    length = shape[axis]
    shape[axis] = 2 * length
    slices[axis] = (parity * length, (parity + 1) * length)
    order = (*range(0, 2 * length, 2), *range(1, 2 * length, 2))
    half = replace(tensor, shape=tuple(shape), parts=(tensor.parts[0]._replace(slices=tuple(slices)),))
    return replace(half, steps=(*tensor.steps, ColumnsReordered(order) if axis else RowsReordered(order)))


def _in_order(bands: list[Restorable]) -> Iterator[Restorable]:
    """The two halves of a band become one."""
    for _, group in groupby(sorted(bands, key=lambda band: band.slices or ()), key=lambda band: band.slices):
        first, *others = group
        if first.parts[0].slices:
            yield replace(first, parts=tuple(part for half in (first, *others) for part in half.parts))
        else:
            yield from (first, *others)
