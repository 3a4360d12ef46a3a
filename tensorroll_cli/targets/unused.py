"""The tensors of a checkpoint that a runtime for text alone has no place for."""

import re

from ..models.language import BUFFERS, LanguageModel
from ..runtime.errors import some
from ..runtime.observer import warn

_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio)\.")


def dropped_for(runtime: str, language: LanguageModel, of_vision: str) -> dict[str, str]:
    """Each one's reason. It warns of those that a user might miss."""
    holder = f"{runtime}'s {language.family.architecture}"
    reasons = {
        BUFFERS: f"a buffer that {runtime} computes for itself",
        _VISION: f"part of the vision model, which {runtime} {of_vision}",
    } | {re.compile(pattern): why for pattern, why in language.family.spare.items()}
    known = {name: why for pattern, why in reasons.items() for name in filter(pattern.match, language.unused)}
    drafting = [name for name in language.unused if name in language.drafting]
    known |= dict.fromkeys(drafting, "part of a layer that only guesses further tokens, for speculative decoding")
    if drafting:
        warn(f"dropped, as parts of the layers for multi-token prediction: {some(drafting)}")
    if packed := [one.source_names[-1] for one in language.parameters if not one.source.numeric]:
        warn(f"copied, as they are already quantized: {some(dict.fromkeys(packed))}")
    if vision := list(filter(_VISION.match, language.unused)):
        warn(f"only the text model is written; dropped, as parts of the vision model: {some(vision)}")
    if others := [name for name in language.unused if name not in known]:
        warn(f"dropped, because {holder} has no place for them: {some(others)}")
    return {name: known.get(name, f"{holder} has no place for it") for name in language.unused}
