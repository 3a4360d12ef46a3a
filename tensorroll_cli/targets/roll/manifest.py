"""What a container's header says of the tensors that safetensors itself cannot describe."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Literal

from pydantic import NonNegativeInt

from ...checkpoint.windows import Slices, spans_of
from ...documents import Document
from ...errors import InputError
from ...formats.forms import Form


class Part(Document):
    data: str
    """The key of its bytes in the file. Parts that are the same share one."""
    slices: Slices | None = None
    form: Form


class Described(Document):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    parts: tuple[Part, ...]


class Manifest(Document):
    roll_version: Literal[1] = 1
    name: str | None = None
    revision: str | None = None
    license: str | None = None
    tensors: dict[str, Described]


def check_tiling(shape: tuple[int, ...], windows: Sequence[Slices | None]) -> None:
    boxes = [spans_of(slices, shape) for slices in windows]
    for one, other in combinations(boxes, 2):
        if all(a.start < b.stop and b.start < a.stop for a, b in zip(one, other, strict=True)):
            raise InputError("two of its parts overlap")
    if not boxes or sum(math.prod(span.stop - span.start for span in box) for box in boxes) != math.prod(shape):
        raise InputError(f"its parts do not fill its shape, {list(shape)}")
