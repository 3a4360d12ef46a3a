"""From a checkpoint's tensors to a torch model's, a few at a time, by transformers' own renamings and conversions."""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ..formats.arrays import Floats
from ..runtime.errors import InputError
from ..sources import tensor as stored
from ..sources.scan import window_rows, windows

Read = Callable[[stored.Tensor], Floats | Tensor]
"""It may give a packed weight, which must already have its shape."""
_WRAPPERS = re.compile(r"^((model|language_model|transformer|_orig_mod|module)\.)+")
_INTEGERS = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}


def source_values(tensor: stored.Tensor) -> Floats:
    values = np.empty(stored.as_matrix(tensor.shape), np.float32)
    for rows in windows(len(values), window_rows(tensor.shape)):
        values[rows.start : rows.stop] = stored.widened(tensor.read(rows))
    return values


def shaped(values: Floats | Tensor, shape: tuple[int, ...]) -> Tensor:
    """Even an idle `reshape` would decode a packed weight."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def _narrow_values(tensor: stored.Tensor) -> Tensor:
    rows, columns = stored.as_matrix(tensor.shape)
    if tensor.dtype == "BF16":
        return torch.from_numpy(tensor.read(range(rows)).view(np.int16)).view(torch.bfloat16)
    values = torch.empty(rows, columns, dtype=torch.bfloat16)
    for window in windows(rows, window_rows(tensor.shape)):
        values[window.start : window.stop] = torch.from_numpy(tensor.read(window))
    return values


@dataclass(eq=False)
class _Recipe:
    """One conversion may join several tensors, such as a layer's experts, and may give several."""

    first: str
    converter: Any
    sources: list[tuple[stored.Tensor, str | None]] = field(default_factory=list)


class Weights:
    def __init__(self, model: Any, tensors: Mapping[str, stored.Tensor]) -> None:
        """Reads no values: the conversions are rehearsed on shapes alone."""
        self._model, state, transforms = model, model.state_dict(), get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        by_bare_name, recipes = {_WRAPPERS.sub("", name): name for name in state}, dict[str, _Recipe]()
        for key in sorted(tensors, key=loading.dot_natural_key):
            renamed = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            for name, pattern in (renamed, (key, None)):
                if parameter := name if name in state else by_bare_name.get(_WRAPPERS.sub("", name)):
                    recipe = recipes.setdefault(parameter, _Recipe(parameter, by_pattern.get(pattern)))
                    recipe.sources.append((tensors[key], pattern))
                    break

        self._recipes, self.shapes = dict[str, tuple[_Recipe, str]](), dict[str, tuple[int, ...]]()
        for recipe in recipes.values():
            try:
                made = self._made(recipe, lambda tensor: torch.empty(tensor.shape, device="meta"))
            except (RuntimeError, ValueError) as error:
                raise InputError(f"{recipe.sources[0][0].name}: transformers cannot convert it: {error}") from error
            self._recipes |= {name: (recipe, name) for name in made}
            self.shapes |= {name: tuple(values.shape) for name, values in made.items()}
        for pair in model.all_tied_weights_keys.items():
            for absent, present in (pair, pair[::-1]):
                if absent not in self._recipes and present in self._recipes:
                    self._recipes[absent], self.shapes[absent] = self._recipes[present], self.shapes[present]

    def sources(self, name: str) -> list[stored.Tensor]:
        return [tensor for tensor, _ in self._recipes[name][0].sources]

    def sole_source(self, name: str) -> stored.Tensor | None:
        """If it is that tensor, unchanged."""
        return None if self._recipes[name][0].converter else self.sources(name)[0]

    def read(self, names: Iterable[str], values: Read, narrow: Container[str] = ()) -> dict[str, Tensor]:
        """Tied ones share their memory. The `narrow` ones are the checkpoint's own, in BF16."""

        def of(in_bf16: bool, tensor: stored.Tensor) -> Tensor:
            if tensor.numeric:
                return shaped(_narrow_values(tensor) if in_bf16 else values(tensor), tensor.shape)
            data = torch.from_numpy(tensor.raw().read(range(1))[0])
            return data.view(_INTEGERS.get(tensor.dtype, torch.bool)).reshape(tensor.shape)

        wanted = {name: (self._recipes[name][0], name in narrow) for name in names}
        made = {key: self._made(key[0], partial(of, key[1])) for key in dict.fromkeys(wanted.values())}
        return {name: made[key][self._recipes[name][1]].contiguous() for name, key in wanted.items()}

    def _made(self, recipe: _Recipe, of: Callable[[stored.Tensor], Tensor]) -> dict[str, Tensor]:
        if not recipe.converter:
            return {recipe.first: of(recipe.sources[0][0])}
        converter = deepcopy(recipe.converter)
        for tensor, pattern in recipe.sources:
            converter.add_tensor(recipe.first, tensor.name, pattern, partial(of, tensor))
        made = converter.convert(recipe.first, model=self._model, config=self._model.config)
        return {name: values[0] if isinstance(values, list) else values for name, values in made.items()}
