"""The families of language models, by the `model_type` of config.json."""

import re
from typing import Any, NamedTuple

from .base import Family
from .deepseek import DeepseekV3
from .gemma import Gemma3
from .gemma4 import Gemma4, Gemma4Unified
from .glm import Glm4Moe
from .gpt2 import Gpt2
from .gpt_oss import GptOss
from .granite import Granite, GraniteHybrid, GraniteMoe
from .llama import Llama, Mistral
from .ministral import Ministral3
from .mixtures import Mixtral, Qwen3Moe
from .phi import Phi3
from .qwen import Qwen2, Qwen3, Qwen3Vl
from .qwen35 import Qwen35, Qwen35Moe

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": Gpt2,
    "mixtral": Mixtral,
    "qwen3_moe": Qwen3Moe,
    "gemma3_text": Gemma3,
    "phi3": Phi3,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteHybrid,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_vl_text": Qwen3Vl,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "ministral3": Ministral3,
    "glm4_moe": Glm4Moe,
    "deepseek_v3": DeepseekV3,
    "gpt_oss": GptOss,
}


class VisionModel(NamedTuple):
    """A class of transformers that holds a text model beside a vision tower."""

    text_type: str
    """The `model_type` of its text model, unless its `text_config` names another."""
    like_llava: bool = False
    """Whether the Hub has its text model under `language_model.model.`."""
    has_siglip: bool = False


VISION_MODELS = {name.removesuffix("_text"): VisionModel(name) for name in FAMILIES if name.endswith("_text")} | {
    "gemma3": VisionModel("gemma3_text", like_llava=True, has_siglip=True),
    "mistral3": VisionModel("mistral", like_llava=True),
}


def vision_model_of(config: dict[str, Any]) -> VisionModel | None:
    return VISION_MODELS.get(str(config.get("model_type")))


def model_type(config: dict[str, Any]) -> str:
    """For a vision model, that of its text."""
    classes = config.get("architectures")
    first_class = classes[0] if isinstance(classes, list) and classes else ""
    name = str(config.get("model_type") or re.sub("ForCausalLM|LMHeadModel", "", str(first_class))).lower()
    if name not in VISION_MODELS:
        return {"qwen3moe": "qwen3_moe"}.get(name, name)
    text_config = config.get("text_config")
    stated = text_config.get("model_type") if isinstance(text_config, dict) else None
    text_type = str(stated or name)
    return VISION_MODELS[text_type].text_type if text_type in VISION_MODELS else text_type


def is_embedding_module(name: str) -> bool:
    """By a tensor's name alone, among the families that are made of Linear modules."""
    bare_name = Family.bare_name(name)
    return any(bare_name == family.embedding_source and not family.unlike_linear for family in FAMILIES.values())
