"""The families of language models, by the `model_type` of config.json."""

import re
from typing import Any

from .base import Family
from .gemma import Gemma3
from .gpt2 import Gpt2
from .granite import Granite, GraniteHybrid, GraniteMoe
from .llama import Llama, Mistral
from .mixtures import Mixtral, Qwen3Moe
from .phi import Phi3
from .qwen import Qwen2, Qwen3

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
}


def model_type(config: dict[str, Any]) -> str:
    classes = config.get("architectures")
    first = classes[0] if isinstance(classes, list) and classes else ""
    name = str(config.get("model_type") or re.sub("ForCausalLM|LMHeadModel", "", str(first))).lower()
    return {"gemma3": "gemma3_text", "qwen3moe": "qwen3_moe"}.get(name, name)
