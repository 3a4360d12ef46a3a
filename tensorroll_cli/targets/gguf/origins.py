"""What a GGUF file says of where its tensors came from, so that `restore` can put them back."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ...models.parameters import Parameter
from ...runtime.documents import Document, load_json, parse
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
    """It is these rows of each matrix of a source that is a stack too."""


class Origins(Document):
    origins_version: Literal[1] = 1
    tensors: dict[str, Origin]
    """A `*` in both names stands for any layer."""

    def of(self, name: str) -> Origin | None:
        if name in self.tensors or not (layer := re.match(r"blk\.(\d+)\.", name)):
            return self.tensors.get(name)
        found = self.tensors.get(name.replace(layer[1], "*", 1))
        return found and found.model_copy(update={"source": found.source.replace("*", layer[1], 1)})


def _source(one: Parameter) -> dict[str, object]:
    if one.within:
        return {"source": one.within.whole, "rows": one.within.slices and one.within.slices[1]}
    if one.expert:
        return {"source": one.source.name.replace(".experts.0.", ".experts.#.", 1), "experts": True}
    return {"source": one.source.name}


def describe(parameters: Sequence[Parameter]) -> str:
    names, tensors = {one.source.name: one.standard_name for one in parameters}, dict[str, Origin]()
    dtypes = defaultdict(set)
    for one in parameters:
        dtypes[one.standard_name].add(one.source.dtype)
    for one in (one for one in parameters if not (one.expert and one.expert.number)):
        facts = {"transposed": one.transposed or None, "order": one.order or None, "twin": names.get(one.twin or "")}
        dtype = one.source.dtype if len(dtypes[one.standard_name]) == 1 else "F32"
        origin = Origin.model_validate({"dtype": dtype, "added": one.added or None, **facts, **_source(one)})
        name, source = (text.replace(f".{one.layer}.", ".*.", 1) for text in (one.standard_name, origin.source))
        general = origin.model_copy(update={"source": source})
        if tensors.setdefault(name, general) != general:
            tensors[one.standard_name] = origin
    return compact(Origins(tensors=tensors).as_json())


def read_origins(path: Path, header: Header) -> Origins:
    try:
        return parse(Origins, load_json(str(header.metadata[KEY]), f"{path}: {KEY}"), path)
    except KeyError:
        return Origins(tensors={})
    except ValueError as error:
        raise InputError(f"{path}: its {KEY} is damaged; copy or build it again") from error
