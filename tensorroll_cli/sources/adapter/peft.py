"""What the tensors of peft's adapter did in the model as it was trained."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...runtime.errors import InputError, some
from ..tensor import Tensor
from .config import CONFIG, PeftConfig
from .coverage import expert_modules, layer_modules
from .merging import AddedBias, Factor, ReplacedRows, merged
from .placing import Merge, Product
from .sites import Site, common_name

_KEY = re.compile(
    r"(base_model\.model\.)?(?P<module>.+?)(?P<inner>(\.(base_layer|modules_to_save|original_module|token_adapter))*)\."
    r"(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(\.weight)?|\w+)"
)
_TOKENS, _MAGNITUDES, _BIAS = "trainable_tokens_delta", "lora_magnitude_vector", "lora_B.bias"
Parts = dict[str, Tensor]


class PeftAdapter:
    def __init__(self, merge: Merge, config: PeftConfig) -> None:
        self._merge = merge
        self._config = config
        self._path = merge.adapter.folder / CONFIG
        self._copies, self._tokens = Parts(), Parts()
        """By the name of the weight."""
        self._factors = defaultdict[str, Parts](dict)
        """By the name of a module, or of a parameter in `target_parameters`."""
        self._parameters = set[str]()

    def apply(self, stored: Sequence[Tensor]) -> None:
        for tensor in stored:
            self._sort(tensor)
        self._refuse_gaps()
        self._apply_copies()
        self._apply_tokens()
        self._apply_factors()

    def _sort(self, tensor: Tensor) -> None:
        """A weight of the base that was saved along takes its place at once."""
        key = _KEY.fullmatch(tensor.name)
        if not (key and tensor.numeric):
            self._merge.refuse_unknown([tensor.name])
        module = key["module"]
        part = key["part"].removesuffix(".weight")
        if part == _TOKENS:
            self._tokens[f"{module}.weight"] = tensor
        elif part.startswith("lora_"):
            self._factors[self._adapted(module, key["inner"].count("base_layer"), tensor)][part] = tensor
        elif self._config.copies(module) and "original_module" not in key["inner"]:
            self._copies[f"{module}.{part}"] = tensor
        else:
            self._merge.replace(f"{module}.{part}", tensor, both_ends=True)

    def _parameters_of(self, module: str) -> list[str]:
        """A target such as `down_proj` is a parameter only of some modules."""
        sites = self._merge.sites
        names = self._config.parameters_of(module)
        return [name for name in names if sites.tensor(f"{module}.{name}") or self._stack_shape(f"{module}.{name}")]

    def _adapted(self, module: str, depth: int, tensor: Tensor) -> str:
        """peft wraps a module once for each of its targeted parameters, so the last one's factors lie outermost."""
        parameters = self._parameters_of(module)
        if depth >= max(len(parameters), 1):
            self._merge.refuse_unknown([tensor.name])
        if not parameters:
            return module
        name = f"{module}.{parameters[-1 - depth]}"
        self._parameters.add(name)
        return name

    def _refuse_gaps(self) -> None:
        merge, config = self._merge, self._config
        listed = not isinstance(config.target_modules, str)
        modules = dict(layer_modules(merge, [*self._factors, *self._copies], untouched_text=listed))
        ends = [name.removesuffix(".weight") for name in (merge.embedding, merge.head) if name and merge.sites.of(name)]
        if config.ensure_weight_tying and merge.tied:
            ends = ends[:1]
        matrices = [module for module, axes in modules.items() if axes == 2]
        wanted = [f"{module}.weight" for module in config.targets(matrices + (ends if listed else []), self._path)]
        wanted += [f"{module}.{name}" for module in expert_modules(merge) for name in self._parameters_of(module)]
        adapted = {common_name(name if name in self._parameters else f"{name}.weight") for name in self._factors}
        lacking = [name for name in wanted if common_name(name) not in adapted]
        copied = set(map(common_name, self._copies))
        copies = [f"{module}.weight" for module in config.named_copies([*modules, *ends])]
        lacking += [name for name in copies if common_name(name) not in copied]
        if lacking:
            merge.refuse_incomplete(
                f"{CONFIG} says that it trains {some(sorted(lacking))}, but it has nothing for that"
            )
        if config.trainable_token_indices and not self._tokens:
            merge.refuse_incomplete(f"{CONFIG} has trainable_token_indices, but it has no rows for them")
        if (config.target_modules or config.target_parameters) and not self._factors:
            merge.refuse_incomplete("it has no LoRA factors")

    def _apply_copies(self) -> None:
        for name, tensor in self._copies.items():
            self._merge.replace(name, tensor, both_ends=self._config.ties_copies)

    def _apply_tokens(self) -> None:
        """A tied head follows the embedding's trained rows, unless it has its own, or is a copy."""
        merge = self._merge
        apart = {merge.tensor(name).name for name in (*self._tokens, *self._copies)}
        for name, rows in self._tokens.items():
            base = merge.tensor(name)
            places = self._config.trained_tokens(name.removesuffix(".weight"))
            if rows.shape != (len(places), base.shape[-1]) or not all(0 <= place < base.shape[0] for place in places):
                merge.refuse_base(f"its trainable_token_indices do not suit {name}, of the shape {list(base.shape)}")
            merge.store(merged(ReplacedRows(base, rows, places)), both_ends=merge.head not in apart)

    def _apply_factors(self) -> None:
        merge, config = self._merge, self._config
        settings = config.ranks_and_scales(list(self._factors), self._path)
        products = {name: self._product(name, parts, settings[name][1]) for name, parts in self._factors.items()}
        stacks = {name: products.pop(name) for name in sorted(self._parameters) if self._stack_shape(name)}
        self._apply_stacks(stacks, {name: settings[name][0] for name in stacks})
        sites = {name: merge.site(name if name in self._parameters else f"{name}.weight") for name in products}
        ends = {site.tensor: name for name, site in sites.items() if merge.is_tied_end(site.tensor)}
        # peft gives a tied head the embedding's factors, but a scale and magnitudes of its own.
        follows = config.ensure_weight_tying and merge.embedding in ends and not (config.use_dora or merge.untied)
        follows = follows and len({settings[name] for name in ends.values()}) == 1
        follows = follows and (len(ends) == 2 or any(name.endswith("embed_tokens") for name in ends.values()))
        for name, product in products.items():
            site, parts = sites[name], self._factors[name]
            self._check_rank(name, product, settings[name][0])
            if not (follows and site.tensor == merge.head):
                table = "lora_embedding_A" in parts
                merge.add(name, site._replace(transposed=True) if table else site, product, both_ends=follows)
            if _BIAS in parts:
                self._add_bias(name, parts[_BIAS], product.scale)

    def _product(self, name: str, parts: Parts, scale: float) -> Product:
        prefix = "lora_embedding_" if any(part.startswith("lora_embedding_") for part in parts) else "lora_"
        wanted = [f"{prefix}A", f"{prefix}B", *([_MAGNITUDES] if self._config.use_dora else [])]
        if others := [tensor.name for part, tensor in parts.items() if part not in (*wanted, _BIAS)]:
            self._merge.refuse_unknown(others)
        if lacking := [part for part in wanted if part not in parts]:
            self._merge.refuse_incomplete(f"{name} lacks its {lacking[0]}")
        down, up = parts[wanted[0]], parts[wanted[1]]
        if min(len(down.shape), len(up.shape)) < 2:
            self._merge.refuse_incomplete(f"the factors of {name} are flat, as one process's share of them is")
        return Product(Factor.of(down), Factor.of(up), scale, parts.get(_MAGNITUDES))

    def _check_rank(self, name: str, product: Product, rank: int) -> None:
        if product.down.shape[0] != rank and product.up.shape[1] != rank:
            raise InputError(f"{self._path}: it gives {name} the rank {rank}, but its weights have another; correct it")

    def _add_bias(self, module: str, bias: Tensor, scale: float) -> None:
        base = self._merge.tensor(f"{module}.bias")
        if bias.shape != base.shape:
            self._merge.refuse_base(f"{module} has {base.shape[0]} outputs, unlike its bias")
        self._merge.store(merged(AddedBias(base, bias, scale)))

    def _stack_shape(self, name: str) -> tuple[int, ...] | None:
        """Of a parameter that transformers holds as a stack of experts, however the checkpoint has them."""
        sites = self._merge.sites
        if tensor := sites.tensor(name):
            return tensor.shape if len(tensor.shape) == 3 else None
        matrices, experts = _apart(name, 0), 0
        first = sites.tensor(matrices[0])
        while sites.tensor(_apart(name, experts)[0]):
            experts += 1
        return (experts, len(matrices) * first.shape[0], first.shape[-1]) if first else None

    def _apply_stacks(self, products: Mapping[str, Product], ranks: Mapping[str, int]) -> None:
        """A has each expert's rows together, and B has their columns in turn.

        A runs along the middle axis where that is the inputs, and in every model under older releases of peft.
        """
        merge = self._merge
        shapes = {name: self._stack_shape(name) or () for name in products}
        oblong = [name for name, shape in shapes.items() if shape[1] != shape[2]]
        along_middle = merge.sites.stacks_are_transposed
        if oblong:
            along_middle = products[oblong[0]].down.shape[1] == shapes[oblong[0]][1]
        for name, product in products.items():
            experts, height, _ = shapes[name]
            if product.down.shape[0] != experts * ranks[name]:
                merge.refuse_base(f"{name} has {experts} experts, so its factors are not of the rank {ranks[name]}")
            stack = merge.sites.tensor(name)
            for number in range(experts):
                down = product.down.band(number, experts)
                up = replace(product.up, columns=product.up.columns[number::experts])
                if along_middle:
                    down, up = up.turned(), down.turned()
                if stack:
                    sites = [Site(stack.name, range(number * height, (number + 1) * height))]
                else:
                    sites = [merge.site(matrix) for matrix in _apart(name, number)]
                for place, site in enumerate(sites):
                    merge.add(name, site, Product(down, up.band(place, len(sites)), product.scale))


def _apart(stack: str, number: int) -> list[str]:
    """One expert's matrices in a stack, from the top."""
    experts, _, kind = stack.rpartition(".")
    matrices = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    return [f"{experts}.{number}.{matrix}.weight" for matrix in matrices]
