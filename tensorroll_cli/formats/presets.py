"""The names that llama.cpp gives to whole files. Each stands for a mix of formats, and so for a size."""

from typing import NamedTuple

from ..runtime.errors import InputError, nearest
from .block import BLOCK_FORMATS


class Preset(NamedTuple):
    file_type: int
    mostly: str
    """The format that llama-quantize starts from."""


PRESETS = {
    "IQ1_S": Preset(24, "IQ1_S"),
    "IQ1_M": Preset(31, "IQ1_M"),
    "IQ2_XXS": Preset(19, "IQ2_XXS"),
    "IQ2_XS": Preset(20, "IQ2_XS"),
    "IQ2_S": Preset(28, "IQ2_XS"),
    "IQ2_M": Preset(29, "IQ2_S"),
    "Q2_K_S": Preset(21, "Q2_K"),
    "Q2_K": Preset(10, "Q2_K"),
    "IQ3_XXS": Preset(23, "IQ3_XXS"),
    "IQ3_XS": Preset(22, "IQ3_S"),
    "Q3_K_S": Preset(11, "Q3_K"),
    "IQ3_S": Preset(26, "IQ3_S"),
    "IQ3_M": Preset(27, "IQ3_S"),
    "Q3_K_M": Preset(12, "Q3_K"),
    "Q3_K_L": Preset(13, "Q3_K"),
    "IQ4_XS": Preset(30, "IQ4_XS"),
    "Q4_K_S": Preset(14, "Q4_K"),
    "IQ4_NL": Preset(25, "IQ4_NL"),
    "Q4_0": Preset(2, "Q4_0"),
    "Q4_K_M": Preset(15, "Q4_K"),
    "Q4_1": Preset(3, "Q4_1"),
    "Q5_K_S": Preset(16, "Q5_K"),
    "Q5_0": Preset(8, "Q5_0"),
    "Q5_K_M": Preset(17, "Q5_K"),
    "Q5_1": Preset(9, "Q5_1"),
    "Q6_K": Preset(18, "Q6_K"),
    "Q8_0": Preset(7, "Q8_0"),
}
_SHORT = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def preset_named(text: str) -> str:
    name = text.strip().upper()
    name = _SHORT.get(name, name)
    if name not in PRESETS:
        like = [preset for preset in PRESETS if preset.startswith(name[:4])]
        remedy = f"choose from {', '.join(like)}" if like else nearest(name, PRESETS)
        if name in BLOCK_FORMATS:
            remedy = "it is one format, so give --type"
        raise InputError(f"unknown preset {text!r}; {remedy}")
    return name
