"""Experts that were saved stacked, as transformers holds them in memory, under the names that they have on the Hub."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..sources.tensor import Tensor
from ..sources.windows import Slices

_STACK = re.compile(r"(.*)\.mlp\.experts\.(gate_up_proj|down_proj)")
_HUB_NAMES = {
    "mixtral": ("block_sparse_moe", {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}),
    "qwen3_moe": ("mlp", {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}),
}


class View(NamedTuple):
    tensor: Tensor
    whole: str
    slices: Slices | None
    """Of the whole, naming every axis."""


def expert_views(tensors: Mapping[str, Tensor], model_type: str) -> dict[str, View]:
    if model_type not in _HUB_NAMES:
        return {}
    (block, matrices), views = _HUB_NAMES[model_type], []
    for name, stack in tensors.items():
        if not (found := _STACK.fullmatch(name)) or len(stack.shape) != 3 or not stack.numeric:
            continue
        (experts, height, columns), own = stack.shape, matrices[found[2]]
        for expert in range(experts):
            for at, matrix in enumerate(own):
                low, high = at * height // len(own), (at + 1) * height // len(own)
                rows = range(expert * height + low, expert * height + high)
                part = stack.part(f"{found[1]}.{block}.experts.{expert}.{matrix}.weight", rows)
                views.append(View(part, name, ((expert, expert + 1), (low, high), (0, columns))))
        if block != "mlp" and (router := tensors.get(f"{found[1]}.mlp.gate.weight")):
            views.append(View(replace(router, name=f"{found[1]}.{block}.gate.weight"), router.name, None))
    return {view.tensor.name: view for view in views if view.tensor.name not in tensors}
