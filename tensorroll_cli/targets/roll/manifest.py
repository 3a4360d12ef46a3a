"""What a container's header says of the tensors that safetensors itself cannot describe."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

from ...formats.forms import StorageForm
from ...runtime import limits
from ...runtime.documents import Document, StatedShape, within
from ...runtime.errors import InputError
from ...sources.windows import Slices, spans_of


class Part(Document):
    data: str
    """The key of its bytes in the file. Parts that are the same share one."""
    slices: Slices | None = None
    form: StorageForm


class Described(Document):
    dtype: str
    shape: StatedShape
    parts: tuple[Part, ...]


class Manifest(Document):
    roll_version: Literal[1] = 1
    name: str | None = None
    revision: str | None = None
    license: str | None = None
    tensors: Annotated[dict[str, Described], within(limits.TENSORS)]


def check_tiling(shape: tuple[int, ...], windows: Sequence[Slices | None]) -> None:
    """In time linear in the parts, however they are cut.

    Boxes tile the shape exactly if their volumes add up to its own under every stretching of the axes. One random
    stretching stands for all: a tiling always passes, and anything else less than once in 2^56 times.
    """
    boxes = [spans_of(slices, shape) for slices in windows]
    volume = sum(math.prod(span.stop - span.start for span in box) for box in boxes)
    if not boxes or volume < math.prod(shape):
        raise InputError(f"its parts do not fill its shape, {list(shape)}")
    if len(boxes) == 1:
        return
    draw = partial(random.Random().getrandbits, 64)
    axes = [defaultdict[int, int](draw) for _ in shape]

    def stretched(box: Sequence[slice]) -> int:
        return math.prod(at[span.stop] - at[span.start] for at, span in zip(axes, box, strict=True))

    if sum(map(stretched, boxes)) != stretched(spans_of(None, shape)):
        raise InputError("two of its parts overlap")
