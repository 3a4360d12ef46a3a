"""What a GGUF file says of where its tensors came from, so that `restore` can put them back."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from ...models.parameters import Padding, Parameter, Widths
from ...runtime.documents import Document, StatedShape, load_json, parse
from ...runtime.errors import InputError
from ...sources.gguf.header import Header
from ..safetensors_header import compact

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
        if name in self.tensors or not (layer := re.match(r"blk\.(\d+)\.", name)):
            return self.tensors.get(name)
        found = self.tensors.get(name.replace(layer[1], "*", 1))
        return found and found.model_copy(update={"source": found.source.replace("*", layer[1], 1)})


def _source(one: Parameter, heights: Mapping[str, int]) -> dict[str, object]:
    if view := one.within:
        rows, in_matrix = view.slices and view.slices[-2], len(view.slices or ()) == 2
        step = heights[view.whole] // one.expert.of if one.expert and in_matrix else None
        return {"source": view.whole, "rows": rows, "step": step, "parity": view.parity}
    if one.expert:
        return {"source": one.source.name.replace(".experts.0.", ".experts.#.", 1), "experts": True}
    return {"source": one.source.name}


def describe(parameters: Sequence[Parameter], padded: Widths | None = None) -> str:
    names, tensors = {one.source.name: one.standard_name for one in parameters}, dict[str, Origin]()
    dtypes, heights = defaultdict(set), Counter[str]()
    for one in parameters:
        dtypes[one.standard_name].add(one.source.dtype if one.source.numeric else "F32")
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
        dtype = "F32" if len(own := dtypes[one.standard_name]) > 1 else min(own)
        origin = Origin.model_validate({"dtype": dtype, **facts, **_source(one, heights)})
        name, source = (text.replace(f".{one.layer}.", ".*.", 1) for text in (one.standard_name, origin.source))
        general = origin.model_copy(update={"source": source})
        if tensors.setdefault(name, general) != general:
            tensors[one.standard_name] = origin
    return compact(Origins(tensors=tensors, padded=padded).as_json())


def read_origins(path: Path, header: Header) -> Origins:
    try:
        return parse(Origins, load_json(str(header.metadata[KEY]), f"{path}: {KEY}"), path)
    except KeyError:
        return Origins(tensors={})
    except ValueError as error:
        raise InputError(f"{path}: its {KEY} is damaged; copy or build it again") from error
