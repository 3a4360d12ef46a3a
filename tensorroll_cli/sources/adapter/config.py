"""adapter_config.json, and the kinds of adapter that are no plain sum."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from pydantic import AliasChoices, Field, PositiveInt

from ...runtime.documents import ExternalDocument, is_present, parse, read_json
from ...runtime.errors import InputError
from ...runtime.patterns import check_pattern, matches

CONFIG, WEIGHTS, MLX_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapters.safetensors"
MERGE_IT = "merge it with peft's `merge_and_unload`, and give the result as the model"
_OTHER_KINDS = {
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "layer_replication": "LoRA on replicated layers",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "LoRA for Megatron",
}
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")
"""The others change the base model when training starts, and the adapter does not hold that change."""
_ENDS = ("embed_tokens", "lm_head")
"""`ensure_weight_tying` acts only on modules of these names."""


class PeftConfig(ExternalDocument):
    weights: ClassVar[str] = WEIGHTS

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: str | tuple[str, ...] | None = None
    target_parameters: tuple[str, ...] | None = None
    exclude_modules: str | tuple[str, ...] | None = None
    layers_to_transform: int | tuple[int, ...] | None = None
    modules_to_save: tuple[str, ...] | None = None
    trainable_token_indices: tuple[int, ...] | dict[str, tuple[int, ...]] | None = None
    ensure_weight_tying: bool = False

    def ranks_and_scales(self, modules: Sequence[str], path: Path) -> dict[str, tuple[int, float]]:
        ranks = _by_pattern(self.rank_pattern or {}, self.r, modules, f"{path}: rank_pattern")
        alphas = _by_pattern(self.alpha_pattern or {}, self.lora_alpha, modules, f"{path}: alpha_pattern")
        return {
            module: (int(rank), alpha / (math.sqrt(rank) if self.use_rslora else rank))
            for module, rank, alpha in zip(modules, ranks, alphas, strict=True)
        }

    def copies(self, module: str) -> bool:
        """Whether the adapter has a module of its own in that one's place."""
        return module.endswith(self.modules_to_save or ())

    def named_copies(self, modules: Sequence[str]) -> set[str]:
        """Those of the modules that it copies by whole parts of their names."""
        return _named(self.modules_to_save, modules, "modules_to_save")

    @property
    def ties_copies(self) -> bool:
        """Whether the head follows a trained copy of the embedding."""
        return self.ensure_weight_tying and any(name.endswith(_ENDS) for name in self.modules_to_save or ())

    def targets(self, modules: Sequence[str], path: Path) -> set[str]:
        """Those of the modules that it gives factors."""
        named = _named(self.target_modules, modules, f"{path}: target_modules")
        named -= _named(self.exclude_modules, modules, f"{path}: exclude_modules")
        copied = [f".{name}." for name in self.modules_to_save or ()]
        return {name for name in named if self._in_its_layers(name) and not any(part in f".{name}." for part in copied)}

    def _in_its_layers(self, module: str) -> bool:
        layers = (self.layers_to_transform,) if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        return not layers or next((int(part) for part in module.split(".") if part.isdecimal()), None) in layers

    def parameters_of(self, module: str) -> list[str]:
        """Those of the module that it targets, in the order in which peft wraps them."""
        targets = self.target_parameters or ()
        names = {target.rpartition(".")[2] for target in targets}
        wanted = [name for name in names if any(f".{module}.{name}".endswith(f".{target}") for target in targets)]
        return sorted(wanted, key=lambda name: (name.startswith("down"), name))

    def trained_tokens(self, module: str) -> tuple[int, ...]:
        given = self.trainable_token_indices
        if not isinstance(given, dict):
            return given or ()
        return next((ids for name, ids in given.items() if module.endswith(name)), ())


class _MlxLora(ExternalDocument):
    scale: float
    keys: tuple[str, ...] | None = None


class MlxConfig(ExternalDocument):
    """The arguments of `mlx_lm.lora`."""

    weights: ClassVar[str] = MLX_WEIGHTS
    revision: ClassVar[None] = None

    base_model_name_or_path: str | None = Field(None, validation_alias="model")
    num_layers: int = Field(validation_alias=AliasChoices("num_layers", "lora_layers"))
    """So many of the last have factors. Less than 1 means all."""
    lora_parameters: _MlxLora


AdapterConfig = PeftConfig | MlxConfig


def read_config(folder: Path, model: str) -> AdapterConfig:
    path = folder / CONFIG
    if not is_present(path):
        raise InputError(f"{model}: no {CONFIG}; give a LoRA adapter's folder or Hub id, as peft or mlx-lm saves it")
    settings = read_json(path)
    if settings.get("fine_tune_type") == "full":
        raise InputError(f"{model}: it is a full fine-tune for MLX, not LoRA; give the folder that `mlx_lm.fuse` makes")
    if "lora_parameters" in settings:
        return parse(MlxConfig, settings, path)
    if kind := _other_kind(settings):
        raise InputError(f"{model}: it is an adapter of the kind {kind}, and only LoRA is merged here; {MERGE_IT}")
    return parse(PeftConfig, settings, path)


def _named(given: str | tuple[str, ...] | None, modules: Sequence[str], origin: str) -> set[str]:
    """By one pattern for the whole name, or by a list of endings."""
    if isinstance(given, str):
        check_pattern(given, origin)
        return set(matches([f"^(?:{given})$"], modules, origin)[0])
    endings = tuple(f".{name}" for name in given or ())
    return {module for module in modules if f".{module}".endswith(endings)}


def _other_kind(settings: dict[str, Any]) -> str | None:
    kind = str(settings.get("peft_type", "LORA"))
    if kind.upper() != "LORA":
        return kind
    start = settings.get("init_lora_weights", True)
    if str(start).lower() not in _PLAIN_STARTS:
        return f"{start} (init_lora_weights)"
    return next((f"{name} ({key})" for key, name in _OTHER_KINDS.items() if settings.get(key)), None)


def _by_pattern(values: "dict[str, Any]", usual: float, modules: Sequence[str], origin: str) -> list[float]:
    """The first pattern that matches the end of a module's name decides."""
    patterns = [rf"^(.*\.)?({key})$" for key in values]
    for pattern in patterns:
        check_pattern(pattern, origin)
    matched = list(zip(matches(patterns, modules, origin), values.values(), strict=True))
    return [next((value for names, value in matched if module in names), usual) for module in modules]
