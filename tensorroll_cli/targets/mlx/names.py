"""What mlx-lm's classes call each parameter, and which they hold together or apart."""

import re

from ...models.families.base import Family
from ...models.families.gpt_oss import GptOss
from ...models.families.mixtures import Mixture
from ...models.families.qwen35 import Qwen35
from ...models.language import LanguageModel
from ...models.parameters import HEAD, Parameter

_MATRICES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_RENAMED = {
    r"kv_b_proj\.\d+\.k\.": "embed_q.",
    r"kv_b_proj\.\d+\.v\.": "unembed_out.",
    r"(?<=\d)\.experts\.\d+\.": ".experts.switch_glu.",
    r"\.mlp\.experts\.\d+\.": ".mlp.switch_mlp.",
    r"\.mlp\.router\.": ".mlp.router.layer.",
}
_OF_GPT_OSS = {r"\.experts\.\d+\.": ".experts.", "_proj_bias$": "_proj.bias"}


def parameters_of(language: LanguageModel) -> list[Parameter]:
    """Matrices are [outputs, inputs]. All else is as the source has it, and mlx-lm adjusts that as it loads it."""
    wholes, found = {one.source.name: one for one in language.modules}, {}
    for one in language.parameters:
        if ".shared_mlp." in one.name and one.within and language.family.experts:
            one = wholes[one.within.whole]
        for own in language.apart(one):
            found[own.source.name] = own.as_saved()
    stacks = dict[str, list[Parameter]]()
    for one in found.values():
        stacks.setdefault(bare_name_of(language.family, one), []).append(one)
    return [one for stack in stacks.values() for one in stack]


def bare_name_of(family: Family, parameter: Parameter) -> str:
    name = re.sub(r"\bw[123]\b", lambda found: _MATRICES[found[0]], parameter.name)
    for pattern, text in (_OF_GPT_OSS if isinstance(family, GptOss) else _RENAMED).items():
        name = re.sub(pattern, text, name)
    if not family.experts:
        return name.replace(".shared_mlp.", ".mlp.")
    name = name.replace(".shared_mlp.down_proj.", ".shared_mlp.output_linear.")
    return name.replace(".mlp.", f".{family.block}.") if isinstance(family, Mixture) else name


def name_of(family: Family, parameter: Parameter) -> str:
    wrapper = "language_model." * isinstance(family, Qwen35)
    return wrapper + "model." * (parameter.role != HEAD) + bare_name_of(family, parameter)
