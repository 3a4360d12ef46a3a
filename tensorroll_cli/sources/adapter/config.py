"""adapter_config.json, and the kinds of adapter that are no plain sum."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt

from ...runtime.documents import ExternalDocument, is_present, parse, read_json
from ...runtime.errors import InputError
from ...runtime.patterns import check_pattern, matches

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE_IT = "merge it with peft's `merge_and_unload`, and give the result as the model"
_OTHER_KINDS = {
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "layer_replication": "LoRA on replicated layers",
    "target_parameters": "LoRA on stacked parameters",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "LoRA for Megatron",
}
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")
"""The others change the base model when training starts, and the adapter does not hold that change."""


class AdapterConfig(ExternalDocument):
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: tuple[str, ...] | None = None
    trainable_token_indices: tuple[int, ...] | dict[str, tuple[int, ...]] | None = None
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, folder: Path, model: str) -> Self:
        if not is_present(path := folder / CONFIG):
            raise InputError(f"{model}: no {CONFIG}; give a LoRA adapter's folder or Hub id, as peft saves it")
        if kind := _other_kind(found := read_json(path)):
            raise InputError(f"{model}: it is an adapter of the kind {kind}, and only LoRA is merged here; {MERGE_IT}")
        return parse(cls, found, path)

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

    def trained_tokens(self, module: str) -> tuple[int, ...]:
        if not isinstance(given := self.trainable_token_indices, dict):
            return given or ()
        return next((ids for name, ids in given.items() if module.endswith(name)), ())


def _other_kind(found: dict[str, Any]) -> str | None:
    if (kind := str(found.get("peft_type", "LORA"))).upper() != "LORA":
        return kind
    if str(start := found.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS:
        return f"{start} (init_lora_weights)"
    return next((f"{name} ({key})" for key, name in _OTHER_KINDS.items() if found.get(key)), None)


def _by_pattern(values: "dict[str, Any]", usual: float, modules: Sequence[str], origin: str) -> list[float]:
    """The first pattern that matches the end of a module's name decides."""
    patterns = [rf"^(.*\.)?({key})$" for key in values]
    for pattern in patterns:
        check_pattern(pattern, origin)
    found = list(zip(matches(patterns, modules, origin), values.values(), strict=True))
    return [next((value for names, value in found if module in names), usual) for module in modules]
