"""The tensors of a checkpoint that are no part of its text model."""

import re

from ..models.language import BUFFERS, LanguageModel
from ..models.prefixes import TOWER
from ..runtime.errors import InputError, some
from ..runtime.observer import warn


def vision_tensors(language: LanguageModel) -> list[str]:
    return [name for name in language.unused if TOWER.match(language.family.bare_name(name))]


def harmless_tensors(language: LanguageModel, runtime: str) -> dict[str, str]:
    """Those that are known to change nothing, each with the reason."""
    reasons = dict.fromkeys(filter(BUFFERS.match, language.unused), f"a buffer that {runtime} computes for itself")
    for pattern, why in language.family.spare.items():
        reasons |= {name: why for name in language.unused if re.match(pattern, language.family.bare_name(name))}
    return reasons


def unknown_tensors(language: LanguageModel) -> list[str]:
    """Those of which nothing is known. Within a layer they are refused, as they would have changed its output."""
    family = language.family
    known = {*vision_tensors(language), *harmless_tensors(language, ""), *language.drafting}
    unknown = [name for name in language.unused if name not in known]
    in_layer = re.compile(rf"{re.escape(family.layers_source)}\.\d+\.")
    if inside := [name for name in unknown if in_layer.match(family.bare_name(name)) and language.unused[name].bytes]:
        raise InputError(
            f"{language.checkpoint.source.model}: its layers have {some(inside)}, which a {family.architecture} with "
            "this config.json lacks, so a runtime would compute another model; correct model_type or the config, "
            "remove them if the model does not use them, or write a roll container"
        )
    return unknown


def dropped_for(runtime: str, language: LanguageModel, of_vision: str) -> dict[str, str]:
    """The tensors that a runtime of text alone drops, each with the reason. Warns of those that a user might miss."""
    holder = f"{runtime}'s {language.family.architecture}"
    unknown = unknown_tensors(language)
    vision = vision_tensors(language)
    drafting = [name for name in language.unused if name in language.drafting]
    known = harmless_tensors(language, runtime)
    known |= dict.fromkeys(vision, f"part of the vision model, which {runtime} {of_vision}")
    known |= dict.fromkeys(drafting, "part of a layer that only guesses further tokens, for speculative decoding")
    if drafting:
        warn(f"dropped, as parts of the layers for multi-token prediction: {some(drafting)}")
    if packed := [parameter.source_names[-1] for parameter in language.parameters if not parameter.source.numeric]:
        warn(f"copied, as they are already quantized: {some(dict.fromkeys(packed))}")
    if vision:
        warn(f"only the text model is written; dropped, as parts of the vision model: {some(vision)}")
    if unknown:
        warn(f"dropped, because {holder} has no place for them: {some(unknown)}")
    return {name: known.get(name, f"{holder} has no place for it") for name in language.unused}
