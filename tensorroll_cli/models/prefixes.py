"""The prefixes under which transformers and vLLM look for a model's tensors.

Trainers save others, such as `_orig_mod.` or `language_model.` three times. transformers then leaves weights random.
"""

import re
from typing import Any

from .families import FAMILIES, model_type
from .families.base import Family

TOWER = re.compile(
    r"(vision_tower|vision_embedder|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio)\."
)
"""How the bare names of a vision model's other parts begin."""
_TEXT = re.compile(r"(layers|h)\.\d|(embed_tokens\w*|per_layer_\w+|norm|wte|wpe|ln_f)\.")
_LIKE_LLAVA = ("gemma3", "mistral3")


class Prefixes:
    def __init__(self, config: dict[str, Any], headless: bool) -> None:
        """With `headless`, the names of the class without a head will do too. The first of each kind is the Hub's."""
        self._known = model_type(config) in FAMILIES
        self._head: tuple[str, ...] = ("",)
        self._tower: tuple[str, ...] = ("model.",)
        self.wrapped = isinstance(config.get("text_config"), dict) and model_type(config) != config.get("model_type")
        """Whether the text model lies within a vision model."""
        if not self.wrapped:
            text, inner = ["transformer." if model_type(config) == "gpt2" else "model."], ""
        elif config.get("model_type") in _LIKE_LLAVA:
            text, inner = ["language_model.model.", "model.language_model."], "language_model."
            self._head, self._tower = ("language_model.", ""), ("", "model.")
        else:
            text, inner = ["model.language_model."], "language_model."
        self._text = (*text, inner) if headless else tuple(text)
        if headless:
            self._tower = (*self._tower, "")

    def loadable(self, name: str) -> str:
        """The name itself, if that loads or is none of the model's."""
        bare = Family.bare_name(name)
        prefixes = self._of(bare) if self._known else ()
        return name if not prefixes or name.removesuffix(bare) in prefixes else prefixes[0] + bare

    def _of(self, bare: str) -> tuple[str, ...]:
        if bare.startswith("lm_head."):
            return self._head
        if bare.startswith(("score.", "mtp.")):
            return ("",)
        if TOWER.match(bare):
            return self._tower
        return self._text if _TEXT.match(bare) else ()
