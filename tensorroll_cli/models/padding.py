"""Feed-forward layers widened with units that are all zeros, which change nothing that they compute.

A family's shapes and settings follow from its config, so a padded model is the same family with a larger width there.
"""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace

from ..runtime.errors import InputError, some
from ..runtime.sizes import rounded
from .language import LanguageModel
from .parameters import Padding, Parameter, Part


def _widths(language: LanguageModel) -> dict[str, int]:
    widths = {key: getattr(language.family, key, None) for key in language.family.width_keys}
    return {key: width for key, width in widths.items() if width}


def _padded_part(parameter: Parameter, wide: Part | None) -> Parameter:
    if wide is None or wide.shape == parameter.shape:
        return parameter
    if not parameter.source.numeric:
        raise InputError(f"{parameter.source_names[-1]}: it is already quantized, so it cannot be padded")
    axis, runs = (-2, parameter.runs) if wide.shape[-1] == parameter.shape[-1] else (-1, 1)
    return replace(parameter, padding=Padding(axis=axis, length=parameter.shape[axis], to=wide.shape[axis], runs=runs))


def padded(language: LanguageModel, widths: Mapping[str, int]) -> LanguageModel:
    """`widths` has new values for keys of its config."""
    if not widths:
        return language
    unpadded = _widths(language)
    for key, width in widths.items():
        if key not in unpadded:
            raise InputError(f"{key} cannot be padded; this model's widths are {some(unpadded) or 'all fixed'}")
        if width < unpadded[key]:
            raise InputError(f"{key} is {unpadded[key]}, so it cannot be padded to {width}; give a larger width")
    wide = copy(language)
    wide.family = language.family.model_copy(update=widths)
    parts = {part.name: part for part in wide.family.body()}
    wide.parameters = [_padded_part(parameter, parts.get(parameter.name)) for parameter in language.parameters]
    return wide


def rounded_widths(language: LanguageModel, multiple: int) -> dict[str, int]:
    """The config's widths, rounded up to the multiple. Only those that are in use, can be padded and would change."""
    wider = {}
    for key, width in _widths(language).items():
        if width % multiple:
            wide = language.family.model_copy(update={key: rounded(width, multiple)})
            shapes = {part.name: part.shape for part in wide.body()}
            changed = [
                parameter
                for parameter in language.parameters
                if shapes.get(parameter.name, parameter.shape) != parameter.shape
            ]
            if changed and all(parameter.source.numeric for parameter in changed):
                wider[key] = rounded(width, multiple)
    return wider


def padding_note(language: LanguageModel, widths: Mapping[str, int]) -> str:
    changes = ", ".join(f"{key} from {_widths(language)[key]} to {width}" for key, width in widths.items())
    return f"padded with zero units: {changes}. LoRA adapters made for the source will not fit; --pad off avoids that"
