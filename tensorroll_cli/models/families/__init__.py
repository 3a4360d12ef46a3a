"""The families of language models, by the `model_type` of config.json."""

import re
from typing import Any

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
_WRAPPERS = {name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")} | {"mistral3": "mistral"}
"""Vision models, and the text model of each unless its `text_config` names another."""


def model_type(config: dict[str, Any]) -> str:
    classes = config.get("architectures")
    first = classes[0] if isinstance(classes, list) and classes else ""
    name = str(config.get("model_type") or re.sub("ForCausalLM|LMHeadModel", "", str(first))).lower()
    if name in _WRAPPERS:
        own = text.get("model_type") if isinstance(text := config.get("text_config"), dict) else None
        return _WRAPPERS.get(str(own or name), str(own))
    return {"qwen3moe": "qwen3_moe"}.get(name, name)
