"""A layer's experts as one tensor of a file. Each is still encoded, and emitted, on its own."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ..runtime.errors import InputError
from ..sources.windows import Slices
from .layout import Stored


def place_in_stack(number: int) -> Slices:
    return (number, number + 1), None, None


def stacked(tensors: Sequence[Stored], holder: str) -> list[tuple[Stored, int]]:
    """The tensors of the file, each with the number of its parts."""
    stacks = {}
    for name, group in groupby(tensors, key=lambda tensor: tensor.name):
        whole, *others = parts = list(group)
        places = [part.slices for part in parts]
        if name in stacks or places not in ([None], list(map(place_in_stack, range(len(parts))))):
            raise InputError(f"{name}: EMIT its experts one after another, from the slices [[0, 1], null, null] on")
        if odd := next((part for part in others if (part.format, part.shape) != (whole.format, whole.shape)), None):
            raise InputError(
                f"{name}: {holder} stacks a layer's experts, so they need one format and shape, but the first is "
                f"{whole.format.name} {list(whole.shape)} and expert {parts.index(odd)} is {odd.format.name} "
                f"{list(odd.shape)}; give them all the same"
            )
        stack = replace(whole, shape=(len(parts), *whole.shape), slices=None) if whole.slices else whole
        stacks[name] = stack, len(parts)
    return list(stacks.values())
