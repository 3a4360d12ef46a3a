"""What the tensors of `mlx_lm.lora`'s adapter did in the model as it was trained."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from ...runtime.errors import some
from ..tensor import Tensor
from .config import CONFIG, MlxConfig
from .coverage import IN_LAYER, is_built, text_layers
from .merging import Factor
from .placing import Merge, Product
from .sites import EMBEDDING, common_name

_FACTORS, _MAGNITUDES = ("lora_a", "lora_b"), "m"
_STACK = re.compile(r"\.(switch_mlp|experts\.switch_glu|experts)\.(?=\w+_proj$)")


def _weight_of(module: str, expert: int = 0) -> str:
    return _STACK.sub(f".experts.{expert}.", module) + ".weight"


class MlxAdapter:
    def __init__(self, merge: Merge, config: MlxConfig) -> None:
        self._merge, self._config = merge, config

    def apply(self, stored: Sequence[Tensor]) -> None:
        modules = defaultdict[str, dict[str, Tensor]](dict)
        for tensor in stored:
            module, _, part = tensor.name.rpartition(".")
            if part not in (*_FACTORS, _MAGNITUDES) or not tensor.numeric:
                self._merge.refuse_unknown([tensor.name])
            modules[module][part] = tensor
        dora = any(_MAGNITUDES in parts for parts in modules.values())
        for module, parts in modules.items():
            if lacking := [part for part in (*_FACTORS, _MAGNITUDES)[: 3 if dora else 2] if part not in parts]:
                self._merge.refuse_incomplete(f"{module} lacks its {lacking[0]}")
            self._add(module, parts["lora_a"], parts["lora_b"], parts.get(_MAGNITUDES))
        self._refuse_gaps(modules)

    def _add(self, module: str, first: Tensor, second: Tensor, magnitudes: Tensor | None) -> None:
        merge, scale = self._merge, self._config.lora_parameters.scale
        a, b = Factor.of(first), Factor.of(second)
        if _STACK.search(module):  # [experts, rank, inputs] and [experts, outputs, rank].
            experts = first.shape[0]
            if merge.sites.of(_weight_of(module, experts)):
                merge.refuse_base(f"{module} has more experts than the {experts} of its factors")
            for number in range(experts):
                product = Product(a.band(number, experts), b.band(number, experts), scale)
                merge.add(module, merge.site(_weight_of(module, number)), product)
        elif EMBEDDING.fullmatch(common_name(_weight_of(module))):  # It serves as a tied head with its factors.
            merge.add(module, merge.site(_weight_of(module)), Product(b, a, scale, magnitudes), both_ends=True)
        else:
            merge.add(module, merge.site(_weight_of(module)), Product(a.turned(), b.turned(), scale, magnitudes))

    def _refuse_gaps(self, modules: Collection[str]) -> None:
        merge, config = self._merge, self._config
        layers = [layer for layer in map(IN_LAYER.fullmatch, modules) if layer]
        stack = layers[0]["stack"] if layers else "model.layers"
        kinds = config.lora_parameters.keys or {layer["kind"] for layer in layers}
        numbers = range(min(text_layers(merge), len(merge.base.tensors)))[-max(config.num_layers, 0) :]
        wanted = [f"{stack}.{number}.{kind}" for number in numbers for kind in kinds if is_built(merge, number, kind)]
        if lacking := [module for module in wanted if module not in modules and merge.sites.of(_weight_of(module))]:
            merge.refuse_incomplete(
                f"{CONFIG} says that it trains {some(sorted(lacking))}, but it has nothing for that"
            )
