"""By the `model_type` of config.json."""

from .base import Architecture
from .gpt2 import Gpt2
from .llama import Llama, Mistral
from .qwen import Qwen2, Qwen3

ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": Gpt2,
}
