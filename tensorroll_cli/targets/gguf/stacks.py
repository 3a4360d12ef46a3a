"""A layer's experts are one tensor in GGUF, which is written an expert at a time."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ...formats.block import BlockFormat
from ...runtime.errors import InputError
from ..model import Stored, place_in_stack


class Stack(NamedTuple):
    whole: Stored
    parts: int


def _is_part(tensor: Stored) -> bool:
    return len(tensor.shape) == 2 and len(tensor.slices or ()) == 3 and not (tensor.form or tensor.also)


def stacked(tensors: Sequence[Stored]) -> list[Stack]:
    """The tensors of the file. Any other tensor is a stack of one part, and stays as it is."""
    stacks = {}
    for name, group in groupby(tensors, key=lambda tensor: tensor.name):
        whole, *others = parts = list(group)
        if is_stack := all(map(_is_part, parts)):
            if name in stacks or [part.slices for part in parts] != list(map(place_in_stack, range(len(parts)))):
                raise InputError(f"{name}: EMIT its experts one after another, from the slices [[0, 1], null, null] on")
            if odd := next((one for one in others if (one.format, one.shape) != (whole.format, whole.shape)), None):
                raise InputError(
                    f"{name}: GGUF stacks a layer's experts, so they need one format and shape, but the first is "
                    f"{whole.format.name} {list(whole.shape)} and expert {parts.index(odd)} is {odd.format.name} "
                    f"{list(odd.shape)}; give them all the same"
                )
            whole = Stored(name, whole.format, (len(parts), *whole.shape))
        if (
            name in stacks
            or whole.form
            or whole.slices
            or whole.also
            or not isinstance(whole.format, BlockFormat)
            or (others and not is_stack)
        ):
            raise InputError(f"{name}: GGUF holds a whole tensor in one of its own formats; write a .safetensors")
        stacks[name] = Stack(whole, len(parts))
    return list(stacks.values())
