"""The prefixes under which transformers and vLLM look for a model's tensors.

Trainers save others, such as `_orig_mod.` or `language_model.` three times. transformers then leaves weights random.
"""

import re
from collections.abc import Iterable
from typing import Any

from .families import FAMILIES, model_type, vision_model_of
from .families.base import Family

TOWER = re.compile(
    r"(vision_tower|vision_embedder|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio)\."
)
"""How the bare names of a vision model's other parts begin."""
_TEXT = re.compile(r"(layers|h)\.\d|(embed_tokens\w*|per_layer_\w+|norm|wte|wpe|ln_f)\.")


class Prefixes:
    def __init__(self, config: dict[str, Any], headless: bool) -> None:
        """With `headless`, the names of the class without a head will do too. The first of each kind is the Hub's."""
        self._family = FAMILIES.get(model_type(config))
        self._head: tuple[str, ...] = ("",)
        self._tower: tuple[str, ...] = ("model.",)
        self._text: tuple[str, ...] = ("model.language_model.",)
        self.wrapped = isinstance(config.get("text_config"), dict) and model_type(config) != config.get("model_type")
        """Whether the text model lies within a vision model."""
        vision_model = vision_model_of(config)
        if not self.wrapped:
            self._text = ((self._family or Family).model_prefix,)
        elif vision_model and vision_model.like_llava:
            self._head = ("language_model.", "")
            self._tower = ("", "model.")
            self._text = ("language_model.model.", "model.language_model.")
        if headless:
            self._tower += ("",)
            self._text += ("language_model." if self.wrapped else "",)

    def loadable(self, name: str) -> str:
        """The name itself, if that loads or is none of the model's."""
        bare = Family.bare_name(name)
        prefixes = self._of(bare)
        return name if not prefixes or name.removesuffix(bare) in prefixes else prefixes[0] + bare

    def renamings(self, names: Iterable[str]) -> dict[str, str]:
        """Each name's loadable one. Where two would become one, all stay as they are."""
        renamed = {name: self.loadable(name) for name in names}
        return renamed if len(set(renamed.values())) == len(renamed) else {name: name for name in renamed}

    def _of(self, bare: str) -> tuple[str, ...]:
        family = self._family
        if not family:
            return ()
        if bare.startswith("lm_head."):
            return self._head
        if bare.startswith(("score.", "mtp.")):
            return ("",)
        if TOWER.match(bare):
            return self._tower
        in_layer = re.match(rf"{re.escape(family.layers_source)}\.\d", bare)
        return self._text if in_layer or bare == family.embedding_source or _TEXT.match(bare) else ()
