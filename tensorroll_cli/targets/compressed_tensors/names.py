"""What the folder calls each tensor, and how its config names a module so that transformers and vLLM both find it."""

import re

from ...models.families import vision_model_of
from ...models.families.base import Family
from ...models.language import LanguageModel
from ...models.parameters import HEAD, KEY, ROUTER, VALUE, Parameter
from ...models.prefixes import TOWER, Prefixes
from ...runtime.errors import InputError, some
from ...runtime.observer import warn
from ...sources.safetensors.file import own_metadata
from ..unused import harmless_tensors, unknown_tensors, vision_tensors

EXPERTS, _ROUTERS = r"re:.*\.experts\.\d+\.\w+$", r"re:.*\.(mlp|block_sparse_moe)\.gate$"
"""The runtimes name these each in their own way, and transformers finds the experts' scheme by the word in it."""
_SIGLIP = re.compile(r"(?<=vision_tower\.)(?=embeddings\.|encoder\.|post_layernorm\.|head\.)")
"""Where transformers 5 leaves out a level that vLLM needs."""
_EMBEDDERS = ("vision_embedder", "embed_vision")
"""transformers makes one module of the two."""


def left_out(language: LanguageModel) -> dict[str, str]:
    """vLLM refuses a folder with a tensor that its model lacks. A model's own code may want it."""
    checkpoint = language.checkpoint
    config = checkpoint.side_file("config.json")
    unknown = unknown_tensors(language)
    towers = vision_tensors(language)
    wrapped = Prefixes(config, headless=False).wrapped
    if wrapped and own_metadata(language.embedding.source.path).get("format") == "mlx":
        raise InputError(
            f"{checkpoint.source.model}: it was saved by MLX, which drops or rearranges the vision tower that this "
            "folder needs; give the checkpoint that it was converted from"
        )
    if not wrapped:
        unknown += towers
    if unknown and not config.get("auto_map"):
        warn(f"dropped, because vLLM and transformers have no place for them: {some(unknown)}")
        return harmless_tensors(language, "the model") | dict.fromkeys(unknown, "the model has no place for it")
    return harmless_tensors(language, "the model")


class Names:
    def __init__(self, language: LanguageModel) -> None:
        config = language.checkpoint.side_file("config.json")
        self._prefixes = Prefixes(config, headless=not language.purpose.generates)
        vision_model = vision_model_of(config)
        self._has_siglip = bool(vision_model and vision_model.has_siglip)
        self._aliases = language.family.vllm_aliases
        self._with_values = {parameter.layer for parameter in language.parameters if parameter.role == VALUE}
        self._draft_layers = language.draft_layers

    def stored(self, name: str) -> str:
        name = self._prefixes.loadable(name)
        return _SIGLIP.sub("vision_model.", name, count=1) if self._has_siglip else name

    @property
    def drafts(self) -> list[str]:
        """Whole layers, as vLLM gives the modules in them other names."""
        return [_anything_in(layer) for layer in self._draft_layers]

    def target(self, name: str, parameter: Parameter | None) -> str:
        """A module's name, or a pattern where that depends on the class that loads it."""
        module = name.removesuffix(".weight")
        bare = Family.bare_name(name).removesuffix(".weight")
        if not (parameter and parameter.standard_name):
            return self._of_another_part(bare)
        if parameter.expert:
            return EXPERTS
        if parameter.role == ROUTER and module.endswith(".gate"):
            return _ROUTERS
        pattern = re.escape(bare)
        for level, alias in self._aliases.items():
            pattern = pattern.replace(rf"\.{level}\.", rf"\.({level}|{alias})\.")
        if parameter.role == KEY and parameter.layer not in self._with_values:  # vLLM loads its keys as values too.
            pattern = pattern.replace("k_proj", "[kv]_proj")
        plain = module == (bare if parameter.role == HEAD else f"model.{bare}") and not self._prefixes.wrapped
        if plain and pattern == re.escape(bare):
            return module
        return rf"re:^(model\.|language_model\.)*{pattern.replace('_experts', '_expert[s]')}$"

    def _of_another_part(self, bare: str) -> str:
        """vLLM's vision towers fuse modules, and transformers' leave out or add levels of their names."""
        if tower := TOWER.match(bare):
            return f"re:.*({'|'.join(_EMBEDDERS)}).*" if tower[1] in _EMBEDDERS else f"re:.*{tower[1]}.*"
        layer = next((layer for layer in self._draft_layers if bare.startswith(layer)), None)
        return _anything_in(layer) if layer else rf"re:(.*\.)?{re.escape(bare)}$"


def _anything_in(layer: str) -> str:
    return rf"re:^(model\.|language_model\.)*{re.escape(layer)}.*"
